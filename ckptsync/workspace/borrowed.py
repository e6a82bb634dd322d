"""A resume gives each node the other nodes' files too. Until they change, its scans do not show them.

Otherwise a stale shard from that resume would go into this node's part of every later save of the same name.
"""

from collections.abc import Mapping
from dataclasses import replace

from ckptsync.base import paths
from ckptsync.disk.scan import Scan, Stamp
from ckptsync.format.documents import Document
from ckptsync.format.manifest import Member
from ckptsync.transfer.jobs import Source
from ckptsync.transfer.mover import Mover
from ckptsync.workspace.state import State

Borrowed = Mapping[str, tuple[int, int]]
"""Each file's size and mtime."""


class BorrowedFiles(Document):
    """Those of a group of this size, where no node has taken over another's ranks."""

    files: tuple[Member, ...] = ()


class TouchCheck:
    """Keeps a borrowed file borrowed when only its mtime has changed."""

    def __init__(self, state: State, mover: Mover) -> None:
        self._state = state
        self._mover = mover
        self._compared: dict[str, Stamp] = {}

    async def restamped(self, scan: Scan, borrowed: Borrowed) -> Borrowed:
        nodes = {path: scan.nodes[path] for path in borrowed if path in scan.nodes}
        doubted = {path for path, node in nodes.items() if node.stamp not in (borrowed[path], self._compared.get(path))}
        if not doubted:
            return borrowed
        self._compared |= {path: nodes[path].stamp for path in doubted}
        stamps = dict(borrowed)
        for member in (self._state.load("borrowed", BorrowedFiles) or BorrowedFiles()).files:
            if member.path in doubted and (node := nodes[member.path]).size == member.size:
                source = Source(f"{scan.root}/{member.path}", node.stamp_on_disk)
                if await self._mover.matches(source, member.block_size, member.hashes):
                    stamps[member.path] = node.stamp
        return stamps


def without(scan: Scan, borrowed: Borrowed) -> Scan:
    hidden = {path for path, stamp in borrowed.items() if path in scan.nodes and scan.nodes[path].stamp == stamp}
    if not hidden:
        return scan
    above_hidden = {parent for path in hidden for parent in paths.parents(path)}
    rest = [path for path in (*scan.nodes, *scan.excluded) if path not in hidden and path not in above_hidden]
    shown = {*rest, *(parent for path in rest for parent in paths.parents(path))}
    return replace(scan, nodes={path: node for path, node in scan.nodes.items() if path in shown})
