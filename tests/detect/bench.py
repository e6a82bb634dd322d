"""A real run directory under a simulated clock, and a detector that watches it."""

import os
import stat
from pathlib import Path
from typing import BinaryIO

from ckptsync.detect import Detector
from ckptsync.detect.model import Context, Detected, Known, Rules, Save
from ckptsync.disk.excludes import compile_excludes
from ckptsync.disk.scan import Node, Scan
from tests.support.layouts import Operations, write

SETTLE = 10.0
_START = 1_000_000_000.0
_EXCLUDES = compile_excludes()


class Bench:
    def __init__(self, root: Path, **rules: tuple[str, ...]) -> None:
        self.root = root
        self.rules = Rules(SETTLE, **rules)
        self.now = _START
        self.committed: dict[str, Known] = {}
        self.series: dict[str, Known] = {}
        self.pointers: frozenset[str] = frozenset()
        self.forbidden: set[str] = set()
        self.excludes = _EXCLUDES
        self._scan = Scan(str(root), self.now, {})
        self.restart()

    def restart(self) -> None:
        self.detector = Detector(self.rules, self._open)

    def do(self, operations: Operations, *, watching: bool = False) -> None:
        for _ in operations:
            self.tick()
            if watching:
                self.detect()

    def put(self, path: str, data: bytes | str = "x") -> None:
        self.do(write(self.root / path, data))

    def tick(self) -> None:
        """Lets a moment pass, and dates what was just written by the simulated clock."""
        self.now += 0.01
        nodes: dict[str, Node] = {}
        excluded: dict[str, Node] = {}
        pending = [""]
        for prefix in pending:
            for entry in os.scandir(f"{self.root}/{prefix}"):
                path, node = prefix + entry.name, self._node(prefix + entry.name, entry)
                if self.excludes(path + "/" * (node.kind == "dir")):
                    excluded[path] = node
                else:
                    nodes[path] = node
                    pending += [path + "/"] * (node.kind == "dir")
        self._scan = Scan(str(self.root), self.now, nodes, excluded)

    def scan(self, after: float = 0) -> Scan:
        return Scan(str(self.root), self.now + after, self._scan.nodes, self._scan.excluded)

    def detect(self, after: float = 0, **context: object) -> Detected:
        self.now += after
        return self.detector.detect(
            self.scan(), Context(self.committed, self.series, pointers=self.pointers, **context)
        )

    def cold_detect(self, after: float = 0, **context: object) -> Detected:
        """By a new detector, which leaves this one and the clock as they are."""
        detector = Detector(self.rules, self._open)
        return detector.detect(
            self.scan(after), Context(self.committed, self.series, pointers=self.pointers, **context)
        )

    def states(self, after: float = 0, **context: object) -> dict[str, str]:
        return {save.path: save.state for save in self.detect(after, **context).saves}

    def save(self, path: str, after: float = 0, **context: object) -> Save:
        return {save.path: save for save in self.detect(after, **context).saves}[path]

    def commit(self, after: float = 6 * SETTLE, **context: object) -> None:
        """Waits, then commits whatever is finished."""
        for save in self.detect(after, **context).saves:
            if save.state == "finished":
                self.committed[save.path] = self.series[save.series] = self.known(save)
                self.pointers |= {pointer.path for pointer in save.pointers}

    def known(self, save: Save) -> Known:
        files = {path: node.stamp for path in save.files if (node := self._scan.nodes[path]).kind != "dir"}
        return Known(save.path, save.series, save.step, save.layout, save.role, save.finished_ns, files)

    def _node(self, path: str, entry: os.DirEntry[str]) -> Node:
        status = entry.stat(follow_symlinks=False)
        mtime_ns = status.st_mtime_ns
        if status.st_mtime > 1.5 * _START:
            mtime_ns = int(self.now * 1e9)
            os.utime(entry, ns=(mtime_ns, mtime_ns), follow_symlinks=False)
        kind = "symlink" if entry.is_symlink() else "dir" if entry.is_dir() else "file"
        old = self._scan.nodes.get(path) or self._scan.excluded.get(path)
        changed_at = old.changed_at if old and old.stamp == (status.st_size, mtime_ns) else self.now
        target = os.readlink(entry) if kind == "symlink" else None
        return Node(kind, status.st_size, mtime_ns, stat.S_IMODE(status.st_mode), changed_at, target)

    def _open(self, path: str) -> BinaryIO:
        if path in self.forbidden:
            raise PermissionError(path)
        return (self.root / path).open("rb")
