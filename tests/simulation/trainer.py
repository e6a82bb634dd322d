"""A simulated trainer. It knows what it saved, and that knowledge is what the product is judged by."""

import asyncio
import errno
import hashlib
import itertools
import pickle
import struct
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from tests.simulation.disk import RUN
from tests.simulation.loop import Violation
from tests.support.files import dcp_metadata

MARKER = "DONE"
TRACKER = "latest_checkpointed_iteration.txt"
LINK = "newest"
LOG = "train.log"
EXPORT = "best.safetensors"
NAMES = ("last", "slot-", "step-", "iter_")
PART_SIZE = 256


class NoRoom(Violation):
    """A save has failed. That is the product's doing, unless somebody else has filled the disk."""


@dataclass(frozen=True)
class Style:
    layout: Literal["marker", "dcp", "tracker", "file"] = "dcp"
    slots: int = 0
    """How many names it uses in turn; 0 for a new name each time."""
    replaces: Literal["in place", "delete first", "by rename"] = "in place"
    keeps: int | None = None
    """How many numbered checkpoints it leaves on disk."""
    links: bool = False
    exports: bool = False
    logs: bool = False
    repeats_itself: bool = False
    """A step that is run again gives the same bytes."""
    only_node_0: bool = False
    clashes: bool = False
    """Every node writes one same path, each with its own bytes."""
    marker_waits: bool = True
    """For the other nodes' files."""
    seeks_back: bool = False
    """A file's first bytes are filled in last."""
    has_frozen_weights: bool = False
    """All of a file but its first bytes is the same in every save."""
    parts: int = 1
    files_a_node: int = 1
    interval: float = 2.0
    pace: float = 0.01
    """Seconds between two operations on the disk."""

    def path(self, step):
        if self.layout == "tracker":
            return f"iter_{step:07d}"
        name = f"step-{step}" if not self.slots else "last" if self.slots == 1 else f"slot-{'ab'[step % 2]}"
        return f"{name}.safetensors" if self.layout == "file" else name


@dataclass(eq=False)
class Save:
    path: str
    step: int
    job: object
    files: dict
    """The bytes of each file, by its node and path."""
    marker: str | None = None
    mtimes: set = field(default_factory=set)
    serial: int = 0
    """Its place among all finished saves."""

    @property
    def is_export(self):
        return self.path == EXPORT

    def is_same(self, other):
        """A step that was saved again with the same bytes needs no second commit."""
        return other is not None and (other.job, other.step, other.files) == (self.job, self.step, self.files)

    def is_shown_by(self, read, node=None):
        """Whether `read` gives its bytes for every path. Of a path that nodes share, `node`'s own, or else anyone's."""
        right = {}
        for (_, path), data in self.files.items():
            right.setdefault(path, set()).add(self.files.get((node, path), data))
        return all(read(path) in choices for path, choices in right.items())

    def __str__(self):
        return f"{self.path} (step {self.step}, by {self.job.name})"


