"""Tells a new save from a stored one by its bytes, wherever its files' times leave that in doubt.

A `touch` or a copy gives the same bytes new mtimes. A trainer can give new bytes the old size and mtime.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Final, NoReturn

from pydantic import Field

from ckptsync.disk.files import Disk
from ckptsync.disk.own_links import OwnLinks
from ckptsync.disk.scan import Node, Scan, Stamp
from ckptsync.errors import Damaged
from ckptsync.format.blocks import Block
from ckptsync.format.documents import Document
from ckptsync.format.manifest import Member
from ckptsync.transfer import jobs
from ckptsync.transfer.jobs import Source, SourceChanged
from ckptsync.transfer.mover import Mover
from ckptsync.transfer.runtime import Runtime
from ckptsync.workspace.state import State

_SAMPLED_BYTES: Final = 32 << 20
_SAMPLED_BLOCKS: Final = 32

Members = Callable[[], Awaitable[Iterable[Member]]]


class _Copies(Document):
    """By id, the size, mtime and ctime that each file of a stored save had here when it was last known to be it."""

    stamps: dict[str, dict[str, tuple[int, int]]] = Field(default_factory=dict)
    ctimes: dict[str, dict[str, int]] = Field(default_factory=dict)


class _Hashes(Document):
    """This node's part of a manifest. Retention deletes the manifest, while the files may stay on disk."""

    files: tuple[Member, ...]


@dataclass
class _Question:
    """Whether these files, as they are now, have the stored bytes."""

    nodes: dict[str, Node]
    members: Sequence[Member] = ()
    is_answered: bool = False
    differing: str | None = None


@dataclass
class _Copy:
    stamps: dict[str, Stamp]
    ctimes: dict[str, int] = field(default_factory=dict)
    question: _Question | None = None
    keeps_mtimes: bool = False
    """It is being written again under its old mtimes."""

    @property
    def assumed(self) -> dict[str, Stamp]:
        """A save counts as the stored one until a byte is found to differ."""
        if self.question is None or self.question.differing:
            return self.stamps
        return self.stamps | {path: node.stamp for path, node in self.question.nodes.items()}


