"""Spares the work of detection while nothing but logs has changed since the last one, and no verdict waits on time."""

from dataclasses import replace

from ckptsync.detect.model import Context, Detected
from ckptsync.detect.names import base, kind_of
from ckptsync.detect.tree import MTIME_TICK
from ckptsync.disk.scan import Scan


class Standstill:
    def __init__(self, settle: float) -> None:
        self._quiet = max(settle, MTIME_TICK)
        self._last: tuple[Scan, Context, Detected] | None = None
        self._answered: Scan | None = None
        self.logs: set[str] = set()
        self._holds = False

    def answer(self, scan: Scan, context: Context) -> Detected | None:
        if self._last is None or not self._holds:
            return None
        before, known, detected = self._last
        if (context, scan.excluded, scan.unreadable) != (known, before.excluded, before.unreadable):
            return None
        changed = scan.changed_since(self._answered)
        if changed is None and scan.nodes.keys() != before.nodes.keys():
            return None
        for path in scan.nodes if changed is None else changed:
            node, old = scan.nodes[path], before.nodes[path]
            if node is not old and node != old and not (path in self.logs and node.kind == "file"):
                return None
        self._answered = scan
        return detected

    def remember(self, scan: Scan, context: Context, detected: Detected, *, is_sure: bool) -> None:
        self.logs = {
            path for path in detected.loose if scan.nodes[path].kind == "file" and kind_of(base(path)) == "log"
        }
        changed_at = max((node.changed_at for path, node in scan.nodes.items() if path not in self.logs), default=0.0)
        # What one scan remembers can change the next one's verdict, so two must agree.
        agrees = self._last is not None and self._last[2] == detected and self._last[0].at >= changed_at + self._quiet
        self._holds = is_sure and agrees and detected.recheck_at is None
        self._answered = scan
        self._last = (
            scan,
            replace(
                context, committed=dict(context.committed), series=dict(context.series), offered=dict(context.offered)
            ),
            detected,
        )
