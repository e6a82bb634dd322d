"""Copies a run, or one save of it, to another destination. It never writes to the source.

The copy is the target's writer, and commits as a watcher does: a record of pending work, the files, the manifests, one
update of the pointer, and then the mirrored keys. Until its first commit the pointer is empty, and says so.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Final

from ckptsync.base.log import log
from ckptsync.base.progress import Transfer
from ckptsync.base.tasks import each, race
from ckptsync.errors import CkptsyncError, Damaged, NoCheckpoint, NotOurs, UsageError
from ckptsync.format import keys
from ckptsync.format.labels import Label
from ckptsync.format.manifest import Manifest, Member
from ckptsync.format.pointer import Entry, Pointer, StoredTrainerPointer
from ckptsync.format.run import Run
from ckptsync.format.verdict import Finding, Verdict
from ckptsync.history import health, pending_work, tags
from ckptsync.history.choose import Ask
from ckptsync.history.heartbeat import Heart
from ckptsync.history.nested_runs import require_own_place
from ckptsync.history.pending_work import PendingSave, PendingWork
from ckptsync.history.point_notes import note_point
from ckptsync.history.pointer_store import History
from ckptsync.history.publish import Publisher
from ckptsync.manage.copy_loose import LooseCopier
from ckptsync.manage.copy_plan import CopyPlan
from ckptsync.manage.finding import require_run
from ckptsync.manage.relay import Cargo, Relay
from ckptsync.restore.remote_read import read_block
from ckptsync.retention import pruning
from ckptsync.stores.base import MIN_PART_SIZE, Expect, Stat
from ckptsync.transfer.client import StoreClient

_ROUNDS: Final = 8
_HEARTBEAT: Final = 3.0


@dataclass(frozen=True)
class Copied:
    """What one copy did."""

    url: str
    latest: str | None
    """The path of the target's latest checkpoint."""
    step: int | None
    checkpoints: int
    """How many the target did not list before."""
    streamed: int
    """Bytes that passed through this machine."""
    copied_on_server: int


class _Overtaken(Exception):
    """The source's retention has taken a checkpoint that the copy cannot do without."""


