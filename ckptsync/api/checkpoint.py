"""One committed checkpoint."""

import io
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import BinaryIO, Final, Self, SupportsFloat, TypeVar

from ckptsync.api.arguments import Place, metrics_of, several
from ckptsync.api.engine import Engine, Work
from ckptsync.api.remote_file import BufferedRemoteFile
from ckptsync.base.log import log
from ckptsync.base.tasks import each
from ckptsync.daemon.reader import Reader
from ckptsync.detect.model import Role
from ckptsync.disk.excludes import compile_patterns
from ckptsync.errors import Damaged, NoCheckpoint, UsageError
from ckptsync.format.blocks import Block
from ckptsync.format.health import HealthState
from ckptsync.format.manifest import Member
from ckptsync.format.pointer import Entry, Outcome
from ckptsync.history import evaluators
from ckptsync.restore import remote_read
from ckptsync.restore.inspection import Inspection, inspect
from ckptsync.workspace.state import run_directory

T = TypeVar("T")

_MOST_LINKS: Final = 40


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint, as it was listed. Its methods raise `NoCheckpoint` once retention has removed it."""

    id: str = field(repr=False)
    """Tells two saves under one name apart."""
    path: str
    """Its directory or its file, relative to the run directory."""
    step: int | None
    size: int
    metrics: Mapping[str, float] = field(compare=False)
    """The trainer's, and those that evaluators gave."""
    committed_at: datetime = field(repr=False)
    series: str = field(repr=False)
    """Its path with a `*` for each number."""
    role: Role = field(repr=False)
    """`resume` for the trainer's own saves, `export` for a best or final model, `archive` for a stripped old one."""
    acks: Mapping[str, Outcome] = field(repr=False, compare=False)
    """By consumer: `done`, `skipped` or `failed`."""
    abandoned: bool = field(repr=False, compare=False)
    """A rollback has left it behind."""
    health: HealthState = field(repr=False, compare=False)
    """`healthy`, `unhealthy` or `unchecked`."""
    health_reason: str = field(repr=False, compare=False)
    """Why, unless a scan found it healthy."""
    tags: tuple[str, ...] = field(repr=False, compare=False)
    """While it has one, nothing removes it."""
    _entry: Entry = field(repr=False, compare=False)
    _is_replaced: bool = field(repr=False, compare=False)
    _engine: Engine = field(repr=False, compare=False)
    _consumer: str | None = field(repr=False, compare=False)

    @classmethod
    def _of(cls, entry: Entry, engine: Engine, consumer: str | None = None) -> Self:
        newest_by_name = engine.last_read.newest_by_name if engine.last_read else {}
        return cls(
            id=entry.id,
            path=entry.path,
            step=entry.step,
            size=entry.size,
            metrics=dict(entry.metrics),
            committed_at=datetime.fromtimestamp(entry.committed_at, UTC),
            series=entry.series,
            role=entry.role,
            acks=dict(entry.acks),
            abandoned=entry.abandoned,
            health=entry.health_state,
            health_reason=entry.health_reason,
            tags=entry.tags,
            _entry=entry,
            _is_replaced=newest_by_name.get(entry.path, entry).id != entry.id,
            _engine=engine,
            _consumer=consumer,
        )

    def files(self) -> dict[str, int]:
        """The size of each file, by its name within the checkpoint's directory."""
        members = self._members()
        return {self._name(path, members): member.size for path, member in members.items() if member.kind == "file"}

    def download(self, directory: Place, only: str | Iterable[str] = ()) -> Path:
        """Fetch and verify its files, or those that match the gitignore patterns `only`. Gives `directory / path`.

        What is there already is not fetched again. What is in the way is moved aside, never overwritten.
        """
        place = run_directory(directory)
        self._read(lambda source: source.fetch(place, self._entry, several("only", only)))
        return place / self.path

    def download_folder(self, directory: Place, only: str | Iterable[str] = ()) -> Path:
        """`download`, but it gives the folder that holds the files, as `from_pretrained` wants.

        That differs for a checkpoint that is known by one file, such as the Trainer's final `model.safetensors`.
        """
        self.download(directory, only)
        return run_directory(directory) / self._directory(self._members())

    def open(self, name: str | None = None) -> BinaryIO:
        """One of `files()`, seekable, with every byte verified. Only the 8 MiB blocks that are read are fetched.

        A checkpoint that is a file needs no `name`.
        """
        return self._open(self._member(name))

    def _open(self, member: Member) -> io.BufferedReader:
        def fetch(blocks: Sequence[Block]) -> list[bytes]:
            return self._read(
                lambda source: each(blocks, partial(remote_read.read_block, source.history.client, self.id, member))
            )

        return BufferedRemoteFile(member, fetch)

    def inspect(self, only: str | Iterable[str] = ()) -> Inspection:
        """Read its tensors back, from every file or those that match the gitignore patterns `only`, and list them.

        The files pass through the temporary directory, the large ones one at a time.
        """
        patterns = several("only", only)
        wanted = compile_patterns("--only", patterns) if patterns else None
        return self._read(lambda source: inspect(source, self._entry, wanted))

    def url(self, timeout: float = 60.0) -> str:
        """Where tools that read buckets find it whole. Just after its commit, this waits for its marker to appear."""
        return self._engine.location.url(
            self._read(lambda source: remote_read.locate(source.history, self._entry, timeout))
        )

    def ack(self, metrics: Mapping[str, SupportsFloat] | None = None, *, consumer: str | None = None) -> None:
        """Mark it done for a consumer, by default the one given to `follow`. `metrics` are added to its own."""
        self._settle("done", metrics_of(metrics, self._engine.log), consumer)

    def fail(self, *, consumer: str | None = None) -> None:
        """Have `follow` pass over it from now on. Retention keeps it for that consumer until an `ack`."""
        self._settle("failed", {}, consumer)

    def _settle(self, outcome: Outcome, metrics: Mapping[str, float], consumer: str | None = None) -> None:
        if (name := self._consumer if consumer is None else consumer) is None:
            raise UsageError("say for which consumer: give `consumer` here, or to `follow`")
        evaluators.check_consumer(name)

        async def settle(source: Reader) -> None:
            await evaluators.acknowledge(source.history, [self.id], name, outcome, metrics)
            save = source.history.run.by_id.get(self.id) or source.history.run.pruned.get(self.id)
            if save is None or name not in save.acks:
                log.warning(evaluators.PRUNED_FIRST, checkpoint=self.path)

        self._engine.amend(settle)

    def _read(self, work: Work[T]) -> T:
        async def unless_pruned(source: Reader) -> T:
            try:
                return await work(source)
            except Damaged as error:
                if await source.history.still_lists(self._entry):
                    raise Damaged(f"the checkpoint {self.path!r} is damaged: {error}") from error
                raise NoCheckpoint(f"retention has removed {self.path!r}; --wait-for keeps it for a consumer") from None

        return self._engine.run(unless_pruned)

    def _members(self) -> dict[str, Member]:
        return {
            member.path: member for member in self._read(lambda source: source.history.manifest(self._entry)).view()
        }

    def _directory(self, members: Mapping[str, Member]) -> str:
        is_directory = self.path not in members or members[self.path].kind == "dir"
        return self.path if is_directory else posixpath.dirname(self.path)

    def _name(self, path: str, members: Mapping[str, Member]) -> str:
        return path.removeprefix(f"{self._directory(members)}/")

    def _member(self, name: str | None) -> Member:
        members = self._members()
        path = self.path if name is None else posixpath.normpath(posixpath.join(self._directory(members), name))
        for _ in range(_MOST_LINKS):
            if (member := members.get(path)) is None or member.target is None:
                break
            path = posixpath.normpath(posixpath.join(posixpath.dirname(path), member.target))
        if member is None or member.kind != "file":
            names = list(self.files())
            some = ", ".join(map(repr, names[:10])) + (" and more" if names[10:] else "")
            wrong = "is a directory" if name is None else f"has no file {name!r}"
            raise UsageError(f"the checkpoint {self.path!r} {wrong}; name one of {some}")
        return member
