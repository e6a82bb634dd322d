"""Scans a stored checkpoint. Each file is fetched to a temporary directory, verified, scanned and deleted."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory

from ckptsync.base.progress import Transfer
from ckptsync.base.tasks import each
from ckptsync.format.manifest import Member
from ckptsync.format.pointer import Entry
from ckptsync.health import findings, formats
from ckptsync.health.tensors import Contents
from ckptsync.history.repository import Repository
from ckptsync.stores.base import MIN_PART_SIZE
from ckptsync.transfer.examination import Examination
from ckptsync.transfer.jobs import Source


@dataclass(frozen=True)
class TensorInfo:
    """A tensor of a checkpoint, or one of the trainer's own numbers, such as its loss."""

    file: str
    """Within the checkpoint."""
    name: str
    shape: tuple[int, ...]
    dtype: str
    max_abs: float | None
    """The largest finite magnitude. None if it has no finite value, or is not of a floating-point type."""
    nan: int
    inf: int
    node: int = 0

    @property
    def non_finite(self) -> int:
        return self.nan + self.inf


@dataclass(frozen=True)
class Inspection:
    """What `Checkpoint.inspect` found."""

    tensors: tuple[TensorInfo, ...]
    """File by file, and in each in the order in which they were saved."""
    unread: Mapping[str, str]
    """By file, why it could not be scanned."""

    def compare(self, before: "Inspection") -> "list[TensorChange]":
        """Each floating-point tensor beside its earlier self.

        Those that have become non-finite come first, in the order in which they were saved; then the rest, by growth.
        """
        earlier = dict(_identified(before))
        changes = (TensorChange(earlier.get(key), tensor) for key, tensor in _identified(self))
        return sorted(changes, key=lambda change: (0, 0.0) if change.blew_up else (1, -(change.growth or 0.0)))


@dataclass(frozen=True)
class TensorChange:
    """One tensor in two checkpoints."""

    before: TensorInfo | None
    """None if it is new."""
    after: TensorInfo

    @property
    def blew_up(self) -> bool:
        """It has more values that are not finite than it had."""
        return self.before is not None and self.after.non_finite > self.before.non_finite

    @property
    def growth(self) -> float | None:
        """By what factor its largest magnitude has changed. None if that was 0, or either has no finite value."""
        if self.before is None or not self.before.max_abs or self.after.max_abs is None:
            return None
        return min(self.after.max_abs / self.before.max_abs, 1e308)


def _identified(inspection: Inspection) -> Iterator[tuple[tuple[str, str, int], TensorInfo]]:
    """A sharded tensor has one name in several files, so the first goes with the first."""
    counters: dict[tuple[str, str], Iterator[int]] = {}
    for tensor in inspection.tensors:
        if tensor.max_abs is not None or tensor.non_finite:
            key = findings.kind_of_file(tensor.file), tensor.name
            yield (*key, next(counters.setdefault(key, itertools.count()))), tensor


async def inspect(repo: Repository, entry: Entry, only: Callable[[str], bool] | None = None) -> Inspection:
    def is_wanted(member: Member) -> bool:
        is_chosen = only is None or only(member.path) or only(findings.within(entry.path, member.path))
        return member.kind == "file" and (is_chosen or formats.describes_others(member.path))

    # Where several nodes have the same bytes under one name, the lowest stands for all.
    members = sorted(filter(is_wanted, (await repo.history.manifest(entry)).files), key=lambda member: -member.node)
    members = list({(member.path, member.hashes): member for member in members}.values())
    # An index on node 0 describes the other nodes' files too.
    lead = Examination(repo.runtime, repo.mover, entry.path)
    nodes: dict[int, Mapping[str, Contents]] = {}
    numbers = itertools.count()

    async def scan(examination: Examination, member: Member) -> None:
        path = f"{directory}/{next(numbers)}"
        await repo.mover.fetch(member.places(entry.id), member.blocks, member.hashes, path)
        found = repo.runtime.disk.node(path)
        assert found is not None
        await examination.read_indexes({member.path: Source(path, found.stamp)})
        await examination.finish(member.path, await examination.begin(member.path, Source(path, found.stamp)))
        await repo.runtime.offload(lambda: repo.runtime.disk.remove(path))

    with TemporaryDirectory(prefix="ckptsync-inspect-") as directory, _shown(repo, entry, members):
        for node in sorted({member.node for member in members}):
            own = lead.for_another_node() if nodes else lead
            for member in (member for member in members if member.node == node and formats.is_index(member.path)):
                await scan(own, member)
            rest = [m for m in members if m.node == node and own.wants(m.path) and not formats.is_index(m.path)]
            await each([m for m in rest if m.size <= MIN_PART_SIZE], partial(scan, own))
            await each([m for m in rest if m.size > MIN_PART_SIZE], partial(scan, own), 1)
            nodes[node] = own.files
    return _listed(nodes)


@contextmanager
def _shown(repo: Repository, entry: Entry, members: list[Member]) -> Iterator[None]:
    repo.progress.transfer = Transfer("reading", entry.path, sum(member.size for member in members))
    try:
        yield
    finally:
        repo.progress.transfer = None


def _listed(nodes: Mapping[int, Mapping[str, Contents]]) -> Inspection:
    names = {key: name for files in nodes.values() for key, name in findings.item_names(files).items()}
    tensors = []
    for node, files in nodes.items():
        for file, contents in files.items():
            for tensor in (*contents.tensors, *contents.numbers):
                nan, inf, largest = tensor.tally or (0, 0, 0.0)
                max_abs = largest if tensor.tally and nan + inf < tensor.values else None
                name = findings.full_name(names, file, tensor.item, tensor.name)
                tensors.append(TensorInfo(file, name, tensor.shape, tensor.dtype, max_abs, nan, inf, node))
    unread = {file: each.unread for files in nodes.values() for file, each in files.items() if each.unread}
    return Inspection(tuple(tensors), unread)
