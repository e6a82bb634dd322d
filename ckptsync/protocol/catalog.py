"""Matches what is on disk with what is committed."""

import hashlib
import json
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Final

from pydantic import Field

from ckptsync.detect.follower import has_counterpart_among
from ckptsync.detect.model import Context, Known, Save, Survey
from ckptsync.errors import Damaged
from ckptsync.group.place import Group
from ckptsync.logger import log
from ckptsync.protocol import pruned
from ckptsync.protocol.documents import Document
from ckptsync.protocol.ledger import Ledger
from ckptsync.protocol.manifest import Manifest, Member
from ckptsync.protocol.pointer import Entry
from ckptsync.state import State
from ckptsync.transfer.jobs import Source
from ckptsync.transfer.mover import Mover
from ckptsync.watch.scan import Node, Scan, Stamp
from ckptsync.world import each

_SPARES: Final = 32


class _Copies(Document):
    """Committed saves whose files here have the same bytes but other mtimes, by their ids."""

    stamps: dict[str, dict[str, tuple[int, int]]] = Field(default_factory=dict)


class _FirstScan(Document):
    newest_ns: int


def signature(save: Save, nodes: Mapping[str, Node]) -> str:
    """The same for as long as the save's files are, across restarts too."""
    files = [(path, nodes[path].target or nodes[path].stamp) for path in save.files if nodes[path].kind != "dir"]
    return hashlib.sha256(json.dumps([save.path, files]).encode()).hexdigest()[:32]


