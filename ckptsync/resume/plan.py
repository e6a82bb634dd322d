"""Chooses the resume point, and what may stay on disk beside it, before anything is written."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ckptsync.detect.model import Save
from ckptsync.detect.names import LATEST_WORDS, base, stem_words
from ckptsync.format.pointer import Entry, Order
from ckptsync.format.run import Run
from ckptsync.history.ordering import place_found
from ckptsync.resume.left_on_disk import LeftOnDisk
from ckptsync.resume.ownership import comes_before, is_current, just_before, next_epoch, was_wiped
from ckptsync.workspace.index import signature
from ckptsync.workspace.state import EpochRecord, Intent
from ckptsync.workspace.workspace import ScanResult, Workspace


@dataclass(frozen=True)
class Staying:
    save: Save
    order: Order


@dataclass(frozen=True)
class Choice:
    """On node 0: what was asked for, what proved damaged, and the other nodes. Elsewhere: the id that was listed."""

    asked: Entry | None = None
    damaged: Collection[str] = ()
    others: tuple[str, ...] = ()
    member: str | None = None


@dataclass(frozen=True)
class Plan:
    opened: Run
    """The run as the new epoch begins it."""
    record: EpochRecord
    staying: dict[str, Staying]
    """By path, the saves on disk that the trainer may find."""
    leaving: list[tuple[Save, str]]
    """The others, each with the reason."""
    local_point: Save | None
    """A save on disk that is newer than all that is stored."""
    left: LeftOnDisk | None = None
    """None if this disk has fallen behind the run, or the run is going back: then what is stored counts."""


def plan_resume(
    workspace: Workspace,
    run: Run | None,
    record: EpochRecord | None,
    scanned: ScanResult,
    stored: Mapping[str, Entry],
    choice: Choice,
    left: LeftOnDisk,
) -> Plan:
    """`stored` gives, by its path, the commit that each save on disk is or is a part of."""
    finished = [save for save in scanned.detected.saves if save.state == "finished" or save.path in stored]
    finished = [save for save in finished if save.path not in left.lacking]
    unsent = {signature(save, scanned.scan.nodes): save for save in finished if save.path not in stored}
    epoch, asked, member = run.pointer.epoch if run else 0, choice.asked, workspace.runtime.token()

    is_retry = bool(
        record and record.resuming and (record.resuming.from_epoch == epoch or (run and is_current(record, run)))
    )
    if record and record.resuming and is_retry:
        # What the cut-short try has restored in part must not pass for a newer save.
        orders = {name: order for name, order in record.inherited.items() if name in unsent}
        asked = asked or (run.by_id.get(record.resuming.rollback_to or "") if run else None)
        member = record.member
    else:
        orders = _orders(workspace, run, record, scanned, unsent)

    is_ahead = not asked and (
        run is None
        or run.latest is None
        or (is_retry and _is_whole(workspace))
        or _is_up_to_date(workspace, run, record, scanned)
    )
    # Stored, and held for the rest of a save that is here.
    held = [
        Staying(save, stored[save.path].order)
        for save in finished
        if is_ahead and save.path in stored and stored[save.path].held and not stored[save.path].abandoned
    ]
    if run and choice.member:
        # Node 0 has chosen, and may have gone back since the last try.
        opened, member, asked, orders = run, choice.member, None, _orders(workspace, run, record, scanned, unsent)
    else:
        if run and asked:
            series = {entry.series for entry in run.whole_save(asked)}
            cutoff = run.cutoff(asked, (order for name, order in orders.items() if unsent[name].series in series))
            orders = {name: order for name, order in orders.items() if cutoff is None or order < cutoff}
            run = run.rolled_back(asked, cutoff, choice.damaged)
        if run:
            run = _without_held(run, {stored[each.save.path].id for each in held})
        opened = next_epoch(workspace, run, (member, *choice.others))

    def is_outdated(name: str) -> bool:
        newest_of_name = opened.newest_by_name.get(unsent[name].path)
        return newest_of_name is not None and not newest_of_name.abandoned and newest_of_name.order > orders[name]

    orders = {name: order for name, order in orders.items() if not is_outdated(name)}
    local = [Staying(unsent[name], order) for name, order in orders.items()] + held
    staying = {each.save.path: each for each in local}
    for save in finished:
        entry = stored.get(save.path)
        if entry and opened.newest_by_name[entry.path].id == entry.id and not opened.by_id[entry.id].abandoned:
            staying[save.path] = Staying(save, entry.order)
    for save in scanned.pruned:
        head = opened.newest_by_series.get(save.series)
        if save.state == "finished" and head and comes_before(save, head, head.finished_ns):
            staying[save.path] = Staying(save, just_before(save, head))
            # In the new epoch it may no longer pass for the pruned save, and would then be the newest.
            orders[signature(save, scanned.scan.nodes)] = staying[save.path].order
    # With nothing to put in its place, the trainer is left with what it would have had without us.
    for save in scanned.detected.saves if opened.latest is None and not local else ():
        if save.path in left.likely_whole:
            staying[save.path] = Staying(save, (epoch, save.finished_ns))
    for path in _no_longer_last(staying) & stored.keys():
        del staying[path]
    leaving = [
        (save, _why_it_leaves(save, left))
        for save in (*scanned.detected.saves, *scanned.detected.remains, *scanned.pruned)
        if save.path not in staying
    ]
    intent = Intent(from_epoch=epoch, rollback_to=asked.id if asked else None)
    resuming = EpochRecord(member=member, run=record.run if record else None, resuming=intent, inherited=orders)
    is_settled = asked or (workspace.group.rank and opened.latest)
    newest = None if is_settled else _newer_than(opened.latest, local)
    lead = newest and left.leads.get(newest.path, newest)
    point = lead if lead and lead.path in staying else newest
    is_here = point or opened.latest is None or (is_ahead and not is_retry and opened.latest.path in staying)
    return Plan(opened, resuming, staying, leaving, point, left if is_here else None)


def _no_longer_last(staying: Mapping[str, Staying]) -> set[str]:
    """A trainer that died before it could delete `step=100-last.ckpt` refuses to choose between two such."""
    called_last = [each for each in staying.values() if stem_words(base(each.save.path)) & LATEST_WORDS]
    newest = {each.save.series: each for each in sorted(called_last, key=lambda each: each.order)}
    return {
        each.save.path
        for each in called_last
        if each.save.step is not None and each.save.step < (newest[each.save.series].save.step or 0)
    }


def _why_it_leaves(save: Save, left: LeftOnDisk) -> str:
    if save.state != "finished":
        return f"unfinished: {save.reason}"
    return (
        f"unfinished: {left.lacking[save.path]}"
        if save.path in left.lacking
        else "it is not part of the run as it resumes"
    )


def _without_held(run: Run, spared: Collection[str]) -> Run:
    """The rest of their saves will never come."""
    later = (entry for entry in run.live if entry.held and (run.latest is None or entry.rank > run.latest.rank))
    return run.abandoning([entry.id for entry in later if entry.id not in spared])


def _is_whole(workspace: Workspace) -> bool:
    """A part of a save on this disk says nothing of the other nodes' parts."""
    return workspace.group.nodes == len(workspace.group.sharing) + 1


