"""What comes back with `latest`: the rest of its restore point, and the newest of all that stood beside it."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from ckptsync.base import paths
from ckptsync.base.log import log
from ckptsync.base.tasks import each
from ckptsync.detect.names import base, is_export, is_result
from ckptsync.detect.numbers import guessed_step
from ckptsync.detect.runs import lineage_of, number_in, role_in_run, run_of
from ckptsync.detect.shape import is_by_product
from ckptsync.format.pointer import Entry, Order, StoredTrainerPointer
from ckptsync.format.run import Run
from ckptsync.history.choose import with_linked
from ckptsync.history.trainer_pointers import TrainerPointers
from ckptsync.transfer.client import StoreClient


@dataclass(frozen=True)
class Company:
    entries: list[Entry]
    """`latest` first, and then the other checkpoints of its save."""
    pointers: list[StoredTrainerPointer]
    state: list[StoredTrainerPointer]
    """The small files that change with the saves. They count for more than `pointers` and the loose files."""
    roles: frozenset[str]
    """Of all such files, in this point or not."""
    ends: dict[str, Order]
    """By run, where its restore point lies."""
    saved: Collection[str] = ()
    """The files of its checkpoints. The `meta_300.json` of a save that has no weights yet is still a loose file."""

    @cached_property
    def _numbers(self) -> dict[tuple[str, str], int]:
        """By run and role, the highest that the point has."""
        beside = (path for path in self.saved if guessed_step(base(path)) is not None and not is_by_product(base(path)))
        numbered = sorted((number_in(path) or 0, path) for path in (*beside, *(file.path for file in self.state)))
        return {(run_of(path), role_in_run(path)): number for number, path in numbered}

    def is_later(self, path: str, written: Order) -> bool:
        """Whether a loose file is the state of a save after the point."""
        run, role = run_of(path), role_in_run(path)
        if run not in self.ends:
            return False
        if (run, role) in self._numbers:
            return (number_in(path) or 0) > self._numbers[run, role]
        return role in self.roles and written > self.ends[run]


async def company_of(client: StoreClient, run: Run, *, to_resume: bool) -> Company:
    """A copy also gets what a trainer would not read: series that it has deleted, and its earlier launches."""
    run = run.settled
    live = {entry.path: entry for entry in run.live}
    heads = [*reversed(run.newest_by_series.values())]
    heads = _without_earlier_launches(heads) if to_resume else heads
    leads = newest_points(run, heads)
    wanted = {entry.path: entry for entry in ([run.latest, *run.whole_save(run.latest)] if run.latest else ())}
    gone = {series for lead in leads.values() for series in (lead.point.gone if lead.point and to_resume else ())}
    for entry in heads:
        if entry.series not in gone or entry.rank > leads[run_of(entry.path)].rank:
            wanted.setdefault(entry.path, entry)
    roles = _roles_in_force(run)
    state = await _state_of(client, run, leads.values(), roles)
    state = [file for file in state if all(name in live for name in file.names)]
    # A file may have been taken for state before its directory was known for a checkpoint.
    state = [file for file in state if live.keys().isdisjoint((file.path, *paths.parents(file.path)))]
    pointers = await TrainerPointers(client).choose(run.live, live)
    if to_resume:
        runs = {run_of(entry.path) for entry in heads}
        pointers = [pointer for pointer in pointers if run_of(pointer.names[0]) in runs or not run_of(pointer.path)]
    named = [path for entry in wanted.values() for path in entry.needs]
    named += [path for lead in leads.values() if lead.point for path in lead.point.kept]
    in_force = {pointer.path: pointer for pointer in (*pointers, *state)}.values()
    for path in (*named, *(name for pointer in in_force for name in pointer.names)):
        if path in live:
            wanted.setdefault(path, live[path])
    entries = await with_linked(client, run, wanted.values())
    for entry in entries:
        for path in (path for path in entry.links or () if path not in run.newest_by_name):
            log.error("a checkpoint links to one that is not stored", checkpoint=entry.path, links_to=path)
    ends = {name: max(entry.order for entry in run.whole_save(lead)) for name, lead in leads.items() if lead.point}
    return Company(entries, pointers, state, roles, ends)


def newest_points(run: Run, heads: Iterable[Entry]) -> dict[str, Entry]:
    """By run, the lead of its last save."""
    ranked = sorted((entry for entry in heads if entry.role == "resume"), key=lambda entry: entry.rank)
    return {run_of(entry.path): run.whole_save(entry)[0] for entry in (*ranked, *filter(None, [run.latest]))}


def _roles_in_force(run: Run) -> frozenset[str]:
    """Scores and notes of the best so far may change between two saves. The newest serves, unless the run went back."""
    latest = run.latest
    if latest and any(entry.abandoned and entry.rank > latest.rank for entry in run.entries):
        # What has come with only this save so far is likelier to be its state than a note that was edited since.
        recorded = (role_in_run(ref.path) for ref in (latest.point.files if latest.point else ()))
        return run.state_roles | set(recorded)
    return frozenset(
        role for role in run.state_roles if not (is_by_product(role) or is_result(role) or is_export(base(role)))
    )


async def _state_of(
    client: StoreClient, run: Run, leads: Iterable[Entry], roles: frozenset[str]
) -> list[StoredTrainerPointer]:
    ranked = sorted(leads, key=lambda lead: (lead == run.latest, lead.rank))
    refs = {ref.path: (lead, ref) for lead in ranked for ref in (lead.point.files if lead.point else ())}
    store = TrainerPointers(client)
    wanted = (pair for path, pair in refs.items() if role_in_run(path) in roles)
    return list(filter(None, await each(wanted, lambda pair: store.load(*pair))))


def _without_earlier_launches(heads: list[Entry]) -> list[Entry]:
    """Some trainers make a new folder each time that they start. Two folders in one writer epoch are two runs."""
    lineages = defaultdict(list)
    for head in heads:
        lineages[lineage_of(head.series)].append(head)

    def is_superseded(head: Entry) -> bool:
        others = [other for other in lineages[lineage_of(head.series)] if other is not head]
        later = [other for other in others if other.order[0] > head.order[0]]
        is_overtaken = any(not (head.reach and other.reach) or other.reach >= head.reach for other in later)
        return is_overtaken and all(other.order[0] != head.order[0] for other in others)

    return [head for head in heads if not is_superseded(head)]
