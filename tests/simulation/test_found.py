"""The faults that seeds have found. A seed means another run after any change, so each is kept as a scenario."""

import asyncio

import pytest

from tests.simulation.cluster import Simulation
from tests.simulation.disk import RUN
from tests.simulation.oracle import POINTER
from tests.simulation.store import Trap
from tests.simulation.trainer import LINK, Style

pytestmark = pytest.mark.quick


def simulated(style=None, **settings):
    def as_test(scenario):
        def test():
            Simulation(0, style, echo=print, **settings).run(scenario)

        return test

    return as_test


@simulated(Style(slots=1, links=True))
async def test_a_restarted_writer_withdraws_a_trainer_pointer_that_it_did_not_publish(sim):
    job = await sim.started(saves=1)
    swap = sim.hold("put", POINTER, then=job.pods[0].process.kill)
    await job.trainer.save()
    await sim.caught(swap)
    sim.release(swap)
    await sim.until(lambda: job.trainer.last.is_shown_by(sim.bucket.data), "the plain names")
    await sim.until(lambda: sim.bucket.data(f"{LINK}.symlink") == b"last", "the link")


@simulated(Style(repeats_itself=True))
async def test_a_save_with_the_bytes_of_an_abandoned_one_commits(sim):
    await (await sim.started(saves=2)).drain()
    job = await sim.started(rollback=1)
    job.pods[0].freeze()
    await job.trainer.save()
    job.pods[0].process.kill()
    await asyncio.sleep(2)
    job.thaw()
    await sim.check_restore(job.trainer.last)


@simulated(Style(slots=1), pin_budget=10_000)
async def test_a_node_does_not_answer_with_the_save_before_from_its_pin(sim):
    job = await sim.started(2, saves=1)
    job.pods[0].freeze()
    await job.trainer.save()
    await asyncio.sleep(4)
    await job.trainer.save()
    job.pods[0].thaw()
    await sim.check_restore(job.trainer.last)


async def _goes_on_with_fewer_nodes(sim):
    await (await sim.started(2, saves=1)).drain()
    job = await sim.started(1, saves=1)
    await sim.check_restore(job.trainer.last)


test_one_node_goes_on_in_the_directory_of_two = simulated(Style(slots=1))(_goes_on_with_fewer_nodes)
test_one_node_does_not_commit_anothers_old_shard = simulated(Style("marker", slots=1))(_goes_on_with_fewer_nodes)


@simulated(Style("marker", clashes=True, pace=0.1))
async def test_a_file_with_no_structure_that_was_seen_half_written_is_no_second_save(sim):
    job = await sim.started(2)
    await job.trainer.save(stalling_after=("step-1/shard-rank1.bin", 0.5))
    await sim.check_restore(job.trainer.last)


@simulated(Style("marker", slots=1, repeats_itself=True))
async def test_a_file_that_was_taken_for_loose_is_not_sent_over_its_published_checkpoint(sim):
    job = await sim.started()
    volume, path = job.machines[0].volume, "last/shard-rank0.bin"
    data = job.trainer._plan(1).files[0, path]
    volume.make_dirs(f"{RUN}/last")
    volume.store(f"{RUN}/{path}", data[:10])
    await sim.until(lambda: path in sim.bucket.objects, "the loose file")
    resent = Trap("put", path, lambda request: "held" if "loose" in request.args[-1].values() else None, times=1000)
    sim.network.traps.append(resent)
    volume.store(f"{RUN}/{path}", data[:20])
    await sim.caught(resent)
    sim.event_delay = None
    save = await job.trainer.save()
    await sim.until(lambda: save.is_shown_by(sim.bucket.data), "the plain names")
    sim.network.calm()
    await asyncio.sleep(20)
    assert save.is_shown_by(sim.bucket.data)
