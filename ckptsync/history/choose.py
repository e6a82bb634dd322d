"""Which checkpoint was asked for, and which others it links to."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Final, Self

from ckptsync.base.log import log
from ckptsync.base.paths import shown
from ckptsync.detect.links import linked
from ckptsync.errors import CkptsyncError, Damaged, NoCheckpoint, UsageError
from ckptsync.format import keys
from ckptsync.format.manifest import Manifest
from ckptsync.format.pointer import Entry, Pruned
from ckptsync.format.run import Run
from ckptsync.settings import values
from ckptsync.stores.spec import Location
from ckptsync.transfer.client import StoreClient

_OVERRULING: Final = "`ckptsync ls --json` says why, and `ckptsync mark --good` overrules that"


@dataclass(frozen=True)
class Ask:
    """With no field, the latest."""

    step: int | None = None
    checkpoint: str | None = None
    """An id or a path."""
    best: values.Best | None = None
    healthy: bool = False
    """Not one whose save is unhealthy. That alone names no checkpoint, and leaves a first start a first start."""
    tag: str | None = None

    @classmethod
    def of(
        cls, step: int | None = None, checkpoint: str | None = None, best: str | None = None, tag: str | None = None
    ) -> Self:
        """From what a user typed."""
        try:
            rule = None if best is None else values.best(best)
        except ValueError:
            raise UsageError("--best: it takes METRIC:min or METRIC:max, such as eval_loss:min") from None
        if rule and rule.how_many > 1:
            raise UsageError(f"--best chooses one checkpoint; leave out the :{rule.how_many}")
        return cls(step, checkpoint, rule, tag=tag)

    def __bool__(self) -> bool:
        return self != Ask(healthy=self.healthy)

    def is_choice_in(self, run: Run | None) -> bool:
        """Whether it asks for anything but to go on from where the run is."""
        return bool(self or (self.healthy and run and run.latest and run.unhealthy_part(run.latest)))

    def matches(self, save: Entry | Pruned) -> bool:
        """By its step, its name and its tags."""
        if self.tag is not None and not (isinstance(save, Entry) and self.tag in save.tags):
            return False
        name = None if self.checkpoint is None else self.checkpoint.removeprefix("./").rstrip("/") or "."
        return self.step in (None, save.step) and name in (None, save.id, save.path)


def find(run: Run | None, ask: Ask, where: Location) -> Entry:
    if run and run.half_done:
        raise CkptsyncError(f"{where} cannot be read: {run.half_done}")
    if run is None or not (run.latest or (run.entries and ask)):
        raise NoCheckpoint(f"{where} has no checkpoint yet")
    if not ask and run.latest:
        if found := newest_sound(run) if ask.healthy else run.latest:
            return found
        raise NoCheckpoint(f"every checkpoint in {where} is unhealthy; {_OVERRULING}")
    matches = list(filter(ask.matches, run.oldest_first))
    if not matches and ask.tag is not None:
        if holder := run.tagged.get(ask.tag):
            raise NoCheckpoint(f"{ask.tag} is the tag of {holder.path!r}, which is not the other one named; give one")
        known = f"it has {', '.join(sorted(run.tagged)[:20])}" if run.tagged else "`ckptsync tag` gives one"
        raise NoCheckpoint(f"{where} has no tag {ask.tag!r:.100}; {known}")
    if not matches:
        wanted = f"at step {ask.step}" if ask.checkpoint is None else repr(ask.checkpoint)
        why = ", as retention has removed it" if any(map(ask.matches, run.pointer.pruned)) else ""
        raise NoCheckpoint(f"{where} has no checkpoint {wanted}{why}; `ckptsync ls` lists those that it has")
    sound = [entry for entry in matches if not run.unhealthy_part(entry)]
    if ask.healthy and not sound:
        raise NoCheckpoint(f"{shown(matches[-1].path)} in {where} is unhealthy; {_OVERRULING}")
    matches = sound if ask.healthy else matches
    if ask.best is None:
        return max(matches, key=_fitness)
    live = [entry for entry in matches if not (entry.abandoned or entry.held)]
    if scored := best_first(run, live, ask.best):
        return scored[0]
    if any(ask.best.metric in entry.metrics for entry in live):
        raise NoCheckpoint(
            f"every checkpoint in {where} with the metric {ask.best.metric!r} is unhealthy; {_OVERRULING}"
        )
    raise NoCheckpoint(f"no checkpoint in {where} has the metric {ask.best.metric!r}; {known_metrics(live)}")


def newest_sound(run: Run) -> Entry | None:
    """`latest`, or else the newest in its place, whose save is not unhealthy."""
    if run.latest is None or not run.unhealthy_part(run.latest):
        return run.latest
    return next((entry for entry in before(run, run.latest) if not run.unhealthy_part(entry)), None)


def _fitness(entry: Entry) -> tuple[object, ...]:
    return not entry.held, not entry.abandoned, entry.role == "resume", not entry.lead, entry.rank


def find_point(run: Run | None, ask: Ask, where: Location) -> Entry:
    """For a rollback. Only somebody who names the checkpoint itself gets it without the rest of its save."""
    entry = find(run, ask, where)
    assert run is not None
    if (missing := run.roles_missing_from(entry)) or not run.is_whole_save_listed(entry):
        why = "the rest of its save was never stored" if entry.held else "retention has removed the rest of its save"
        why = (
            f"{shown(missing[0])} is not stored as it was then" if missing and run.is_whole_save_listed(entry) else why
        )
        if ask.checkpoint is None:
            way_on = f"choose another, or give --checkpoint {entry.id} to resume from it all the same"
            raise NoCheckpoint(f"{shown(entry.path)} in {where} is no point to resume from: {why}; {way_on}")
        log.warning("resuming from a part of a save", checkpoint=entry.path, cause=why)
    return entry


def best_first(run: Run, entries: Iterable[Entry], rule: values.Best) -> list[Entry]:
    """Those that have the metric. A tie goes to the earlier, since a trainer repeats its last score in later saves.

    None of an unhealthy save: once it has diverged, the Hugging Face Trainer logs a loss of 0.
    """
    sign = 1 if rule.direction == "min" else -1
    scored = (entry for entry in entries if rule.metric in entry.metrics and not run.unhealthy_part(entry))
    return sorted(scored, key=lambda entry: (sign * entry.metrics[rule.metric], entry.role != "resume", entry.rank))


def known_metrics(entries: Iterable[Entry]) -> str:
    names = sorted({name for entry in entries for name in entry.metrics})
    if not names:
        return "none has any metric yet; `ckptsync ack --metric` gives one"
    return f"they have {', '.join(map(shown, names[:20]))}{' and more' if names[20:] else ''}"


def before(run: Run, entry: Entry) -> list[Entry]:
    """What a trainer could resume from in its place, newest first."""
    own = run.whole_save(entry)
    older = (other for other in reversed(run.live) if other.rank < entry.rank and other.role in ("resume", entry.role))
    return [other for other in older if other not in own and not other.lead and run.is_whole_save_listed(other)]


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
