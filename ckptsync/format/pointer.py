"""The pointer, the one object that decides. A checkpoint is committed exactly when the pointer lists it."""

from typing import Annotated, Final, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from ckptsync.base import paths
from ckptsync.detect.model import Role, TrainerPointer
from ckptsync.detect.numbers import epoch_in, series_now, unexplained_numbers
from ckptsync.format.documents import (
    Amendable,
    CheckpointPath,
    Count,
    Document,
    Id,
    Mode,
    Nanoseconds,
    RelativePath,
    Seconds,
    Sha256,
)
from ckptsync.format.health import Health, HealthState, Mark

Order = tuple[int, int]
"""A save's place in the run: its epoch, then when it finished, in nanoseconds, as far as that can be trusted."""

Reach = tuple[int, int]
"""How far training had got: its own epoch, where a name gives one, and the step."""

Outcome = Literal["done", "skipped", "failed"]
"""What an evaluator made of a checkpoint. One that `failed` is not delivered again, and is not acknowledged either."""

MOST_ROLES: Final = 128
TAG_PATTERN: Final = r"^[A-Za-z](?:[A-Za-z0-9._-]{0,62}[A-Za-z0-9_-])?$"


def reach_of(path: str, step: int | None) -> Reach | None:
    """Some trainers count their steps from 0 in each epoch. None for `ckpt_9_200`, where either may be the step."""
    name = paths.name(path)
    if step is None or (len(numbers := unexplained_numbers(name)) > 1 and step in numbers):
        return None
    return epoch_in(name) or 0, step


class PointerRef(Amendable):
    """Names a `StoredTrainerPointer`."""

    path: RelativePath
    mtime_ns: Nanoseconds
    sha256: Sha256


