"""Takes saves from the backlog, one at a time, through to their commit."""

import asyncio
from collections.abc import Collection
from typing import NoReturn

from ckptsync.base.log import log
from ckptsync.base.progress import Transfer
from ckptsync.base.tasks import Pulse, race, together
from ckptsync.format.documents import TooLarge
from ckptsync.format.pointer import Entry
from ckptsync.history.ordering import after
from ckptsync.history.pending_work import PendingWork
from ckptsync.history.repository import Repository
from ckptsync.nodes.node_0 import LostPart, MissingPart, Node0
from ckptsync.nodes.role import NodeRole
from ckptsync.retention.policy import Policy
from ckptsync.sync.cleanup import Cleanup
from ckptsync.transfer.jobs import SourceChanged
from ckptsync.upload.admission import Admission
from ckptsync.upload.attempt import Attempt, Attempts, StaleCopy, StartOver, Stored, record_pointer
from ckptsync.upload.backlog import Waiting, copied_from, is_ahead
from ckptsync.upload.early.sender import EarlySender
from ckptsync.upload.recorder import Recorder
from ckptsync.upload.reuse import Bases
from ckptsync.upload.unfinished import Unfinished
from ckptsync.workspace.workspace import Workspace


class Committer(NodeRole):
    def __init__(
        self,
        repo: Repository,
        workspace: Workspace,
        bases: Bases,
        early: EarlySender,
        policy: Policy,
        admission: Admission,
        recorder: Recorder,
        unfinished: Unfinished,
        node_0: Node0 | None,
        changed: Pulse,
    ) -> None:
        """`node_0` gathers the other nodes' parts, if they have any."""
        self._repo = repo
        self._workspace = workspace
        self._history = repo.history
        self._bases = bases
        self._ruled_metrics = {rule.metric for rule in policy.keep_best}
        self._admission = admission
        self._recorder = recorder
        self._backlog = admission.backlog
        self._changed = changed
        self._attempts = Attempts(workspace.state)
        self._cleanup = Cleanup(repo.history, workspace, policy, unfinished, changed, self._attempts.ids.values)
        self._node_0 = node_0
        self._early = early
        self._pending_by_id: dict[str, PendingWork] = {}
        self._is_draining = False

    @property
    def is_idle(self) -> bool:
        has_chores = self._admission.dropped or self._admission.late_pointers
        return not has_chores and self._cleanup.is_idle and self._early.is_idle and self._recorder.is_idle

    async def take_stock(self, on_disk: Collection[str]) -> None:
        for signature in self._attempts.ids.keys() - on_disk:
            self._attempts.forget(signature)
        found = await self._cleanup.take_stock(set(self._attempts.ids.values()))
        self._pending_by_id = {pending.id: pending for pending in found}
        # With no record, it has been cleared away, or committed and since pruned.
        for signature, save_id in list(self._attempts.ids.items()):
            if save_id not in self._pending_by_id:
                self._attempts.forget(signature)

    def republish(self, entry: Entry) -> None:
        self._cleanup.republish(entry)

    def expect_no_more(self) -> None:
        if self._node_0:
            self._node_0.state = "draining"

    def drain(self) -> None:
        self.expect_no_more()
        self._is_draining = True
        self._backlog.reset_turns()

    async def keep_committing(self) -> None:
        await together(
            self._commit_in_turn(),
            self._keep_recording_pointers(),
            self._recorder.keep_recording(),
            self._cleanup.keep_cleaning(),
            self._early.keep_sending(),
            *([self._node_0.keep_offering()] if self._node_0 else []),
        )

    async def _commit_in_turn(self) -> NoReturn:
        while True:
            if self._admission.dropped:
                await self._abandon(self._admission.dropped[0])
                self._admission.dropped.pop(0)
                self._changed.fire()
            elif waiting := self._next():
                await self._try(waiting)
            else:
                await self._changed.wait()

    def _next(self) -> Waiting | None:
        now = self._repo.runtime.now()
        ready = [each for each in self._backlog.by_priority(self._history.run) if each.retry_at <= now]
        # The first waits for its pin rather than let an older one take the link, unless that is of the same name:
        # copies of a name that is rewritten fast would otherwise keep the link idle for ever.
        same_name = (each for each in ready if each.save.path == ready[0].save.path)
        return next((each for each in same_name if each.is_confirmed and not self._awaits_its_pin(each)), None)

    def _awaits_its_pin(self, waiting: Waiting) -> bool:
        """The commit that has just ended frees the budget, and an upload that has begun cannot be pinned."""
        is_due = (
            waiting.pin is None and waiting in self._admission.affordable and waiting is not self._backlog.in_flight
        )
        return waiting.is_pinning or is_due

    def _should_give_way(self, waiting: Waiting, transfer: Transfer) -> bool:
        first, run = self._next(), self._history.run
        if first is None or first is waiting or first not in (pressing := self._backlog.pressing(run)):
            return False
        if not is_ahead(waiting, run) and waiting not in pressing:
            return True
        # Past half way, finishing is the likelier way to have something new when the time is up.
        is_newer = (first.save.role == "resume", first.rank) > (waiting.save.role == "resume", waiting.rank)
        return self._is_draining and first.is_awaited and is_newer and transfer.done < transfer.size / 2

    async def _try(self, waiting: Waiting) -> None:
        progress = self._repo.progress
        self._backlog.start(waiting, self._history.run)
        progress.transfer = transfer = Transfer("uploading", waiting.save.path, waiting.size)
        try:
            attempt = Attempt(
                self._repo,
                self._workspace.group,
                self._attempts,
                self._bases,
                waiting,
                None,
                self._early,
                self._ruled_metrics,
            )
            self._pending_by_id[attempt.id] = attempt.pending
            stored: Stored | None = await race(
                self._store(waiting, attempt), self._changed.until(lambda: self._should_give_way(waiting, transfer))
            )
            if stored is not None:
                await self._commit(waiting, attempt, stored)
        except SourceChanged:
            self._admission.spoiled(waiting)
        except StartOver:
            await self._abandon(waiting)
        except MissingPart as error:
            if isinstance(error, LostPart) or waiting not in self._backlog.pressing(self._history.run):
                log.warning(str(error), checkpoint=waiting.save.path)
                self._admission.give_up(waiting, "missing_node")
            else:
                self._admission.troubled(waiting, error)
        except (OSError, TooLarge, StaleCopy) as error:
            self._admission.troubled(waiting, error)
        finally:
            self._backlog.in_flight = progress.transfer = None
            if self._node_0:
                self._node_0.withdraw()
            self._changed.fire()
        await asyncio.sleep(0)

    async def _store(self, waiting: Waiting, attempt: Attempt) -> Stored:
        own = attempt.upload(self._admission.sources(waiting))
        if self._node_0 is None:
            return Stored(await own, {})
        return Stored(*await together(own, self._node_0.gather(waiting, attempt)))

    async def _commit(self, waiting: Waiting, attempt: Attempt, stored: Stored) -> None:
        before = self._history.run.newest_by_name.get(waiting.save.path)
        if before and await attempt.repeats(before, stored):
            if self._workspace.index.is_sound(before) and not stored.parts:
                return self._admission.done(waiting, committed=False)
            # It mends damage, or other nodes wait for it. In a new place, it could take `latest` back.
            waiting.order, waiting.behind = after(before.order), self._history.run.by_id.get(before.behind or "")
        original = None if before else copied_from(self._history.run, waiting)
        # A backup of an old checkpoint has fresh mtimes, and would become the latest.
        if original and await attempt.repeats(original, stored):
            waiting.order, waiting.behind = after(original.order), None
        committed = await attempt.commit(stored, self._recorder)
        entry, progress = committed.entry, self._repo.progress
        self._workspace.index.remember(entry, committed.manifest, waiting.nodes)
        self._attempts.forget(waiting.signature)
        self._cleanup.committed(self._pending_by_id.pop(attempt.id))
        self._admission.done(waiting)
        seconds = self._repo.runtime.now() - waiting.seen_at
        progress.commits += 1
        progress.observe_commit(seconds)
        is_latest = self._history.run.latest is not None and self._history.run.latest.id == entry.id
        log.info(
            "committed",
            checkpoint=entry.path,
            step=entry.step,
            latest=is_latest,
            health=entry.health_state,
            seconds=round(seconds, 2),
        )
        # An upload that an earlier process began may be of files that never counted as finished in this one.
        for signature in list(self._attempts.ids):
            if not self._admission.may_yet_commit(signature):
                await self._clear_attempt(signature)
        return None

    async def _abandon(self, waiting: Waiting) -> None:
        # If it has been admitted again, it carries its attempt on.
        if self._backlog.get(waiting.signature) in (None, waiting):
            await self._clear_attempt(waiting.signature)

    async def _clear_attempt(self, signature: str) -> None:
        save_id = self._attempts.forget(signature)
        if save_id and (pending := self._pending_by_id.pop(save_id, None)):
            await self._cleanup.abandon([pending])

    async def _keep_recording_pointers(self) -> NoReturn:
        late = self._admission.late_pointers
        while True:
            await self._changed.until(lambda: late)
            key, pointer = next(iter(late.items()))
            if key[0] in self._history.run.by_id:
                try:
                    await record_pointer(self._history, key[0], pointer)
                except TooLarge as error:
                    log.error("a trainer pointer is NOT safe", cause=str(error))
            if late.get(key) == pointer:
                del late[key]
            self._changed.fire()
