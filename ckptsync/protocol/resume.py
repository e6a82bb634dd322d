"""Makes a run directory ready for the trainer, and takes the run over. It assumes that no trainer is running."""

from dataclasses import dataclass, replace
from functools import partial

from ckptsync import paths
from ckptsync.detect.model import Save
from ckptsync.errors import CkptsyncError, Damaged, UsageError
from ckptsync.group import messages
from ckptsync.group.joining import Applicant, Roll, knock
from ckptsync.group.on_disk import borrowed_from, left_behind, parts_on_disk
from ckptsync.logger import log
from ckptsync.protocol import keys, notes
from ckptsync.protocol.choose import Ask, Company, before, company_of, find, with_linked
from ckptsync.protocol.documents import Document
from ckptsync.protocol.heartbeat import LONGEST_WAIT
from ckptsync.protocol.manifest import Manifest, Member
from ckptsync.protocol.notes import Note
from ckptsync.protocol.pointer import Entry, Order, StoredTrainerPointer
from ckptsync.protocol.restore import Restorer
from ckptsync.protocol.restore_loose import LooseRestorer
from ckptsync.protocol.resume_plan import Choice, Plan, plan_resume
from ckptsync.protocol.run import Run
from ckptsync.protocol.target import Target
from ckptsync.session import Look, Session
from ckptsync.state import EpochRecord
from ckptsync.stores.base import Expect
from ckptsync.world import race


@dataclass(frozen=True)
class ResumePoint:
    path: str
    step: int | None


class _LocalPoint(Document):
    """Tells the nodes that share node 0's directory of a save there that is newer than all that is stored."""

    path: str
    step: int | None


class _BaseDamaged(Damaged):
    """The checkpoint that the epoch opened on cannot be restored."""


async def resume(session: Session, ask: Ask) -> ResumePoint | None:
    """None on a first start. In a group it returns only once every node has the same checkpoint."""
    session.borrow({})
    session.ledger.member = None
    plan = await (_follow(session, ask) if session.group.rank else _lead(session, ask))
    point = await _point(session, plan)
    # Last of all: a restore that was cut short must not pass for done, or the trainer would start from step 0.
    session.state.keep_record(plan.record.but(resuming=None, run=session.ledger.run.pointer.run))
    return point


async def _point(session: Session, plan: Plan) -> ResumePoint | None:
    """Where nodes name their parts differently, each is told of its own."""
    point, group = plan.local_point or _base(session.ledger.run), session.group
    if group.rank in group.sharing:
        key = keys.local_point(session.ledger.run.pointer.epoch)
        if local := await messages.read(session.remote, key, _LocalPoint):
            return ResumePoint(local.path, local.step)
    if isinstance(point, Entry) and group.rank in group.others:
        manifest = await session.ledger.manifest(point)
        if group.own(manifest) and (name := manifest.local_name(group.rank)):
            return ResumePoint(name.path, point.step)
    return ResumePoint(point.path, point.step) if point else None


def _base(run: Run) -> Entry | None:
    """Not `latest`, which node 0 may have moved by the time that another node reads the pointer."""
    return run.by_id.get(run.pointer.base or "")


async def _lead(session: Session, ask: Ask) -> Plan:
    ledger, where = session.ledger, session.remote.location
    record = session.state.record()
    if run := await ledger.refresh():
        if ask:
            find(run, ask, where)  # A mistyped step must end nobody's group.
        await knock(session, run)
    if beat := await session.heart.predecessor(record.member if record else None, LONGEST_WAIT):
        log.warning("the last writer is still running; taking the run over from it", host=beat.host, pid=beat.pid)
    roll = Roll(session, is_resuming=True)
    damaged: list[str] = []
    fallback: Ask | None = None
    while True:
        others = await roll.call()
        began = session.world.now()
        run = await ledger.refresh()
        asked = find(run, fallback or ask, where) if fallback or ask else None
        plan, look = await _plan(session, run, Choice(asked, damaged, others))
        await _note_renamed(session, run, plan.opened)
        if not await ledger.open(plan.opened):
            continue
        try:
            restored: Plan = await race(_carry_out_with(roll, session, plan, look), session.heart.keep_beating())
            break
        except _BaseDamaged as error:
            base = ledger.run.latest
            assert base is not None
            older = next(iter(before(ledger.run, base)), None)
            if ask or older is None:
                way_on = f"try --checkpoint {older.id} ({older.path!r})" if older else "there is none before it"
                raise Damaged(f"the checkpoint {base.path!r} is damaged: {error}; {way_on}") from error
            log.error(
                "DAMAGED: resuming from an older checkpoint", damaged=base.path, older=older.path, cause=str(error)
            )
            damaged.append(base.id)
            fallback = Ask(checkpoint=older.id)
    if ledger.run.latest:
        seconds = session.world.now() - began
        session.progress.observe_restore(seconds)
        await ledger.swap(lambda run: run.with_restore(seconds))
    if session.group.sharing and (local := restored.local_point):
        data = _LocalPoint(path=local.path, step=local.step).encode()
        await session.remote.write(keys.local_point(ledger.run.pointer.epoch), data, Expect.ANYTHING)
    await roll.let_start()
    return restored


