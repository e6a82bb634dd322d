"""Removes checkpoints. First the pointer update drops them and retires their names; only then do objects go.

The writer and any number of `prune` processes may do this at once. A drop lands only on the very pointer that it was
decided on, and that pointer then lists what is still to be deleted.
"""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Final, Protocol

from ckptsync.base.log import log
from ckptsync.base.tasks import each
from ckptsync.errors import CkptsyncError, NoCheckpoint, UsageError
from ckptsync.format import keys
from ckptsync.format.labels import Label
from ckptsync.format.pointer import Entry, Pruned
from ckptsync.format.run import Run
from ckptsync.history import pending_work, stray_tails
from ckptsync.history.choose import Ask, find, known_metrics, links_of
from ckptsync.history.nested_runs import without_other_runs
from ckptsync.history.pending_work import PendingWork
from ckptsync.history.pointer_store import History
from ckptsync.history.trainer_pointers import TrainerPointers
from ckptsync.retention.policy import Policy, Reasons, References, expired, kept_by_tag, reasons_to_keep
from ckptsync.retention.sweep import Sweeper
from ckptsync.stores.base import Denied, StoreError
from ckptsync.transfer.client import GaveUp, StoreClient

RECENT_REMEMBERED: Final = 64
"""For `wait`, which may ask about a checkpoint just after it went."""
# These two keep the pointer well under its size limit.
MOST_REMEMBERED: Final = 20_000
MOST_UNSWEPT: Final = 500
_SWEEPS_AT_ONCE: Final = 4
_FULL: Final = f"the pointer remembers {MOST_REMEMBERED} pruned checkpoints, which is the limit, so no more are pruned"


class OnDisk(Protocol):
    @property
    def linked(self) -> Collection[str]:
        """The checkpoints that a symlink leads into, which may be in a save that is yet to commit."""

    def has_path(self, path: str) -> bool: ...


class Decider:
    """Reads what `reasons_to_keep` must know beside the pointer."""

    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._trainer_pointers = TrainerPointers(client)
        self._links: dict[str, tuple[str, ...]] = {}

    async def due(self, run: Run, policy: Policy, on_disk: OnDisk) -> list[Entry]:
        """What the writer may let go of `run`, oldest first."""
        if not expired(run, reasons_to_keep(run, policy)):
            return []
        references = await self._references(run)
        linked = {
            run.newest_by_name[path].id: "a link on disk" for path in on_disk.linked if path in run.newest_by_name
        }
        return expired(
            run, reasons_to_keep(run, policy, replace(references, pointers={**linked, **references.pointers}))
        )

    async def reasons(self, run: Run, policy: Policy, *, heeds_writer: bool) -> Reasons:
        """For a process that is not the writer, and so leaves alone a series that its rules cannot rank."""
        wait_for = (*policy.wait_for, *(run.pointer.wait_for if heeds_writer else ()))
        references = await self._references(run)
        if any(entry.pointers for entry in run.entries):
            references = replace(references, pointers={**await self._named_in_the_mirror(run), **references.pointers})
        return reasons_to_keep(run, replace(policy, wait_for=wait_for, saves_of_a_name=None), references)

    async def require_untagged(self, run: Run, entries: Collection[Entry]) -> None:
        references, where = await self._references(run) if run.tagged else References(), self._client.location
        for tag in run.tagged:
            kept = kept_by_tag(run, tag, references)
            for entry in (entry for entry in entries if entry.id in kept):
                raise UsageError(
                    f"the tag {tag} keeps {entry.path!r} ({entry.id}), so nothing is deleted; "
                    f"`ckptsync tag {where} {tag} --delete` lets it go"
                )

    async def _references(self, run: Run) -> References:
        old = [entry for entry in run.entries if entry.links is None and entry.id not in self._links]
        found = await each(old, partial(links_of, self._client, run))
        self._links.update(zip((entry.id for entry in old), found, strict=True))
        return References(await self._named_by_pointers(run, run.live), self._links)

    async def _named_by_pointers(self, run: Run, entries: list[Entry]) -> dict[str, str]:
        pointers = await self._trainer_pointers.choose(entries, {entry.path for entry in run.live})
        return {run.newest_by_name[name].id: pointer.path for pointer in pointers for name in pointer.names}

    async def _named_in_the_mirror(self, run: Run) -> dict[str, str]:
        """What the bucket's trainer pointers may still name, while the writer has commits to publish."""
        noted = {item.key.removeprefix(keys.PENDING_WORK) for item in await self._client.list(keys.PENDING_WORK)}
        unpublished = {entry.id: entry.pointers[0].path for entry in run.live if entry.id in noted and entry.pointers}
        published = [entry for entry in run.live if entry.id not in noted]
        return unpublished | (await self._named_by_pointers(run, published) if unpublished else {})


@dataclass(frozen=True)
class Pruning:
    removed: list[Entry]
    reasons: Reasons
    """Why each of the others stays."""


