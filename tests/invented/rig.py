"""One job after another, each a resume and then a scripted trainer beside a watcher. Time is virtual.

async def story(rig):
    await rig.start()
    await rig.play([Write("last.pt", ...), Pause(60), Write("last.pt", ...)], dies_after=4)
    await rig.lose_machine()
    printed = await rig.start()
    assert rig.files()["last.pt"] == ...

Rig(under="run").run(story)
"""

import asyncio
import json
from unittest import mock

from ckptsync.detect.model import Ending
from ckptsync.history.choose import Ask
from ckptsync.points import observer
from tests.invented.operations import Pause
from tests.simulation.cluster import Job, Simulation
from tests.simulation.disk import RUN
from tests.simulation.loop import require

LARGEST_STATE_FILE = 700
"""In place of the product's 1 MiB."""
_PACE = 0.01


class Rig:
    def __init__(self, seed=0, *, under="watch", echo=None, **settings):
        """`under` is `watch`, which never learns how the trainer ends, or `run`. `settings` are ckptsync's."""
        self.sim = sim = Simulation(seed, echo=echo, **{"settle": 10.0, "heartbeat": 40.0} | settings)
        sim.bucket.on_change = lambda key: None  # That oracle knows only the simulation's own trainer.
        sim.is_shrunk = False
        self.under = under
        self.process = self.machine = None
        self.bytes_fetched = 0
        """By the last resume."""

    def run(self, story):
        with mock.patch.object(observer, "LARGEST_STATE_FILE", LARGEST_STATE_FILE):
            return self.sim.run(lambda _: story(self))

    @property
    def volume(self):
        return self.machine.volume

    def files(self):
        """The bytes of each file in the run directory."""
        return self.volume.files()

    def links(self):
        inodes = self.volume.inodes.items()
        return {path[len(RUN) + 1 :]: inode.target for path, inode in inodes if inode.target and path.startswith(RUN)}

    def names(self, directory=""):
        inode = self.volume.inodes.get(f"{RUN}/{directory}".rstrip("/"))
        return sorted(inode.names) if inode else []

    def stored(self):
        """The entries of the history."""
        return self.pointer()["history"]

    def pointer(self):
        return json.loads(self.sim.bucket.data(".ckptsync/latest"))

    async def start(self, *, keeps_disk=False, step=None, checkpoint=None):
        """Resumes, and leaves a watcher running. Gives the path that `resume` prints."""
        self.machine = self.machine if keeps_disk else self.sim.machines()[0]
        self.process = self._command("run", Ask(step, checkpoint))
        before = self.sim.network.bytes
        if not await self.process.resumed:
            raise self.process.error
        self.bytes_fetched = self.sim.network.bytes - before
        await self.sim.until(lambda: self.process.progress.ready, "the watcher")
        return self.process.point and self.process.point.path

    def without_watcher(self):
        """A new machine on which only the trainer runs."""
        self.machine = self.sim.machines()[0]

    async def sync(self):
        """Gives the exit code."""
        return await self._command("sync").exited

    async def restore(self, step=None):
        """Gives the files of a copy on another machine."""
        process = self.sim.aside("restore", Ask(step))
        require(await process.exited == 0, f"the restore fails: {process.error}")
        return process.pod.machine.volume.files()

    def _command(self, command, ask=None):
        return Job(self.sim, [self.machine], name="job").pods[0].start(command, ask)

    async def play(self, operations, *, dies_after=None):
        """Stops after so many system calls, if given, and part of the way through a pause that follows.

        Gives how many there were; None if it was stopped.
        """
        done = 0
        for operation in operations:
            if isinstance(operation, Pause):
                await asyncio.sleep(operation.seconds * (self.sim.rng.random() if done == dies_after else 1))
                continue
            self.sim.trace("trainer", type(operation).__name__, operation.path)
            for step in operation.steps(self.volume):
                if done == dies_after:
                    return None
                step()
                done += 1
                await asyncio.sleep(_PACE * 2 * self.sim.rng.random())
        return done

    async def lose_machine(self):
        """The trainer and the watcher die together."""
        self.process.kill()

    async def kill_trainer(self):
        """The watcher outlives it, and drains. Gives the exit code."""
        return await self._drain(Ending(died_at=self.sim.clock.now))

    async def finish(self):
        """The trainer exits 0, and the watcher drains. Gives the exit code."""
        return await self._drain(Ending(is_success=True))

    async def _drain(self, ending):
        self.process.stop(ending if self.under == "run" else None)
        return await self.process.exited
