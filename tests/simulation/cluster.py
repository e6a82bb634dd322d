"""Machines, pods and jobs around one bucket. A scenario is a coroutine that plays the scheduler to them."""

import asyncio
import itertools
import random

from ckptsync.errors import GroupEnded
from ckptsync.history.choose import Ask
from ckptsync.history.pointer_store import PointerLost
from ckptsync.settings.loading import checked
from tests.simulation.disk import RUN, Volume
from tests.simulation.loop import Clock, Loop, Violation, require
from tests.simulation.miniature import miniature
from tests.simulation.oracle import Oracle
from tests.simulation.process import Process
from tests.simulation.store import Bucket, Network, Trap
from tests.simulation.trainer import LINK, MARKER, NAMES, TRACKER, Style, Trainer

_START = 1_800_000_000.0
_LONGEST_RUN = 3_600.0
_LONGEST_GAP_IN_A_REWRITE = 2.0


class Simulation:
    def __init__(self, seed=0, style=None, *, echo=None, **settings):
        """`settings` are ckptsync's. `echo` is given each line of the trace."""
        self.seed, self.style = seed, style or Style()
        self.settings = {"settle": 2.0, "marker": (MARKER,) if self.style.layout == "marker" else ()} | settings
        self.rng = random.Random(seed)
        self.clock = Clock()
        self.loop = Loop(self.clock, "the scenario")
        self.bucket = Bucket()
        self.network = Network(self.bucket, self.loop, self.rng, self.trace)
        self.oracle = Oracle(self.network, self.clock, self.trace)
        self.oracle.rules = dict(settings)
        self.settings_of_a_start = dict
        self.numbers = itertools.count(1)
        self.processes = {}
        self.jobs = []
        self.slowness = 1.0
        """How much longer than a small request it takes to move a block."""
        self.event_delay = 0.05
        """From a change on disk to its event; None where there are no events."""
        self.meddling = 0.0
        """The chance that the trainer's next operation falls just before a given read of the disk."""
        self.volumes = {}
        self.is_shared = False
        """Whether the machines of a job have one filesystem."""
        self.expects_damage = False
        self.is_shrunk = True
        self._echo = echo

    def trace(self, *words):
        if self._echo:
            self._echo(f"{self.clock.now:9.4f} {' '.join(map(str, words))}")

    def run(self, scenario):
        """Raises `Violation`."""
        with miniature(self.seed, self._logged, self.is_shrunk):
            task = self.loop.create_task(scenario(self))
            self.loop.call_later(_LONGEST_RUN, self.clock.fail, Violation("liveness: the scenario never ends"))
            try:
                self.clock.run_until(task.done)
                if self.clock.failure:
                    raise self.clock.failure
                return task.result()
            finally:
                self._echo = None
                for process in self.processes.values():
                    process.kill()
                self.loop.kill()
                self.clock.run_until(lambda: True)

    def spawn(self, coroutine):
        """A task whose failure is the run's."""
        task = self.loop.create_task(coroutine)
        task.add_done_callback(lambda _: task.cancelled() or not task.exception() or self.clock.fail(task.exception()))
        return task

    async def until(self, condition, what, seconds=120.0):
        deadline = self.clock.now + seconds
        while not condition():
            if self.clock.now > deadline:
                raise Violation(f"liveness: waited {seconds:g} s for {what}")
            await asyncio.sleep(0.1)

    async def committed(self, save, seconds=120.0):
        await self.until(lambda: save.is_same(self.oracle.latest), f"`latest` to be {save}", seconds)

    def machines(self, count=1, skew=0.0):
        """Their clocks agree with each other to 20 ms."""
        machines = [Machine(self, skew + self.rng.uniform(-0.01, 0.01)) for _ in range(count)]
        for machine in machines if self.is_shared else ():
            machine.volume = machines[0].volume
        return machines

    async def touch(self, volume, pause=0.005):
        """Every file in name order, as people do against a scratch purge."""
        for path in volume.files():
            if inode := volume.inodes.get(f"{RUN}/{path}"):
                old_ns = inode.mtime_ns
                volume.touch(f"{RUN}/{path}")
                self.oracle.retimed(path, inode.data, old_ns, inode.mtime_ns)
                await asyncio.sleep(pause)

    async def copy(self, source, target, order):
        """`cp -r` of the run directory. `order` sorts the names in a directory."""

        async def copy(path):
            inode = source.get(path)
            if inode.kind == "symlink":
                target.create(path, "symlink", inode.target)
            elif inode.kind == "file":
                target.store(path, inode.data)
                self.oracle.retimed(path.removeprefix(f"{RUN}/"), inode.data, inode.mtime_ns, target.get(path).mtime_ns)
                await asyncio.sleep(0.005)
            else:
                target.make_dirs(path)
                for name in order(sorted(inode.names)):
                    await copy(f"{path}/{name}")

        await copy(RUN)

    def delete(self, key):
        self.expects_damage = True
        self.oracle.delete(key)

    def job(self, machines=1, **options):
        self.jobs.append(Job(self, self.machines(machines) if isinstance(machines, int) else machines, **options))
        return self.jobs[-1]

    async def started(self, machines=1, saves=0, **options):
        """A job whose sidecars are at work, and whose trainer has had so many saves committed."""
        job = self.job(machines, **options)
        require(await job.start(), f"liveness: {job.name} cannot start")
        await self.until(lambda: all(pod.process.is_writer for pod in job.pods), "the sidecars")
        for _ in range(saves):
            await self.committed(await job.trainer.save())
            await asyncio.sleep(1)
        return job

    def hold(self, op, key, *, sender=None, times=1, then=None):
        """A request like this will time out, and land only when it is released. `then` is called as it is sent."""

        def held(request):
            if then:
                then()
            return "held"

        self.network.traps.append(Trap(op, key, held, sender, times=times))
        return self.network.traps[-1]

    async def caught(self, trap):
        await self.until(lambda: trap.caught, f"a {trap.op} of {trap.key}")

    def release(self, trap):
        require(trap.caught, f"the race was not reached: there was no {trap.op} of {trap.key}")
        self.network.traps.remove(trap)
        self.network.land_unheard(trap.caught[0])

    async def check_restore(self, save):
        if save.serial > (self.oracle.latest.serial if self.oracle.latest else 0):
            await self.committed(save)
        restored, _ = await self.restore()
        require(restored is save, f"P2: the run has got to {save}, and a restore gives {restored}")

    def aside(self, command, ask=None, **settings):
        """A command on a machine of its own."""
        pod = Job(self, self.machines(), name="operator").pods[0]
        return pod.start(command, ask, **settings)

    async def restore(self, ask=None):
        """The save that `ckptsync restore` gives, and the files of the directory."""
        process = self.aside("restore", ask)
        if await process.exited:
            raise Violation(f"P2: the restore fails: {process.error}")
        volume = process.pod.machine.volume
        return process.point and self.oracle.restored(volume, process.point.path), volume.files()

    def _logged(self, level, event, fields):
        process = self.processes.get(asyncio._get_running_loop())
        if process and process.is_alive:
            self.trace(process.name, f"[{level}]", event, fields)
            process.has_drained |= event == "draining"
            if "damaged" in event.lower() and not self.expects_damage and self.oracle.writer is process:
                self.clock.fail(Violation(f"P2: {process.name} says that {event}: {fields}"))