class Trainer:
    def __init__(self, job, style, oracle, rng):
        self.style = style
        self.step = 0
        self.last = None
        self._job, self._oracle, self._rng = job, oracle, rng
        self._volumes = [pod.machine.volume for pod in job.pods]
        self._queues = [deque() for _ in job.pods]
        self._lives = 0
        self._stall = (None, 0, None)
        self.is_between_saves = True
        self.is_frozen = False
        self.keeps_mtimes = False
        """A file that it writes again gets its old mtime back."""
        self._no_room = None
        self.stalled = set()
        """Nodes whose disk operations wait."""

    def restart(self):
        """Drops the save under way. What it saves next differs, unless it repeats itself."""
        self._lives += 1
        self._no_room = None
        for queue in self._queues:
            queue.clear()

    def start_from_0(self):
        """As one does that lacks its resume flag. Its weights are drawn anew."""
        self.restart()
        self._oracle.set_back()
        self.step = 0

    def advance(self, node):
        """One operation, if one is due."""
        if self._queues[node] and not self.is_frozen and node not in self.stalled:
            try:
                self._queues[node].popleft()()
            except OSError as error:
                self.restart()
                self._no_room = error
            return True
        return False

    async def train(self):
        while True:
            await asyncio.sleep(self.style.interval * (0.75 + self._rng.random() / 2))
            with suppress(NoRoom):
                await self.save()

    async def save(self, stalling_after=(None, 0), meanwhile=None):
        """`stalling_after` is a file, and the seconds for which its node does nothing more once that is written."""
        self._stall = (*stalling_after, meanwhile)
        style, step = self.style, self.step + 1
        save = self._plan(step)
        self.is_between_saves = False
        if style.logs:
            line = f"{self._job.name} step {step}\n".encode()
            await self._all(lambda _, volume: [partial(volume.append, f"{RUN}/{LOG}", line)])
        await self._write(save)
        if style.layout == "tracker":
            await self._first(lambda volume: _write(volume, f"{RUN}/{TRACKER}", str(step).encode()))
        self.step, self.last = step, save
        if style.links:
            await self._first(lambda volume: [partial(_relink, volume, save.path)])
        if style.exports and step % 2:
            await self._write(Save(EXPORT, step, self._job, {(0, EXPORT): self._tensors(step, EXPORT)}))
        if style.keeps and not style.slots and step > style.keeps:
            await self._all(lambda _, volume: _delete(volume, f"{RUN}/{style.path(step - style.keeps)}"))
        self.is_between_saves = True
        return save

    def _plan(self, step):
        style, path = self.style, self.style.path(step)
        nodes = range(1 if style.only_node_0 else len(self._volumes))
        if style.layout == "file":
            return Save(path, step, self._job, {(0, path): self._tensors(step, path)})
        name = {"dcp": "__{}_0.distcp", "marker": "shard-rank{}.bin", "tracker": "mp_rank_0{}/model_optim_rng.pt"}
        shards = {node: name[style.layout].format(node) for node in nodes}
        size = PART_SIZE * style.parts - 32
        files = {(node, f"{path}/{shard}"): self._bytes(step, shard, size) for node, shard in shards.items()}
        for node, number in itertools.product(nodes, range(1, style.files_a_node)):
            files[node, f"{path}/rng_state_{node * style.files_a_node + number}.bin"] = self._bytes(step, node, 24)
        marker = None
        if style.clashes:
            files |= {(node, f"{path}/random_state.bin"): self._bytes(step, node, 24) for node in nodes}
        if style.layout == "tracker":
            files = {place: pickle.dumps(data, protocol=4) for place, data in files.items()}
        elif style.layout == "dcp":
            marker = f"{path}/.metadata"
            files[0, marker] = dcp_metadata(dict.fromkeys(shards.values(), size))
        else:
            marker = f"{path}/{MARKER}"
            files = {(0, f"{path}/config.json"): b'{"layers": 2}', **files, (0, marker): b""}
        return Save(path, step, self._job, files, marker)

    def _bytes(self, step, name, size):
        run = (self._oracle.setbacks or None) if self.style.repeats_itself else (self._job.name, self._lives)
        data = b"w:" + hashlib.shake_128(repr((run, step, name)).encode()).digest(size - 2)
        return data[:64] + hashlib.shake_128().digest(size)[64:] if self.style.has_frozen_weights else data

    def _tensors(self, step, name):
        size = PART_SIZE * self.style.parts - 64
        header = b'{"w":{"data_offsets":[0,%d]}}' % size
        return struct.pack("<Q", len(header)) + header + self._bytes(step, name, size)

    async def _write(self, save):
        how, left = self.style.replaces, [len(save.files)]
        old = self._volumes[0].inodes.get(f"{RUN}/{save.path}") if self.keeps_mtimes else None
        old_mtime_ns = old and old.mtime_ns

        def end_file(operation, node, path):
            operation()
            if old:
                self._volumes[0].set_attributes(f"{RUN}/{path}", old.mode, old_mtime_ns)
            save.mtimes.add(self._volumes[node].get(f"{RUN}/{path}").mtime_ns)
            left[0] -= 1
            if not left[0]:
                self._oracle.finished(save)
            after, seconds, meanwhile = self._stall
            if path == after:
                self.stalled.add(node)
                self._job.sim.loop.call_later(seconds, self.stalled.discard, node)
                if meanwhile:
                    meanwhile()

        def write(node, volume, is_marker):
            for (owner, path), data in save.files.items():
                if owner == node and (path == save.marker) == is_marker:
                    is_renamed = how == "by rename" or path.endswith(".metadata")
                    *first, last = _write(volume, f"{RUN}/{path}", data, is_renamed, self.style.seeks_back)
                    yield from first
                    yield partial(end_file, last, node, path)

        if how == "delete first":
            await self._all(lambda _, volume: _delete(volume, f"{RUN}/{save.path}"))
        if not self.style.marker_waits:
            return await self._all(lambda *place: [*write(*place, is_marker=False), *write(*place, is_marker=True)])
        await self._all(partial(write, is_marker=False))
        return await self._all(partial(write, is_marker=True))

    async def _first(self, operations):
        await self._all(lambda node, volume: () if node else operations(volume))

    async def _all(self, operations):
        """Each node does its own, in any interleaving; then comes a barrier."""
        for node, volume in enumerate(self._volumes):
            self._queues[node].extend(operations(node, volume))
        while busy := [node for node, queue in enumerate(self._queues) if queue]:
            await asyncio.sleep(0.2 if self.is_frozen or self.stalled else self.style.pace * 2 * self._rng.random())
            for node in busy:
                if len(busy) == 1 or self._rng.random() < 0.7:
                    self.advance(node)
        if error := self._no_room:
            self._no_room = None
            raise NoRoom(f"P4: the trainer fails: {error}") if error.errno == errno.ENOSPC else error


def _write(volume, path, data, is_renamed=False, seeks_back=False):
    name = f"{path}.tmp" if is_renamed else path

    def begin():
        volume.make_dirs(name.rpartition("/")[0])
        volume.store(name, b"")

    draft, size = bytes(8) + data[8:] if seeks_back and data else data, min(PART_SIZE, len(data) // 2 + 1)
    operations = [begin, *(partial(volume.append, name, draft[at : at + size]) for at in range(0, len(data), size))]
    if draft != data:
        operations.append(partial(volume.store, name, data))
    return [*operations, *([partial(volume.rename, name, path)] if is_renamed else [])]


def _delete(volume, path):
    inside = [f"{path}/{name}" for name in volume.files(path) if name]
    return [partial(volume.remove, each) for each in (*inside, path) if each in volume.inodes]


def _relink(volume, target):
    volume.remove(f"{RUN}/{LINK}")
    volume.create(f"{RUN}/{LINK}", "symlink", target)
