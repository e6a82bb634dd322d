"""Who sends what while the trainer writes: every node, and a file that is too large for blocks of the least size."""

import asyncio
from unittest import mock

import pytest

from ckptsync.format import blocks
from tests.simulation.cluster import Simulation
from tests.simulation.disk import RUN
from tests.simulation.store import Trap
from tests.simulation.trainer import PART_SIZE, Style

_EARLY, _LATE = "sent during the write", "sent after the write"
_NOTES = ".ckptsync/notes/"


def play(scenario, parts=12, **style):
    Simulation(0, Style(parts=parts, pace=0.5, **style), echo=print).run(scenario)


def open_uploads(sim):
    return [key for key, uploads in sim.bucket.uploads.items() if uploads]


async def parts_of(sim, saving):
    """How many went up during the write, and how many after it."""
    sim.bucket.parts.clear()
    await sim.check_restore(await saving)
    return sum(count for how, count in sim.bucket.parts.items() if how.startswith(_EARLY)), sim.bucket.parts[_LATE]


async def half_way(sim, job):
    saving = sim.spawn(job.trainer.save())
    await sim.until(lambda: sim.bucket.unfinished_bytes("step-1/__1_0.distcp"), "node 1 to send a part")
    return saving


@pytest.mark.parametrize("style", [{}, {"slots": 1}, {"replaces": "by rename", "layout": "marker"}], ids=str)
def test_every_node_sends_as_it_writes(style):
    async def scenario(sim):
        job = await sim.started(3)
        for _ in range(2):
            early, late = await parts_of(sim, job.trainer.save())
            assert early >= 30, late
            await asyncio.sleep(20)
        assert not open_uploads(sim)
        assert not sim.bucket.list(_NOTES)

    play(scenario, **style)


def test_what_the_quick_nodes_have_sent_outlasts_a_slow_one():
    async def scenario(sim):
        job = await sim.started(3)
        job.trainer.stalled.add(2)
        sim.loop.call_later(200, job.trainer.stalled.clear)
        assert (await parts_of(sim, job.trainer.save()))[1] <= 6

    play(scenario)


def test_a_node_that_has_finished_goes_on_sending_over_its_slow_link_while_node_0_writes():
    async def scenario(sim):
        job = await sim.started(2)
        sim.slowness = 200
        job.machines[0].volume.make_dirs(f"{RUN}/step-1")
        job.trainer.stalled.add(0)
        sim.spawn(job.trainer.save())
        await sim.until(lambda: sim.bucket.unfinished_bytes("step-1/__1_0.distcp") == 11 * PART_SIZE, "its parts")

    Simulation(0, Style(parts=12), connections=1).run(scenario)


def test_a_node_that_starts_again_clears_its_own_uploads():
    async def scenario(sim):
        job = await sim.started(2)
        (await half_way(sim, job)).cancel()
        job.trainer.restart()
        job.machines[1].volume.remove(f"{RUN}/step-1")
        job.pods[1].process.kill()
        await sim.until(lambda: open_uploads(sim) in ([], ["step-1/__0_0.distcp"]), "its upload to go", 5)

    play(scenario)


def test_the_next_job_clears_the_uploads_of_all_nodes():
    async def scenario(sim):
        job = await sim.started(2)
        (await half_way(sim, job)).cancel()
        job.kill()
        await sim.started(1)
        await sim.until(lambda: not open_uploads(sim) and not sim.bucket.list(_NOTES), "the uploads to go", 5)

    play(scenario)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_step_whose_upload_a_preemption_cut_short_goes_up_early_the_second_time_too(nodes):
    async def scenario(sim):
        job = await sim.started(nodes)
        killing = sim.hold("put", ".ckptsync/manifests/*", then=job.kill)
        await job.trainer.save()
        await sim.caught(killing)
        job = await sim.started(nodes)
        await asyncio.sleep(5)
        early, late = await parts_of(sim, job.trainer.save())
        assert late <= 2 * nodes, early

    play(scenario)


