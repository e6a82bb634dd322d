"""Makes a run directory ready for the trainer, and takes the run over. It assumes that no trainer is running."""

from collections.abc import Awaitable
from dataclasses import dataclass, field, replace
from functools import partial

from ckptsync.base import paths
from ckptsync.base.log import log
from ckptsync.base.tasks import race
from ckptsync.detect.model import Save
from ckptsync.errors import CkptsyncError, Damaged, NoCheckpoint, UsageError
from ckptsync.format import keys
from ckptsync.format.documents import Document
from ckptsync.format.manifest import Manifest, Member
from ckptsync.format.pointer import Entry
from ckptsync.format.run import Run
from ckptsync.history import pending_work
from ckptsync.history.choose import Ask, before, find, find_point, with_linked
from ckptsync.history.company import Company, company_of
from ckptsync.history.heartbeat import LONGEST_WAIT, Heart
from ckptsync.history.pending_work import PendingWork
from ckptsync.history.pointer_store import History
from ckptsync.history.repository import Repository
from ckptsync.nodes.joining import Applicant, Roll, request_restart
from ckptsync.nodes.on_disk import borrowed_from, left_behind, parts_on_disk
from ckptsync.restore.checkpoints import Restorer
from ckptsync.restore.loose_files import LooseRestorer
from ckptsync.restore.target import Target
from ckptsync.resume.left_on_disk import look_at
from ckptsync.resume.plan import Choice, Plan, plan_resume
from ckptsync.resume.small_files import SmallFiles
from ckptsync.resume.unstored_health import why_unhealthy
from ckptsync.settings import NodeSettings
from ckptsync.sharing.helper import helping_until
from ckptsync.sharing.mover import with_helpers
from ckptsync.stores.base import Expect
from ckptsync.transfer.client import StoreClient
from ckptsync.workspace.group import Group
from ckptsync.workspace.state import EpochRecord
from ckptsync.workspace.workspace import ScanResult, Workspace


@dataclass(frozen=True)
class ResumePoint:
    path: str
    step: int | None
    is_stored: bool = field(default=False, compare=False)
    """Not a newer save on disk."""


class _LocalPoint(Document):
    """Tells the other nodes of a save on node 0's disk that is newer than all that is stored."""

    path: str
    step: int | None


class _BaseDamaged(Damaged):
    """The checkpoint that the epoch opened on cannot be restored."""


async def resume(
    repo: Repository, workspace: Workspace, settings: NodeSettings, ask: Ask, *, everything: bool = False
) -> ResumePoint | None:
    """None on a first start. In a group it returns only once every node has the same checkpoint.

    `everything` brings the older checkpoints too.
    """
    workspace.borrow({})
    repo.history.member = None
    plan = await (
        _follow(repo, workspace, settings, ask)
        if workspace.group.rank
        else _resume_node_0(repo, workspace, settings, ask)
    )
    if everything and workspace.group.rank not in workspace.group.sharing:
        plan = await _bring_older(repo, workspace, settings, plan)
    point = await _point(repo.history, workspace, plan)
    # Last of all: a restore that was cut short must not pass for done, or the trainer would start from step 0.
    workspace.state.keep_record(plan.record.but(resuming=None, run=repo.history.run.pointer.run))
    return point


async def _bring_older(repo: Repository, workspace: Workspace, settings: NodeSettings, plan: Plan) -> Plan:
    run = plan.opened.settled
    target = Target(workspace.root, workspace.state, f"epoch-{run.pointer.epoch}")
    restorer = Restorer(repo.history, repo.mover, target, view=partial(_view, workspace.group, settings))
    older = (entry for entry in run.newest_by_name.values() if not entry.abandoned and not target.node(entry.path))
    await race(restorer.companions(run, list(older)), *_signs_of_life(repo, workspace, settings))
    await restorer.finish(())
    borrowed = await borrowed_from(repo, workspace, list(restorer.restored.values()), [])
    return replace(plan, record=plan.record.but(borrowed={**plan.record.borrowed, **borrowed}))


def _signs_of_life(repo: Repository, workspace: Workspace, settings: NodeSettings) -> list[Awaitable[object]]:
    return [] if workspace.group.rank else [Heart(repo.history, settings.heartbeat).keep_beating()]


