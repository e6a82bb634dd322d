"""Delivers checkpoints to evaluators, records what they made of them, and waits for that."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from ckptsync.base.log import log
from ckptsync.errors import CkptsyncError, NoCheckpoint, UsageError
from ckptsync.format.pointer import Entry, Outcome, Pruned
from ckptsync.format.run import Run
from ckptsync.history.choose import Ask, find
from ckptsync.history.pointer_store import History
from ckptsync.history.polling import readings

LONGEST_NAME: Final = 100
MOST_METRIC_BYTES: Final = 32 << 10
"""Of one checkpoint, as JSON. The pointer holds up to 200 checkpoints, and must stay under its size limit."""
PRUNED_FIRST: Final = "pruned before it was acknowledged; --wait-for prevents that"


def check_consumer(name: str) -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
        raise UsageError(f"a consumer's name must have 1 to {LONGEST_NAME} printable characters")
    return name


async def acknowledge(
    history: History, ids: Collection[str], consumer: str, outcome: Outcome, metrics: Mapping[str, float]
) -> None:
    def change(run: Run) -> Run:
        changed = run.with_acks(ids, consumer, outcome, metrics)
        for entry in (changed.by_id[save_id] for save_id in ids if save_id in changed.by_id):
            size = len(json.dumps([entry.acks, entry.metrics if metrics else {}]))
            if size > MOST_METRIC_BYTES:
                raise UsageError(
                    f"the metrics of {entry.path!r} would take {size} bytes, and the limit is {MOST_METRIC_BYTES}; "
                    "give only those that choose among checkpoints"
                )
        return changed

    await history.refresh()
    await history.update(change)


async def to_acknowledge(history: History, ask: Ask, consumer: str) -> Entry | Pruned:
    """Refuses to guess: the wrong one would be free to be pruned, with nobody having looked at it."""
    run = await history.refresh()
    saves = _of_best_role(list(filter(ask.matches, run.live))) if run else []
    if run and not saves and (gone := list(filter(ask.matches, run.pointer.pruned))):
        return gone[-1]
    unsettled = [entry for entry in saves if entry.acks.get(consumer) != "done"] or saves
    if len(unsettled) > 1:
        some = ", ".join(f"{entry.id} ({entry.path!r}, step {entry.step})" for entry in unsettled[:5])
        raise UsageError(f"{len(unsettled)} checkpoints match; name one by its id, with --checkpoint: {some}")
    return unsettled[0] if unsettled else find(run, ask, history.client.location)


def _of_best_role(entries: list[Entry]) -> list[Entry]:
    """A step stands for the trainer's own checkpoint, not for an export that was made beside it."""
    return [entry for entry in entries if entry.role == "resume"] or entries


@dataclass
class Feed:
    """Each committed checkpoint once, the oldest first. One that commits late, out of a backlog, comes late."""

    consumer: str | None
    newest: bool = False
    retry_failed: bool = False
    _given: set[str] = field(default_factory=set)
    _known_pruned: set[str] | None = None

    async def next(self, history: History, interval: float, timeout: float | None) -> Entry | None:
        """None once the run has ended and all is delivered. Raises `NoCheckpoint` after `timeout`."""
        checked = None
        async for run in readings(history, interval, timeout):
            if run is None or run is checked:
                continue
            checked = run
            self._report_missed(run)
            if entry := await self._choose(history, run):
                self._given.add(entry.id)
                return entry
            if run.has_ended:
                return None
        raise NoCheckpoint(f"no new checkpoint came to {history.client.location} within {timeout:g} s")

    def _is_due(self, save: Entry | Pruned) -> bool:
        outcome = save.acks.get(self.consumer) if self.consumer else None
        is_open = outcome is None or (outcome == "failed" and self.retry_failed)
        return is_open and save.id not in self._given and not save.abandoned

    async def _choose(self, history: History, run: Run) -> Entry | None:
        due = list(filter(self._is_due, run.settled.live))
        if self.newest and (
            skipped := {entry.id for entry in due} - {head.id for head in run.settled.newest_by_series.values()}
        ):
            log.info("skipping a backlog", checkpoints=len(skipped))
            if self.consumer:
                await acknowledge(history, skipped, self.consumer, "skipped", {})
            self._given |= skipped
        return next((entry for entry in due if entry.id not in self._given), None)

    def _report_missed(self, run: Run) -> None:
        if self._known_pruned is not None and not self.newest:
            for gone in run.pointer.pruned:
                if gone.id not in self._known_pruned and self._is_due(gone):
                    log.warning("pruned before it was delivered; --wait-for prevents that", checkpoint=gone.path)
        self._known_pruned = set(run.pruned)


async def wait(
    history: History, step: int | str, consumers: Collection[str], interval: float, timeout: float | None
) -> Entry | Pruned:
    """Until `step` is committed, or that tag is given, and it is acknowledged by every one of `consumers`."""
    what = f"step {step}" if isinstance(step, int) else f"the tag {step}"
    where, owing = history.client.location, list[str]()
    async for run in readings(history, interval, timeout):
        if run is None:
            continue
        saves = _at_step(run, step) if isinstance(step, int) else [each for each in run.entries if step in each.tags]
        if not saves and run.has_ended and isinstance(step, int):  # A tag may come after the end.
            raise NoCheckpoint(f"the run in {where} has ended with no checkpoint at step {step}")
        owing = [name for name in consumers if not all(_is_acknowledged(save, name) for save in saves)]
        if saves and not owing:
            return saves[-1]
    missing = f"acknowledged by {', '.join(map(repr, owing))}" if owing else f"committed to {where}"
    raise NoCheckpoint(f"{what} was not {missing} within {timeout:g} s")


def _at_step(run: Run, step: int) -> Sequence[Entry | Pruned]:
    """The newest of each series. An evaluator's ack may have let retention take it before we looked."""
    listed = list({entry.series: entry for entry in run.settled.live if entry.step == step}.values())
    gone = [save for save in run.pointer.pruned if save.step == step and not save.abandoned]
    return [entry for entry in listed if entry.role == "resume"] or gone[-1:] or listed


def _is_acknowledged(save: Entry | Pruned, consumer: str) -> bool:
    """Raises where waiting would be for ever."""
    outcome = save.acks.get(consumer)
    if outcome == "failed":
        raise CkptsyncError(f"{consumer!r} failed on {save.path!r}; `ckptsync follow --retry-failed` tries it again")
    if outcome is None and isinstance(save, Pruned):
        raise NoCheckpoint(f"{save.path!r} was pruned before {consumer!r} acknowledged it; --wait-for prevents that")
    return outcome is not None
