"""One ckptsync process: the production `Writer`, in a simulated `Runtime`."""

import asyncio
from contextlib import suppress
from functools import partial

from ckptsync.base.progress import Progress
from ckptsync.errors import CkptsyncError
from ckptsync.history.choose import Ask
from ckptsync.history.repair import repair
from ckptsync.history.repository import Repository
from ckptsync.restore.download import download
from ckptsync.restore.target import Target
from ckptsync.retention import pruning
from ckptsync.retention.policy import Policy
from ckptsync.stores.base import Transient
from ckptsync.stores.spec import Location
from ckptsync.sync.writer import Writer
from ckptsync.transfer import jobs
from ckptsync.transfer.client import StoreClient
from ckptsync.workspace.group import Group
from ckptsync.workspace.state import State, node_root
from ckptsync.workspace.workspace import Workspace
from tests.simulation.disk import RUN, Disk
from tests.simulation.loop import Loop, Violation
from tests.simulation.remote_disk import RemoteDisk
from tests.simulation.store import Connection

LOCATION = Location("s3", "bucket")
KILLED = -9
_STATE = "/scratch/.run.ckptsync"


class Runtime:
    def __init__(self, process):
        self._sim, self._loop = process.sim, process.loop
        self._store = Connection(self._sim.network, process)
        by = " by another node than 0" if process.pod.rank else ""
        self._early_store = Connection(self._sim.network, process, f"sent during the write{by}")
        self._helping_store = Connection(self._sim.network, process, "sent by a helper")
        self._jobs = {}
        self._process = process
        self.disk = Disk(process.pod.machine.volume, process.before_write)
        if process.pod.rank and self._sim.is_shared:
            self.disk = RemoteDisk(self._sim, process.pod.machine.volume, process.before_write)
        self.host = process.pod.machine.name
        self.now = process.pod.machine.now

    def token(self):
        return f"{self._sim.rng.getrandbits(64):016x}"

    async def probe(self):
        await self.request(lambda store: store.stat(".ckptsync/probe"))

    async def offload(self, call):
        return await self._start(call, self._sim.rng.random() * 0.002, 0)

    async def request(self, call):
        return await self._start(partial(call, self._store), self._sim.network.latency(), self._sim.network.latency())

    async def work(self, job):
        network, ended = self._sim.network, self._loop.create_future()
        is_early = job.func is jobs.put_part and job.args[0].may_grow
        store, disk = self._early_store if is_early else self._store, self.disk
        if job.func is jobs.copy_block:
            self._sim.bucket.parts["sought in an earlier save on the disk"] += 1
        elif job.func is jobs.fetch_blocks and len(job.args[1]) > 1:
            self._sim.bucket.parts["fetched in a long request"] += len(job.args[1])
        writer = self._process.writer
        if writer and self._process.pod.rank in writer.workspace.group.sharing and self._sim.is_shared:
            store, disk = self._helping_store, self.disk.for_a_worker()
        self._jobs[ended] = reply = self._start(
            partial(job, store, disk), network.latency() * self._sim.slowness, network.latency(), ended
        )
        return await reply

    async def outwait_cancelled(self):
        for ended, reply in list(self._jobs.items()):
            if reply.cancelled():
                await asyncio.shield(ended)

    def kill_workers(self):
        """Their jobs fail, though what they have sent may still land."""
        for reply in self._jobs.values():
            if not reply.done():
                reply.set_exception(Transient("a worker process died"))

    def _start(self, call, there, back, ended=None):
        """Like a thread, the call runs even if its caller has been cancelled."""
        if self.disk.is_cut:
            raise asyncio.CancelledError
        reply = self._loop.create_future()

        def answer(settle, outcome):
            if not reply.done():
                settle(outcome)
            if ended:
                del self._jobs[ended]
                ended.set_result(None)

        def run():
            if self.disk.is_cut:
                return
            try:
                outcome = reply.set_result, call()
            except asyncio.CancelledError:
                return
            except Exception as error:
                outcome = reply.set_exception, error
            self._loop.call_later(back, answer, *outcome) if back else answer(*outcome)

        self._loop.call_later(there, run)
        return reply