class Machine:
    def __init__(self, sim, skew):
        self.name = f"host-{next(sim.numbers)}"
        self.skew = skew
        self._clock = sim.clock
        self.now = lambda: _START + self.skew + sim.clock.now
        self.volume = Volume(self.now, **sim.volumes)
        self.has_written = self.was_set_back = False
        self.rollbacks = set()
        """The steps that a resume on this machine has asked for."""
        self._bare_since = self._long_bare_at = None
        self._longest_gap = _LONGEST_GAP_IN_A_REWRITE if sim.style.slots and sim.style.layout != "tracker" else 0.0

    def step_clock(self, seconds):
        self.skew += seconds
        self.was_set_back |= seconds < 0

    def note_names(self):
        """Follows whether the run directory has a checkpoint. Only a name with no step is waited for."""
        if not any(name.startswith(NAMES) for name in self.volume.get(RUN).names):
            self._bare_since = self._bare_since or self._clock.now
        elif self._bare_since:
            self._long_bare_at = self._clock.now if self._is_long_bare() else self._long_bare_at
            self._bare_since = None

    def was_long_bare(self, since):
        return self._is_long_bare() or (self._long_bare_at or 0) > since

    def _is_long_bare(self):
        return bool(self._bare_since) and self._clock.now - self._bare_since >= self._longest_gap


