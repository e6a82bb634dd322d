"""What a copy takes from its source, and what its target's pointer then says."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from ckptsync.base import paths
from ckptsync.errors import UsageError
from ckptsync.format.pointer import Entry
from ckptsync.format.run import Run
from ckptsync.history.choose import Ask, find_point
from ckptsync.history.company import Company, company_of
from ckptsync.stores.spec import Location
from ckptsync.transfer.client import StoreClient


@dataclass(frozen=True)
class CopyPlan:
    source: Run
    """For a fork, as it would be after a rollback."""
    entries: list[Entry]
    """Newest first, since retention at the source takes those last."""
    company: Company
    """What a resume needs. The copy is no use without all of it."""
    is_fork: bool

    @classmethod
    async def of(cls, client: StoreClient, run: Run, ask: Ask) -> Self:
        if not ask:
            company = await company_of(client, run, to_resume=False)
            needed = {entry.id for entry in company.entries}
            entries = sorted(run.entries, key=lambda entry: (entry.id in needed, entry.rank), reverse=True)
            return cls(run, entries, company, is_fork=False)
        lead = run.whole_save(find_point(run, ask, client.location))[0]
        as_then = run.rolled_back(lead, run.cutoff(lead))
        company = await company_of(client, as_then, to_resume=False)
        # A fork has no future yet, and no evaluator has seen it.
        entries = [as_then.by_id[each.id].but(successor=None, behind=None, acks={}) for each in company.entries]
        return cls(as_then, entries, company, is_fork=True)

    def needs(self, entry: Entry) -> bool:
        return any(each.id == entry.id for each in self.company.entries)

    def due_at(self, target: Run, where: Location) -> list[Entry]:
        """What was pruned at the target is not sent again."""
        latest = self.source.latest
        if self.is_fork and latest and target.latest and target.latest.rank > latest.rank:
            raise UsageError(f"{where} already has a later checkpoint, {target.latest.path!r}; give a new destination")
        return [entry for entry in self.entries if entry.id not in target.pruned or self.needs(entry)]

    def leaves_out(self, path: str, copied: Collection[str]) -> bool:
        """Whether a loose file lies in a checkpoint that is not among the names `copied`."""
        places = (place for place in (path, *paths.parents(path)) if self.source.is_reused(place))
        return self.is_fork and next(places, None) not in (None, *copied)

    def applied(self, target: Run, arrived: Collection[Entry]) -> Run:
        """It only adds: a checkpoint that the source has pruned since an earlier copy stays."""
        source, theirs = self.source, {entry.id: entry for entry in arrived}
        new_tags = {tag for entry in arrived for tag in entry.tags}

        def merged(ours: Entry) -> Entry:
            entry = theirs.get(ours.id, ours)
            # A tag that has moved at the source moves here too. No other is ever taken away.
            tags = {*(tag for tag in ours.tags if tag not in new_tags), *(entry.tags if ours.id in theirs else ())}
            return entry.but(
                tags=tuple(sorted(tags)),
                marked=entry.marked or ours.marked,  # Somebody may have marked it here.
                abandoned=entry.abandoned or self._is_left_behind(entry),
            )

        entries = {entry.id: merged(entry) for entry in target.entries}
        entries |= {each.id: theirs[each.id] for each in source.entries if each.id in theirs.keys() - entries.keys()}
        pointer = source.pointer
        changed = target.but(
            entries.values(),
            checkpoint=entries[source.latest.id] if source.latest else target.latest,
            pruned=tuple(gone for gone in target.pointer.pruned if gone.id not in entries),
            busy_with=None,
            epoch=(epoch := max(pointer.epoch, target.pointer.epoch)),
            ended_in=epoch if source.has_ended and not self.is_fork else None,
            habits=pointer.habits,
        )
        if not self.is_fork:
            changed = changed.but(commits=pointer.commits, restores=pointer.restores)
        return target if changed == target else changed

    def _is_left_behind(self, entry: Entry) -> bool:
        """By a rollback at the source, which may have pruned it since."""
        source = self.source
        if known := source.by_id.get(entry.id) or source.pruned.get(entry.id):
            return known.abandoned
        return source.latest is not None and entry.role == "resume" and entry.rank > source.latest.rank