async def _point(history: History, workspace: Workspace, plan: Plan) -> ResumePoint | None:
    """Where nodes name their parts differently, each is told of its own."""
    group, point = workspace.group, plan.local_point or _base(history.run)
    if group.rank in group.sharing or (group.rank and _base(history.run) is None):
        local = await history.client.load_message(_LocalPoint, keys.local_point(history.run.pointer.epoch))
        if local or _base(history.run) is None:
            return _in_step_with(local, workspace, plan)
    if isinstance(point, Entry) and group.rank in group.others:
        manifest = await history.manifest(point)
        if group.own(manifest) and (name := manifest.local_name(group.rank)):
            return ResumePoint(name.path, point.step, is_stored=True)
    return ResumePoint(point.path, point.step, is_stored=isinstance(point, Entry)) if point else None


def _in_step_with(point: _LocalPoint | None, workspace: Workspace, plan: Plan) -> ResumePoint | None:
    """A part here may look finished, though node 0 never finished that save."""
    saves = [each.save for each in plan.staying.values()]
    later = [save for save in saves if point is None or (point.step is not None and (save.step or 0) > point.step)]
    target = Target(workspace.root, workspace.state, f"epoch-{plan.opened.pointer.epoch}")
    staying = {path: each for path, each in plan.staying.items() if each.save not in later}
    leaving = [(save, "node 0 has not finished it") for save in later]
    _clear_the_way(target, replace(plan, staying=staying, leaving=leaving))
    if point is None:
        return None
    alike = (save.path for save in saves if save.step == point.step and save.role == "resume")
    path = point.path if point.path in staying else next(alike, point.path)
    if workspace.runtime.disk.node(f"{workspace.root}/{path}") is None:
        log.warning("node 0 resumes from a save that is neither stored yet nor on this node", checkpoint=path)
        return None
    return ResumePoint(path, point.step)


def _base(run: Run) -> Entry | None:
    """Not `latest`, which node 0 may have moved by the time that another node reads the pointer."""
    return run.by_id.get(run.pointer.base or "")


async def _resume_node_0(repo: Repository, workspace: Workspace, settings: NodeSettings, ask: Ask) -> Plan:
    history, where = repo.history, repo.client.location
    record = workspace.state.record()
    if run := await history.refresh():
        if ask.is_choice_in(run):
            find_point(run, ask, where)  # A mistyped step must end nobody's group.
        await request_restart(repo.client, run)
    if beat := await Heart(repo.history, settings.heartbeat).predecessor(
        record.member if record else None, LONGEST_WAIT
    ):
        log.warning("the last writer is still running; taking the run over from it", host=beat.host, pid=beat.pid)
    roll = Roll(repo, workspace, settings, is_resuming=True)
    damaged: list[str] = []
    fallback: Ask | None = None
    while True:
        others = await roll.call()
        began = repo.runtime.now()
        run = await history.refresh()
        asked = find(run, fallback or ask, where) if fallback or ask.is_choice_in(run) else None
        plan, scanned = await _plan(repo, workspace, run, Choice(asked, damaged, others), healthy=ask.healthy)
        await _record_renamed(repo.client, run, plan.opened)
        if not await history.open(plan.opened):
            continue
        try:
            restored: Plan = await race(
                _carry_out_with(roll, repo, workspace, settings, plan, scanned),
                Heart(repo.history, settings.heartbeat).keep_beating(),
            )
            break
        except _BaseDamaged as error:
            base = history.run.latest
            assert base is not None
            fit = (each for each in before(history.run, base) if not (ask.healthy and history.run.unhealthy_part(each)))
            older = next(fit, None)
            if ask or older is None:
                way_on = f"try --checkpoint {older.id} ({older.path!r})" if older else "there is none before it"
                raise Damaged(f"the checkpoint {base.path!r} is damaged: {error}; {way_on}") from error
            log.error(
                "DAMAGED: resuming from an older checkpoint", damaged=base.path, older=older.path, cause=str(error)
            )
            damaged.append(base.id)
            fallback = Ask(checkpoint=older.id)
    if history.run.latest:
        seconds = repo.runtime.now() - began
        repo.progress.observe_restore(seconds)
        await history.update(lambda run: run.with_restore(seconds))
    if workspace.group.nodes > 1 and (local := restored.local_point):
        data = _LocalPoint(path=local.path, step=local.step).encode()
        await repo.client.write(keys.local_point(history.run.pointer.epoch), data, Expect.ANYTHING)
    await roll.let_start()
    return restored