def test_when_node_0_starts_again_the_others_begin_anew_under_its_new_id():
    async def scenario(sim):
        job = await sim.started(2)
        saving = await half_way(sim, job)
        job.pods[0].process.kill()
        assert (await parts_of(sim, saving))[1] <= 4
        await sim.until(lambda: not open_uploads(sim) and not sim.bucket.list(_NOTES), "the uploads to go", 5)

    play(scenario, parts=24)


def test_node_0_leaves_alone_the_record_of_a_node_that_may_still_be_sending():
    async def scenario(sim):
        job = await sim.started(2)
        await half_way(sim, job)
        job.pods[1].freeze()
        job.pods[0].process.kill()
        await asyncio.sleep(3)
        assert job.pods[0].process.progress.ready
        assert sim.bucket.unfinished_bytes("step-1/__1_0.distcp")

    play(scenario)


def test_a_node_that_dies_with_its_file_stored_knows_that_file_again():
    async def scenario(sim):
        job = await sim.started(2)
        sim.hold("put", "*.part", then=job.pods[1].process.kill)
        early, late = await parts_of(sim, job.trainer.save())
        assert early + late == 24

    play(scenario)


def test_a_node_gives_up_on_a_node_0_that_died_in_the_middle_of_a_call():
    async def scenario(sim):
        job = await sim.started(2)
        answered = sim.hold("put", "*.part", then=job.pods[0].freeze)
        await job.trainer.save()
        await sim.caught(answered)
        job.is_over = True
        (draining := job.pods[1].process).stop()
        await sim.until(draining.exited.done, "node 1 to exit", 60)
        assert draining.exit_code == 5

    Simulation(0, Style(parts=12, pace=0.5), node_timeout=10, drain_timeout=600).run(scenario)


def test_nodes_that_write_one_name_leave_node_0s_upload_alone():
    async def scenario(sim):
        job = await sim.started(4)
        plan = job.trainer._plan

        def with_one_name(step):
            save = plan(step)
            save.files = {(node, path.replace(f"-rank{node}", "")): data for (node, path), data in save.files.items()}
            return save

        job.trainer._plan = with_one_name
        # So the others choose their keys before node 0 can say that the name is its own.
        job.machines[0].volume.make_dirs(f"{RUN}/step-1")
        job.trainer.stalled.add(0)
        sim.loop.call_later(8, job.trainer.stalled.clear)
        sim.network.traps.append(begun := Trap("begin", "step-1/shard.bin", lambda _: None, job.pods[0], times=9))
        await sim.check_restore(await job.trainer.save())
        assert len(begun.caught) == 1
        await sim.until(lambda: not open_uploads(sim) and not sim.bucket.list(_NOTES), "the uploads to go", 5)

    play(scenario, layout="marker")


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("style", [{}, {"slots": 1}, {"replaces": "by rename", "layout": "marker"}], ids=str)
def test_a_huge_file_goes_up_as_it_grows_and_only_once_from_the_second_save_on(nodes, style):
    async def scenario(sim):
        job = await sim.started(nodes)
        for uploads_of_a_file in (3, 1):
            before = sim.network.requests["begin"]
            early, late = await parts_of(sim, job.trainer.save())
            assert early + late == 7 * nodes
            assert late <= 2 * nodes
            assert sim.network.requests["begin"] - before == uploads_of_a_file * nodes
            await asyncio.sleep(20)
        assert not open_uploads(sim)

    with mock.patch.object(blocks, "MAX_PARTS", 8):
        play(scenario, parts=28, **style)


def test_a_file_that_ends_far_smaller_than_the_last_is_sent_after_the_save():
    async def scenario(sim):
        job = await sim.started(saves=1)
        job.trainer.style = Style(parts=12, pace=0.5)
        assert await parts_of(sim, job.trainer.save()) == (0, 6)
        await sim.until(lambda: not open_uploads(sim), "the upload to go", 5)

    with mock.patch.object(blocks, "MAX_PARTS", 8):
        play(scenario, parts=28)
