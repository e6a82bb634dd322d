"""A log that is large enough to get tails, on every disk of a job; and what the bucket may hold of it.

P8: its plain object, with the tail that this names, is a prefix of something that the log once held. What a writer
    has stored of a log that then begins anew is kept, tail and all. A drain leaves no tail.
"""

import asyncio
import random
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

from ckptsync.sync import scan_pace, tail_sweeper
from ckptsync.upload import growing, loose_store
from tests.simulation.disk import RUN
from tests.simulation.loop import Violation, require

BOARD = "board.log"
TAILS = ".ckptsync/tails/"


@contextmanager
def shrunk_for_logs(glances):
    """With `glances`, every run directory counts as large."""
    values = [
        (loose_store, "_LARGEST_ALWAYS_WHOLE", 100),
        (growing, "_PACES", ((100, 6.0),)),
        (growing, "_SECONDS_TO_HAVE_STOPPED", 3.0),
        (tail_sweeper, "_SECONDS_AFTER_A_FILE_GOES", 1.0),
        (tail_sweeper, "_SECONDS_BETWEEN_SWEEPS", 10.0),
        *[(scan_pace, "_MOST_ALWAYS_WALKED", 0)] * glances,
    ]
    with ExitStack() as stack:
        for value in values:
            stack.enter_context(mock.patch.object(*value))
        yield


def stored(bucket, key):
    """By docs/format.md. Gives the plain object's bytes, and the tail's."""
    plain = bucket.stat(key)
    tail_key = plain and f"{TAILS}{plain.metadata.get('ckptsync_tail')}/{key}"
    return bucket.data(key) or b"", bucket.data(tail_key) or b""


class Logs:
    def __init__(self, sim):
        self.rng = random.Random(f"logs {sim.seed}")
        self.is_steady = False
        """The log only grows."""
        self._sim = sim
        self._held = {b""}
        """All that it has held is a prefix of one of these."""
        self._stored = {}
        self._tasks = []
        check = sim.bucket.on_change
        sim.bucket.on_change = lambda key: (check(key), self._changed(key))

    def begin(self, job):
        for pod in job.pods[:1] if self._sim.is_shared else job.pods:
            self._require_prefix(pod.machine.volume.files().get(BOARD, b""), f"the log that {pod.name} starts with")
            self._tasks.append(self._sim.spawn(self._keep_logging(pod)))

    def stop(self):
        for task in self._tasks:
            task.cancel()

    async def _keep_logging(self, pod):
        rng, is_held_open = self.rng, self.rng.random() < 0.5
        while not pod.job.is_over:
            old = pod.machine.volume.files().get(BOARD, b"")
            line = rng.randbytes(rng.randint(1, 30) if old else rng.choice((150, 240, 700)))
            at = rng.randrange(len(old) + 1)
            others = (line, old[:at], old[:-20] + line + line, old[:at] + b"!" + old[at + 1 :] + line, None)
            new = old + line if self.is_steady or rng.random() < 0.94 else rng.choice(others)
            if not pod.is_frozen:
                self.write(pod, new, is_held_open)
            await asyncio.sleep(rng.random() * (0.6 if self.is_steady else rng.choice((0.6,) * 30 + (8,))))

    def write(self, pod, data, is_held_open=False):
        """None deletes it."""
        volume, path = pod.machine.volume, f"{RUN}/{BOARD}"
        prompt, is_there = volume.on_change, path in volume.inodes
        if is_there and data is not None:
            volume.on_change = lambda: is_held_open or self._closed(pod.process, prompt)
        with suppress(OSError):
            volume.remove(path) if data is None else volume.store(path, data)
            self._held = {each for each in self._held if not (data or b"").startswith(each)} | {data or b""}
        volume.on_change = prompt

    def _closed(self, process, prompt):
        closed = process and process.is_writer and process.writer.workspace.closed_logs
        if closed and BOARD in closed.logs and self._sim.event_delay:
            process.loop.call_later(self._sim.event_delay, closed.add, BOARD)
        else:
            prompt()

    def _require_prefix(self, data, what):
        require(any(each.startswith(data) for each in self._held), f"P8: {what} is nothing that the log ever held")

    def _changed(self, key):
        if not key.endswith(BOARD) and f"{BOARD}." not in key:
            return
        bucket, (request, is_late) = self._sim.bucket, self._sim.network.landing
        is_tail = key.startswith(TAILS)
        key = key.removeprefix(TAILS).partition("/")[2] if is_tail else key
        plain, tail = stored(bucket, key)
        bucket.parts["sent as a tail"] += is_tail and bool(tail)
        before, sender = self._stored.get(key, (b"", None))
        try:
            self._require_prefix(plain + tail, key)
            # Between two writers, a request of the one may land after the other has looked.
            if sender is request.sender and not (plain + tail).startswith(before):
                kept = (each.data for name, each in bucket.objects.items() if name.startswith("_epochs/"))
                require(any(data.startswith(before) for data in kept), f"P8: {key} has lost a tail, which is not kept")
        except Violation as violation:
            self._sim.clock.fail(violation)
        if plain + tail != before or not is_tail:
            self._stored[key] = plain + tail, request.sender if tail and not is_late else None

    async def check_restore(self, job):
        """While the log grows, and is rewritten under the reader."""
        sim, volume = self._sim, job.pods[0].machine.volume
        self.is_steady = True
        await asyncio.sleep(1)
        written = volume.files().get(BOARD, b"")
        await sim.until(lambda: b"".join(stored(sim.bucket, BOARD)).startswith(written), "the log to be stored")
        restored = (await sim.restore())[1].get(BOARD, b"")
        self._require_prefix(restored, "the restored log")
        require(restored.startswith(written), "P8: a restore lacks a part of the log that was stored")

    def check_drained(self, job):
        bucket = self._sim.bucket
        for pod in job.pods[:1] if self._sim.is_shared else job.pods:
            key, data = f"_nodes/{pod.rank}/{BOARD}" if pod.rank else BOARD, pod.machine.volume.files().get(BOARD)
            require(data in (None, bucket.data(key)), f"P8: after the drain, {key} is not the whole log")
        left = [key for key in bucket.objects if key.startswith(TAILS)]
        require(not left, f"leak: the bucket keeps the tails {left}")
