"""One process's time as the writer: resume, watch or sync, drain, and the verdict. It touches only its `Runtime`."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NoReturn

from ckptsync.base.log import log
from ckptsync.base.tasks import race, together
from ckptsync.detect.model import Ending
from ckptsync.disk.full import is_full, no_room
from ckptsync.errors import CkptsyncError, NotOurs
from ckptsync.format.verdict import Verdict
from ckptsync.history.choose import Ask
from ckptsync.history.health import warn_of
from ckptsync.history.heartbeat import Heart
from ckptsync.history.nested_runs import require_own_place
from ckptsync.history.ordering import Setback
from ckptsync.history.pointer_store import PointerLost
from ckptsync.history.repair import repair
from ckptsync.history.repository import Repository
from ckptsync.nodes import relay
from ckptsync.nodes.joining import group_ended, hear_restart_request
from ckptsync.nodes.leftovers import clear_earlier_messages
from ckptsync.resume.ownership import become_writer
from ckptsync.resume.restart import is_job_running
from ckptsync.resume.takeover import ResumePoint, resume
from ckptsync.settings import Settings
from ckptsync.sharing.mover import with_helpers
from ckptsync.sync.loop import SyncLoop
from ckptsync.sync.shared_disk import HANDED_OVER, SharedDiskNode
from ckptsync.workspace.workspace import Workspace

Loop = SyncLoop | SharedDiskNode


class Writer:
    """Good for one `resume` and then one `watch` or `sync`. A process may have several, one after another."""

    def __init__(self, repo: Repository, workspace: Workspace, settings: Settings) -> None:
        self.repo = repo
        self.workspace = workspace
        self.settings = settings
        self.rescan = asyncio.Event()
        """Anyone may set it, to say that the disk has probably changed."""
        self.is_writer = asyncio.Event()
        self.stopping = asyncio.Event()
        self._ending: Ending | None = None
        self._has_group_ended = False
        self._loop: Loop | None = None

    def stop(self, ending: Ending | None = None) -> None:
        """Begin the drain. A second call is the same shutdown. `ending` is for a trainer that is known to be gone."""
        self._ending = self._ending or ending
        self.stopping.set()

    async def resume(self, ask: Ask, *, everything: bool = False) -> ResumePoint | None:
        """None on a first start."""
        ask = replace(ask, healthy=self.settings.healthy)

        async def restore() -> ResumePoint | None:
            await self._probe()
            try:
                return await resume(self.repo, self.workspace, self.settings, ask, everything=everything)
            except OSError as error:
                if not is_full(error):
                    raise
                raise CkptsyncError(
                    f"cannot resume: {no_room(error, f'{self.workspace.root} or its state')}. "
                    "`ckptsync sync` needs no room, and stores what is there"
                ) from error

        async def interrupted() -> NoReturn:
            await self.stopping.wait()
            raise CkptsyncError("stopped before the resume was done; run it again, and it carries on")

        try:
            point: ResumePoint | None = await race(restore(), interrupted())
        except CkptsyncError as error:
            await self._say_last_word(Verdict.failed(f"failed to resume: {error}"))
            raise
        if point is None:
            log.info("nothing to resume: this is a first start")
        else:
            log.info("ready to resume", checkpoint=point.path, step=point.step)
        if setback := Setback.of(self.repo.history.run):
            log.warning(str(setback))
        if point and point.is_stored:
            run = self.repo.history.run
            warn_of(run, run.newest_by_series.values(), "resuming with an unhealthy checkpoint")
        return point

    async def resume_unless_running(self) -> None:
        """For `watch --resume`, which a supervisor starts again with the same words while the job trains on."""

        async def is_running() -> bool:
            await self._probe()
            return await is_job_running(self.repo, self.workspace, self.settings)

        async def stopped() -> None:
            await self.stopping.wait()

        if await race(is_running(), stopped()):
            log.info("not resuming, since this directory's job is still running; carrying on as its watcher")
        else:
            await self.resume(Ask())

    async def hand_over(self) -> None:
        """After a `resume` with no `watch` in this process: spares the next writer a wait for our heartbeat."""
        await self._say_last_word(HANDED_OVER)

    async def watch(self) -> Verdict:
        """Until `stop`, and then for as long as the drain takes."""

        async def outlast_refusals(sync_loop: Loop) -> None:
            self.repo.client.outlasts_refusals = True
            await asyncio.Future()

        return await self._write(outlast_refusals)

    async def sync(self, *, is_finished: bool = False) -> Verdict:
        """`is_finished`: the user says that the trainer has ended by itself."""
        self._ending = self._ending or (Ending(is_success=True) if is_finished else None)
        return await self._write(lambda sync_loop: sync_loop.sync())

    async def flush(self) -> Verdict:
        """Beside `watch`: returns once all that is finished now is safe, or is known not to be."""
        await self.is_writer.wait()
        assert self._loop is not None
        return await self._loop.flush()

    async def _probe(self) -> None:
        await self.repo.client.retrying("probe", self.repo.runtime.probe)
        await require_own_place(self.repo.history)

    async def _mend_pointer(self) -> None:
        """A directory that has written the run has its state to go by. Anyone else must ask for a repair."""
        record = self.workspace.state.record()
        try:
            await self.repo.history.refresh()
        except PointerLost:
            if record is None or record.run is None or self.workspace.group.nodes > 1:
                raise
            await repair(self.repo.history)

    async def _write(self, task: Callable[[Loop], Awaitable[None]]) -> Verdict:
        # Until the first scan nothing is known to be safe, and a store that is down from the start must show.
        self.repo.progress.unsafe_since = self.repo.runtime.now()
        try:
            await race(self._work(task), self._run_out_of_time())
        except NotOurs:
            raise
        except CkptsyncError as error:
            await self._say_last_word(Verdict.failed(f"failed: {error}"))
            raise
        finally:
            self.repo.client.outlasts_refusals = False
        if self._loop is None:
            cause = self.repo.progress.store_trouble or "it had not yet been opened"
            return Verdict.not_safe(f"nothing has reached {self.repo.client.location}: {cause}")
        verdict = self._loop.verdict(everything=self.stopping.is_set())
        await self._say_last_word(verdict)
        if self._has_group_ended:
            for line in verdict.lines:
                log.warning(line)
            raise group_ended(self.repo.client)
        return verdict

    async def _work(self, task: Callable[[Loop], Awaitable[None]]) -> None:
        await self._probe()
        await self._mend_pointer()
        record = await become_writer(self.repo, self.workspace, self.settings, self.settings.take_over)
        group = self.workspace.group
        own = (
            None
            if group.rank in group.sharing
            else SyncLoop(self.repo, self.workspace, self.settings, record, self.rescan, lambda: self._ending)
        )
        has_a_part = group.rank == 0 or group.rank in group.others
        self._loop = sync_loop = (
            own if own and has_a_part else SharedDiskNode(self.repo, self.workspace, self.settings, own)
        )
        self.is_writer.set()

        async def until_drained() -> None:
            await race(self.stopping.wait(), task(sync_loop))
            # The exit code of a group that has ended is 4, so a node 0 that was replaced is not waited for.
            if self.stopping.is_set() and (draining := own if self._has_group_ended else sync_loop):
                await draining.drain()

        has_shared_disk_nodes = group.rank == 0 and len(group.others) < group.nodes - 1
        answering = [self._serve_shared_disk_nodes()] if has_shared_disk_nodes else []
        work = with_helpers(self.repo, self.workspace, sync_loop.work)
        await race(work, until_drained(), self._mind_the_group(), *answering)

    async def _serve_shared_disk_nodes(self) -> None:
        history = self.repo.history
        await together(relay.keep_answering(history, self.settings, self.flush), clear_earlier_messages(history))

    async def _mind_the_group(self) -> None:
        """What is under way may still commit, so the end of the group is a drain like any other."""
        if self.workspace.group.nodes > 1:
            await hear_restart_request(self.repo.history, self.workspace.group, self.settings)
            self._has_group_ended = not self.stopping.is_set()
            self.stop()
        await asyncio.Future()

    async def _run_out_of_time(self) -> None:
        await self.stopping.wait()
        timeout = self.settings.drain_timeout
        log.info("draining", timeout=timeout)
        await asyncio.sleep(timeout)
        log.warning("the drain ran out of time; --drain-timeout sets how much it has", timeout=timeout)

    async def _say_last_word(self, verdict: Verdict) -> None:
        if self.repo.history.nonce and self.repo.history.found:
            closing = [self._loop.close()] if self._loop else []
            await Heart(self.repo.history, self.settings.heartbeat).say_last_word(verdict, *closing)
