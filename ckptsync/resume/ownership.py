"""Whether `watch` or `sync` may write from this directory, and the pointer update that makes it the writer."""

import asyncio
from typing import Final, NoReturn

from ckptsync.base import paths
from ckptsync.base.tasks import race
from ckptsync.detect.model import Save
from ckptsync.disk.excludes import final_name
from ckptsync.disk.scan import Stamp
from ckptsync.errors import NotOurs
from ckptsync.format.pointer import Entry, Order, Pointer, Pruned
from ckptsync.format.run import Run
from ckptsync.history.heartbeat import Heart
from ckptsync.history.repository import Repository
from ckptsync.nodes.joining import Applicant, Roll, group_ended, is_restart_requested
from ckptsync.settings import NodeSettings
from ckptsync.workspace.index import signature
from ckptsync.workspace.state import EpochRecord
from ckptsync.workspace.workspace import ScanResult, Workspace

_SCANS_FOR_A_REWRITE: Final = 8
_PAUSE_BETWEEN_SCANS: Final = 0.25


def is_current(record: EpochRecord | None, run: Run) -> bool:
    return record is not None and record.member in run.pointer.members


def next_epoch(workspace: Workspace, run: Run | None, members: tuple[str, ...]) -> Run:
    nonce, sharing = workspace.runtime.token(), workspace.group.sharing
    if run is None:
        return Run(Pointer(run=workspace.runtime.token(), epoch=1, nonce=nonce, members=members, sharing=sharing), ())
    base = run.latest.id if run.latest else None
    return run.but(epoch=run.pointer.epoch + 1, base=base, nonce=nonce, members=members, sharing=sharing)


def comes_before(save: Save, entry: Entry, finished_ns: int) -> bool:
    """For a directory whose past is unknown. A copy scrambles mtimes, so within a series the steps count first."""
    if save.series == entry.series and save.step is not None and entry.step is not None and save.step != entry.step:
        return save.step < entry.step
    return save.finished_ns < finished_ns


def just_before(save: Save, entry: Entry) -> Order:
    return entry.order[0], min(save.finished_ns, entry.order[1] - 1)


async def become_writer(
    repo: Repository, workspace: Workspace, settings: NodeSettings, take_over: int | None
) -> EpochRecord:
    """Never writes into the run directory. Raises `NotOurs`, naming the ways on."""
    roll = Roll(repo, workspace, settings, is_resuming=False)
    # One for all rounds: it remembers a writer that did not answer, and a knock makes for another round.
    heart = Heart(repo.history, settings.heartbeat)
    while True:
        run = await repo.history.refresh()
        record = workspace.state.record()
        if run and len(run.pointer.members) == workspace.group.nodes:
            workspace.regroup(run.pointer.sharing)
        workspace.borrow(record.borrowed if record else {})
        carries_on, record = await _decide(repo, workspace, heart, run, record, take_over)
        if workspace.group.rank:
            return await _follow(repo, workspace, settings, record, carries_on)
        others = () if carries_on else await roll.call()
        if repo.history.found is not run:
            continue
        # Before the pointer update, or a kill between the two would leave an epoch that no directory can claim.
        if not workspace.state.keep_record_if_room(record) and not carries_on:
            # The older record that stays on disk must not pass for this epoch's.
            record = record.but(member=repo.runtime.token())
        if run and carries_on:
            opened = run.but(nonce=repo.runtime.token())
        else:
            opened = next_epoch(workspace, run, (record.member, *others))
        if await repo.history.open(opened):
            record = record.but(run=opened.pointer.run)
            workspace.state.keep_record_if_room(record)
            return record


async def _follow(
    repo: Repository, workspace: Workspace, settings: NodeSettings, record: EpochRecord, carries_on: bool
) -> EpochRecord:
    if not carries_on:
        applicant = Applicant(repo, workspace, settings, is_resuming=False)
        record = record.but(member=applicant.member)
        workspace.state.keep_record_if_room(record)
        run: Run = await race(applicant.listing(), applicant.keep_announcing())
        record = record.but(run=run.pointer.run)
        workspace.state.keep_record_if_room(record)
    repo.history.member = record.member
    return record


