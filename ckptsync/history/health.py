"""Judges a save against the run's history, and lets a person overrule that."""

from collections.abc import Collection
from contextlib import suppress

from ckptsync.base.log import log
from ckptsync.base.paths import shown
from ckptsync.errors import Damaged, NoCheckpoint
from ckptsync.format.health import Findings, Health, Mark
from ckptsync.format.pointer import Entry, Order
from ckptsync.format.run import Run
from ckptsync.health.judge import judge
from ckptsync.history.choose import Ask, find, newest_sound
from ckptsync.history.pointer_store import History

Rank = tuple[Order, int]


async def assess(history: History, findings: Findings, series: str, rank: Rank | None = None) -> Health:
    """Against the last sound save before it, not the last of all, or the second bad save would pass for normal."""
    if not findings.suspects or history.found is None:
        return judge(findings)
    earlier = (entry for entry in history.run.live if entry.series == series and (rank is None or entry.rank < rank))
    sound = (entry for entry in earlier if entry.health and entry.health_state != "unhealthy")
    before = max(sound, key=lambda entry: (entry.health_state == "healthy", entry.rank), default=None)
    return judge(findings, await _findings_of(history, before) if before else None)


async def reassess_later(history: History, entry: Entry, findings: Findings) -> dict[str, Health]:
    """By id, the later saves that `entry` shows to be unhealthy. A backlog commits its newest save first."""
    revised: dict[str, Health] = {}
    if entry.health_state == "unhealthy":
        return revised
    for later in (each for each in history.run.live if each.series == entry.series and each.rank > entry.rank):
        if later.health_state == "unhealthy":
            continue
        own = await _findings_of(history, later) if later.health and later.health.has_suspects else None
        if own is None or later.marked or (health := judge(own, findings)).state != "unhealthy":
            break
        revised[later.id] = health
    return revised


async def _findings_of(history: History, entry: Entry) -> Findings | None:
    with suppress(Damaged):
        return (await history.manifest(entry)).findings
    return None


async def mark(history: History, ask: Ask, said: Mark | None) -> list[Entry]:
    """The whole save of a checkpoint; for a step, of each that has it. None takes a mark back."""
    run = await history.refresh()
    named = [find(run, ask, history.client.location)]
    assert run is not None
    named += filter(ask.matches, run.live) if ask.checkpoint is None else ()
    ids = {part.id for entry in named for part in run.whole_save(entry)}
    run = await history.update(lambda run: run.with_marks(ids, said))
    if marked := [entry for entry in run.oldest_first if entry.id in ids]:
        return marked
    raise NoCheckpoint(f"retention has just removed {named[0].path!r}")


def trouble(run: Run) -> str | None:
    """For people: what is wrong with the latest save, and the way on."""
    if (bad := run.latest and run.unhealthy_part(run.latest)) is None:
        return None
    return f"{shown(bad.path)} is unhealthy: {shown(bad.health_reason)}; {way_on(run)}"


def way_on(run: Run) -> str:
    if sound := newest_sound(run):
        step = "" if sound.step is None else f" (step {sound.step})"
        return f"--healthy goes back to {shown(sound.path)}{step}"
    return "--healthy finds no sound checkpoint so far"


def warn_of(run: Run, entries: Collection[Entry], event: str = "a checkpoint is unhealthy") -> None:
    for entry in (entry for entry in entries if entry.health_state == "unhealthy"):
        way = {"way_on": way_on(run)} if run.latest and run.unhealthy_part(run.latest) else {}
        log.warning(event, checkpoint=entry.path, step=entry.step, cause=entry.health_reason, **way)
