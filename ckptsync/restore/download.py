"""`restore`: a download. It writes nothing to the destination."""

from contextlib import suppress
from dataclasses import replace

from ckptsync.base.log import log
from ckptsync.errors import Damaged, NoCheckpoint, UsageError
from ckptsync.format.pointer import Entry
from ckptsync.format.run import Run
from ckptsync.history.choose import Ask, before, find
from ckptsync.history.company import company_of
from ckptsync.history.health import warn_of
from ckptsync.history.pointer_store import History
from ckptsync.restore.checkpoints import Filter, Restorer
from ckptsync.restore.loose_files import LooseRestorer
from ckptsync.restore.target import Target
from ckptsync.restore.verify import verify
from ckptsync.transfer.mover import Mover

_OLDER_ONES_TRIED = 5


async def download(
    history: History, mover: Mover, target: Target, ask: Ask, *, everything: bool, only: Filter | None
) -> Entry | None:
    """Gives the chosen checkpoint; None if the run has only loose files, which are then restored."""
    restorer = Restorer(history, mover, target, only)
    run, chosen = await _restore_chosen(history, mover, restorer, ask)
    pointers, company = [], None
    if run and not chosen and everything:
        await restorer.companions(run, reversed(run.newest_by_name.values()))
    if run and chosen:
        warn_of(run, run.whole_save(chosen), "restoring an unhealthy checkpoint")
        as_then = run.rolled_back(chosen, run.cutoff(chosen)) if ask.is_choice_in(run) else run
        company = await company_of(history.client, as_then, to_resume=False)
        await restorer.companions(
            as_then.settled, [*company.entries, *(reversed(run.newest_by_name.values()) if everything else ())]
        )
        company = replace(company, saved=restorer.files)
        if only is None:
            recorded = {each.path: each for each in (*company.pointers, *company.state)}.values()
            pointers = [each for each in recorded if all(name in restorer.restored for name in each.names)]
    loose = LooseRestorer(history.client, mover, target, extends=True, everything=everything)
    taken = {*restorer.files, *(each.path for each in pointers)}
    await loose.restore(run, restorer.restored, taken, only, None if everything or only else company)
    if (
        run
        and not (ask or everything)
        and (held := [each.path for each in run.live if each.held and (not chosen or each.rank > chosen.rank)])
    ):
        log.warning("leaving out a part of a save that is not whole; --all brings it", checkpoint=held[-1])
    if restorer.files or loose.found:
        await restorer.finish(pointers)
    elif only and chosen:
        raise UsageError(f"--only matches no file of {chosen.path!r}, and no loose file")
    if damaged := [*await _unless_pruned(history, run, restorer.damaged), *loose.damaged]:
        raise Damaged(f"all else is restored, but these are damaged: {', '.join(map(repr, damaged[:10]))}")
    return chosen


async def _unless_pruned(history: History, run: Run | None, names: list[str]) -> list[str]:
    """One that retention took while we read is not damaged."""
    now = await history.refresh() if names else None
    if run is None or now is None:
        return names
    return [name for name in names if run.newest_by_name[name].id in now.by_id]


async def _restore_chosen(
    history: History, mover: Mover, restorer: Restorer, ask: Ask
) -> tuple[Run | None, Entry | None]:
    run = await history.refresh()
    while True:
        try:
            chosen = find(run, ask, history.client.location)
        except NoCheckpoint:
            if ask.is_choice_in(run):
                raise
            return run, None
        try:
            await restorer.checkpoint(chosen)
            return run, chosen
        except Damaged as error:
            run = await history.refresh()
            # If it is no longer listed, retention took it while we read, and a newer one is there.
            if run and chosen.id in run.by_id:
                way_on = await newest_good(history, mover, before(run, chosen))
                raise Damaged(f"the checkpoint {chosen.path!r} is damaged: {error}; {way_on}") from error


async def newest_good(history: History, mover: Mover, older: list[Entry]) -> str:
    for entry in older[:_OLDER_ONES_TRIED]:
        with suppress(Damaged):
            await verify(history, mover, entry)
            return f"the newest good one before it is {entry.path!r}: give --checkpoint {entry.id}"
    return "`ckptsync verify --all` shows which others are good" if older else "there is none before it"
