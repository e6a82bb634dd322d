"""A flush is safe once all that was finished before it is stored: no sooner, and whatever is saved after it."""

import asyncio

from tests.simulation.disk import RUN
from tests.simulation.test_found import simulated
from tests.simulation.trainer import EXPORT, Save, Style


def _slow_down(sim):
    """A save then takes some seconds to store."""
    sim.slowness = 150


def _states(verdict):
    return [(each.state, each.path) for each in verdict.findings]


def _delete(job, path):
    job.machines[0].volume.remove(f"{RUN}/{path}")


@simulated(Style(), pin_budget=1)
async def test_a_flush_names_a_save_that_was_lost_before_it(sim):
    job = await sim.started(saves=1)
    pod = job.pods[0]
    sim.network.cut_off.add(pod)
    lost = await job.trainer.save()
    await asyncio.sleep(1)
    _delete(job, lost.path)
    sim.network.cut_off.clear()
    await sim.until(lambda: sum(pod.process.progress.skipped.values()), "the save to be skipped")
    assert _states(await pod.process.flush()) == [("safe", "step-1"), ("unsafe", "step-2")]
    await job.trainer.save()
    assert (await pod.process.flush()).safe


@simulated(Style("marker", slots=1))
async def test_another_nodes_flush_waits_for_a_first_save_that_only_node_0_can_recognise(sim):
    job = await sim.started(2)
    await asyncio.sleep(2)
    save = await job.trainer.save()
    assert (await job.pods[1].process.flush()).safe
    assert sim.oracle.latest is save


@simulated(Style("marker", slots=1), node_timeout=15.0)
async def test_another_nodes_flush_needs_node_0_only_if_it_has_files_that_may_be_of_a_save(sim):
    job = await sim.started(2)
    job.pods[0].freeze()
    assert (await job.pods[1].process.flush()).safe
    await job.trainer.save()
    assert "node 0" in (await job.pods[1].process.flush()).unsafe_lines[0]


@simulated(Style("file", slots=1, interval=0.5, parts=3), connections=1)
async def test_a_flush_is_not_blamed_for_what_is_overwritten_after_it(sim):
    job = await sim.started(saves=1)
    _slow_down(sim)
    job.train()
    process = job.pods[0].process
    await sim.until(lambda: process.progress.skipped["overwritten"], "a save to be skipped")
    for _ in range(5):
        save = job.trainer.last
        assert (await process.flush()).safe
        assert sim.oracle.has_stored(save)


async def _with_a_backlog(sim, saves):
    job = await sim.started(saves=1)
    _slow_down(sim)
    return job, job.pods[0].process, [await job.trainer.save() for _ in range(saves)]


@simulated(Style("file", parts=3), connections=1)
async def test_a_flush_waits_for_older_saves_that_are_touched_meanwhile(sim):
    job, process, saves = await _with_a_backlog(sim, 5)
    flushing = sim.spawn(process.flush())
    await sim.committed(saves[-1])
    await sim.touch(job.machines[0].volume)
    assert _states(await flushing) == [("safe", saves[-1].path)]
    assert set(saves) <= set(sim.oracle.listed.values())


@simulated(Style("file", parts=3), connections=1)
async def test_latest_moves_on_while_a_flush_waits_for_a_long_backlog(sim):
    job, process, saves = await _with_a_backlog(sim, 12)
    flushing = sim.spawn(process.flush())
    await sim.committed(saves[-1])
    await sim.committed(await job.trainer.save())
    assert not flushing.done()
    assert (await flushing).safe


@simulated(Style("file", exports=True, parts=3), connections=1, pin_budget=1)
async def test_a_flush_that_was_given_up_has_no_say_in_the_next(sim):
    job = await sim.started()
    _slow_down(sim)
    process = job.pods[0].process
    await job.trainer.save()
    flushing = sim.spawn(process.flush())
    await asyncio.sleep(0.5)
    _delete(job, EXPORT)
    await sim.until(lambda: sum(process.progress.skipped.values()), "the export to be skipped")
    flushing.cancel()
    await sim.committed(await job.trainer.save())
    assert (await process.flush()).safe


def _write_raw(job, path, fill):
    job.machines[0].volume.store(f"{RUN}/{path}", fill * 100)


@simulated(settle=10.0)
async def test_a_save_that_is_written_over_before_it_has_settled_is_not_safe(sim):
    job = await sim.started()
    process = job.pods[0].process

    async def train():
        for step in range(100):
            _write_raw(job, "checkpoint.bin", b"%2d" % step)
            await asyncio.sleep(8)

    sim.spawn(train())
    await asyncio.sleep(1)
    assert "lower --settle" in (await process.flush()).unsafe_lines[0]


@simulated(settle=10.0)
async def test_a_save_that_is_deleted_as_it_settles_is_not_safe(sim):
    job = await sim.started()
    _write_raw(job, "checkpoint.bin", b"1")
    flushing = sim.spawn(job.pods[0].process.flush())
    await asyncio.sleep(2)
    _delete(job, "checkpoint.bin")
    assert _states(await flushing)[-1] == ("unsafe", "checkpoint.bin")
    assert (await job.pods[0].process.flush()).safe


@simulated(settle=10.0)
async def test_a_flush_follows_a_save_that_is_renamed_as_it_settles(sim):
    job = await sim.started()
    volume = job.machines[0].volume
    volume.make_dirs(f"{RUN}/step_1")
    _write_raw(job, "step_1/model.bin", b"1")
    flushing = sim.spawn(job.pods[0].process.flush())
    await asyncio.sleep(2)
    volume.rename(f"{RUN}/step_1", f"{RUN}/checkpoint-1")
    sim.oracle.finished(Save("checkpoint-1", 1, job, {(0, "checkpoint-1/model.bin"): b"1" * 100}))
    assert _states(await flushing) == [("safe", "checkpoint-1")]


@simulated(Style("marker"), node_timeout=15.0)
async def test_another_nodes_flush_reports_a_file_that_came_after_the_commit(sim):
    job = await sim.started(2, saves=1)
    job.machines[1].volume.store(f"{RUN}/step-1/shard-rank2.bin", b"late")
    [line] = (await job.pods[1].process.flush()).unsafe_lines
    assert "step-1" in line and "since its commit" in line


@simulated(settle=10.0)
async def test_a_flush_follows_a_save_that_is_renamed_over_the_last(sim):
    job = await sim.started()
    process, volume = job.pods[0].process, job.machines[0].volume
    for step in (1, 2):
        _write_raw(job, "checkpoint_new.bin", b"%d" % step)
        flushing = sim.spawn(process.flush())
        await asyncio.sleep(2)
        volume.rename(f"{RUN}/checkpoint_new.bin", f"{RUN}/checkpoint.bin")
        sim.oracle.finished(save := Save("checkpoint.bin", step, job, {(0, "checkpoint.bin"): b"%d" % step * 100}))
        assert (await flushing).safe
        assert sim.oracle.latest is save
