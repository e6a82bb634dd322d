"""Matches what is on disk with what is committed."""

import hashlib
import json
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Final

from ckptsync.base import paths
from ckptsync.base.log import log
from ckptsync.base.tasks import each
from ckptsync.detect.follower import has_counterpart_among
from ckptsync.detect.model import Context, Detected, Known, Save
from ckptsync.disk.scan import Node, Scan, Stamp
from ckptsync.errors import Damaged
from ckptsync.format.documents import Document
from ckptsync.format.manifest import Manifest, Member
from ckptsync.format.pointer import Entry, Pruned
from ckptsync.format.run import Run
from ckptsync.history.pointer_store import History
from ckptsync.workspace import pruned
from ckptsync.workspace.group import Group
from ckptsync.workspace.same_bytes import Comparer
from ckptsync.workspace.state import State

_SPARES: Final = 32


class _FirstScan(Document):
    newest_ns: int


def signature(save: Save, nodes: Mapping[str, Node]) -> str:
    """The same for as long as the save's files are, across restarts too."""
    files = [(path, nodes[path].target or nodes[path].stamp) for path in save.files if nodes[path].kind != "dir"]
    return hashlib.sha256(json.dumps([save.path, files]).encode()).hexdigest()[:32]


class LocalIndex:
    def __init__(self, history: History, state: State, group: Group, comparer: Comparer) -> None:
        self._history = history
        self._group = group
        self._named_otherwise: dict[str, Entry] = {}
        self._state = state
        self._known: dict[str, Known | None] = {}
        self._scan: Scan | None = None
        self._comparer = comparer
        self._sieve = pruned.Sieve()
        self._parts: tuple[Scan, Callable[[str], bool]] | None = None
        self.kept: frozenset[str] = frozenset()
        """The older checkpoints that the trainer has spared."""
        self.linked: set[str] = set()
        """The checkpoints that a symlink on disk leads into."""

    async def recognise(self, scan: Scan, *, is_first_scan: bool) -> list[str]:
        """Find the stored saves on disk, whatever their times. Gives the files that have new bytes under old mtimes."""
        if (run := self._history.found) is None:
            return []
        await self._load_wanted(run, scan)
        gone = [each for each in run.pruned_names.values() if not scan.nodes.keys().isdisjoint(self._stamps(each.id))]
        saves: list[Entry | Pruned] = [
            *(entry for entry in run.newest_by_name.values() if self._known.get(entry.id)),
            *gone,
        ]
        self._comparer.forget({*self._known, *(each.id for each in gone)}, scan)
        newest = {entry.id for entry in run.newest_by_series.values()}
        rewritten = []
        for save in saves:
            if self._may_be_unchanged(save, is_first_scan):
                members = partial(self._own_members, save)
                rewritten += await self._comparer.check(
                    save.id, scan, members, is_newest=save.id in newest, waits=is_first_scan
                )
            else:
                self._comparer.drop_question(save.id)
            if (known := self._known.get(save.id)) and not self._stamps(save.id).items() <= known.files.items():
                self._known[save.id] = replace(known, files={**known.files, **self._stamps(save.id)})
        return rewritten

    def _stamps(self, save_id: str) -> Mapping[str, Stamp]:
        return self._comparer.stamps(save_id)

    def _may_be_unchanged(self, save: Entry | Pruned, is_first_scan: bool) -> bool:
        if save.abandoned:
            # A rollback has cleared its own directory of these: there, their bytes come from a re-run.
            record = self._state.record() if is_first_scan else None
            return is_first_scan and not (
                record and not record.resuming and record.member in self._history.run.pointer.members
            )
        # One node's part of a reused name may well be the same in two saves, while another's is not.
        return is_first_scan or self._group.share == "whole" or any(map(str.isdigit, paths.name(save.path)))

    async def _own_members(self, save: Entry | Pruned) -> list[Member]:
        return self._group.own(await self._history.manifest(save))

    def _wanted(self, run: Run, scan: Scan) -> dict[str, Entry]:
        wanted = {entry.id: entry for entry in run.newest_by_series.values()}
        before, has_part_of = self._parts or (None, None)
        if has_part_of is None or (scan is not before and scan.changed_since(before) is None):
            has_part_of = has_counterpart_among(scan.nodes if self._group.rank else ())
        self._parts = scan, has_part_of
        wanted |= {
            entry.id: entry
            for entry in run.newest_by_name.values()
            if self._is_on_disk(entry, scan) or has_part_of(entry.path)
        }
        return wanted

    async def _load_wanted(self, run: Run, scan: Scan) -> dict[str, Entry]:
        wanted = self._wanted(run, scan)
        await each((entry for entry in wanted.values() if entry.id not in self._known), self._load)
        return wanted

    async def context(self, scan: Scan) -> Context:
        if (run := self._history.found) is None:
            return Context()
        wanted = await self._load_wanted(run, scan)
        # Some spares stay: a name that is deleted and written again must not make a scan wait for a store that is down.
        for save_id in [save_id for save_id in self._known if save_id not in wanted][:-_SPARES]:
            del self._known[save_id]
        if self._group.rank:
            here = ((self._known.get(entry.id), entry) for entry in run.oldest_first if entry.id in wanted)
            self._named_otherwise = {known.path: entry for known, entry in here if known and known.path != entry.path}
        return Context(
            committed={known.path: known for known in self._loaded(run.newest_by_name.values())},
            series={known.series: known for known in self._loaded(run.newest_by_series.values())},
            pointers=frozenset(ref.path for entry in wanted.values() for ref in entry.pointers),
        )

    def first_found_ns(self, scan: Scan) -> int:
        """Kept across restarts, or a name that was half rewritten before the first commit would pass for a copy."""
        first = self._state.load("first-scan", _FirstScan) if self._history.found else None
        if first is None:
            first = _FirstScan(newest_ns=max((node.mtime_ns for node in scan.nodes.values()), default=0))
            self._state.cache("first-scan", first)
        return first.newest_ns

    def entry_of(self, save: Save, scan: Scan) -> Entry | None:
        """The commit that holds this very save."""
        entry = self._history.found.newest_by_name.get(save.path) if self._history.found else None
        entry = self._named_otherwise.get(save.path, entry)
        if entry is None or save.mends or not self.is_unchanged(entry, scan):
            return None
        return entry

    def sift(self, detected: Detected, scan: Scan, offered: Container[str]) -> tuple[Detected, tuple[Save, ...]]:
        """Takes out what retention has dropped."""
        self._scan = scan
        detected, gone = self._sieve.sift(
            self._history.found, detected, scan, self._stamps, offered if self._group.rank else None, self.kept
        )
        self.linked = pruned.linked_to(detected.saves, detected.pointers)
        return detected, gone

    def is_pruned(self, save: Save, scan: Scan, offered: Container[str]) -> bool:
        return (
            save.path not in self.linked
            and save.path not in self.kept
            and pruned.is_pruned(self._history.found, save, scan, self._stamps, offered if self._group.rank else None)
        )

    def is_sound(self, entry: Entry) -> bool:
        return self._known.get(entry.id) is not None

    def has_path(self, path: str) -> bool:
        return self._scan is None or path in self._scan.nodes

    def is_unchanged(self, entry: Entry, scan: Scan) -> bool:
        known = self._known.get(entry.id)
        return known is not None and all(_is_same(scan.nodes.get(path), stamp) for path, stamp in known.files.items())

    def remember(self, entry: Entry, manifest: Manifest, checked: Mapping[str, Node] | None = None) -> None:
        """`checked` are the files as they were read, if this process stored them."""
        own = self._group.own(manifest)
        self._comparer.remember(entry.id, own, checked)
        stamps = {member.path: member.stamp for member in own if member.kind != "dir"}
        copied = dict(self._stamps(entry.id))
        named = manifest.local_name(self._group.rank) or entry
        known = Known(
            named.path, named.series, entry.step, manifest.layout, entry.role, entry.finished_ns, stamps | copied
        )
        if stamps and self._group.share != "whole":
            known = replace(known, finished_ns=max(stamp.mtime_ns for stamp in stamps.values()))
        self._known[entry.id] = known if stamps else None

    def expect(self, save_id: str, save: Save, nodes: Mapping[str, Node], members: Iterable[Member] = ()) -> None:
        """Spares a node the manifest. Were all nodes to read it, the bytes would grow with their square."""
        self._comparer.remember(save_id, members, nodes)
        stamps = {path: node.stamp for path, node in nodes.items() if node.kind != "dir"}
        self._known[save_id] = Known(
            save.path, save.series, save.step, save.layout, save.role, save.finished_ns, stamps
        )

    def newest(self) -> list[Known]:
        """The newest commit of each series."""
        return self._loaded(self._history.run.newest_by_series.values())

    def has_files_in(self, series: str) -> bool:
        """Whether this node has a part in the newest save of the series."""
        head = self._history.run.newest_by_series.get(series)
        return head is not None and self._known.get(head.id) is not None

    def forget(self, entry: Entry) -> None:
        """Its manifest is lost. Its files here then count as a new save, which mends the damage."""
        self._known[entry.id] = None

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
            self.remember(entry, await self._history.manifest(entry))
        except Damaged as error:
            if await self._history.still_lists(entry):
                log.error("a stored checkpoint is damaged", checkpoint=entry.path, cause=str(error))
            self.forget(entry)


def _is_same(node: Node | None, stamp: Stamp) -> bool:
    return node is not None and (node.kind == "symlink" or node.stamp == stamp)