async def _carry_out_with(
    roll: Roll, repo: Repository, workspace: Workspace, settings: NodeSettings, plan: Plan, scanned: ScanResult
) -> Plan:
    plan = await with_helpers(repo, workspace, partial(_carry_out, repo, workspace, settings, plan, scanned))
    try:
        await roll.hear_restored()
    except Damaged as error:
        raise _BaseDamaged(str(error)) from error
    return plan


async def _follow(repo: Repository, workspace: Workspace, settings: NodeSettings, ask: Ask) -> Plan:
    """No node falls back alone: this one restores what node 0 chose, or says that it cannot."""
    applicant = Applicant(repo, workspace, settings, is_resuming=True)

    async def follow() -> Plan:
        while True:
            run = await applicant.listing()
            began, epoch = repo.runtime.now(), run.pointer.epoch
            try:
                plan = await _restore_base(repo, workspace, settings, run, applicant.member)
            except _BaseDamaged as error:
                log.error("DAMAGED: this node cannot restore the checkpoint", cause=str(error))
                plan = None
            applicant.report(epoch, restored=plan is not None)
            if await helping_until(repo, workspace, applicant.may_start(epoch)) and plan:
                repo.progress.observe_restore(repo.runtime.now() - began)
                return plan

    plan: Plan = await race(follow(), applicant.keep_announcing())
    base = _base(repo.history.run)
    if ask.is_choice_in(repo.history.run) and find(repo.history.run, ask, repo.client.location) != base:
        raise UsageError("node 0 has resumed from another checkpoint; give every node the same flags")
    return plan


async def _restore_base(repo: Repository, workspace: Workspace, settings: NodeSettings, run: Run, member: str) -> Plan:
    if workspace.group.rank in workspace.group.sharing:
        return Plan(run, EpochRecord(member=member), {}, [], None)
    return await _carry_out(repo, workspace, settings, *await _plan(repo, workspace, run, Choice(member=member)))


async def _plan(
    repo: Repository, workspace: Workspace, run: Run | None, choice: Choice, *, healthy: bool = False
) -> tuple[Plan, ScanResult]:
    record = workspace.state.record()
    if run and record:
        # The scan shows borrowed files, and would take the shard of a node that has left for part of a later save.
        target = Target(workspace.root, workspace.state, f"epoch-{run.pointer.epoch}")
        for path in await left_behind(repo, workspace, run, record.borrowed):
            target.move_aside(path, "it is another node's file of an earlier save")
    scanned = await workspace.scan(recognise=True, trainer="stopped")
    _require_readable(workspace.root, scanned)
    if workspace.group.share == "whole":
        finished = [save for save in scanned.detected.saves if save.state == "finished"]
        stored = {save.path: entry for save in finished if (entry := workspace.index.entry_of(save, scanned.scan))}
        # What several nodes saved is not this node's own, and is no new save for that.
        stored |= await parts_on_disk(
            repo.history, workspace.group, scanned, [save for save in finished if save.path not in stored]
        )
    else:
        stored = await parts_on_disk(repo.history, workspace.group, scanned, scanned.detected.saves)
    left = await look_at(workspace, run, scanned)
    plan = plan_resume(workspace, run, record, scanned, stored, choice, left)
    if healthy and (point := plan.local_point):
        own = [each.save for path, each in plan.staying.items() if point in (each.save, left.leads.get(path))]
        if why := await why_unhealthy(repo, scanned.scan, own):
            if run is None or run.latest is None:
                raise NoCheckpoint(f"{why}; `ckptsync sync` checks and stores the others, for --healthy to choose from")
            log.warning("passing over a save that is on this disk only", cause=why)
            plan = plan_resume(workspace, run, record, scanned, stored, replace(choice, asked=run.latest), left)
    workspace.state.keep_record(plan.record)
    return plan, scanned


