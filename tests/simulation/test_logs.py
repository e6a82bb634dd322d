"""What a log costs on the simulation's clock, and that the seeds would notice a tail that went wrong."""

import asyncio
from dataclasses import replace
from unittest import mock

import pytest

from ckptsync.disk.scanner import Scanner
from ckptsync.history import tails
from ckptsync.sync.mirror import Mirror
from ckptsync.upload import growing
from tests.simulation.chaos import Chaos
from tests.simulation.cluster import Simulation
from tests.simulation.disk import RUN
from tests.simulation.hour_of_logging import measure
from tests.simulation.logs import BOARD, TAILS, Logs, stored
from tests.simulation.loop import Violation
from tests.simulation.miniature import shrunk

MIB = 1 << 20


def test_a_growing_log_is_cheap_and_never_far_behind():
    cost = measure(5 * MIB, seconds=1200)
    assert cost["sent"] < 100e6 / 3 and cost["writes"] < 105
    assert 10 < cost["loses"] < 15 and cost["trails"] < 400


async def _with_a_tail(sim, size):
    job, logs = await sim.started(), Logs(sim)
    for data in (bytes(size), bytes(size + 1)):
        logs.write(job.pods[0], data)
        await sim.until(lambda data=data: b"".join(stored(sim.bucket, BOARD)) == data, "the log")
    assert sim.bucket.list(TAILS)
    return job, logs


def _at_real_sizes(scenario):
    sim = Simulation()
    sim.is_shrunk = False
    sim.run(scenario)


def test_a_log_that_has_stopped_is_soon_whole_but_one_that_pauses_is_not_rewritten_each_time():
    async def scenario(sim):
        job, logs = await _with_a_tail(sim, 5 * MIB)
        await sim.until(lambda: not sim.bucket.list(TAILS), "the rewrite", 70)
        versions = set()
        for line in range(2, 12):
            await asyncio.sleep(70)
            logs.write(job.pods[0], bytes(5 * MIB + line))
            versions.add(sim.bucket.stat(BOARD).version)
        assert len(versions) <= 3

    _at_real_sizes(scenario)


@pytest.mark.parametrize("op", ["put", "delete"])
def test_a_late_request_takes_nothing_from_a_later_tail(op):
    async def scenario(sim):
        job, logs = await _with_a_tail(sim, MIB)
        trap = sim.hold(op, f"{TAILS}*")
        for line in range(2, 12):
            logs.write(job.pods[0], data := bytes(MIB + line))
            await sim.until(lambda data=data: b"".join(stored(sim.bucket, BOARD)) == data, "the log")
            if trap.caught and line > 2 and stored(sim.bucket, BOARD)[1]:
                break
        job.kill()
        sim.release(trap)
        await asyncio.sleep(1)
        assert (await sim.restore())[1][BOARD] == data

    _at_real_sizes(scenario)


def test_a_log_that_is_reopened_prompts_no_walk_and_a_save_with_no_event_is_seen_at_its_next_line():
    async def scenario(sim):
        job, logs = await sim.started(saves=1), Logs(sim)
        pod = job.pods[0]

        async def keep_logging():
            while True:
                logs.write(pod, pod.machine.volume.files().get(BOARD, b"") + b"line")
                await asyncio.sleep(1)

        sim.spawn(keep_logging())
        await asyncio.sleep(20)
        with (
            mock.patch.object(Scanner, "_walk", autospec=True, side_effect=Scanner._walk) as walk,
            mock.patch.object(Mirror, "_take_stock", autospec=True, side_effect=Mirror._take_stock) as stock,
        ):
            await asyncio.sleep(120)
        assert 1 <= walk.call_count == stock.call_count <= 2
        assert len(pod.machine.volume.get(f"{RUN}/{BOARD}").data) - len(sim.bucket.data(BOARD)) <= 15 * len(b"line")
        pod.machine.volume.on_change = lambda: None
        await sim.committed(await job.trainer.save(), seconds=2.5)

    with mock.patch("ckptsync.sync.scan_pace._MOST_ALWAYS_WALKED", 0):
        _at_real_sizes(scenario)


def _trusting_the_front():
    class Agreeable(str):
        def __ne__(self, other):
            return False

    return mock.patch.object(growing, "digest_of", lambda hashes, real=growing.digest_of: Agreeable(real(hashes)))


def _blind_to_tails():
    return mock.patch.object(tails.StoredFile, "with_tail", lambda self, _: replace(self, tail=None))


@pytest.mark.parametrize("fault", [_trusting_the_front, _blind_to_tails])
def test_the_seeds_have_teeth(fault):
    with shrunk(), fault(), pytest.raises(Violation, match=r"^P8|does not match its hash"):
        for chaos in (Chaos(seed) for seed in range(300)):
            if chaos._logs:
                chaos.run()
