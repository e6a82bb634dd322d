"""The side of every node but 0 in a group's commit: it stores its part of the save that node 0 calls for."""

import asyncio
from collections.abc import Collection
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.progress import Transfer
from ckptsync.base.tasks import Pulse, race, steady_now, together, wait_at_most
from ckptsync.detect.model import Save
from ckptsync.detect.names import is_payload
from ckptsync.format import keys, messages
from ckptsync.format.documents import TooLarge
from ckptsync.format.messages import Call, Cannot, Coming, Offer, Offers, Part, answer_key
from ckptsync.format.pointer import StoredTrainerPointer
from ckptsync.history.pending_work import PendingWork
from ckptsync.history.polling import idle_pause, rely_on_node_0
from ckptsync.history.repository import Repository
from ckptsync.nodes import window
from ckptsync.nodes.role import NodeRole
from ckptsync.settings import NodeSettings
from ckptsync.stores.base import Expect
from ckptsync.transfer.jobs import SourceChanged
from ckptsync.upload.admission import Admission
from ckptsync.upload.attempt import Attempt, Attempts, StartOver
from ckptsync.upload.backlog import Waiting
from ckptsync.upload.early.records import clear_own
from ckptsync.upload.early.sender import EarlySender
from ckptsync.upload.reuse import Bases
from ckptsync.upload.unfinished import Unfinished
from ckptsync.workspace.workspace import Workspace

_EAGER_POLL: Final = 0.1


