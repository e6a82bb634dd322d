"""Says when the next scan is due, and whether it has to walk the run directory."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Final

from ckptsync.base.tasks import race, steady_now, wait_at_most
from ckptsync.disk.glance import MOST_FILES, Glance
from ckptsync.settings import SyncSettings
from ckptsync.workspace.workspace import ScanResult, Workspace

# A walk of 20,000 files at every poll would take a twentieth of a core.
_MOST_ALWAYS_WALKED: Final = MOST_FILES
_POLLS_A_WALK: Final = 12
# However often a log is closed, the glances that it prompts take at most a hundredth of a core.
_REST_FACTOR: Final = 100


class ScanPace:
    def __init__(self, workspace: Workspace, settings: SyncSettings, rescan: asyncio.Event) -> None:
        self._workspace = workspace
        self._settings = settings
        self._rescan = rescan
        self._closed = workspace.closed_logs
        self._glance: Glance | None = None
        self._walk_at = self._rests_until = 0.0

    async def next_scan(self, scanned: ScanResult, seconds: float, is_idle: Callable[[], bool]) -> list[str] | None:
        """Returns when it is due, which is in `seconds` unless nothing has changed and the watcher `is_idle`.

        Gives the logs that have changed, if nothing else has; and None for a walk.
        """
        if len(scanned.whole.nodes) <= _MOST_ALWAYS_WALKED:
            self._closed.logs = ()
            await wait_at_most(seconds, self._rescan.wait())
            return None
        poll, began = self._settings.poll, steady_now()
        if scanned.whole.amends is None:
            self._glance, self._walk_at = None, began + _POLLS_A_WALK * poll
        self._closed.logs, due = self._workspace.logs, began + seconds
        while True:
            await wait_at_most(due - steady_now(), race(self._rescan.wait(), self._a_log_is_closed()))
            now = steady_now()
            is_due = now >= due or not self._closed.event.is_set()
            if self._rescan.is_set() or now >= self._walk_at or (is_due and not is_idle()):
                return None
            logs: list[str] | None = await race(self._prompted(), self._changed_logs(scanned))
            if logs is None or self._rescan.is_set():
                return None
            if logs and is_idle() and (is_due or now - began >= self._settings.loose_interval / 2):
                return logs
            due = steady_now() + poll if is_due else due

    async def _prompted(self) -> None:
        await self._rescan.wait()

    async def _a_log_is_closed(self) -> None:
        await asyncio.sleep(self._rests_until - steady_now())
        await self._closed.event.wait()

    async def _changed_logs(self, scanned: ScanResult) -> list[str] | None:
        workspace, runtime = self._workspace, self._workspace.runtime
        self._glance = self._glance or await runtime.offload(
            partial(Glance, runtime.disk, scanned.whole, scanned.detected.loose, workspace.logs)
        )
        began = steady_now()
        logs = await runtime.offload(partial(self._glance.changed_logs, scanned.whole, self._closed.take()))
        self._rests_until = began + min(_REST_FACTOR * (steady_now() - began), self._settings.poll)
        return logs