async def _carry_out_with(roll: Roll, session: Session, plan: Plan, look: Look) -> Plan:
    plan = await _carry_out(session, plan, look)
    try:
        await roll.hear_restored()
    except Damaged as error:
        raise _BaseDamaged(str(error)) from error
    return plan


async def _follow(session: Session, ask: Ask) -> Plan:
    """No node falls back alone: this one restores what node 0 chose, or says that it cannot."""
    applicant = Applicant(session, is_resuming=True)

    async def follow() -> Plan:
        while True:
            run = await applicant.listing()
            began, epoch = session.world.now(), run.pointer.epoch
            try:
                plan = await _restore_base(session, run, applicant.member)
            except _BaseDamaged as error:
                log.error("DAMAGED: this node cannot restore the checkpoint", cause=str(error))
                plan = None
            applicant.report(epoch, restored=plan is not None)
            if await applicant.may_start(epoch) and plan:
                session.progress.observe_restore(session.world.now() - began)
                return plan

    plan: Plan = await race(follow(), applicant.keep_announcing())
    base = _base(session.ledger.run)
    if ask and find(session.ledger.run, ask, session.remote.location) != base:
        raise UsageError("node 0 has resumed from another checkpoint; give every node the same --step or --checkpoint")
    return plan


async def _restore_base(session: Session, run: Run, member: str) -> Plan:
    if session.group.rank in session.group.sharing:
        return Plan(run, EpochRecord(member=member), {}, [], None)
    return await _carry_out(session, *await _plan(session, run, Choice(member=member)))


async def _plan(session: Session, run: Run | None, choice: Choice) -> tuple[Plan, Look]:
    record = session.state.record()
    if run and record:
        # The look shows borrowed files, and would take the shard of a node that has left for part of a later save.
        target = Target(session.root, session.state, f"epoch-{run.pointer.epoch}")
        for path in await left_behind(session, run, record.borrowed):
            target.move_aside(path, "it is another node's file of an earlier save")
    look = await session.look(recognise=True, trainer="stopped")
    _require_readable(session, look)
    if session.group.share == "whole":
        finished = [save for save in look.survey.saves if save.state == "finished"]
        stored = {save.path: entry for save in finished if (entry := session.catalog.entry_of(save, look.scan))}
        # What several nodes saved is not this node's own, and is no new save for that.
        stored |= await parts_on_disk(session, look, [save for save in finished if save.path not in stored])
    else:
        stored = await parts_on_disk(session, look, look.survey.saves)
    plan = plan_resume(session, run, record, look, stored, choice)
    session.state.keep_record(plan.record)
    return plan, look


def _require_readable(session: Session, look: Look) -> None:
    for save in look.survey.saves:
        if save.state == "unreadable":
            way_on = "; run ckptsync as the trainer's user" if save.reason.startswith("no permission") else ""
            raise CkptsyncError(f"cannot judge {session.root}/{paths.shown(save.path)}: {save.reason}{way_on}")


async def _note_renamed(session: Session, run: Run | None, opened: Run) -> None:
    """After a rollback some names stand for older saves again, and the next watcher must publish those."""
    names = [path for path, entry in opened.owners.items() if run and run.owners[path].id != entry.id]
    if names:
        await notes.write(session.remote, Note(id=session.world.token(), publish=tuple(names)))