def _is_up_to_date(workspace: Workspace, run: Run, record: EpochRecord | None, scanned: ScanResult) -> bool:
    return _is_whole(workspace) and is_current(record, run) and not was_wiped(workspace, run, scanned)


def _orders(
    workspace: Workspace, run: Run | None, record: EpochRecord | None, scanned: ScanResult, unsent: dict[str, Save]
) -> dict[str, Order]:
    """The place in the run of each uncommitted save that has one."""
    is_whole = _is_whole(workspace)
    if run is None or run.latest is None:
        # By the epoch, which all nodes see alike: one may have a record from a group that never formed.
        is_first = run is None or (workspace.group.rank and run.pointer.epoch == 1)
        older = unsent.keys() if is_whole or is_first or record is None else unsent.keys() & record.inherited.keys()
        return place_found({name: save for name, save in unsent.items() if name in older}, 0, None, workspace.settle)
    if record and _is_up_to_date(workspace, run, record, scanned):
        orders = place_found(unsent, run.pointer.epoch, run, workspace.settle)
        return {name: record.inherited.get(name, order) for name, order in orders.items()}
    # This directory fell behind, or belongs to a writer that was fenced: only what is plainly older may stay.
    base = run.latest
    return {
        name: just_before(save, base)
        for name, save in unsent.items()
        if save.finished_ns < base.finished_ns
        and comes_before(save, base, base.finished_ns)
        # However old, a part of a checkpoint would be resumed from in place of an export.
        and (is_whole or save.role != "resume" or base.role == "resume")
    }


def _newer_than(base: Entry | None, local: Collection[Staying]) -> Save | None:
    def status(role: str, order: Order, step: int | None) -> tuple[bool, Order, int]:
        return role == "resume", order, step or 0

    newest = max(local, key=lambda each: status(each.save.role, each.order, each.save.step), default=None)
    if newest is None:
        return None
    is_newer = base is None or (
        status(newest.save.role, newest.order, newest.save.step) > status(base.role, base.order, base.step)
    )
    return newest.save if is_newer else None