class Follower(NodeRole):
    def __init__(
        self,
        repo: Repository,
        workspace: Workspace,
        settings: NodeSettings,
        bases: Bases,
        early: EarlySender,
        admission: Admission,
        unfinished: Unfinished,
        changed: Pulse,
    ) -> None:
        self._repo = repo
        self._workspace = workspace
        self._settings = settings
        self._client = repo.client
        self._runtime = repo.runtime
        self._bases = bases
        self._early = early
        self._has_taken_stock = False
        self._admission = admission
        self._unfinished = unfinished
        self._changed = changed
        self._attempts = Attempts(workspace.state)
        self._offers: Offers | None = None
        self._heard_at = steady_now()
        self._has_closed = False
        self._pending: PendingWork | None = None
        self._answered: dict[str, Waiting] = {}
        """By the id of the call."""
        self._newest_listed: dict[str, Waiting] = {}
        """By series."""
        self._draining_since: float | None = None

    @property
    def is_idle(self) -> bool:
        """A node with no files stays too: node 0 may yet call for the last save, and must hear that it has none."""
        if self._draining_since is None or not self._workspace.group.all_write:
            return True
        if not (self._has_taken_stock and self._early.is_idle):
            return False
        if self._node_0_trouble():
            return True
        is_node_0_draining = self._offers is not None and self._offers.state == "draining"
        settings = self._settings
        return (
            not is_node_0_draining and steady_now() - self._draining_since > self._workspace.settle + settings.heartbeat
        )

    async def take_stock(self, on_disk: Collection[str]) -> None:
        for signature in self._attempts.ids.keys() - on_disk:
            self._attempts.forget(signature)
        if self._workspace.group.all_write:
            await clear_own(self._repo.history)
        self._has_taken_stock = True

    def expect_no_more(self) -> None:
        self._draining_since = steady_now()

    async def hear_of_saves(self, patience: float) -> str | None:
        """Until node 0 offers it, this node's part of a first save under a name like `last` passes for loose files."""
        if not self._workspace.group.all_write or self._workspace.index.newest():
            return None
        await self._admission.fresh_scan()
        assert self._admission.scan is not None
        if not any(node.kind == "file" and is_payload(path) for path, node in self._admission.scan.nodes.items()):
            return None
        before, asked_at = await self._read_offers(), steady_now()

        def has_heard() -> bool:
            if (offers := self._offers) is None:
                return False
            is_new = offers != before and self._heard_at >= asked_at
            return bool(offers.waiting or self._workspace.index.newest()) or (is_new and offers.lists_all)

        await wait_at_most(patience, self._changed.until(lambda: has_heard() or self._node_0_trouble()))
        is_gone = not has_heard() and (self._node_0_trouble() or self._heard_at < asked_at)
        return "node 0, which says what belongs to a checkpoint, does not answer; start it" if is_gone else None

    async def keep_committing(self) -> None:
        if self._workspace.group.all_write:
            await together(self._keep_listening(), self._keep_answering(), self._early.keep_sending())
        else:
            await self._keep_passing_over()

    async def _keep_passing_over(self) -> NoReturn:
        await self._changed.until(lambda: self._admission.backlog)
        log.warning("this node saves checkpoints too, and with --writers 0 only node 0's are stored")
        while True:
            for waiting in self._admission.backlog:
                self._admission.done(waiting)
            await self._changed.until(lambda: self._admission.backlog)

    async def _keep_listening(self) -> NoReturn:
        nodes = self._workspace.group.nodes
        while True:
            offers = await self._read_offers()
            if offers and offers != self._offers:
                if offers.seq > self._repo.history.run.pointer.seq:
                    await self._repo.history.refresh()
                # What an earlier process of node 0 said as it left is no news of the one that may be starting.
                self._has_closed = offers.state == "closed" and self._offers is not None
                is_at_work = offers.state == "open" and self._offers is not None
                rely_on_node_0(self._repo.history, nodes, self._settings, is_at_work=is_at_work)
                self._offers, self._heard_at = offers, steady_now()
            self._pass_offers_on()
            await self._settle_accounts()
            self._changed.fire()
            await asyncio.sleep(self._workspace.group.pace(_EAGER_POLL, 1000))
            if not self._is_eager():
                await wait_at_most(idle_pause(nodes, self._settings), self._changed.until(self._is_eager))

    async def _read_offers(self) -> Offers | None:
        return await self._client.load_message(Offers, keys.offers(self._repo.history.run.pointer.epoch))

    def _pass_offers_on(self) -> None:
        """A marker vouches for one save. Once that is found, what comes next under its name is on its own."""

        def is_found(offer: Offer) -> bool:
            return any(window.matches(each.save, offer) for each in self._admission.backlog)

        offers = reversed(self._offers.waiting) if self._offers else ()
        self._admission.offered({offer.path: offer.vouches and not is_found(offer) for offer in offers})
        coming, call = self._offers.coming if self._offers else (), self._open_call()
        # Node 0 may have finished its files, and called for the save, while this node is still writing.
        if call and call.id not in self._answered:
            coming = (Coming(id=call.id, path=call.offer.path, taken=call.taken), *coming)
        self._early.coming.all = coming
        # A dead node 0 never withdraws its call, and the chores that it holds back would use up the whole drain.
        self._early.is_call_open = call is not None and not self._node_0_trouble()

    def _is_eager(self) -> bool:
        has_saves = any(not waiting.trouble for waiting in self._admission.backlog) or self._admission.is_expecting_any
        return has_saves or self._early.awaits_an_id or self._draining_since is not None

    def _node_0_trouble(self) -> str | None:
        if self._has_closed:
            return "node 0 stopped without committing it"
        timeout = self._settings.node_timeout
        return f"node 0 has been silent for {timeout:g} s" if steady_now() - self._heard_at > timeout else None

    async def _settle_accounts(self) -> None:
        run, backlog, offers = self._repo.history.run, self._admission.backlog, self._offers
        for save_id, waiting in list(self._answered.items()):
            if run.has_listed(save_id):
                is_latest = run.latest is not None and run.latest.id == save_id
                log.info("committed", checkpoint=waiting.save.path, step=waiting.save.step, latest=is_latest)
                self._repo.progress.commits += 1
                self._repo.progress.observe_commit(self._runtime.now() - waiting.seen_at)
                self._attempts.forget(waiting.signature)
                newest = self._newest_listed.get(waiting.save.series, waiting)
                self._newest_listed[waiting.save.series] = max(newest, waiting, key=lambda each: each.rank)
                del self._answered[save_id]
                if backlog.holds(waiting):
                    self._admission.done(waiting)
                await self._unfinished.clear(waiting.save.path)
            elif not backlog.holds(waiting) and not (offers and offers.call and offers.call.id == save_id):
                del self._answered[save_id]
        trouble = self._node_0_trouble()
        self._repo.progress.missing_nodes = (0,) if trouble else ()
        for waiting in backlog:
            if self._is_passed_over(waiting):
                self._admission.give_up(waiting, "missing_node")
            elif not waiting.trouble and (cause := trouble or self._why_never_called(waiting)):
                self._admission.troubled(waiting, Exception(cause))
        while self._admission.dropped:
            self._attempts.forget(self._admission.dropped.pop().signature)
        self._admission.late_pointers.clear()

    def _why_never_called(self, waiting: Waiting) -> str | None:
        """Or a flush would wait for ever for a file that came after its checkpoint's commit."""
        offers, is_listed = self._offers, waiting.save.path in self._repo.history.run.newest_by_name
        if offers is None or not offers.lists_all or offers.waiting or not is_listed:
            return None
        is_overdue = self._runtime.now() - waiting.seen_at > self._settings.node_timeout
        return "its files have changed since its commit, and node 0's have not" if is_overdue else None

    def _is_passed_over(self, waiting: Waiting) -> bool:
        """Node 0 has committed a later save, and does not offer this one: all nodes skip the same."""
        offers, head = self._offers, self._repo.history.run.newest_by_series.get(waiting.save.series)
        if offers is None or not offers.lists_all or head is None or waiting is self._admission.backlog.in_flight:
            return False
        newest = self._newest_listed.get(waiting.save.series)
        is_older = waiting.rank < newest.rank if newest else waiting.save.finished_ns < head.finished_ns
        return is_older and not any(window.has_its_name(waiting.save, offer) for offer in offers.waiting)

    async def _keep_answering(self) -> NoReturn:
        while True:
            if call := self._open_call():
                await self._answer_while_open(call)
            else:
                await self._changed.wait()

    def _open_call(self) -> Call | None:
        """The offers may lag behind the pointer, and a committed save must not be answered with a later one's files."""
        call = self._offers.call if self._offers else None
        return None if call is None or self._repo.history.run.has_listed(call.id) else call

    async def _answer_while_open(self, call: Call) -> None:
        def is_over() -> bool:
            return (current := self._open_call()) is None or current.id != call.id

        async def answer() -> None:
            try:
                await self._answer(call)
            except StartOver:
                await self._write(call, "cannot", Cannot(why="changed").encode())
            await asyncio.Future()

        await race(answer(), self._changed.until(is_over))
        pending, self._pending = self._pending, None
        if pending and not self._repo.history.run.has_listed(call.id):
            # Node 0 may have cleared this attempt away while we were still sending, and must learn of the rest.
            # Under the first record's name, this one could be deleted in its place.
            await self._runtime.outwait_cancelled()
            await self._write(call, "last.note", pending.encode())

    async def _answer(self, call: Call) -> None:
        self._admission.reconsider(lambda save: window.has_its_name(save, call.offer))
        # The trainer may have restarted and be writing this name again, so only a scan from after the call counts.
        await self._admission.fresh_scan()
        has_said_none = False
        while True:
            if waiting := self._match(call):
                if waiting.is_confirmed and not waiting.is_pinning:
                    break
            elif any(window.is_too_late(each.save, call.offer) for each in self._namesakes(call)):
                return await self._write(call, "cannot", Cannot(why="gone").encode())
            elif not has_said_none and self._has_no_files(call):
                has_said_none = True
                await self._write(call, "none", b"")
                continue
            await self._changed.wait()
        await self._store(call, waiting)
        # Files that come late make it another part, which node 0 may be waiting for.
        await self._changed.until(lambda: self._match(call) not in (None, waiting))
        raise StartOver

    def _namesakes(self, call: Call) -> list[Waiting]:
        return [each for each in self._admission.backlog if window.has_its_name(each.save, call.offer)]

    def _match(self, call: Call) -> Waiting | None:
        offer = call.offer
        matching = [each for each in self._namesakes(call) if window.matches(each.save, offer)]
        # A pinned save that was replaced before the call came may be any number of saves behind node 0's.
        current = [
            each
            for each in matching
            if (each.is_on_disk if offer.is_reused else not self._admission.is_overwritten(each))
        ]
        return max(current, key=lambda each: each.rank, default=None)

    def _has_no_files(self, call: Call) -> bool:
        """Only where node 0 takes that for an answer, and this node had none last time either."""
        offer = call.offer
        begun = (save for save in self._admission.unfinished.values() if not self._is_empty(save))
        is_writing = any(window.has_its_name(save, offer) for save in begun)
        had_files = offer.series in self._newest_listed or self._workspace.index.has_files_in(offer.series)
        return offer.may_be_without and not is_writing and not had_files and not self._namesakes(call)

    def _is_empty(self, save: Save) -> bool:
        """Every rank makes the directory of a model that only one of them saves."""
        scan = self._admission.scan
        assert scan is not None
        has_temporaries = any(path.startswith(f"{save.path}/") for path in scan.excluded)
        return not has_temporaries and all(scan.nodes[path].kind == "dir" for path in save.files)

    async def _store(self, call: Call, waiting: Waiting) -> None:
        # One id must never stand for two sets of files.
        bound = [each.signature for save_id, each in self._answered.items() if save_id == call.id]
        bound += [signature for signature, save_id in self._attempts.ids.items() if save_id == call.id]
        if any(signature != waiting.signature for signature in bound):
            raise StartOver
        if call.offer.is_reused and not bound:
            # Node 0 pairs its files with our first choice, which we may have made before a restart.
            has_chosen = await self._client.stat(answer_key(call.id, self._workspace.group.rank, "note"))
            if has_chosen or self._match(call) is not waiting or waiting.is_pinning or not waiting.is_confirmed:
                raise StartOver
        progress, backlog = self._repo.progress, self._admission.backlog
        backlog.start(waiting, self._repo.history.run)
        progress.transfer = Transfer("uploading", waiting.save.path, waiting.size)
        try:
            attempt = Attempt(
                self._repo, self._workspace.group, self._attempts, self._bases, waiting, call, self._early
            )
            self._answered[call.id], self._pending = waiting, attempt.pending
            await race(self._upload(call, waiting, attempt), self._keep_busy(call))
        except SourceChanged:
            self._admission.spoiled(waiting)
            raise StartOver from None
        except (OSError, TooLarge) as error:
            self._admission.troubled(waiting, error)
            await asyncio.Future()
        finally:
            backlog.in_flight = progress.transfer = None
            self._changed.fire()

    async def _upload(self, call: Call, waiting: Waiting, attempt: Attempt) -> None:
        members = await attempt.upload(self._admission.sources(waiting))
        save = waiting.save
        pointers = tuple(StoredTrainerPointer.of(pointer) for pointer in waiting.pointers.values())
        part = Part(path=save.path, series=save.series, markers=save.markers, files=tuple(members), pointers=pointers)
        self._workspace.index.expect(call.id, save, waiting.nodes, members)
        await self._write(call, "part", part.but(findings=attempt.findings()).encode())

    async def _keep_busy(self, call: Call) -> NoReturn:
        """Tells a slow node from a dead one."""
        while True:
            await self._write(call, "busy", self._runtime.token().encode())
            await asyncio.sleep(self._workspace.group.pace(self._settings.heartbeat, 200))

    async def _write(self, call: Call, kind: messages.AnswerKind, data: bytes) -> None:
        await self._client.write(answer_key(call.id, self._workspace.group.rank, kind), data, Expect.ANYTHING)