class Process:
    def __init__(self, pod, command, settings, ask=None):
        """`command` is one of the CLI's; `run` stands for a resume and then a watch in one process.

        Or it is `swap`, which stands for the likes of `ack`, and `ask` is then the change to make to the pointer.
        """
        self.pod, self.sim, self.command = pod, pod.sim, command
        self.name = f"{pod.name}/{command}-{next(self.sim.numbers)}"
        self.loop = Loop(self.sim.clock, self.name)
        self.runtime = Runtime(self)
        self.progress = Progress()
        self.started_at, self._ended_at = self.sim.clock.now, None
        self.is_resuming = command in ("resume", "run")
        self.exit_code = self.verdict = self.error = self.point = self.writer = None
        self.exited = self.sim.loop.create_future()
        self.resumed = self.sim.loop.create_future()
        self.has_drained = False
        self.writes_left = None
        """If set, it is killed just before a write to the disk, after this many more."""
        self._settings, self._ask = settings, ask or Ask()
        self._is_stopping = self._is_prompted = False
        self.sim.processes[self.loop] = self
        self.sim.trace(self.name, "starts")
        self.loop.create_task(self._main())

    @property
    def is_alive(self):
        return self.exit_code is None

    @property
    def is_writer(self):
        return self.is_alive and self.writer is not None and self.writer.is_writer.is_set()

    def was_alive(self, since):
        return self.is_alive or self._ended_at >= since

    def kill(self):
        self._exit(KILLED)

    def stop(self, ending=None):
        """SIGTERM; or, with `ending`, the end of the command under `run`."""
        if self.writer is None:
            self.kill()
        elif self.is_alive:
            self.sim.trace(self.name, "is told to stop")
            self.loop.call_soon(self.writer.stop, ending)

    async def flush(self):
        """Gives the verdict, or None if the watcher ends first."""
        verdict = self.sim.loop.create_future()

        async def answer():
            with suppress(CkptsyncError):
                verdict.set_result(await self.writer.flush())

        answering = self.loop.create_task(answer())
        try:
            await asyncio.wait((verdict, self.exited), return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
        self.sim.trace(self.name, "answers a flush:", verdict.done() and verdict.result().lines)
        return verdict.result() if verdict.done() else None

    def prompt(self, delay):
        """A file event."""
        if self.writer and self.is_alive and not self._is_prompted:
            self._is_prompted = True
            self.loop.call_later(delay, self._rescan)

    def before_write(self, paths):
        if not self.is_resuming and self.command != "restore" and any(path.startswith(RUN) for path in paths):
            self.sim.clock.fail(Violation(f"P4: {self.name} writes into the run directory: {paths}"))
        if self.writes_left is not None:
            self.writes_left -= 1
            if self.writes_left < 0:
                self.kill()

    def _rescan(self):
        self._is_prompted = False
        self.writer.rescan.set()

    def _exit(self, code):
        if self.is_alive:
            self.pod.machine.has_written |= self.is_writer
            self.exit_code, self._ended_at, self.runtime.disk.is_cut = code, self.sim.clock.now, True
            self.sim.trace(self.name, "exits", code, self.error or self.verdict or "")
            self.loop.kill()
            self.exited.set_result(code)
            if not self.resumed.done():
                self.resumed.set_result(False)

    async def _main(self):
        try:
            await self._obey()
            self._exit(5 if self.verdict and not self.verdict.safe else 0)
        except CkptsyncError as error:
            self.error = error
            self._exit(error.exit_code)
        except Exception as error:
            if self.is_alive:
                violation = Violation(f"P7: {self.name} ends in a traceback: {error!r}")
                violation.__cause__ = error
                self.sim.clock.fail(violation)

    async def _obey(self):
        patience = None if self.command in ("watch", "run") else self._settings.retry_for
        client = StoreClient(self.runtime, LOCATION, self.progress, patience)
        repo = Repository(client, self._settings)
        state = State.of(self.runtime.disk, node_root(_STATE, self.pod.rank), LOCATION)
        if self.command == "repair":
            await repair(repo.history)
            return
        if self.command == "restore":
            self.runtime.disk.make_dirs(RUN)
            target = Target(RUN, state, "restore")
            self.point = await download(repo.history, repo.mover, target, self._ask, everything=False, only=None)
            return
        if self.command == "prune":
            await pruning.prune(repo.history, Policy.of(self._settings))
            return
        if self.command == "swap":
            await repo.history.refresh()
            await repo.history.update(self._ask)
            return
        self.writer = writer = Writer(
            repo, Workspace(repo, RUN, state, self._settings, Group.of(self._settings)), self._settings
        )
        if self.is_resuming:
            self.point = await writer.resume(self._ask)
            self.is_resuming, self.pod.machine.has_written = False, True
            if self.command == "resume":
                await writer.hand_over()
            self.resumed.set_result(True)
        if self.command != "resume":
            self.verdict = await (writer.sync() if self.command == "sync" else writer.watch())
