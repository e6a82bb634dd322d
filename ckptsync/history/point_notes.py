"""A copy of each restore point, beside its lead. No manifest says what was saved together, and a repair must know."""

from contextlib import suppress

from ckptsync.base.tasks import each
from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.format.documents import Document
from ckptsync.format.pointer import Habit, Point
from ckptsync.format.run import Run
from ckptsync.stores.base import Expect
from ckptsync.transfer.client import StoreClient


class _Note(Document):
    point: Point
    habits: tuple[Habit, ...] = ()


async def note_point(client: StoreClient, run: Run, lead_id: str) -> None:
    """A trainer whose every save is one checkpoint alone needs none."""
    point, habits = run.by_id[lead_id].point, run.pointer.habits
    if point and (habits or point.parts or point.files or point.kept or point.gone):
        await client.write(keys.point(lead_id), _Note(point=point, habits=habits).encode(), Expect.ANYTHING)


async def with_noted_points(client: StoreClient, run: Run) -> Run:
    async def load(lead_id: str) -> _Note | None:
        with suppress(Damaged):
            return await client.load(_Note, keys.point(lead_id))
        return None

    ids = [entry.id for entry in run.entries]
    for lead_id, note in zip(ids, await each(ids, load), strict=True):
        if note:
            parts = tuple(part for part in note.point.parts if part in run.by_id and part != lead_id)
            run = run.with_point(lead_id, note.point.but(parts=parts), (), note.habits)
    return _holding_half_a_save(run)


def _holding_half_a_save(run: Run) -> Run:
    """What follows the last point, and lacks some of its parts, would come back beside the parts of an older save."""
    leads = [entry for entry in run.entries if entry.point]
    if not leads:
        return run
    last = run.whole_save(max(leads, key=lambda entry: entry.rank))
    series, end = {entry.series for entry in last}, max(entry.rank for entry in last)
    later = [entry for entry in run.entries if entry.series in series and entry.rank > end and not entry.lead]
    is_half = len(later) == len({entry.series for entry in later}) < len(series)
    return run.holding({entry.id for entry in later}, cut_short=False) if is_half else run