async def prune(history: History, policy: Policy, *, heeds_writer: bool = True, dry_run: bool = False) -> Pruning:
    run, decider = await _stored_run(history), Decider(history.client)
    if run.entries and (unknown := policy.unknown_metrics(run)):
        known = known_metrics(run.entries)
        raise UsageError(f"--keep-best: no checkpoint has the metric {unknown[0]!r}, so none is pruned; {known}")
    reasons: Reasons = {}

    async def decide(run: Run) -> list[Entry]:
        nonlocal reasons
        reasons = await decider.reasons(run, policy, heeds_writer=heeds_writer)
        return expired(run, reasons)

    removed = await (decide(run) if dry_run else _drop_all(history, decide))
    return Pruning(removed, reasons)


async def remove(history: History, ask: Ask, *, whole_save: bool = False, dry_run: bool = False) -> list[Entry]:
    run = await _stored_run(history)
    find(run, ask, history.client.location)
    named = list(filter(ask.matches, run.entries))
    named += [part for entry in named for part in run.whole_save(entry)] if whole_save else []
    return await remove_by_id(history, {entry.id for entry in named}, dry_run=dry_run)


async def remove_by_id(history: History, ids: Collection[str], *, dry_run: bool = False) -> list[Entry]:
    """Whatever the reasons to keep them, but for a tag: the user has named them."""
    run, decider = await _stored_run(history), Decider(history.client)

    async def decide(run: Run) -> list[Entry]:
        entries = [entry for entry in run.oldest_first if entry.id in ids]
        await decider.require_untagged(run, entries)
        if run.latest and run.latest.id in ids:
            raise UsageError(
                f"{run.latest.path!r} ({run.latest.id}) is the latest checkpoint, and a trainer would resume from it; "
                "first roll the run back with `ckptsync resume --step N`, or name another by its id"
            )
        if heirs := {entry.path for entry in entries} - {entry.path for entry in _without_heirs(run, entries)}:
            raise UsageError(f"older saves of {min(heirs)!r} would take its place; give that path to remove them all")
        return entries

    entries = await decide(run)
    names = {entry.path for entry in entries if run.newest_by_name[entry.path].id == entry.id}
    for entry in (entry for entry in run.entries if entry.id not in ids):
        for name in sorted(names.intersection(entry.links or ())):
            log.warning("a checkpoint that stays links to one that goes", stays=entry.path, goes=name)
    return entries if dry_run else await _drop_all(history, decide)


async def _stored_run(history: History) -> Run:
    if (run := await history.refresh()) is None:
        raise NoCheckpoint(f"nothing has been synced to {history.client.location} yet")
    return run


async def _drop_all(history: History, decide: Callable[[Run], Awaitable[list[Entry]]]) -> list[Entry]:
    dropped: list[Entry] = []
    failed: dict[str, StoreError] = {}
    while True:
        unswept = [gone for gone in history.run.pointer.pruned if not gone.swept and gone.id not in failed]
        failed |= await _sweep(history, unswept)
        run = history.run
        # With no room to remember more, `_drop` would drop nothing, again and again.
        if len(failed) >= MOST_UNSWEPT or not (entries := await decide(run)):
            if failed:
                raise next(iter(failed.values()))
            return dropped
        if len(run.pointer.pruned) >= MOST_REMEMBERED:
            raise CkptsyncError(f"{_FULL}; `ckptsync sync` forgets those that have left the trainer's disk")
        dropped += await _drop(history, run, entries)


async def clear_leftovers(client: StoreClient, *, dry_run: bool = False) -> dict[str, int]:
    """Delete what writers have set aside: replaced loose files, and unfinished saves. Gives each key's size."""
    listed = [*without_other_runs(await client.list(keys.LEFTOVERS)), *await stray_tails.orphans(client)]
    sizes = {item.key: item.size for item in listed}
    if not dry_run:
        await each(sizes, client.delete)
    return sizes


