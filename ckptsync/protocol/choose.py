"""Which checkpoint was asked for, and which others must come back with it."""

from dataclasses import dataclass

from ckptsync.errors import NoCheckpoint
from ckptsync.protocol.pointer import Entry, StoredTrainerPointer
from ckptsync.protocol.run import Run
from ckptsync.protocol.trainer_pointers import TrainerPointers
from ckptsync.stores.remote import Remote
from ckptsync.stores.spec import Location


@dataclass(frozen=True)
class Ask:
    """With neither field, the latest."""

    step: int | None = None
    checkpoint: str | None = None
    """An id or a path."""

    def __bool__(self) -> bool:
        return self.step is not None or self.checkpoint is not None


def find(run: Run | None, ask: Ask, where: Location) -> Entry:
    if run is None or run.latest is None:
        raise NoCheckpoint(f"{where} has no checkpoint yet")
    if not ask:
        return run.latest
    name = None if ask.checkpoint is None else ask.checkpoint.removeprefix("./").rstrip("/") or "."
    matches = [
        entry
        for entry in run.entries
        if (ask.step is None or entry.step == ask.step) and (name is None or name in (entry.id, entry.path))
    ]
    if not matches:
        wanted = f"at step {ask.step}" if name is None else repr(name)
        raise NoCheckpoint(f"{where} has no checkpoint {wanted}; `ckptsync ls` lists those that it has")
    return max(matches, key=lambda entry: (not entry.abandoned, entry.role == "resume", entry.rank))


def before(run: Run, entry: Entry) -> list[Entry]:
    """What a trainer could resume from in its place, newest first."""
    return [other for other in reversed(run.live) if other.rank < entry.rank and other.role in ("resume", entry.role)]


@dataclass(frozen=True)
class Company:
    entries: list[Entry]
    pointers: list[StoredTrainerPointer]


async def company_of(remote: Remote, run: Run) -> Company:
    """`latest` first; then the newest of each other series, and whatever their state or a trainer pointer names."""
    live = {entry.path: entry for entry in run.live}
    pointers = await TrainerPointers(remote).choose(run.live, live)
    wanted = {entry.path: entry for entry in (run.latest, *reversed(run.heads.values())) if entry}
    if run.latest:
        wanted[run.latest.path] = run.latest
    named = [path for entry in wanted.values() for path in entry.needs]
    for path in (*named, *(name for pointer in pointers for name in pointer.names)):
        if path in live:
            wanted.setdefault(path, live[path])
    return Company(list(wanted.values()), pointers)
