"""The races between node 0 and the nodes that help it on one filesystem."""

import asyncio

from tests.simulation import guards
from tests.simulation.loop import require
from tests.simulation.races import race
from tests.simulation.store import Trap
from tests.simulation.trainer import Style

_LARGE = Style(parts=6)


async def _shared(sim, saves=0, **volumes):
    sim.is_shared, sim.slowness = True, 40
    sim.volumes |= volumes
    return await sim.started(3, saves)


def _when(sim, op, key, pod, then):
    sim.network.traps.append(trap := Trap(op, key, lambda _: then() and None, pod))
    return trap


@race(guards.a_helper_sends_only_the_bytes_that_node_0_hashed, "P[12]: step-1", _LARGE)
async def another_host_has_other_bytes_under_the_same_size_and_mtime(sim):
    job = await _shared(sim, saves=1, staleness=1.0)
    await sim.check_restore(job.trainer.last)


@race(guards.node_0_takes_a_share_back, "liveness: waited", _LARGE)
async def a_helper_is_paused_while_it_sends(sim):
    job = await _shared(sim)
    pause = _when(sim, "put_part", "step-1/*", job.pods[1], job.pods[1].freeze)
    save = await job.trainer.save()
    await sim.caught(pause)
    await sim.committed(save)
    job.pods[1].thaw()
    await asyncio.sleep(5)
    await sim.check_restore(save)
    again = _when(sim, "put_part", "step-2/*", job.pods[1], lambda: None)
    await sim.committed(await job.trainer.save())
    require(again.caught, "liveness: the node that woke is given no more work")


@race(guards.node_0_hashes_what_a_helper_fetched, "P1: the restored step-1", _LARGE)
async def a_helpers_write_never_reaches_the_file_server(sim):
    await (await _shared(sim, saves=1)).drain()
    await _shared(sim, staleness=1.0)


@race(guards.a_lent_file_is_copied_unless_all_have_let_go, "P2: another node writes into /scratch/run/step-1", _LARGE)
async def a_helper_is_paused_while_it_fetches(sim):
    await (await _shared(sim, saves=1)).drain()
    job = sim.job(3)
    pause = _when(sim, "get", "step-1/*", job.pods[1], job.pods[1].freeze)
    starting = sim.spawn(job.start())
    await sim.caught(pause)
    await sim.until(lambda: job.pods[0].process.is_writer, "node 0 to resume")
    job.pods[1].thaw()
    require(await starting, "liveness: the job cannot start")