class Catalog:
    def __init__(self, ledger: Ledger, state: State, group: Group) -> None:
        self._ledger = ledger
        self._group = group
        self._named_otherwise: dict[str, Entry] = {}
        self._state = state
        self._known: dict[str, Known | None] = {}
        self._scan: Scan | None = None
        self._copies = state.load("copies", _Copies) or _Copies()

    async def context(self, scan: Scan) -> Context:
        run = self._ledger.found
        if run is None:
            return Context()
        wanted = {entry.id: entry for entry in run.heads.values()}
        has_part_of = has_counterpart_among(scan.nodes if self._group.rank else ())
        wanted |= {
            entry.id: entry for entry in run.owners.values() if self._is_on_disk(entry, scan) or has_part_of(entry.path)
        }
        await each((entry for entry in wanted.values() if entry.id not in self._known), self._load)
        # Some spares stay: a name that is deleted and written again must not make a scan wait for a store that is down.
        for save_id in [save_id for save_id in self._known if save_id not in wanted][:-_SPARES]:
            del self._known[save_id]
        if self._group.rank:
            here = ((self._known.get(entry.id), entry) for entry in run.oldest_first if entry.id in wanted)
            self._named_otherwise = {known.path: entry for known, entry in here if known and known.path != entry.path}
        return Context(
            committed={known.path: known for known in self._loaded(run.owners.values())},
            series={known.series: known for known in self._loaded(run.heads.values())},
            pointers=frozenset(ref.path for entry in wanted.values() for ref in entry.pointers),
        )

    def first_found_ns(self, scan: Scan) -> int:
        """Kept across restarts, or a name that was half rewritten before the first commit would pass for a copy."""
        first = self._state.load("first-scan", _FirstScan) if self._ledger.found else None
        if first is None:
            first = _FirstScan(newest_ns=max((node.mtime_ns for node in scan.nodes.values()), default=0))
            self._state.cache("first-scan", first)
        return first.newest_ns

    def entry_of(self, save: Save, scan: Scan) -> Entry | None:
        """The commit that holds this very save."""
        entry = self._ledger.found.owners.get(save.path) if self._ledger.found else None
        entry = self._named_otherwise.get(save.path, entry)
        if entry is None or not self.is_unchanged(entry, scan):
            return None
        return entry

    def sift(self, survey: Survey, scan: Scan, offered: Container[str]) -> tuple[Survey, tuple[Save, ...]]:
        """Takes out what retention has dropped."""
        self._scan = scan
        return pruned.sift(self._ledger.found, survey, scan, self._copies.stamps, offered if self._group.rank else None)

    def is_pruned(self, save: Save, scan: Scan, offered: Container[str]) -> bool:
        return pruned.is_pruned(
            self._ledger.found, save, scan, self._copies.stamps, offered if self._group.rank else None
        )

    def has_path(self, path: str) -> bool:
        return self._scan is None or path in self._scan.nodes

    def is_unchanged(self, entry: Entry, scan: Scan) -> bool:
        known = self._known.get(entry.id)
        return known is not None and all(_is_same(scan.nodes.get(path), stamp) for path, stamp in known.files.items())

    def remember(self, entry: Entry, manifest: Manifest) -> None:
        stamps = {member.path: member.stamp for member in self._group.own(manifest) if member.kind != "dir"}
        copied = {path: Stamp(*stamp) for path, stamp in self._copies.stamps.get(entry.id, {}).items()}
        named = manifest.local_name(self._group.rank) or entry
        known = Known(
            named.path, named.series, entry.step, manifest.layout, entry.role, entry.finished_ns, stamps | copied
        )
        if stamps and self._group.share != "whole":
            known = replace(known, finished_ns=max(stamp.mtime_ns for stamp in stamps.values()))
        self._known[entry.id] = known if stamps else None

    def expect(self, save_id: str, save: Save, nodes: Mapping[str, Node]) -> None:
        """Spares a node the manifest. Were all nodes to read it, the bytes would grow with their square."""
        stamps = {path: node.stamp for path, node in nodes.items() if node.kind != "dir"}
        self._known[save_id] = Known(
            save.path, save.series, save.step, save.layout, save.role, save.finished_ns, stamps
        )

    def newest(self) -> list[Known]:
        """The newest commit of each series."""
        return self._loaded(self._ledger.run.heads.values())

    def has_files_in(self, series: str) -> bool:
        """Whether this node has a part in the newest save of the series."""
        head = self._ledger.run.heads.get(series)
        return head is not None and self._known.get(head.id) is not None

    async def recognise(self, scan: Scan, mover: Mover) -> None:
        """Find, by their bytes, committed saves that were copied here without their mtimes.

        Taken for new saves, they would be sent again, and an old one could become `latest`.
        """
        await self.context(scan)
        record = self._state.record()
        # A rollback has cleared the abandoned saves out of its own directory: there, their bytes come from a re-run.
        is_cleared = record is not None and not record.resuming and record.member in self._ledger.run.pointer.members
        for entry in self._ledger.run.owners.values():
            known = self._known.get(entry.id)
            if known is None or self.is_unchanged(entry, scan) or (entry.abandoned and is_cleared):
                continue
            nodes = {path: node for path in known.files if (node := scan.nodes.get(path))}
            if len(nodes) == len(known.files) and await _has_bytes(
                self._group.own(await self._ledger.manifest(entry)), scan, mover
            ):
                stamps = {path: node.stamp for path, node in nodes.items()}
                self._known[entry.id] = replace(known, files=stamps)
                kept = {save_id: copy for save_id, copy in self._copies.stamps.items() if save_id in self._known}
                self._copies = _Copies(stamps={**kept, entry.id: dict(stamps)})
                self._state.cache("copies", self._copies)

    def _is_on_disk(self, entry: Entry, scan: Scan) -> bool:
        known = self._known.get(entry.id)
        return (
            entry.path == "."
            or entry.path in scan.nodes
            or bool(known and not scan.nodes.keys().isdisjoint(known.files))
        )

    def _loaded(self, entries: Iterable[Entry]) -> list[Known]:
        return [known for entry in entries if (known := self._known.get(entry.id))]

    async def _load(self, entry: Entry) -> None:
        try:
            self.remember(entry, await self._ledger.manifest(entry))
        except Damaged as error:
            # Its files here then count as a new save, which mends the damage.
            if await self._ledger.still_lists(entry):
                log.error("a stored checkpoint is damaged", checkpoint=entry.path, cause=str(error))
            self._known[entry.id] = None


def _is_same(node: Node | None, stamp: Stamp) -> bool:
    return node is not None and (node.kind == "symlink" or node.stamp == stamp)


async def _has_bytes(members: Iterable[Member], scan: Scan, mover: Mover) -> bool:
    files = [(member, scan.nodes[member.path]) for member in members if member.kind != "dir"]
    if any((node.kind, node.size, node.target) != (member.kind, member.size, member.target) for member, node in files):
        return False
    for member, node in files:
        source = Source(f"{scan.root}/{member.path}", node.stamp)
        if member.kind == "file" and not await mover.matches(source, member.block_size, member.sha256):
            return False
    return True