class StoredTrainerPointer(Document):
    """A trainer's own pointer, as it was when it named one checkpoint; or a state file, as it was after one save."""

    path: RelativePath
    kind: Literal["file", "symlink"]
    text: str
    mode: Mode
    mtime_ns: Nanoseconds
    names: Annotated[tuple[CheckpointPath, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _stays_inside(self) -> Self:
        if self.kind == "symlink" and not paths.link_stays_inside(self.path, self.text):
            raise ValueError(f"the link {self.path!r} leaves the run directory")
        return self

    @classmethod
    def of(cls, found: TrainerPointer) -> Self:
        return cls(
            path=found.path,
            kind=found.kind,
            text=found.text,
            mode=found.mode,
            mtime_ns=found.mtime_ns,
            names=found.names,
        )


class Point(Amendable):
    """A restore point: what belongs with one checkpoint, as it all stood when the trainer had finished that save."""

    parts: tuple[Id, ...] = ()
    """The other checkpoints of the save."""
    files: tuple[PointerRef, ...] = ()
    """The small files that change with the saves."""
    kept: tuple[CheckpointPath, ...] = ()
    """Older checkpoints that the trainer had kept on purpose."""
    gone: tuple[str, ...] = ()
    """Series of which it had deleted every checkpoint."""

    def amended_by(self, seen: "Point") -> "Point":
        """For a process that came later, and may see less."""
        files = {ref.path: ref for ref in (*self.files, *seen.files)}
        parts, kept = (tuple(dict.fromkeys(both)) for both in (self.parts + seen.parts, self.kept + seen.kept))
        return self.but(parts=parts, kept=kept, files=tuple(files.values()))


class Habit(Amendable):
    """What one save was made of. A role is a path with a `*` for each number."""

    began_ns: Nanoseconds
    roles: Annotated[tuple[str, ...], Field(max_length=MOST_ROLES)]
    """In the order in which they were written."""
    files: tuple[str, ...] = ()
    """Those that are small files."""
    empty: tuple[str, ...] = ()
    """Those of them that hold nothing. Any other is not whole while it is empty."""
    sure: tuple[str, ...] = ()
    """Those that carry the save's step, or are plainly training state."""
    optional: tuple[str, ...] = ()
    """Those that are never waited for."""
    pause: Annotated[float, Field(ge=0)] = 0.0
    """The longest between two of them, in seconds."""


class Entry(Amendable):
    """One committed checkpoint."""

    id: Id
    path: CheckpointPath
    step: Count | None
    series: str
    role: Role
    order: Order
    size: Count
    finished_ns: Nanoseconds
    committed_at: Seconds
    manifest: str
    manifest_sha256: Sha256
    pointers: tuple[PointerRef, ...] = ()
    needs: tuple[CheckpointPath, ...] = ()
    links: tuple[CheckpointPath, ...] | None = None
    """The checkpoints that its symlinks lead into. In format 1 only the manifest says."""
    behind: Id | None = None
    """A checkpoint of a higher step that the run already had when this one was saved."""
    metrics: dict[str, float] = Field(default_factory=dict)
    """The trainer's, and then those that evaluators gave."""
    acks: dict[str, Outcome] = Field(default_factory=dict)
    abandoned: bool = False
    """Left behind by a rollback. It comes back only by name."""
    successor: Order | None = None
    """Where its series went on, if retention has removed that save. A rollback to this one cuts there."""
    point: Point | None = None
    """Of a save's checkpoints, on the one that a trainer is given. Format 1 has none."""
    lead: Id | None = None
    """On each of the others: which that is."""
    held: bool = False
    """It is stored, but the rest of its save is not, or was never written. No resume chooses it."""
    cut_short: bool = False
    """It is held because the trainer died just after it."""
    continues: str | None = None
    """The series that it carries on, in the folder of an earlier launch."""
    health: Health | None = None
    """None if it was not scanned."""
    marked: Mark | None = None
    """A person's word, which overrules `health`."""
    tags: tuple[Annotated[str, Field(pattern=TAG_PATTERN)], ...] = ()
    """While it has one, nothing removes it, nor the rest of its save."""

    @field_validator("series")
    @classmethod
    def _series_now(cls, series: str, found: ValidationInfo) -> str:
        """Format 1 took every number in a name for progress, and so three folds for one series."""
        return series_now(found.data.get("path", ""), series)

    @property
    def health_state(self) -> HealthState:
        if self.marked:
            return "healthy" if self.marked == "good" else "unhealthy"
        return self.health.state if self.health else "unchecked"

    @property
    def health_reason(self) -> str:
        if self.marked:
            return f"it was marked {self.marked}"
        return self.health.why if self.health else "it was not scanned"

    @property
    def reach(self) -> Reach | None:
        return reach_of(self.path, self.step)

    @property
    def rank(self) -> tuple[Order, int]:
        """Saves that finished in one tick of a coarse clock are told apart by their steps."""
        return self.order, self.step or 0


class Pruned(Amendable):
    """What is remembered of a checkpoint that retention has dropped."""

    id: Id
    path: CheckpointPath
    step: Count | None
    finished_ns: Nanoseconds
    manifest_sha256: Sha256
    acks: dict[str, Outcome] = Field(default_factory=dict)
    abandoned: bool = False
    swept: bool = False
    """Its objects are gone. Until then anyone may delete them, so a crash during a prune leaves none for good."""

    @classmethod
    def of(cls, entry: Entry) -> Self:
        return cls(**entry.model_dump(include=set(cls.model_fields)))


class Timing(Amendable):
    """Durations in seconds, summed up."""

    count: Count = 0
    total: Annotated[float, Field(ge=0)] = 0.0
    minimum: Annotated[float, Field(ge=0)] | None = None
    maximum: Annotated[float, Field(ge=0)] | None = None

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None

    def plus(self, seconds: float) -> "Timing":
        seconds = max(0.0, seconds)  # The clock may have been set back.
        return self.but(
            count=self.count + 1,
            total=self.total + seconds,
            minimum=seconds if self.minimum is None else min(self.minimum, seconds),
            maximum=max(self.maximum or 0.0, seconds),
        )


class PageRef(Amendable):
    id: Id
    sha256: Sha256


class Page(Document, Amendable):
    """An older part of the history. It never changes."""

    size_limit = 256 << 20  # Format 1 put no limit on a checkpoint's metrics.

    history: tuple[Entry, ...]


class Pointer(Document, Amendable):
    size_limit = Page.size_limit

    run: Id
    """Tells this run from one that had the same destination before it was emptied."""
    seq: Count = 0
    """Raised by every update, so that no body comes twice: on S3 a resent update would match it again."""
    swap: Id = "0"
    """Drawn by whoever made the last update, who may not have heard the reply."""
    epoch: Count
    base: Id | None = None
    nonce: Id
    members: Annotated[tuple[Id, ...], Field(min_length=1)]
    """By rank."""
    sharing: tuple[Count, ...] = ()
    """The ranks whose run directory is node 0's own, on a shared filesystem."""
    retired: dict[str, Count | None] = Field(default_factory=dict)
    """By series, the highest number in a name whose objects were ever deleted; null stands for all its names."""
    pruned: tuple[Pruned, ...] = ()
    """The last few, and all that are still on the trainer's disk, whence they must not be sent again."""
    wait_for: tuple[str, ...] = ()
    """The evaluators that the writer keeps checkpoints for. `prune` keeps them too."""
    ended_in: Count | None = None
    """The epoch in which training ended. In any later one it has not."""
    knock: Seconds | None = None
    """The time of the last idle heartbeat that somebody asked to have followed by quick ones."""
    commits: Timing = Timing()
    restores: Timing = Timing()
    restored_in: Count | None = None
    """The last epoch whose restore is counted."""
    habits: Annotated[tuple[Habit, ...], Field(max_length=64)] = ()
    """The last saves, so that the next writer knows what to wait for."""
    copy_of: Id | None = None
    """The run that `cp` copied here, until a trainer's writer opens this one."""
    busy_with: Literal["cp", "rm"] | None = None
    """It lists nothing because that command has not finished, which no writer may take for a first start."""
    checkpoint: Entry | None = None
    history: tuple[Entry, ...] = ()
    pages: Annotated[tuple[PageRef, ...], Field(max_length=10_000)] = ()