class Pod:
    def __init__(self, job, rank, machine):
        self.job, self.sim, self.rank, self.machine = job, job.sim, rank, machine
        self.name = f"{job.name}.{rank}"
        self.process = None
        self.is_frozen = False
        if rank and self.sim.is_shared:
            return  # No event tells of what another machine writes.
        machine.volume.on_change = self._on_change
        if self.sim.meddling:
            machine.volume.on_read = self._on_read

    def start(self, command, ask=None, **more):
        settings = self.sim.settings | self.sim.settings_of_a_start() | more
        if len(self.job.pods) > 1:
            settings |= {"nodes": len(self.job.pods), "node_rank": self.rank}
            settings |= {"writers": "0"} if self.sim.style.only_node_0 else {}
        if isinstance(ask, Ask) and self.rank == 0:
            self.machine.rollbacks.add(self.job.rollback)
        self.process = Process(self, command, checked(**settings), ask)
        if self.is_frozen:
            self.process.loop.freeze()
        return self.process

    def freeze(self):
        self.sim.trace(self.name, "freezes")
        self.is_frozen = True
        if self.process:
            self.process.loop.freeze()

    def thaw(self):
        if self.is_frozen:
            self.sim.trace(self.name, "thaws")
            self.is_frozen = False
            if self.process:
                self.process.loop.thaw()

    def _on_change(self):
        self.machine.note_names()
        if self.process and self.sim.event_delay is not None:
            self.process.prompt(self.sim.event_delay)

    def _on_read(self):
        if self.job.trainer and self.sim.rng.random() < self.sim.meddling:
            self.sim.clock.now += 0.001
            self.job.trainer.advance(self.rank)