async def _decide(
    repo: Repository,
    workspace: Workspace,
    heart: Heart,
    run: Run | None,
    record: EpochRecord | None,
    take_over: int | None,
) -> tuple[bool, EpochRecord]:
    """Whether this directory carries the current epoch on, or may begin the next."""
    member = record.member if record else repo.runtime.token()
    if run is None:
        return False, EpochRecord(member=member)

    def refuse(why: str) -> NoReturn:
        epoch = run.pointer.epoch
        stale = "" if take_over is None else f" (--take-over {take_over} does not name the current epoch)"
        raise NotOurs(
            f"{why}{stale}. To bring the stored run back into {workspace.root}, stop the trainer and add --resume. "
            f"To go on from this directory as it is, add --take-over {epoch}. For a new run, give another destination"
        )

    where, group, members = repo.client.location, workspace.group, run.pointer.members
    # Only node 0 is sure to hold a part of every checkpoint, so it alone goes by what is on disk.
    scanned = None if group.rank else await workspace.scan(recognise=True)
    if take_over != run.pointer.epoch:
        if record and record.resuming:
            refuse(f"a resume of {workspace.root} was cut short")
        if record and is_current(record, run):
            if (len(members), members.index(member)) != (group.nodes, group.rank):
                refuse(f"{workspace.root} was synced as node {members.index(member)} of {len(members)}")
            if await is_restart_requested(repo.history, workspace.group):
                raise group_ended(repo.client)
            if scanned and await _stays_wiped(workspace, run, scanned):
                refuse(f"{where} holds checkpoints of this run, and {workspace.root} has none of them: it was wiped")
            return True, record
        if record and record.run == run.pointer.run:
            refuse(f"another writer has taken {where} over since this directory was last synced")
        if scanned and run.latest and not workspace.index.is_unchanged(run.latest, scanned.scan):
            refuse(f"{where} holds a run whose newest checkpoint, {run.latest.path!r}, is not in {workspace.root}")
        if scanned and (beat := await heart.predecessor(member, wait=0)):
            refuse(f"{beat.host!r} (pid {beat.pid}) is writing to {where}")
    # `run` stays as it was, so that a fenced directory is still fenced if the pointer update is lost.
    kept = record or EpochRecord(member=member)
    return False, kept.but(resuming=None, inherited=_inherited(workspace, scanned) if scanned else {})


def was_wiped(workspace: Workspace, run: Run, scanned: ScanResult) -> bool:
    """Whether it holds no stored checkpoint, nor a later save. A trainer that began again at 0 would bury the run."""
    saves = scanned.detected.saves
    if len(scanned.whole.nodes) > len(scanned.scan.nodes):
        return False
    if (
        run.latest is None
        or scanned.detected.remains
        or any(workspace.index.entry_of(save, scanned.scan) for save in saves)
    ):
        return False
    if any(save.finished_ns == run.pruned_names[save.path].finished_ns for save in scanned.pruned):
        return False
    newest_by_series = (
        (save, run.newest_by_series.get(save.series, run.latest))
        for save in saves
        if save.role in ("resume", run.latest.role)
    )
    return all(
        comes_before(save, newest, newest.finished_ns) and not _is_rewrite(run, save, newest, workspace.runtime.now())
        for save, newest in newest_by_series
    )


def _is_rewrite(run: Run, save: Save, newest: Entry, now: float) -> bool:
    """With no steps to compare only mtimes are left, and the stored one may come from a clock that was ahead."""
    is_comparable = newest.order[0] == run.pointer.epoch and not save.finished_ns <= now * 1e9 < newest.finished_ns
    if save.path != newest.path or None not in (save.step, newest.step) or is_comparable:
        return False
    older: tuple[Entry | Pruned, ...] = (*run.saves_of[save.path], *run.pointer.pruned)
    return all(each.finished_ns != save.finished_ns for each in older if each.path == save.path)


async def _stays_wiped(workspace: Workspace, run: Run, scanned: ScanResult) -> bool:
    """A trainer that deletes its only checkpoint to write it again leaves, for a moment, what a wipe leaves."""
    reused = {paths.name(newest.path) for newest in run.newest_by_series.values() if newest.role == "resume"}
    reused = {name for name in reused if not any(map(str.isdigit, name))}

    def temporaries() -> dict[str, Stamp]:
        names = {path: final_name(paths.name(path)) for path in scanned.scan.excluded}
        return {path: scanned.scan.excluded[path].stamp for path, name in names.items() if name in {"", *reused}}

    # Scans are counted, not seconds: a job that is suspended meanwhile has had no time to write.
    scans_left = _SCANS_FOR_A_REWRITE if reused else 0
    while was_wiped(workspace, run, scanned):
        if not scans_left:
            return True
        before = temporaries()
        await asyncio.sleep(_PAUSE_BETWEEN_SCANS)
        scanned = await workspace.scan(recognise=True)
        scans_left = scans_left - 1 if temporaries() == before else _SCANS_FOR_A_REWRITE
    return False


def _inherited(workspace: Workspace, scanned: ScanResult) -> dict[str, Order]:
    matched = [(save, workspace.index.entry_of(save, scanned.scan)) for save in scanned.detected.saves]
    matched += [(save, None) for save in scanned.pruned]  # In the new epoch one may no longer pass for the pruned save.
    committed = [(entry, save) for save, entry in matched if entry and not entry.abandoned]
    if not committed:
        return {}
    anchor, here = max(committed, key=lambda pair: (pair[0].role == "resume", pair[0].rank))
    return {
        signature(save, scanned.scan.nodes): just_before(save, anchor)
        for save, entry in matched
        if entry is None and comes_before(save, anchor, here.finished_ns)
    }
