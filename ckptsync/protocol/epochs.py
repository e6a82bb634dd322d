"""Whether `watch` or `sync` may write from this directory, and the swap that makes it the writer."""

from typing import NoReturn

import structlog

from ckptsync.detect.model import Save
from ckptsync.errors import NotOurs
from ckptsync.protocol.catalog import signature
from ckptsync.protocol.pointer import Entry, Order, Pointer
from ckptsync.protocol.run import Run
from ckptsync.session import Look, Session
from ckptsync.state import EpochRecord

log = structlog.get_logger()


def is_current(record: EpochRecord | None, run: Run) -> bool:
    return record is not None and record.member in run.pointer.members


def next_epoch(session: Session, run: Run | None, member: str) -> Run:
    nonce = session.world.token()
    if run is None:
        return Run(Pointer(run=session.world.token(), epoch=1, nonce=nonce, members=(member,)), ())
    base = run.latest.id if run.latest else None
    return run.but(epoch=run.pointer.epoch + 1, base=base, nonce=nonce, members=(member,))


def comes_before(save: Save, entry: Entry, finished_ns: int) -> bool:
    """For a directory whose past is unknown. A copy scrambles mtimes, so within a series the steps count first."""
    if save.series == entry.series and save.step is not None and entry.step is not None and save.step != entry.step:
        return save.step < entry.step
    return save.finished_ns < finished_ns


def just_before(save: Save, entry: Entry) -> Order:
    return entry.order[0], min(save.finished_ns, entry.order[1] - 1)


async def become_writer(session: Session, take_over: int | None) -> EpochRecord:
    """Never writes into the run directory. Raises `NotOurs`, naming the ways on."""
    while True:
        run = await session.ledger.refresh()
        record = session.state.record()
        opened, record = await _decide(session, run, record, take_over)
        # Before the swap, or a kill between the two would leave an epoch that no directory can claim.
        session.state.keep_record(record)
        if await session.ledger.open(opened):
            record = record.but(run=opened.pointer.run)
            session.state.keep_record(record)
            return record


async def _decide(
    session: Session, run: Run | None, record: EpochRecord | None, take_over: int | None
) -> tuple[Run, EpochRecord]:
    member = record.member if record else session.world.token()
    if run is None:
        return next_epoch(session, None, member), EpochRecord(member=member)

    def refuse(why: str) -> NoReturn:
        epoch = run.pointer.epoch
        stale = "" if take_over is None else f" (--take-over {take_over} does not name the current epoch)"
        raise NotOurs(
            f"{why}{stale}. To bring the stored run back into {session.root}, stop the trainer and add --resume. "
            f"To go on from this directory as it is, add --take-over {epoch}. For a new run, give another destination"
        )

    where = session.remote.location
    look = await session.look(recognise=True)
    if take_over != run.pointer.epoch:
        if record and record.resuming:
            refuse(f"a resume of {session.root} was cut short")
        if record and is_current(record, run):
            if was_wiped(session, run, look):
                refuse(f"{where} holds checkpoints of this run, and {session.root} has none of them: it was wiped")
            return run.but(nonce=session.world.token()), record
        if record and record.run == run.pointer.run:
            refuse(f"another writer has taken {where} over since this directory was last synced")
        if run.latest and not session.catalog.is_unchanged(run.latest, look.scan):
            refuse(f"{where} holds a run whose newest checkpoint, {run.latest.path!r}, is not in {session.root}")
        if beat := await session.heart.predecessor(member, wait=0):
            refuse(f"{beat.host!r} (pid {beat.pid}) is writing to {where}")
        if session.ledger.found is not run:
            return await _decide(session, session.ledger.found, record, take_over)
    # `run` stays as it was, so that a fenced directory is still fenced if the swap is lost.
    joined = EpochRecord(member=member, run=record.run if record else None, inherited=_inherited(session, look))
    return next_epoch(session, run, member), joined


def was_wiped(session: Session, run: Run, look: Look) -> bool:
    """Whether it holds no stored checkpoint, nor a later save. A trainer that began again at 0 would bury the run."""
    saves = look.survey.saves
    if run.latest is None or look.survey.remains or any(session.catalog.entry_of(save, look.scan) for save in saves):
        return False
    heads = (
        (save, run.heads.get(save.series, run.latest)) for save in saves if save.role in ("resume", run.latest.role)
    )
    return all(comes_before(save, head, head.finished_ns) for save, head in heads)


def _inherited(session: Session, look: Look) -> dict[str, Order]:
    matched = [(save, session.catalog.entry_of(save, look.scan)) for save in look.survey.saves]
    committed = [(entry, save) for save, entry in matched if entry and not entry.abandoned]
    if not committed:
        return {}
    anchor, here = max(committed, key=lambda pair: (pair[0].role == "resume", pair[0].rank))
    return {
        signature(save, look.scan.nodes): just_before(save, anchor)
        for save, entry in matched
        if entry is None and comes_before(save, anchor, here.finished_ns)
    }
