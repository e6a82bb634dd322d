"""Whether `watch` or `sync` may write from this directory, and the swap that makes it the writer."""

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
from ckptsync.nodes.joining import Applicant, Roll, group_ended, is_knocked
from ckptsync.settings import NodeSettings
from ckptsync.workspace.index import signature
from ckptsync.workspace.state import EpochRecord
from ckptsync.workspace.workspace import Look, Workspace

_LOOKS_FOR_A_REWRITE: Final = 8
_PAUSE_BETWEEN_LOOKS: Final = 0.25


def is_current(record: EpochRecord | None, run: Run) -> bool:
    return record is not None and record.member in run.pointer.members


def next_epoch(workspace: Workspace, run: Run | None, members: tuple[str, ...]) -> Run:
    nonce, sharing = workspace.world.token(), workspace.group.sharing
    if run is None:
        return Run(Pointer(run=workspace.world.token(), epoch=1, nonce=nonce, members=members, sharing=sharing), ())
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
    while True:
        run = await repo.ledger.refresh()
        record = workspace.state.record()
        if run and len(run.pointer.members) == workspace.group.nodes:
            workspace.regroup(run.pointer.sharing)
        workspace.borrow(record.borrowed if record else {})
        carries_on, record = await _decide(repo, workspace, settings, run, record, take_over)
        if workspace.group.rank:
            return await _follow(repo, workspace, settings, record, carries_on)
        others = () if carries_on else await roll.call()
        if repo.ledger.found is not run:
            continue
        # Before the swap, or a kill between the two would leave an epoch that no directory can claim.
        if not workspace.state.keep_record_if_room(record) and not carries_on:
            # The older record that stays on disk must not pass for this epoch's.
            record = record.but(member=repo.world.token())
        if run and carries_on:
            opened = run.but(nonce=repo.world.token())
        else:
            opened = next_epoch(workspace, run, (record.member, *others))
        if await repo.ledger.open(opened):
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
    repo.ledger.member = record.member
    return record


async def _decide(
    repo: Repository,
    workspace: Workspace,
    settings: NodeSettings,
    run: Run | None,
    record: EpochRecord | None,
    take_over: int | None,
) -> tuple[bool, EpochRecord]:
    """Whether this directory carries the current epoch on, or may begin the next."""
    member = record.member if record else repo.world.token()
    if run is None:
        return False, EpochRecord(member=member)

    def refuse(why: str) -> NoReturn:
        epoch = run.pointer.epoch
        stale = "" if take_over is None else f" (--take-over {take_over} does not name the current epoch)"
        raise NotOurs(
            f"{why}{stale}. To bring the stored run back into {workspace.root}, stop the trainer and add --resume. "
            f"To go on from this directory as it is, add --take-over {epoch}. For a new run, give another destination"
        )

    where, group, members = repo.remote.location, workspace.group, run.pointer.members
    # Only node 0 is sure to hold a part of every checkpoint, so it alone judges by what is on disk.
    look = None if group.rank else await workspace.look(recognise=True)
    if take_over != run.pointer.epoch:
        if record and record.resuming:
            refuse(f"a resume of {workspace.root} was cut short")
        if record and is_current(record, run):
            if (len(members), members.index(member)) != (group.nodes, group.rank):
                refuse(f"{workspace.root} was synced as node {members.index(member)} of {len(members)}")
            if await is_knocked(repo.ledger, workspace.group):
                raise group_ended(repo.remote)
            if look and await _stays_wiped(workspace, run, look):
                refuse(f"{where} holds checkpoints of this run, and {workspace.root} has none of them: it was wiped")
            return True, record
        if record and record.run == run.pointer.run:
            refuse(f"another writer has taken {where} over since this directory was last synced")
        if look and run.latest and not workspace.catalog.is_unchanged(run.latest, look.scan):
            refuse(f"{where} holds a run whose newest checkpoint, {run.latest.path!r}, is not in {workspace.root}")
        if look and (beat := await Heart(repo.ledger, settings.heartbeat).predecessor(member, wait=0)):
            refuse(f"{beat.host!r} (pid {beat.pid}) is writing to {where}")
    # `run` stays as it was, so that a fenced directory is still fenced if the swap is lost.
    kept = record or EpochRecord(member=member)
    return False, kept.but(resuming=None, inherited=_inherited(workspace, look) if look else {})


def was_wiped(workspace: Workspace, run: Run, look: Look) -> bool:
    """Whether it holds no stored checkpoint, nor a later save. A trainer that began again at 0 would bury the run."""
    saves = look.survey.saves
    if len(look.whole.nodes) > len(look.scan.nodes):
        return False
    if run.latest is None or look.survey.remains or any(workspace.catalog.entry_of(save, look.scan) for save in saves):
        return False
    if any(save.finished_ns == run.pruned_names[save.path].finished_ns for save in look.pruned):
        return False
    heads = (
        (save, run.heads.get(save.series, run.latest)) for save in saves if save.role in ("resume", run.latest.role)
    )
    return all(
        comes_before(save, head, head.finished_ns) and not _is_rewrite(run, save, head, workspace.world.now())
        for save, head in heads
    )


def _is_rewrite(run: Run, save: Save, head: Entry, now: float) -> bool:
    """With no steps to compare only mtimes are left, and the stored one may come from a clock that was ahead."""
    is_comparable = head.order[0] == run.pointer.epoch and not save.finished_ns <= now * 1e9 < head.finished_ns
    if save.path != head.path or None not in (save.step, head.step) or is_comparable:
        return False
    older: tuple[Entry | Pruned, ...] = (*run.saves_of[save.path], *run.pointer.pruned)
    return all(each.finished_ns != save.finished_ns for each in older if each.path == save.path)


async def _stays_wiped(workspace: Workspace, run: Run, look: Look) -> bool:
    """A trainer that deletes its only checkpoint to write it again leaves, for a moment, what a wipe leaves."""
    reused = {paths.name(head.path) for head in run.heads.values() if head.role == "resume"}
    reused = {name for name in reused if not any(map(str.isdigit, name))}

    def temporaries() -> dict[str, Stamp]:
        names = {path: final_name(paths.name(path)) for path in look.scan.excluded}
        return {path: look.scan.excluded[path].stamp for path, name in names.items() if name in {"", *reused}}

    # Looks are counted, not seconds: a job that is suspended meanwhile has had no time to write.
    looks_left = _LOOKS_FOR_A_REWRITE if reused else 0
    while was_wiped(workspace, run, look):
        if not looks_left:
            return True
        before = temporaries()
        await asyncio.sleep(_PAUSE_BETWEEN_LOOKS)
        look = await workspace.look(recognise=True)
        looks_left = looks_left - 1 if temporaries() == before else _LOOKS_FOR_A_REWRITE
    return False


def _inherited(workspace: Workspace, look: Look) -> dict[str, Order]:
    matched = [(save, workspace.catalog.entry_of(save, look.scan)) for save in look.survey.saves]
    matched += [(save, None) for save in look.pruned]  # In the new epoch one may no longer pass for the pruned save.
    committed = [(entry, save) for save, entry in matched if entry and not entry.abandoned]
    if not committed:
        return {}
    anchor, here = max(committed, key=lambda pair: (pair[0].role == "resume", pair[0].rank))
    return {
        signature(save, look.scan.nodes): just_before(save, anchor)
        for save, entry in matched
        if entry is None and comes_before(save, anchor, here.finished_ns)
    }