class Comparer:
    def __init__(self, runtime: Runtime, root: str, state: State, mover: Mover, settle: float) -> None:
        self._runtime = runtime
        self._root = root
        self._state = state
        self._mover = mover
        self._settle = settle
        self.own_links = OwnLinks(runtime.disk, root)
        kept = state.load("copies", _Copies) or _Copies()
        self._copies = {
            save_id: _Copy({path: Stamp(*stamp) for path, stamp in stamps.items()}, dict(kept.ctimes.get(save_id, {})))
            for save_id, stamps in kept.stamps.items()
        }
        self._written = kept
        self._unwritten: dict[str, tuple[Member, ...]] = {}
        self._asked = asyncio.Event()

    @property
    def is_comparing(self) -> bool:
        return bool(self._open_questions())

    def stamps(self, save_id: str) -> Mapping[str, Stamp]:
        return self._copies[save_id].assumed if save_id in self._copies else {}

    def remember(self, save_id: str, members: Iterable[Member], checked: Mapping[str, Node] | None = None) -> None:
        """`checked` are the files as they were read, if this process stored them."""
        files = tuple(member for member in members if member.kind == "file")
        if files and (checked or save_id not in self._copies):
            ctimes = {member.path: checked[member.path].ctime_ns for member in files} if checked else {}
            self._copies[save_id] = _Copy({member.path: member.stamp for member in files}, ctimes)
            self._unwritten[save_id] = files

    def doubt(self) -> None:
        """Have the files read again that no ctime vouches for."""
        for copy in self._copies.values():
            copy.ctimes = {path: ctime_ns for path, ctime_ns in copy.ctimes.items() if ctime_ns}

    def drop_question(self, save_id: str) -> None:
        if save_id in self._copies:
            self._copies[save_id].question = None

    async def check(self, save_id: str, scan: Scan, members: Members, *, is_newest: bool, waits: bool) -> list[str]:
        """Gives the files that have new bytes under old mtimes. Unless it `waits`, `keep_comparing` reads the bulk."""
        if (copy := self._copies.get(save_id)) is None:
            return []
        here = {path: scan.nodes[path] for path in copy.stamps if path in scan.nodes}
        same = {path: node for path, node in here.items() if node.stamp == copy.stamps[path]}
        rewritten = [path for path, node in same.items() if self._has_moved(copy, path, node)]
        if copy.keeps_mtimes:
            return rewritten
        if any((node.kind, node.size) != ("file", copy.stamps[path].size) for path, node in here.items()):
            copy.question = None
            return []
        if unvouched := {path: node for path, node in same.items() if path not in copy.ctimes}:
            if is_newest and (path := await self._sample(await self._members(save_id, members, unvouched), unvouched)):
                # An ordinary rewrite since the scan must not pass for one that keeps its mtimes: the next will show it.
                now = await self._runtime.offload(partial(self._runtime.disk.node, f"{self._root}/{path}"))
                if now is None or now.stamp != unvouched[path].stamp_on_disk:
                    return []
                copy.keeps_mtimes, copy.question = True, None
                return list(unvouched)
            copy.ctimes |= {path: node.ctime_ns for path, node in unvouched.items()}
        nodes = {path: node for path, node in here.items() if path not in same or path in rewritten}
        if not nodes:
            copy.question = None
            return []
        if copy.question is None or _states(copy.question.nodes) != _states(nodes):
            copy.question = await self._ask(save_id, members, nodes)
        question = copy.question
        if waits and not question.is_answered:
            await self._answer(question)
        if question.differing in rewritten:
            copy.keeps_mtimes, copy.question = True, None
            return rewritten
        # A new save may begin with a file that is the same as before, and must then not pass for half written.
        is_quiet = scan.at >= max(node.changed_at for node in nodes.values()) + self._settle
        if question.is_answered and not question.differing and (is_quiet or len(nodes) == len(copy.stamps)):
            copy.stamps, copy.question = copy.assumed, None
            copy.ctimes |= {path: node.ctime_ns for path, node in nodes.items()}
        return []

    async def keep_comparing(self, on_answer: Callable[[], None]) -> NoReturn:
        """Beside the scans, since a run directory can take an hour to read, and a new save must not wait for that."""
        while True:
            await self._asked.wait()
            self._asked.clear()
            while questions := self._open_questions():
                await self._answer(questions[-1])
                on_answer()

    def forget(self, keep: Collection[str], scan: Scan) -> None:
        self._copies = {save_id: copy for save_id, copy in self._copies.items() if save_id in keep}
        self._unwritten = {save_id: files for save_id, files in self._unwritten.items() if save_id in keep}
        self.own_links.forget(scan.nodes)

    def write(self) -> None:
        """It is only a cache: without it, files are read again."""
        unwritten, self._unwritten = self._unwritten, {}
        for save_id, files in unwritten.items():
            self._state.cache(f"hashes/{save_id}", _Hashes(files=files))
        copies = _Copies.model_construct(
            stamps={save_id: dict(copy.stamps) for save_id, copy in self._copies.items()},
            ctimes={
                save_id: {path: ns for path, ns in copy.ctimes.items() if ns and self.own_links.follow(path, ns) == ns}
                for save_id, copy in self._copies.items()
            },
        )
        if copies != self._written:
            self._state.cache("copies", copies)
            for save_id in sorted(self._written.stamps.keys() - copies.stamps.keys()):
                with suppress(OSError):
                    self._state.disk.remove(f"{self._state.own}/hashes/{save_id}.json")
            self._written = copies

    def _open_questions(self) -> list[_Question]:
        return [copy.question for copy in self._copies.values() if copy.question and not copy.question.is_answered]

    def _has_moved(self, copy: _Copy, path: str, node: Node) -> bool:
        if not node.ctime_ns or copy.ctimes.get(path) in (None, 0, node.ctime_ns) or self.own_links.is_moving(path):
            return False
        expected = self.own_links.follow(path, copy.ctimes[path])
        # The scan may be older than our last link.
        if expected not in (node.ctime_ns, self.own_links.ctime(path)):
            return True
        if expected != copy.ctimes[path]:
            del copy.ctimes[path]  # A write in the very moment of our link would hide behind it, so it is sampled.
        return False

    async def files(self, save_id: str) -> tuple[Member, ...]:
        """This node's files of a stored save that is on disk; none if they are not known."""
        if save_id in self._unwritten:
            return self._unwritten[save_id]
        kept = await self._runtime.offload(partial(self._state.load, f"hashes/{save_id}", _Hashes))
        return kept.files if kept else ()

    async def _members(self, save_id: str, members: Members, paths: Collection[str]) -> list[Member]:
        """Smallest first."""
        files: Iterable[Member] = await self.files(save_id)
        with suppress(Damaged):
            files = files or await members()
        return sorted((member for member in files if member.path in paths), key=lambda member: member.size)

    async def _ask(self, save_id: str, members: Members, nodes: dict[str, Node]) -> _Question:
        question = _Question(nodes, await self._members(save_id, members, nodes))
        unknown = sorted(nodes.keys() - {member.path for member in question.members})
        question.differing = unknown[0] if unknown else await self._sample(question.members, nodes)
        blocks = sum(len(member.hashes) for member in question.members)
        question.is_answered = bool(question.differing) or len(_sampled(question.members)) == blocks
        self._asked.set()
        return question

    async def _sample(self, members: Sequence[Member], nodes: Mapping[str, Node]) -> str | None:
        """A file that differs. Not by the workers, where it would queue behind an upload and hold the next pin up."""

        def first_differing() -> str | None:
            for member, block in _sampled(members):
                if _hash(self._runtime.disk, self._source(member, nodes), block) != member.hashes[block.number - 1]:
                    return member.path
            return None

        return await self._runtime.offload(first_differing) if members else None

    async def _answer(self, question: _Question) -> None:
        for member in question.members:
            if not await self._mover.matches(self._source(member, question.nodes), member.block_size, member.hashes):
                question.differing = member.path
                break
        question.is_answered = True

    def _source(self, member: Member, nodes: Mapping[str, Node]) -> Source:
        return Source(f"{self._root}/{member.path}", nodes[member.path].stamp_on_disk, algorithm=member.algorithm)


def _states(nodes: Mapping[str, Node]) -> dict[str, tuple[Stamp, int]]:
    return {path: (node.stamp, node.ctime_ns) for path, node in nodes.items()}


def _sampled(smallest_first: Sequence[Member]) -> list[tuple[Member, Block]]:
    """Where a new save most likely differs: small state files, and the ends of large ones, which hold checksums."""
    picked: list[tuple[Member, Block]] = []
    size = 0
    for member in smallest_first[:_SAMPLED_BLOCKS]:
        blocks = member.blocks
        for block in dict.fromkeys((blocks[-1], blocks[0], blocks[len(blocks) // 2])):
            if picked and size + block.length > _SAMPLED_BYTES:
                return picked
            picked.append((member, block))
            size += block.length
    return picked


def _hash(disk: Disk, source: Source, block: Block) -> str | None:
    with suppress(SourceChanged, OSError):
        return jobs.hash_of(source, block, disk)
    return None