def _require_readable(root: str, scanned: ScanResult) -> None:
    for save in scanned.detected.saves:
        if save.state == "unreadable":
            way_on = "; run ckptsync as the trainer's user" if save.reason.startswith("no permission") else ""
            raise CkptsyncError(f"cannot check {root}/{paths.shown(save.path)}: {save.reason}{way_on}")


async def _record_renamed(client: StoreClient, run: Run | None, opened: Run) -> None:
    """After a rollback some names stand for older saves again, and the next watcher must publish those."""
    names = [path for path, entry in opened.newest_by_name.items() if run and run.newest_by_name[path].id != entry.id]
    if names:
        await pending_work.write(client, PendingWork(id=client.runtime.token(), publish=tuple(names)))


async def _carry_out(
    repo: Repository, workspace: Workspace, settings: NodeSettings, plan: Plan, scanned: ScanResult
) -> Plan:
    """Gives the plan, with the record of what was borrowed."""
    run = plan.opened
    repo.runtime.disk.make_dirs(workspace.root)
    target = Target(workspace.root, workspace.state, f"epoch-{run.pointer.epoch}")
    company = await company_of(repo.client, run, to_resume=True)
    wanted = [entry for entry in company.entries if not _is_superseded(entry, run, plan)]
    await repo.runtime.offload(partial(_clear_the_way, target, plan))

    restorer = Restorer(repo.history, repo.mover, target, view=partial(_view, workspace.group, settings))
    if run.latest and plan.local_point is None:
        try:
            for entry in (run.latest, *(entry for entry in run.whole_save(run.latest) if entry != run.latest)):
                await restorer.checkpoint(entry)
        except Damaged as error:
            raise _BaseDamaged(str(error)) from error
    needed = (*plan.local_point.needs, *plan.local_point.links) if plan.local_point else ()
    named = await with_linked(
        repo.client, run, (run.newest_by_name[path] for path in needed if path in run.newest_by_name)
    )
    await restorer.companions(run.settled, [*wanted, *(entry for entry in named if entry.path not in plan.staying)])

    present = {path: each.order for path, each in plan.staying.items()}
    present |= {path: entry.order for path, entry in restorer.restored.items()}
    loose = LooseRestorer(repo.client, repo.mover, target, extends=False, rank=workspace.group.rank)
    company = _as_on_another_node(company) if workspace.group.rank else replace(company, saved=restorer.files)
    small = SmallFiles(company, plan, scanned, present)
    taken = {*restorer.files, *(file.path for file in small.state)}
    await loose.restore(
        run, present, taken, lambda path: not workspace.excludes(path), None if plan.local_point else company
    )
    for path, why in small.leaving():
        target.move_aside(path, why)
    await restorer.finish(pointers := small.to_write())
    # Not the commit that a newer save on disk has replaced, or that save's own files would be hidden as borrowed.
    newest_by_name = (run.newest_by_name[path] for path in plan.staying if path in run.newest_by_name)
    here = [*restorer.restored.values(), *(entry for entry in newest_by_name if entry.order >= present[entry.path])]
    # One node, too, borrows from a run that had several: it may never write their shards again.
    borrowed = await borrowed_from(repo, workspace, here, pointers)
    return replace(plan, record=plan.record.but(borrowed=borrowed))


def _as_on_another_node(company: Company) -> Company:
    """Its own files of those names may have other bytes, and stay loose."""
    return replace(company, state=[], roles=frozenset())


def _view(group: Group, settings: NodeSettings, manifest: Manifest) -> list[Member]:
    members = manifest.view(group.rank)
    # Cut for another number of nodes, a checkpoint has no files that are this node's own.
    if not settings.own_files or group.share == "whole" or manifest.nodes != len(group.others) + 1:
        return members
    return [each for each in members if each.node == group.rank or each.kind == "dir" or each.path in manifest.markers]


def _is_superseded(entry: Entry, run: Run, plan: Plan) -> bool:
    """Whether a newer save on disk stands in for it."""
    is_kept = any(entry.path in each.point.kept for each in run.newest_by_series.values() if each.point)
    is_only_newest_of_series = run.settled.newest_by_series.get(entry.series) == entry and not is_kept
    return any(
        each.order > entry.order
        and (each.save.path == entry.path or (is_only_newest_of_series and each.save.series == entry.series))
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
