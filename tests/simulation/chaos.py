"""What a seed stands for: a trainer, a cluster, a time of faults, and then a calm in which all must come right."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from unittest import mock

from ckptsync.format import blocks
from tests.simulation.cluster import Simulation
from tests.simulation.logs import Logs, shrunk_for_logs
from tests.simulation.loop import Violation
from tests.simulation.oracle import POINTER
from tests.simulation.store import Trap, Weather
from tests.simulation.trainer import LOG, Style

# Requests around which a fault does most harm, as patterns of the operation and the key.
_MOMENTS = (
    ("*", "*"),
    ("put", ".ckptsync/latest"),
    ("put", ".ckptsync/latest"),
    ("put", ".ckptsync/manifests/*"),
    ("put*", "[!.]*"),
    ("complete", "*"),
    ("copy*", "*"),
    ("delete", "[!.]*"),
    ("delete", "*"),
    ("get", "*"),
)
_EVALUATOR = "evaluator"
_MANIFESTS = ".ckptsync/manifests/"
_OF_A_SAVE = (".ckptsync/data/", _MANIFESTS)


def _is_on_disk(save, job):
    volumes = [machine.volume for machine in job.machines]
    return all(volumes[node % len(volumes)].files().get(path) == data for (node, path), data in save.files.items())


def _is_doubted(lines):
    return any(line.startswith("unfinished") for line in lines)


class Chaos:
    def __init__(self, seed, echo=None, nodes=None):
        self.rng = rng = random.Random(f"chaos {seed}")
        self.nodes = rng.choice((1,) * 12 + (2, 2, 2, 2, 3, 3, 4, rng.randint(5, 8)))
        self.nodes = nodes or self.nodes
        settings = {
            "join_timeout": 20.0,
            "node_timeout": 15.0,
            "settle": rng.choice((1.0, 3.0)),
            "poll": rng.choice((1.0, 5.0)),
            "connections": rng.choice((1, 2, 4)),
            "pin_budget": rng.choice((None, None, None, 1000, 1)),
            "drain_timeout": rng.choice((2.0, 30.0, 30.0)),
        }
        if rng.random() < 0.4:
            settings["keep_last"] = rng.choice((1, 1, 2))
        for name, value in (("keep_every", 2), ("keep_best", "loss:min"), ("wait_for", _EVALUATOR)):
            if rng.random() < 0.08:
                settings[name] = value
        # So short that a watcher rests between two saves, and the faults meet it there.
        if seed % 4 == 3:
            settings["heartbeat"] = 0.4
        is_shared = self.nodes > 1 and rng.random() < 0.25
        self.sim = sim = Simulation(seed, self._draw_style(is_shared), echo=echo, **settings)
        # Files that are long in the writing; and half of the time, too long for blocks of the least size.
        self._most_parts = 3 if seed % 10 == 1 else blocks.MAX_PARTS
        if seed % 5 == 1:
            sim.style = replace(
                sim.style, parts=6, pace=max(0.05, sim.style.pace), interval=max(1.5, sim.style.interval)
            )
        sim.is_shared = is_shared
        hashes = random.Random(f"hashes {seed}")
        if hashes.random() < 0.2:
            sim.settings_of_a_start = lambda: {"hash": hashes.choice(("blake3", "sha256"))}
        sim.slowness = rng.choice((1, 1, 10, 40))
        sim.event_delay = rng.choice((0.02, 0.2, 0.5, None))
        sim.meddling = rng.choice((0, 0.05, 0.3))
        sim.bucket.copies_parts = rng.random() < 0.8
        sim.volumes = {"links": rng.random() < 0.8, "reflinks": rng.random() < 0.3}
        logs = Logs(sim)
        self._logs, self._glances = logs if logs.rng.random() < 0.3 else None, logs.rng.random() < 0.3
        sim.settings["loose_interval"] = logs.rng.choice((0.2, 0.2, 1.0) if self._logs else (1.0, 12.0))
        flushes = random.Random(f"flushes {seed}")
        self._flushes = flushes if flushes.random() < 0.35 else None
        self.faults = Counter()
        self._starts = []
        self._is_calm = False
        everything = [
            self._kill_sidecar,
            self._kill_sidecar,
            self._kill_mid_write,
            self._kill_workers,
            self._stop_sidecar,
            self._restart_trainer,
            self._pause_sidecar,
            self._outage,
            self._delay_request,
            self._preempt,
            self._preempt,
            self._requeue,
            self._strand,
            self._strand,
            self._roll_back,
            self._prune,
            self._copy,
            self._step_clock,
            self._delete_file,
            self._delete_manifest,
            self._delete_pointer,
            self._fill_disk,
        ]
        # One node cannot tell a touch from a new save that leaves its own part as it was, so the last touched wins.
        if sim.style.slots < 2 or self.nodes == 1:
            everything.append(self._touch)
        if not sim.style.slots:  # Nothing shows the step of a save under a reused name.
            everything += [self._start_from_0] * 2
        elif sim.style.layout == "file" and sim.style.slots == 1:
            everything += [self._keep_mtimes] * 2
        # Each seed keeps to a few kinds, so that one kind can strike several times in a row.
        self._kinds = rng.sample(everything, rng.randint(2, 6))
        if seed % 8 == 5:
            self._kinds += [self._come_back] * 2
        if is_shared:
            self._draw_sharing(random.Random(f"sharing {seed}"))

    def _draw_sharing(self, rng):
        sim = self.sim
        sim.volumes |= {"staleness": rng.choice((0, 0, 0.1, 0.5)), "hides_state": rng.random() < 0.3}
        if rng.random() < 0.7:
            sim.style = replace(sim.style, parts=rng.choice((3, 6)))
            self._kinds += [self._strike_a_helper] * 3

    def run(self):
        self.sim.trace(
            "seed", self.sim.seed, f"nodes={self.nodes}", self.sim.style, self.sim.settings, self.sim.volumes
        )
        self.sim.trace("shared" if self.sim.is_shared else "separate", "disks")
        with mock.patch.object(blocks, "MAX_PARTS", self._most_parts), shrunk_for_logs(self._glances):
            self.sim.run(self._play)

    def _draw_style(self, is_shared):
        rng = self.rng
        layout = rng.choice(("marker", "dcp", "dcp", "tracker", "file"))
        return Style(
            layout=layout,
            slots=0 if layout == "tracker" else rng.choice((0, 0, 0, 1, 1, 2)),
            replaces=rng.choice(("in place", "in place", "delete first", "by rename")),
            keeps=rng.choice((None, 1, 2)),
            links=rng.random() < 0.25,
            exports=rng.random() < 0.15,
            logs=rng.random() < 0.3,
            repeats_itself=rng.random() < 0.5,
            only_node_0=layout == "file" or rng.random() < 0.15,
            clashes=layout == "marker" and rng.random() < 0.5 and not is_shared,
            seeks_back=rng.random() < 0.25,
            has_frozen_weights=rng.random() < 0.5,
            parts=rng.choice((1, 1, 1, 2, 3)),
            interval=rng.choice((0.4, 1.5, 1.5)) if self.nodes == 1 else rng.choice((1.5, 3.0)),
            pace=rng.choice((0.002, 0.01, 0.05, 0.15)),
        )

    @property
    def _job(self):
        return self.sim.jobs[-1]

    async def _play(self, sim):
        rng = self.rng
        if rng.random() < 0.6:
            sim.network.weather = Weather(*(rng.choice((0, 0.01, 0.05)) for _ in range(3)))
        self._submit(sim.machines(self.nodes), is_first=True)
        for _ in range(rng.randint(2, 5)):
            # Faults that all fell into a start-up would leave nothing committed to lose.
            if rng.random() < 0.75:
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.shield(self._starts[-1]), 30)
                await asyncio.sleep(2 * sim.style.interval * rng.random())
            if sim.oracle.listed and sim.settings.keys() & {"keep_best", "wait_for"}:
                self._evaluate()
            await self._strike(rng.choice(self._kinds))
        await asyncio.sleep(2 * sim.style.interval * rng.random())
        await self._come_right()

    async def _strike(self, fault):
        """At the moment that a request of some kind reaches the store, or else after a while."""
        moment = self.sim.loop.create_future()
        trap = Trap(*self.rng.choice(_MOMENTS), lambda request: moment.done() or moment.set_result(None))
        self.sim.network.traps.append(trap)
        with suppress(TimeoutError):
            await asyncio.wait_for(moment, 1.5 * self.sim.style.interval)
        self.sim.network.traps.remove(trap)
        await asyncio.sleep(self.rng.choice((0, 0, 0.02, 0.1)) * self.rng.random())
        name = fault.__name__.strip("_").replace("_", " ")
        self.faults[name] += 1
        self.sim.trace("FAULT", name)
        await fault()
        if self._flushes:
            self.sim.spawn(self._flush())

    async def _flush(self):
        """On any node, soon after a fault."""
        await asyncio.sleep(self._flushes.choice((0, 0.3, 3)) * self._flushes.random())
        job, oracle = self._job, self.sim.oracle
        process, save = self._flushes.choice(job.pods).process, job.trainer and job.trainer.last
        if not (save and process and process.is_writer and process.command != "sync"):
            return
        self.sim.trace(process.name, "is asked to flush", save)
        verdict = await process.flush()
        if verdict and verdict.safe and not oracle.is_fenced(process):
            self.faults["flush called safe"] += 1
            # The trainer may have removed it before any scan could find it finished.
            if not (oracle.has_stored(save) or _is_doubted(verdict.lines)) and _is_on_disk(save, job):
                raise Violation(f"P7: {process.name} answers a flush, and {save} is not stored: {verdict.lines}")

    def _submit(self, machines, is_first=False, copied=None, **options):
        """`copied` is the trainer whose directory the machines have. With no resume, its step carries on."""
        first = self.rng.choice(("resume", "resume", "run", *[None] * (3 if copied else is_first)))
        then = "sync" if len(machines) == 1 and first != "run" and self.rng.random() < 0.1 else "watch"
        job = self.sim.job(machines, first=first, then=then, **options)

        async def start():
            if await job.start():
                if copied and not first:
                    job.trainer.step = copied.step
                if not self._is_calm:
                    job.train()
                if self._logs:
                    self._logs.begin(job)

        self._starts.append(self.sim.spawn(start()))

    def _evaluate(self):
        """As `ckptsync ack` does, for most of the listed checkpoints."""
        losses = {save_id: self.rng.random() for save_id in self.sim.oracle.listed if self.rng.random() < 0.7}

        def ack(run):
            for save_id, loss in losses.items():
                run = run.with_acks([save_id], _EVALUATOR, "done", {"loss": loss})
            return run

        self.sim.aside("swap", ack)

    def _later(self, longest, action):
        self.sim.loop.call_later(longest * self.rng.random(), action)

    def _fresh_machines(self):
        count = len(self._job.pods)
        # A run may come back on another number of nodes.
        # But a save with no marker, on one disk, stays unfinished while it lacks a file that the last one had.
        is_fixed = self.sim.is_shared and self.sim.style.layout == "tracker"
        if self.nodes > 1 and self.rng.random() < 0.2 and not is_fixed:
            count = self.rng.randint(1, self.nodes)
        step = self.rng.choice((0, 0, self.rng.uniform(-20, 20)))
        return self.sim.machines(count, skew=self._job.machines[0].skew + step)

    def _some_process(self):
        pods = self._job.pods
        return self.rng.choice((pods[0], self.rng.choice(pods))).process

    async def _kill_sidecar(self):
        if process := self._some_process():
            process.kill()

    async def _kill_mid_write(self):
        if process := self._some_process():
            process.writes_left = self.rng.randrange(12)

    async def _kill_workers(self):
        if process := self._some_process():
            process.runtime.kill_workers()

    async def _stop_sidecar(self):
        if process := self._some_process():
            process.stop()

    async def _restart_trainer(self):
        if self._job.trainer and not self._job.is_over:
            self._job.stop_training()
            self._job.train()

    async def _pause_sidecar(self):
        pod = self.rng.choice(self._job.pods)
        pod.freeze()
        self._later(6, pod.thaw)

    async def _strike_a_helper(self):
        """It is killed or paused as it next moves a block, which may be in the resume of the next job."""

        def strike(request):
            if not request.sender.pod.rank:
                trap.times += 1
            elif self.rng.random() < 0.4:
                self.faults["helper killed"] += 1
                request.sender.kill()
            else:
                self.faults["helper paused"] += 1
                request.sender.pod.freeze()
                self._later(12, request.sender.pod.thaw)

        trap = Trap(*self.rng.choice((("put_part", "*"), ("get", "[!.]*"))), strike)
        self.sim.network.traps.append(trap)
        if trap.op == "get":
            await self._preempt()
        else:
            await asyncio.sleep(2 * self.sim.style.interval)

    async def _outage(self):
        network, pods = self.sim.network, self.rng.choice((self._job.pods, [self.rng.choice(self._job.pods)]))
        network.cut_off.update(pods)
        self._later(6, lambda: network.cut_off.difference_update(pods))

    async def _delay_request(self):
        self.sim.network.traps.append(Trap(*self.rng.choice(_MOMENTS), lambda request: "late", times=3))

    async def _prune(self):
        self.sim.oracle.rules["keep_last"] = 1
        pod = self.sim.aside("prune", keep_last=1).pod
        if self.rng.random() < 0.5:
            self._later(0.4, self.rng.choice((pod.freeze, pod.process.kill)))
            self.sim.loop.call_later(0.4 + 6 * self.rng.random(), pod.thaw)

    @property
    def _volumes(self):
        return list(dict.fromkeys(machine.volume for machine in self._job.machines))

    async def _stop_between_saves(self):
        """False if it cannot. Among the files of a save that is half rewritten, only the mtimes tell old from new."""
        job = self._job
        for _ in range(100):
            if job.trainer and job.trainer.is_between_saves and not job.is_over:
                job.stop_training()
                return True
            await asyncio.sleep(0.05)
        return False

    async def _stop_for_new_mtimes(self):
        """Of two names with no step, only the mtimes say which is newer, until that one is stored."""
        if not await self._stop_between_saves():
            return False
        last = self._job.trainer.last
        if self.sim.style.slots > 1 and last:
            await asyncio.sleep(2)
            if last is not self.sim.oracle.latest:
                self._job.train()
                return False
        return True

    async def _touch(self):
        if await self._stop_for_new_mtimes():
            for volume in self._volumes:
                await self.sim.touch(volume, self.rng.choice((0, 0.005, 0.1)))
            self._job.train()

    async def _copy(self):
        if await self._stop_for_new_mtimes():
            job, machines = self._job, self.sim.machines(len(self._job.pods), self._job.machines[0].skew)
            await self._end_job()
            for source, machine in zip(self._volumes, machines, strict=False):
                await self.sim.copy(source, machine.volume, lambda names: self.rng.sample(names, len(names)))
            self._submit(machines, copied=job.trainer)

    async def _step_clock(self):
        step = self.rng.choice((-1, 1)) * self.rng.choice((3, 30, 3600)) * self.rng.uniform(0.5, 1.5)
        self.sim.trace("the clocks step by", step)
        for machine in self._job.machines:
            machine.step_clock(step)

    async def _start_from_0(self):
        if await self._stop_between_saves():
            self._job.trainer.start_from_0()
            await asyncio.sleep(self.rng.choice((0, self.sim.settings["settle"])))
            self._job.train()

    async def _keep_mtimes(self):
        if self._job.trainer:
            self._job.trainer.keeps_mtimes = True

    async def _delete_file(self):
        self._delete(lambda key: not key.startswith(_MANIFESTS))

    async def _delete_manifest(self):
        self._delete(lambda key: key.startswith(_MANIFESTS))

    def _delete(self, is_wanted):
        if self.sim.oracle.latest and (keys := list(filter(is_wanted, self.sim.oracle.objects_of_latest()))):
            self.sim.delete(self.rng.choice(keys))

    async def _delete_pointer(self):
        if self.sim.oracle.latest:
            self.sim.delete(POINTER)

    async def _fill_disk(self):
        volume = self.rng.choice(self._volumes)
        volume.capacity = volume.used_bytes() + self.rng.choice((0, self.rng.randrange(2000)))
        self._later(8, lambda: setattr(volume, "capacity", None))

    async def _end_job(self):
        job = self._job
        if self.rng.random() < 0.3:
            job.thaw()
            await self._drain(job)
        job.kill()

    async def _preempt(self):
        await self._end_job()
        self._submit(self._fresh_machines())

    async def _requeue(self):
        """The disks are kept; or, of several, all but one."""
        machines = self._job.machines
        await self._end_job()
        if len(self._volumes) > 1 and self.rng.random() < 0.5:
            machines[self.rng.randrange(len(machines))] = self.sim.machines(1, machines[0].skew)[0]
        self._submit(machines)

    async def _come_back(self):
        """The job saves on other machines, and then returns to these, whose disks hold older saves."""
        machines = self._job.machines
        await self._end_job()
        self._submit(self.sim.machines(len(machines), machines[0].skew))
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self._starts[-1]), 30)
        await asyncio.sleep(3 * self.sim.style.interval)
        await self._end_job()
        self._submit(machines)

    async def _strand(self):
        """The job is given up for dead, and replaced. Then it wakes."""
        job = self._job
        job.freeze()
        self._submit(self._fresh_machines())
        start = self._starts[-1]
        start.add_done_callback(lambda _: self._later(4 * self.sim.style.interval, job.thaw))
        start.add_done_callback(lambda _: self.sim.loop.call_later(6 * self.sim.style.interval, job.stop_training))

    async def _roll_back(self):
        steps = sorted({save.step for save in self.sim.oracle.listed.values() if not save.is_export})
        machines = self.rng.choice((self._job.machines, self._fresh_machines()))
        await self._end_job()
        self._submit(machines, rollback=self.rng.choice(steps) if steps and not self.sim.style.slots else None)

    async def _drain(self, job):
        was_watching = all(pod.process and pod.process.is_writer for pod in job.pods)
        codes = await job.drain()
        oracle, save = self.sim.oracle, job.trainer and job.trainer.last
        lines = [line for pod in job.pods if pod.process and pod.process.verdict for line in pod.process.verdict.lines]
        # A `sync` that was already ending by itself leaves what was saved meanwhile to the next one.
        lead = job.pods[0].process
        is_owed = was_watching and (lead.has_drained or lead.command != "sync")
        is_owed = is_owed and save and job.trainer.is_between_saves and not _is_doubted(lines)
        is_stored = save and oracle.latest and (oracle.latest.serial >= save.serial or save.is_same(oracle.latest))
        if is_owed and not any(codes) and not is_stored and not oracle.is_fenced(job.pods[0].process):
            raise Violation(f"P7: {job.name} exits 0, and {save} is not stored: {lines}")
        return codes

    async def _come_right(self):
        sim, oracle = self.sim, self.sim.oracle
        sim.trace("CALM")
        self._is_calm = True
        sim.network.calm()
        sim.slowness = 1
        for job in sim.jobs:
            job.thaw()
            job.stop_training()
            for machine in job.machines:
                machine.volume.capacity = None
        for process in sim.processes.values():
            process.writes_left = None
        # A job that was replaced while it waited to start would otherwise start now, and take the run over.
        for job in sim.jobs[:-1]:
            if job.trainer is None or not job.has_written:
                job.kill()
        await sim.until(self._starts[-1].done, "the last job to start", 900)
        if self._job.is_over or oracle.is_ousted(self._job):
            for job in sim.jobs:
                job.kill()
            self._submit(self._fresh_machines())
            await sim.until(self._starts[-1].done, "a new job to start", 900)
        job = self._job
        if job.is_over:
            if oracle.is_harmed(oracle.latest):
                return  # The seed has left nothing to resume from.
            raise Violation("liveness: a new job cannot start")
        job.trainer.keeps_mtimes = False
        await self._check_mended(job)
        await asyncio.sleep(sim.style.interval)
        if job.trainer.step < max(oracle.overtaken_steps, default=0):
            await self._let_a_lower_step_be_seen(job)
        save = await job.trainer.save()
        if oracle.latest and oracle.latest.mtimes & save.mtimes:
            await asyncio.sleep(sim.style.interval)
            save = await job.trainer.save()  # By a chance of two clocks, that one passes for unchanged.
        await sim.committed(save)
        for stale in sim.jobs[:-1]:
            await sim.until(
                lambda stale=stale: not any(pod.process and pod.process.is_writer for pod in stale.pods), "exit 4"
            )
            stale.kill()
        await self._check_end(job, save)

    async def _check_mended(self, job):
        oracle = self.sim.oracle

        def is_mendable():
            return oracle.is_harmed(oracle.latest) and oracle.latest.job is job and _is_on_disk(oracle.latest, job)

        await self.sim.until(lambda: POINTER in self.sim.bucket.objects or not oracle.has_lost_pointer, "the pointer")
        await self.sim.until(lambda: not is_mendable(), f"{oracle.latest} to be mended from the disk")

    async def _let_a_lower_step_be_seen(self, job):
        """Only a watcher that sees it being written takes it for the latest. To `sync`, the steps decide."""
        if job.pods[0].process.command == "sync":
            job.trainer.step = max(self.sim.oracle.overtaken_steps)
        else:
            await self.sim.until(lambda: all(pod.process.progress.ready for pod in job.pods), "a first scan")
            await asyncio.sleep(1 + max(self.sim.settings["settle"], self.sim.settings["poll"]))

    async def _check_end(self, job, save):
        sim = self.sim

        def is_mirrored():
            is_shown = save.path in sim.oracle.disturbed or save.is_shown_by(sim.bucket.data)
            return is_shown and sim.bucket.data(LOG) == job.pods[0].machine.volume.files().get(LOG)

        await sim.until(is_mirrored, f"the mirrored keys to show {save} and the log")
        if self._logs:
            await self._logs.check_restore(job)
            self._logs.stop()
        # A `sync` that ends by itself leaves what was saved meanwhile to the next one.
        if not any(await self._drain(job)) and job.pods[0].process.has_drained:
            self._check_leftovers()
        restored, files = await sim.restore()
        if not save.is_same(restored) or files.get(LOG) != sim.bucket.data(LOG):
            raise Violation(f"P2: the last save is {save}, and a restore gives {restored} with {sorted(files)}")

    def _check_leftovers(self):
        """Only where the last writer had the time to tidy up, and nothing can have arrived afterwards."""
        sim = self.sim
        delays = ("strand", "prune", "pause sidecar", "delete manifest", "delete pointer")
        if (
            sim.network.faults["late"]
            or any(self.faults[kind] for kind in delays)
            or sim.settings["drain_timeout"] < 10
        ):
            return
        if self._logs and all(pod.process.has_drained for pod in self._job.pods):
            self._logs.check_drained(self._job)
        owned = (key.split("/")[2] for key in sim.bucket.objects if key.startswith(_OF_A_SAVE))
        strays = sorted({name.removesuffix(".json") for name in owned} - sim.oracle.listed.keys())
        open_uploads = [key for key, uploads in sim.bucket.uploads.items() if uploads]
        if strays or open_uploads:
            raise Violation(f"leak: the bucket keeps objects of the saves {strays}, and parts of {open_uploads}")