async def _carry_out(session: Session, plan: Plan, look: Look) -> Plan:
    """Gives the plan, with the record of what was borrowed."""
    run = plan.opened
    session.world.disk.make_dirs(session.root)
    target = Target(session.root, session.state, f"epoch-{run.pointer.epoch}")
    company = await company_of(session.remote, run)
    wanted = [entry for entry in company.entries if not _is_superseded(entry, run, plan)]
    await session.world.offload(partial(_clear_the_way, target, plan))

    restorer = Restorer(session.ledger, session.mover, target, view=partial(_view, session))
    if run.latest and plan.local_point is None:
        try:
            await restorer.checkpoint(run.latest)
        except Damaged as error:
            raise _BaseDamaged(str(error)) from error
    needed = (*plan.local_point.needs, *plan.local_point.links) if plan.local_point else ()
    named = await with_linked(session.remote, run, (run.owners[path] for path in needed if path in run.owners))
    await restorer.companions(run, [*wanted, *(entry for entry in named if entry.path not in plan.staying)])

    present = {path: each.order for path, each in plan.staying.items()}
    present |= {path: entry.order for path, entry in restorer.restored.items()}
    loose = LooseRestorer(session.remote, session.mover, target, extends=False, rank=session.group.rank)
    await loose.restore(run, present, restorer.files, lambda path: not session.excludes(path))
    pointers, dangling = _settle_pointers(company, plan, look, present)
    for path in dangling:
        target.move_aside(path, "it names a checkpoint that is not here")
    await restorer.finish(pointers)
    # Not the commit that a newer save on disk has replaced, or that save's own files would be hidden as borrowed.
    owners = (run.owners[path] for path in plan.staying if path in run.owners)
    here = [*restorer.restored.values(), *(entry for entry in owners if entry.order >= present[entry.path])]
    # One node, too, borrows from a run that had several: it may never write their shards again.
    borrowed = await borrowed_from(session, here, pointers)
    return replace(plan, record=plan.record.but(borrowed=borrowed))


def _view(session: Session, manifest: Manifest) -> list[Member]:
    group, members = session.group, manifest.view(session.group.rank)
    # Cut for another number of nodes, a checkpoint has no files that are this node's own.
    if not session.settings.own_files or group.share == "whole" or manifest.nodes != len(group.others) + 1:
        return members
    return [each for each in members if each.node == group.rank or each.kind == "dir" or each.path in manifest.markers]


def _is_superseded(entry: Entry, run: Run, plan: Plan) -> bool:
    """Whether a newer save on disk stands in for it."""
    is_only_a_head = run.heads.get(entry.series) == entry
    return any(
        each.order > entry.order
        and (each.save.path == entry.path or (is_only_a_head and each.save.series == entry.series))
        for each in plan.staying.values()
    )


def _clear_the_way(target: Target, plan: Plan) -> None:
    above_staying = {parent for path in plan.staying for parent in paths.parents(path)}
    for save, why in plan.leaving:
        for path in _tops(save, above_staying):
            target.move_aside(path, why)


def _tops(save: Save, spared: set[str]) -> list[str]:
    """A checkpoint's directory goes whole: left behind empty, it would still be what the trainer resumes from."""
    files = set(save.files) - spared
    return sorted(
        (path for path in files if files.isdisjoint(paths.parents(path))), key=lambda path: path not in save.markers
    )


def _settle_pointers(
    company: Company, plan: Plan, look: Look, present: dict[str, Order]
) -> tuple[list[StoredTrainerPointer], list[str]]:
    """The trainer pointers to have, each naming the newest that it can; and those on disk that can name nothing."""
    local = [*look.survey.pointers, *(plan.local_point.pointers if plan.local_point else ())]
    chosen: dict[str, StoredTrainerPointer] = {}
    for pointer in (*(StoredTrainerPointer.of(found) for found in local if found.names), *company.pointers):
        rival = chosen.get(pointer.path)
        if all(name in present for name in pointer.names) and (
            rival is None or present[pointer.names[0]] > present[rival.names[0]]
        ):
            chosen[pointer.path] = pointer
    return list(chosen.values()), [found.path for found in look.survey.pointers if found.path not in chosen]
