"""Which checkpoint was asked for, and which others must come back with it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from ckptsync.base.log import log
from ckptsync.base.paths import shown
from ckptsync.detect.links import linked
from ckptsync.errors import Damaged, NoCheckpoint, UsageError
from ckptsync.format import keys
from ckptsync.format.manifest import Manifest
from ckptsync.format.pointer import Entry, Pruned, StoredTrainerPointer
from ckptsync.format.run import Run
from ckptsync.history.trainer_pointers import TrainerPointers
from ckptsync.settings import values
from ckptsync.stores.spec import Location
from ckptsync.transfer.client import StoreClient


@dataclass(frozen=True)
class Ask:
    """With no field, the latest."""

    step: int | None = None
    checkpoint: str | None = None
    """An id or a path."""
    best: values.Best | None = None

    @classmethod
    def of(cls, step: int | None = None, checkpoint: str | None = None, best: str | None = None) -> Self:
        """From what a user typed."""
        try:
            rule = None if best is None else values.best(best)
        except ValueError:
            raise UsageError("--best: it takes METRIC:min or METRIC:max, such as eval_loss:min") from None
        if rule and rule.how_many > 1:
            raise UsageError(f"--best chooses one checkpoint; leave out the :{rule.how_many}")
        return cls(step, checkpoint, rule)

    def __bool__(self) -> bool:
        return self != Ask()

    def matches(self, save: Entry | Pruned) -> bool:
        """By its step and its name."""
        name = None if self.checkpoint is None else self.checkpoint.removeprefix("./").rstrip("/") or "."
        return self.step in (None, save.step) and name in (None, save.id, save.path)


def find(run: Run | None, ask: Ask, where: Location) -> Entry:
    if run is None or run.latest is None:
        raise NoCheckpoint(f"{where} has no checkpoint yet")
    if not ask:
        return run.latest
    matches = list(filter(ask.matches, run.oldest_first))
    if not matches:
        wanted = f"at step {ask.step}" if ask.checkpoint is None else repr(ask.checkpoint)
        why = ", as retention has removed it" if any(map(ask.matches, run.pointer.pruned)) else ""
        raise NoCheckpoint(f"{where} has no checkpoint {wanted}{why}; `ckptsync ls` lists those that it has")
    if ask.best is None:
        return max(matches, key=lambda entry: (not entry.abandoned, entry.role == "resume", entry.rank))
    live = [entry for entry in matches if not entry.abandoned]
    if scored := best_first(live, ask.best):
        return scored[0]
    raise NoCheckpoint(f"no checkpoint in {where} has the metric {ask.best.metric!r}; {known_metrics(live)}")


def best_first(entries: Iterable[Entry], rule: values.Best) -> list[Entry]:
    """Those that have the metric. A tie goes to the earlier, since a trainer repeats its last score in later saves."""
    sign = 1 if rule.direction == "min" else -1
    scored = (entry for entry in entries if rule.metric in entry.metrics)
    return sorted(scored, key=lambda entry: (sign * entry.metrics[rule.metric], entry.role != "resume", entry.rank))


def known_metrics(entries: Iterable[Entry]) -> str:
    names = sorted({name for entry in entries for name in entry.metrics})
    if not names:
        return "none has any metric yet; `ckptsync ack --metric` gives one"
    return f"they have {', '.join(map(shown, names[:20]))}{' and more' if names[20:] else ''}"


def before(run: Run, entry: Entry) -> list[Entry]:
    """What a trainer could resume from in its place, newest first."""
    return [other for other in reversed(run.live) if other.rank < entry.rank and other.role in ("resume", entry.role)]


@dataclass(frozen=True)
class Company:
    entries: list[Entry]
    pointers: list[StoredTrainerPointer]


async def company_of(client: StoreClient, run: Run) -> Company:
    """`latest` first; then the newest of each other series, and whatever they or a trainer pointer name."""
    live = {entry.path: entry for entry in run.live}
    pointers = await TrainerPointers(client).choose(run.live, live)
    wanted = {entry.path: entry for entry in (run.latest, *reversed(run.newest_by_series.values())) if entry}
    if run.latest:
        wanted[run.latest.path] = run.latest
    named = [path for entry in wanted.values() for path in entry.needs]
    for path in (*named, *(name for pointer in pointers for name in pointer.names)):
        if path in live:
            wanted.setdefault(path, live[path])
    entries = await with_linked(client, run, wanted.values())
    for entry, path in (
        (each, path) for each in entries for path in each.links or () if path not in run.newest_by_name
    ):
        log.error("a checkpoint links to one that is not stored", checkpoint=entry.path, links_to=path)
    return Company(entries, pointers)


async def with_linked(client: StoreClient, run: Run, entries: Iterable[Entry]) -> list[Entry]:
    """`entries`, and then the checkpoints that their symlinks lead into."""
    found = list(entries)
    names = {entry.path for entry in found}
    for entry in found:
        new = [path for path in await links_of(client, run, entry) if path in run.newest_by_name and path not in names]
        names.update(new)
        found += [run.newest_by_name[path] for path in new]
    return found


async def links_of(client: StoreClient, run: Run, entry: Entry) -> tuple[str, ...]:
    if entry.links is not None:
        return entry.links
    with suppress(Damaged):
        if manifest := await client.load(Manifest, keys.manifest(entry.id), entry.manifest_sha256):
            return linked(manifest.symlinks, entry.path, {*run.newest_by_name, *run.pruned_names})
    return ()