class Pruner:
    """The writer's retention."""

    def __init__(self, history: History, policy: Policy, on_disk: OnDisk) -> None:
        self._history = history
        self._policy = policy
        self._decider = Decider(history.client)
        self._on_disk = on_disk
        self._seen = {gone.id for gone in history.run.pointer.pruned if gone.swept}
        self._said: set[str] = set()

    async def apply(self, published: Run) -> None:
        """To be called after each publish, with the run that the mirrored keys now show."""
        history, wait_for = self._history, self._policy.wait_for
        await history.update(lambda run: run if run.pointer.wait_for == wait_for else run.but(wait_for=wait_for))
        # A newer commit frees more, but the trainer pointers in the bucket do not name that one yet.
        entries = await self._decider.due(published, self._policy, self._on_disk)
        ids = {entry.id for entry in entries}
        run = published
        while entries and not await _drop(history, run, entries) and history.run is not run:
            run = history.run
            entries = [entry for entry in await self._decider.due(run, self._policy, self._on_disk) if entry.id in ids]
        failures = await self._sweep()
        await history.update(self._forgetting)
        self._explain(history.run)
        if failures:
            raise failures[0]

    async def _sweep(self) -> list[StoreError]:
        """Also what a `prune` has swept since we last looked: our publish may have copied an object in its wake."""
        pruned = self._history.run.pruned
        new = [gone for gone in pruned.values() if gone.id not in self._seen]
        worth_another_try = {}
        for failed, error in (await _sweep(self._history, new)).items():
            if isinstance(error, Denied):
                self._say("may not delete, so pruned checkpoints stay stored until `ckptsync prune` is run", str(error))
            else:
                worth_another_try[failed] = error
        self._seen = pruned.keys() - worth_another_try.keys()
        return list(worth_another_try.values())

    def _forgetting(self, run: Run) -> Run:
        def matters(gone: Pruned) -> bool:
            is_here = run.pruned_names.get(gone.path) is gone and self._on_disk.has_path(gone.path)
            return is_here or not gone.swept or gone.id not in self._seen

        older, recent = run.pointer.pruned[:-RECENT_REMEMBERED], run.pointer.pruned[-RECENT_REMEMBERED:]
        kept = tuple(filter(matters, older))
        # Not at every commit: each update is a write to the one object, and GCS allows one a second.
        return run.but(pruned=(*kept, *recent)) if len(older) - len(kept) >= RECENT_REMEMBERED else run

    def _explain(self, run: Run) -> None:
        if len(run.pointer.pruned) >= MOST_REMEMBERED:
            self._say(_FULL, "they are still on the trainer's disk; delete some there")
        if len(run.entries) > (self._policy.keep_last or 1):
            for metric in self._policy.unknown_metrics(run):
                self._say(f"nothing is pruned until a checkpoint has the metric {metric!r}", known_metrics(run.entries))

    def _say(self, message: str, cause: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message, cause=cause)


def _without_heirs(run: Run, entries: list[Entry]) -> list[Entry]:
    """The save that a name stands for goes only with all its other saves."""
    ids = {entry.id for entry in entries}
    staying = {entry.path for entry in run.entries if entry.id not in ids}
    return [entry for entry in entries if entry.path not in staying or run.newest_by_name[entry.path].id != entry.id]


async def _drop(history: History, decided_on: Run, entries: list[Entry]) -> list[Entry]:
    """Gives those that went: as many as there is room to remember, and none if the pointer has moved."""
    pruned = decided_on.pointer.pruned
    room = min(MOST_REMEMBERED - len(pruned), MOST_UNSWEPT - sum(not gone.swept for gone in pruned))
    batch = _without_heirs(decided_on, sorted(entries, key=lambda entry: not entry.abandoned)[: max(0, room)])
    if not batch:
        return []
    run = await history.update(lambda run: run.without(batch) if run is decided_on else run)
    dropped = [entry for entry in batch if entry.id not in run.by_id]
    for entry in dropped:
        log.info("pruned", checkpoint=entry.path, step=entry.step, bytes=entry.size)
    return dropped


async def _sweep(history: History, pruned: Collection[Pruned]) -> dict[str, StoreError]:
    """Gives what went wrong, by id. An object that cannot be deleted holds up no other checkpoint."""
    failed: dict[str, StoreError] = {}

    async def sweep(gone: Pruned) -> None:
        try:
            await sweeper.sweep(gone)
        except GaveUp:
            raise
        except StoreError as error:
            failed[gone.id] = error

    if pruned:
        sweeper = Sweeper(history, history.run)
        await each(pruned, sweep, _SWEEPS_AT_ONCE)
        await history.update(partial(_marked_swept, {gone.id for gone in pruned} - failed.keys()))
    return failed


def _marked_swept(ids: Collection[str], run: Run) -> Run:
    pruned = tuple(gone.but(swept=True) if gone.id in ids else gone for gone in run.pointer.pruned)
    return run if pruned == run.pointer.pruned else run.but(pruned=pruned)


async def retire(history: History, doomed: Collection[PendingWork]) -> None:
    """Must come before `purge` of an upload that never committed. It fails if we are fenced."""

    def change(run: Run) -> Run:
        for save in (pending.save for pending in doomed if pending.save):
            run = run.retiring(save.path, save.series, save.step)
        return run

    if doomed:
        await history.update(change)


async def purge(client: StoreClient, pending: PendingWork) -> None:
    await delete_covered(client, pending)
    await pending_work.close(client, pending)


async def delete_covered(client: StoreClient, pending: PendingWork) -> None:
    """Delete all that a record covers. The pointer must not list its save, and must have retired its name."""

    async def delete_if_its_own(key: str) -> None:
        found = await client.stat(key)
        if found and Label.of(found.metadata).save == pending.id:
            await client.tidy(key)

    await each(pending.uploads, client.discard)
    if pending.save:
        await each(pending.save.plain_keys[:1], delete_if_its_own)
        await each(pending.save.plain_keys[1:], delete_if_its_own)
        await each((item.key for item in await client.list(keys.versioned_prefix(pending.id))), client.tidy)
        await client.tidy(keys.manifest(pending.id))
