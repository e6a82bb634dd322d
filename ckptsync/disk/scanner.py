"""Walks the run directory. Scans are the truth; events only say when to take one."""

import errno
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Final

from ckptsync.base.paths import doubles_back, shown, why_unrestorable
from ckptsync.disk.excludes import Excludes
from ckptsync.disk.files import Disk
from ckptsync.disk.scan import Node, Scan
from ckptsync.errors import cause_of

# A restore stages here when the state directory is on another mount.
STAGING_NAME: Final = ".ckptsync-restore"


class Scanner:
    def __init__(self, disk: Disk, root: str, excludes: Excludes) -> None:
        self._disk = disk
        self._root = root
        self._excludes = excludes
        self._last: Scan | None = None

    def scan(self, now: float, only: Iterable[str] | None = None) -> Scan:
        """`only` are files of the last scan, and a glance has just found all else as it was."""
        self._last = (only is not None and self._amended(only, now)) or self._walk("", now)
        return self._last

    def _amended(self, paths: Iterable[str], now: float) -> Scan | None:
        assert self._last is not None
        files = {}
        for path in paths:
            try:
                node = self._disk.node(f"{self._root}/{path}")
            except OSError:
                return None
            if node is None or node.kind != "file":
                return None
            files[path] = self._dated(path, node, now)
        return self._last.amended(files, now)

    def redate(self, paths: Iterable[str], now: float) -> Scan:
        """The last scan, with new mtimes for files whose bytes changed under their old ones. Later scans keep them."""
        assert self._last is not None
        nodes = dict(self._last.nodes)
        for path in paths:
            node = nodes[path]
            mtime_ns = max(node.ctime_ns or int(now * 1e9), node.mtime_ns + 1)
            nodes[path] = replace(node, mtime_ns=mtime_ns, old_mtime_ns=node.stamp_on_disk.mtime_ns, changed_at=now)
        self._last = replace(self._last, nodes=nodes)
        return self._last

    def missed_files_of(self, save: str, finished_ns: int, scan: Scan) -> bool:
        """Whether the save's directory holds a file as old as the save that `scan` did not see."""
        if save not in scan.nodes or scan.nodes[save].kind != "dir":
            return False
        below = self._walk(save, scan.at).nodes
        return any(path not in scan.nodes and node.mtime_ns <= finished_ns for path, node in below.items())

    def _walk(self, start: str, now: float) -> Scan:
        nodes: dict[str, Node] = {}
        excluded: dict[str, Node] = {}
        unreadable: dict[str, str] = {}
        known = self._last.nodes if self._last else {}
        pending = [start]
        while pending:
            for path, node in self._entries(pending.pop(), unreadable):
                before = known.get(path)
                # Matching costs more than the `stat`, so a path that the last scan took is not matched again.
                if not (before and before.kind == node.kind) and self._excludes(path + "/" * (node.kind == "dir")):
                    excluded[path] = self._dated(path, node, now)
                    continue
                nodes[path] = self._dated(path, self._portable(path, node) if node.target else node, now)
                if node.kind == "dir":
                    pending.append(path)
        return Scan(self._root, now, nodes, excluded, unreadable)

    def _entries(self, directory: str, unreadable: dict[str, str]) -> Iterator[tuple[str, Node]]:
        try:
            names = self._disk.names(posixpath.join(self._root, directory))
        except OSError as error:
            unreadable[directory or "."] = cause_of(error)
            return
        for name in names:
            path = f"{directory}/{name}" if directory else name
            try:
                if why := why_unrestorable(path):
                    raise OSError(errno.ENAMETOOLONG, why)
                if path != STAGING_NAME and (node := self._disk.node(f"{self._root}/{path}")):
                    yield path, node
            except OSError as error:
                # One bad entry, such as a dead mount, must not hide the checkpoints that sort after it.
                if not self._excludes(f"{path}/"):
                    unreadable.setdefault(directory or ".", f"{shown(name)}: {cause_of(error)}")

    def _portable(self, path: str, node: Node) -> Node:
        """An absolute link into the run directory would dangle after a restore to another place.

        One like `a/../b` is resolved too, since a restore cannot tell from its text that it stays inside.
        """
        if node.target is None or not (node.target.startswith("/") or doubles_back(node.target)):
            return node
        node = replace(node, target=(whole := posixpath.join(self._root, posixpath.dirname(path), node.target)))
        directory, name = posixpath.split(whole.rstrip("/"))
        target = posixpath.normpath(posixpath.join(self._disk.real_path(directory or "/"), name))
        if not f"{target}/".startswith(f"{self._root}/"):
            return node
        return replace(node, target=posixpath.relpath(target, posixpath.dirname(f"{self._root}/{path}")))

    def _dated(self, path: str, node: Node, now: float) -> Node:
        if self._last is None:
            return node if node.changed_at <= now else replace(node, changed_at=now)
        before = self._last.nodes.get(path) or self._last.excluded.get(path)
        if before and _state(before) == _state(node):
            if before.changed_at > now:  # The clock was set back, and nothing would settle until it had caught up.
                before = replace(before, changed_at=now)
            return before if before.ctime_ns == node.ctime_ns else replace(before, ctime_ns=node.ctime_ns)
        return replace(node, changed_at=now)


def _state(node: Node) -> tuple[object, ...]:
    return (
        node.kind,
        node.size,
        node.mtime_ns if node.old_mtime_ns is None else node.old_mtime_ns,
        node.mode,
        node.target,
    )
