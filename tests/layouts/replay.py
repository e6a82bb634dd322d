"""Plays a trainer's file operations beside the production writer, and asks the trainer's own rule what it finds."""

import asyncio
import functools
from unittest import mock

from tests.invented import rig as rig_module
from tests.invented.operations import Pause
from tests.invented.rig import Rig
from tests.layouts.script import WEIGHTS, Crash, Tree
from tests.simulation.disk import Volume

INTERVAL = 60.0
MOST_SAVES = 8


class Replay:
    def __init__(self, layout, *, seed=0, under="run", echo=None):
        self.layout = layout
        self.rig = Rig(seed, under=under, echo=echo)
        self.at = 0
        """The save that the trainer has reached."""
        self._launch = -1

    def run(self, story):
        with mock.patch.object(rig_module, "LARGEST_STATE_FILE", WEIGHTS * 2 // 3):
            self.rig.run(lambda _: story())

    async def start(self, **how):
        """Resumes, and gives the save that the trainer loads: 0 for none. Fails if that is not one whole save."""
        printed = await self.rig.start(**how)
        tree, wholes = Tree.of(self.rig.volume, printed), _alone(self.layout)[0]
        state = f"resume prints {printed}, and the directory holds {sorted(tree.entries)}"
        try:
            loaded = _loaded(self.layout, tree)
        except Crash as error:
            raise AssertionError(f"the trainer crashes: {error}; {state}") from None
        assert loaded in wholes, f"the trainer loads {self.layout.load(tree)}, which is no one save; {state}"
        self.at, self._launch = wholes.index(loaded), self._launch + 1
        await self.rig.play(self.layout.starts(self._launch) if self.layout.starts else ())
        return self.at

    async def train_to(self, n):
        """And half of the way to the next save."""
        while self.at < n:
            await self.save()
            await asyncio.sleep(INTERVAL / 2)

    async def save(self, dies_after=None):
        await asyncio.sleep(INTERVAL / 2)
        operations = _operations(self.layout, self.at + 1, self._launch)
        self.at += await self.rig.play(operations, dies_after=dies_after) is not None


def calls_in(layout, n):
    """How many system calls that save takes."""
    return _alone(layout)[1][n]


def _operations(layout, n, launch):
    return layout.save(n, launch) if layout.starts else layout.save(n)


def _loaded(layout, tree):
    return sorted(tree.read(path) for path in layout.load(tree))


@functools.cache
def _alone(layout):
    """With no ckptsync and no death: the bytes that the trainer would load after each save, and that save's calls."""
    volume, wholes, calls = Volume(lambda: 0.0), [[]], [0]
    for n in range(1, MOST_SAVES + 1):
        operations = (each for each in _operations(layout, n, 0) if not isinstance(each, Pause))
        calls.append(len([call() for operation in operations for call in operation.steps(volume)]))
        told = layout.told and (layout.told(n, 0) if layout.starts else layout.told(n))
        loaded = _loaded(layout, Tree.of(volume, told))
        assert loaded not in wholes, "each save must be told from the others"
        wholes.append(loaded)
    return wholes, calls