class Job:
    """A pod on each machine, run as Kubernetes would: a resume, then the trainer and a sidecar, each restarted."""

    def __init__(self, sim, machines, *, rollback=None, ask=None, first="resume", then="watch", name=None):
        """`first` is `resume`, `run`, or None for a sidecar alone. `then` is `watch` or `sync`.

        `rollback` is a step. `ask` is the way to ask for it, where checkpoints do not show their steps.
        """
        self.sim, self.rollback = sim, rollback
        self.name = name or f"job-{len(sim.jobs) + 1}"
        self.trainer = self.resumed_from = self._training = None
        self.pods = [Pod(self, rank, machine) for rank, machine in enumerate(machines)]
        self.is_over = self._has_lead_been_refused = False
        self._first, self._then = first, then
        self._ask = ask or (None if rollback is None else Ask(step=rollback))
        self._tasks = []

    @property
    def machines(self):
        return [pod.machine for pod in self.pods]

    @property
    def has_written(self):
        lead = self.pods[0]
        return lead.machine.has_written or bool(lead.process and lead.process.is_writer)

    async def start(self):
        """Returns when the trainer may save; False if the job has ended instead."""
        ready = [self.sim.loop.create_future() for _ in self.pods]
        self._tasks = [self.sim.spawn(self._keep_running(*pair)) for pair in zip(self.pods, ready, strict=True)]
        points = await asyncio.gather(*ready)
        if self.is_over:
            return False
        if self._first:
            self.resumed_from = self._check_resumed(points)
        self.trainer = Trainer(self, self.sim.style, self.sim.oracle, self.sim.rng)
        self.trainer.last = self.resumed_from
        self.trainer.step = self.resumed_from.step if self.resumed_from else 0
        self.trainer.is_frozen = self.pods[0].is_frozen
        return True

    def train(self):
        self._training = self.sim.spawn(self.trainer.train())

    def stop_training(self):
        if self._training:
            self._training.cancel()
        if self.trainer:
            self.trainer.restart()

    def freeze(self):
        for pod in self.pods:
            pod.freeze()
        if self.trainer:
            self.trainer.is_frozen = True

    def thaw(self):
        for pod in self.pods:
            pod.thaw()
        if self.trainer:
            self.trainer.is_frozen = False

    def kill(self):
        self.is_over = True
        self.stop_training()
        for pod in self.pods:
            if pod.process:
                pod.process.kill()

    async def drain(self):
        """SIGTERM to the sidecars. Gives their exit codes."""
        self.is_over = True
        self.stop_training()
        processes = [pod.process for pod in self.pods if pod.process]
        for process in processes:
            process.stop()
        return [await process.exited for process in processes]

    async def _keep_running(self, pod, ready):
        point, refusals = None, 0
        try:
            while self._first and not self.is_over:
                process = pod.start(self._first, self._ask)
                if await process.resumed:
                    point = process.point
                    break
                if self._misses_the_pointer(process):
                    await self.sim.aside("repair").exited  # As its message says.
                    continue
                self._judge_exit(process)
                # One node alone cannot start again, once node 0 has gone on and lost the run to another job.
                if process.exit_code > 1 or (pod.rank and self._has_lead_been_refused):
                    self.kill()
                await asyncio.sleep(self.sim.rng.random())
        finally:
            ready.cancelled() or ready.set_result(point)
        if self._first and not self.is_over:
            await pod.process.exited
            self._judge_exit(pod.process)
        while not self.is_over and refusals < 3:
            process = pod.start(self._then)
            refusals += await process.exited == 4 and self.sim.oracle.is_fenced(process)
            self._judge_exit(process)
            # A single node that has written the run needs nobody's help.
            if self._misses_the_pointer(process) and (len(self.pods) > 1 or not pod.machine.has_written):
                await self.sim.aside("repair").exited
            await asyncio.sleep(self.sim.rng.random())
        self._has_lead_been_refused |= pod.rank == 0

    def _misses_the_pointer(self, process):
        return isinstance(process.error, PointerLost) and self.sim.oracle.has_lost_pointer

    def _judge_exit(self, process):
        if self._misses_the_pointer(process):
            return
        writer = self.sim.oracle.writer
        if isinstance(process.error, GroupEnded):
            self.kill()
            return
        oracle = self.sim.oracle
        is_harmed = any(map(oracle.is_harmed, oracle.listed.values()))
        if process.exit_code == 6 and not oracle.is_fenced(process) and not (is_harmed and process.is_resuming):
            raise Violation(f"P2: {process.name} finds damage: {process.error}")
        is_rightful = writer is not None and writer.pod.job is self and self is self.sim.jobs[-1]
        # A trainer that has deleted its only save, and for seconds begins no other, has wiped its directory.
        looks_wiped = "wiped" in str(process.error) and process.pod.machine.was_long_bare(since=process.started_at)
        # With no step to go by, so has one whose save is older by its mtime than the stored one.
        is_backdated = self.sim.style.slots and process.pod.machine.was_set_back
        is_backdated = is_backdated or (self.trainer and self.trainer.keeps_mtimes)
        looks_wiped |= "wiped" in str(process.error) and bool(is_backdated)
        is_rightful = is_rightful and process.pod.machine.has_written and not looks_wiped
        # Nothing tells the nodes of two jobs apart while both are starting.
        is_misled = "another --nodes" in str(process.error) and any(
            len(other.pod.job.pods) not in (1, len(self.pods)) and other.was_alive(since=process.started_at)
            for other in self.sim.processes.values()
        )
        if (process.exit_code == 2 and not is_misled) or (process.exit_code == 4 and is_rightful):
            raise Violation(f"liveness: {process.name} refuses its own run: {process.error}")

    def _check_resumed(self, points):
        """The trainer looks for itself, as naively as real ones do, and must find just what the resume announced."""
        oracle, style = self.sim.oracle, self.sim.style
        # With nothing stored to restore, each node has what it had: its own part.
        saves, beside = [], [] if oracle.listed else [machine.volume for machine in self.machines]
        for pod, point in zip(self.pods, points, strict=True):
            volume = pod.machine.volume
            save = point and oracle.restored(volume, point.path, pod.rank, beside)
            saves.append(None if save and save.is_export else save)
            names = {name for name in volume.get(RUN).names if not name.endswith(".tmp")}
            steps = [int(digits) for name in names if (digits := "".join(filter(str.isdigit, name)))]
            if style.layout == "tracker" and not (beside and pod.rank):
                steps = [int(volume.files()[TRACKER] or -1)] if TRACKER in names else []
            # The higher steps of an earlier try stay on disk, as they do in the bucket.
            steps = [step for step in steps if step not in oracle.overtaken_steps or (save and step <= save.step)]
            if not style.slots and max(steps, default=None) != (saves[-1] and saves[-1].step):
                raise Violation(f"P1: {pod.name} resumes from {saves[-1]}, but its trainer finds {sorted(names)}")
            if LINK in names and volume.get(f"{RUN}/{LINK}").target not in names:
                raise Violation(f"P5: after its resume, {pod.name} has a link to a checkpoint that is not there")
        if style.only_node_0 and not oracle.has_base(self):
            saves = saves[:1]  # What was never stored is on that node's disk alone.
        # Of two jobs that start at once, a node may join the other's group. Its own node 0 is then fenced.
        if len({save and save.step for save in saves}) > 1 and not oracle.is_fenced(self.pods[0].process):
            raise Violation(f"P1: the nodes resume from different saves: {', '.join(map(str, saves))}")
        oracle.resumed(self, saves[0])
        self.sim.trace(self.name, "resumes from", saves[0])
        return saves[0]