class RunCopier:
    def __init__(self, source: StoreClient, target: StoreClient, relay: Relay) -> None:
        self._source, self._target, self._relay = source, target, relay
        self._from, self._to = History(source), History(target)
        self._failures: list[str] = []
        self._members: set[str] = set()

    async def copy(self, ask: Ask) -> Copied:
        plan = await self._plan(ask)
        await self._become_writer(plan)
        before, heart = self._to.run, Heart(self._to, _HEARTBEAT)
        verdict = Verdict.failed(f"a copy from {self._source.location} was cut short")
        try:
            await race(self._copy_until_whole(plan, ask), heart.keep_beating())
            if self._failures:
                names = ", ".join(map(repr, self._failures[:10]))
                raise Damaged(f"all else is copied, but these could not be read whole at the source: {names}")
            verdict = Verdict.of([Finding(state="remark", cause=f"copied from {self._source.location}")])
        finally:
            await heart.say_last_word(verdict)
        _warn_of_surprises(before, self._to.run)
        latest, new = self._to.run.latest, self._to.run.by_id.keys() - before.by_id.keys()
        path, step = (latest.path, latest.step) if latest else (None, None)
        return Copied(
            str(self._target.location), path, step, len(new), self._relay.streamed, self._relay.copied_on_server
        )

    async def _plan(self, ask: Ask) -> CopyPlan:
        run = await require_run(self._from)
        if run.half_done:
            raise NoCheckpoint(f"{self._source.location} cannot be copied: {run.half_done}")
        return await CopyPlan.of(self._source, run, ask)

    async def _become_writer(self, plan: CopyPlan) -> None:
        target, where, source = self._target, self._target.location, plan.source.pointer
        await target.retrying("probe", target.runtime.probe)
        while True:
            token, found = target.runtime.token, await self._to.refresh()
            if found is None:
                if listed := await target.list(""):
                    raise NotOurs(
                        f"{where} is not empty: it holds {listed[0].key!r}. The copy is put at the destination "
                        "itself, so end that with the new run's name"
                    )
                await require_own_place(self._to)
                pointer = Pointer(run=token(), epoch=source.epoch, nonce=token(), members=(token(),))
                found = Run(pointer.but(busy_with="cp", copy_of=source.run), ())
            elif found.pointer.run == source.run:
                raise UsageError(f"{where} is the run that is being copied; give another destination")
            elif found.pointer.copy_of != source.run:
                why = found.half_done or "it holds another run, or one that has been trained on since it was copied"
                raise NotOurs(f"cannot copy to {where}: {why}; give another destination")
            plan.due_at(found, where)
            if await self._to.take(found.but(nonce=token())):
                return

    async def _copy_until_whole(self, plan: CopyPlan, ask: Ask) -> None:
        for _ in range(_ROUNDS):
            with suppress(_Overtaken):
                return await self._copy_as_planned(plan)
            log.info("the source has pruned a checkpoint that was being copied; going on from what it has now")
            plan = await self._plan(ask)
        raise CkptsyncError(
            f"{self._source.location} prunes its checkpoints faster than they can be copied; "
            "keep one with `ckptsync tag`, and copy that with --tag"
        )

    async def _copy_as_planned(self, plan: CopyPlan) -> None:
        self._failures.clear()
        due = plan.due_at(self._to.run, self._target.location)
        await self._clear_records(keeping={entry.id for entry in due})
        names = plan.applied(self._to.run, due).newest_by_name
        arrived = [entry for entry in due if await self._bring(plan, entry, names[entry.path].id == entry.id)]
        loose = LooseCopier(self._source, self._target, self._relay, plan)
        await loose.copy(self._members)
        self._failures += loose.failures
        # A rollback at the source can make a name stand for a save that is here already.
        was = self._to.run.newest_by_name
        if renamed := tuple(path for path in was if names[path].id != was[path].id):
            await pending_work.write(self._target, PendingWork(id=self._target.runtime.token(), publish=renamed))
        run = await self._to.update(lambda run: plan.applied(run, arrived))
        await each(run.by_id, partial(note_point, self._target, run))
        await tags.write_notes(self._target, run, run.tagged)
        await self._publish(run)
        await self._clear_records(keeping=set())

    async def _clear_records(self, keeping: set[str]) -> None:
        """Removes what an earlier copy brought of checkpoints that are no longer wanted."""
        records = await pending_work.read_all(self._target)
        await self._to.refresh()  # If we are fenced already, they may be our successor's.
        doomed = [
            each for each in records if each.save and each.id not in keeping and each.id not in self._to.run.by_id
        ]
        await pruning.retire(self._to, doomed)
        await each(doomed, partial(pruning.purge, self._target))

    async def _publish(self, run: Run) -> None:
        records = [each for each in await pending_work.read_all(self._target) if not each.save or each.id in run.by_id]
        names = {name for each in records for name in (*each.publish, *([each.save.path] if each.save else ()))}
        publisher = Publisher(self._to)
        for name in sorted(names & run.newest_by_name.keys()):
            await publisher.checkpoint(run, run.newest_by_name[name], every_file=True)
        await publisher.trainer_pointers(run)
        await each((key for record in records for key in record.uploads), self._target.discard)
        await each(records, partial(pending_work.close, self._target))

    async def _bring(self, plan: CopyPlan, entry: Entry, stands_for_its_name: bool) -> bool:
        """Whether all its objects are now at the target."""
        here = self._to.run.by_id.get(entry.id)
        try:
            if here is None:
                await self._bring_files(entry, stands_for_its_name)
            elif stands_for_its_name:
                self._members.update(member.mirrored_key for member in (await self._to.manifest(here)).files)
            await self._bring_small_files(entry, here)
        except Damaged as error:
            if not await self._from.still_lists(entry):
                if plan.needs(entry):
                    raise _Overtaken from error
            elif plan.needs(entry):
                way_on = "`ckptsync verify --all` shows which others are good, and --step copies one"
                raise Damaged(f"the checkpoint {entry.path!r} is damaged: {error}; {way_on}") from error
            else:
                log.error("a checkpoint is damaged, and is not copied", checkpoint=entry.path, cause=str(error))
                self._failures.append(entry.path)
            return False
        finally:
            self._target.progress.transfer = None
        return True

    async def _bring_small_files(self, entry: Entry, here: Entry | None) -> None:
        """Its trainer pointers and state files, which may have been recorded after an earlier copy."""
        for sha256 in sorted(_small_files(entry) - _small_files(here)):
            await self._bring_document(keys.trainer_pointer(entry.id, sha256), StoredTrainerPointer.size_limit, sha256)

    async def _bring_document(self, key: str, limit: int, sha256: str) -> None:
        if (fetched := await self._source.read(key, limit, sha256)) is None:
            raise Damaged(f"{self._source.location.url(key)} is missing")
        await self._target.write(key, fetched.data, Expect.ANYTHING)

    async def _bring_files(self, entry: Entry, stands_for_its_name: bool) -> None:
        manifest = await self._from.manifest(entry)
        files = [member for member in manifest.files if member.kind == "file"]
        self._members.update(member.mirrored_key for member in manifest.files)
        may_mirror = stands_for_its_name and self._to.run.is_fresh_name(entry.path, entry.series, entry.step)
        mirrored = [member.mirrored_key for member in files if member.took_mirrored_key]
        large = [key for member in files if member.size > MIN_PART_SIZE for key in member.places(entry.id)]
        save = PendingSave(path=entry.path, series=entry.series, step=entry.step, plain_keys=tuple(mirrored))
        await pending_work.write(self._target, PendingWork(id=entry.id, save=save, uploads=tuple(large)))
        log.info("copying", checkpoint=entry.path, step=entry.step, bytes=entry.size)
        self._target.progress.transfer = Transfer("copying", entry.path, entry.size)
        await each(files, partial(self._bring_file, entry, may_mirror), self._target.link.slots)
        await self._bring_document(keys.manifest(entry.id), Manifest.size_limit, entry.manifest_sha256)

    async def _bring_file(self, entry: Entry, may_mirror: bool, member: Member) -> None:
        """A reader looks at both of its keys. The mirrored one is taken only if no other save can have a use for it."""
        key = keys.versioned(entry.id, member.node, member.mirrored_key)
        if _is_its_own(found := await self._target.stat(key), entry, member):
            return
        if may_mirror and member.took_mirrored_key:
            if _is_its_own(at_mirrored := await self._target.stat(member.mirrored_key), entry, member):
                return
            key, found = (member.mirrored_key, None) if at_mirrored is None else (key, found)
        cargo = Cargo(
            key,
            found.version if found else Expect.ABSENT,
            Label("checkpoint", save=entry.id, node=member.node).metadata(),
            member.blocks,
            partial(read_block, self._source, entry.id, member),
            hashes=member.hashes,
            original=await self._original(entry, member) if member.size > MIN_PART_SIZE else None,
        )
        await self._relay.carry(cargo)

    async def _original(self, entry: Entry, member: Member) -> tuple[str, Stat] | None:
        """None if no label vouches for it, as in a bucket that another tool copied. Then only its hashes can."""
        for key in member.places(entry.id):
            if (found := await self._source.stat(key)) and _is_its_own(found, entry, member):
                return key, found
        return None


def _warn_of_surprises(before: Run, after: Run) -> None:
    for tag, was in before.tagged.items():
        if (now := after.tagged.get(tag)) and now.id != was.id:
            said = "a tag has moved to where the source has it, and no longer keeps its old checkpoint"
            log.warning(said, tag=tag, was=was.path, id=was.id, now=now.path)
    if after.latest:
        health.warn_of(after, after.whole_save(after.latest), "the copy's latest save is unhealthy")


def _is_its_own(found: Stat | None, entry: Entry, member: Member) -> bool:
    if found is None or found.size != member.size:
        return False
    label = Label.of(found.metadata)
    return (label.kind, label.save, label.node or 0) == ("checkpoint", entry.id, member.node)


def _small_files(entry: Entry | None) -> set[str]:
    refs = (*entry.pointers, *(entry.point.files if entry.point else ())) if entry else ()
    return {ref.sha256 for ref in refs}
