"""An idle run makes few requests, and is as quick as ever to be heard when that matters."""

import asyncio
import json
from dataclasses import replace
from unittest import mock

import pytest

from ckptsync.history import audit
from ckptsync.history.ending import writer_state
from ckptsync.history.heartbeat import Heartbeat
from ckptsync.stores.base import Denied
from tests.simulation.cluster import Simulation
from tests.simulation.disk import RUN
from tests.simulation.trainer import LOG, Style
from tests.support import layouts
from tests.support.cli import tree

_HEARTBEAT = ".ckptsync/heartbeats/1"
at_any_moment = pytest.mark.parametrize("idle_for", [20 + 1.1 * n for n in range(9)])


def play(scenario, style=None, **settings):
    sim = Simulation(0, style, **settings)
    sim.is_shrunk = False
    return sim.run(scenario)


def state(sim, job):
    return writer_state(Heartbeat.decode(sim.bucket.data(_HEARTBEAT), ""), job.machines[0].now())


def test_ten_requests_a_minute_and_one_of_them_a_write_and_never_silent():
    async def scenario(sim):
        job = await sim.started(saves=1)
        await asyncio.sleep(20)
        before = sim.network.requests.copy()
        for _ in range(600):
            await asyncio.sleep(1)
            assert state(sim, job) == "running"
        made = sim.network.requests - before
        assert made.total() <= 100
        assert made.total() - made["stat"] == made["put"] <= 10
        job.kill()
        await sim.until(lambda: state(sim, job) == "silent", "the writer to be missed", 72)

    play(scenario, Style("file"))


@pytest.mark.parametrize(
    ("layout", "others", "most"),
    [
        (layouts.huggingface, None, 9),
        (layouts.deepspeed, None, 9),
        (layouts.numbered_pair, None, 9),
        (layouts.huggingface, "samples/{}.png", 10),
        (layouts.huggingface, ".ckptsync/data/older/{}", 11),
    ],
    ids=["huggingface", "deepspeed", "side by side", "many files", "a long history"],
)
def test_the_check_of_a_real_checkpoint_takes_few_requests_and_misses_nothing(tmp_path, layout, others, most):
    async def scenario(sim):
        sim.bucket.on_change = lambda key: None  # The oracle knows only its own trainer's saves.
        sim.expects_damage = True
        volume = (await sim.started()).machines[0].volume
        layouts.finish(layout(tmp_path, 1))
        for path, data in sorted(tree(tmp_path).items(), key=lambda file: (tmp_path / file[0]).stat().st_mtime_ns):
            volume.make_dirs(f"{RUN}/{path}".rpartition("/")[0])
            volume.store(f"{RUN}/{path}", data)
        await asyncio.sleep(30)
        needed = [key for key in sim.bucket.objects if key in tree(tmp_path) or "/manifests/" in key or "/data/" in key]
        for number in range(200 if others else 0):
            sim.bucket.objects[others.format(number)] = sim.bucket.objects[_HEARTBEAT]
        await asyncio.sleep(180)
        before = sim.network.requests.total()
        await asyncio.sleep(600)
        assert sim.network.requests.total() - before <= 10 * most
        for key in (key for key in needed if key != "latest" and not key.endswith("/point")):
            del sim.bucket.objects[key]
            await sim.until(lambda key=key: key in sim.bucket.objects, f"{key} to be put back", 65)

    with mock.patch.object(audit, "_SHORT_LISTING", 50):
        play(scenario)


def test_a_folder_that_cannot_be_listed_does_not_hold_up_the_check():
    async def scenario(sim):
        save = (await sim.started(saves=1)).trainer.last

        def list_all_but_the_top(prefix, listed=sim.bucket.list):
            if not prefix:
                raise Denied("somebody else's folder is not readable")
            return listed(prefix)

        sim.bucket.list = list_all_but_the_top
        for _ in range(2):
            sim.delete(key := f"{save.path}/__0_0.distcp")
            await sim.until(lambda key=key: key in sim.bucket.objects, "the repair", 65)
            await asyncio.sleep(5)

    play(scenario)


def test_a_growing_log_does_not_wake_the_heart_and_a_save_that_waits_does():
    async def scenario(sim):
        job, beats = await sim.started(saves=1), set()
        await asyncio.sleep(20)
        for _ in range(300):
            job.machines[0].volume.append(f"{RUN}/{LOG}", b"loss 0.1\n")
            await asyncio.sleep(1)
            beats.add(sim.bucket.data(_HEARTBEAT))
        assert len(beats) <= 6
        sim.hold("put", ".ckptsync/manifests/*", times=1000)
        await job.trainer.save()
        await sim.until(lambda: json.loads(sim.bucket.data(_HEARTBEAT))["coming"], "word of the save", 4)
        assert not json.loads(sim.bucket.data(_HEARTBEAT))["rest"]

    play(scenario)


@pytest.mark.parametrize(("dead_for", "longest_wait"), [(0, 9.5), (75, 0.5)])
def test_the_wait_of_a_resume_after_a_crash(dead_for, longest_wait):
    async def scenario(sim):
        put = sim.bucket.put

        def put_with_its_time(key, *rest):
            version = put(key, *rest)
            data, stat = found = sim.bucket.objects[key]
            sim.bucket.objects[key] = type(found)(data, replace(stat, written_at=sim.clock.now))
            return version

        sim.bucket.put = put_with_its_time
        job = await sim.started(saves=1)
        await asyncio.sleep(20)
        job.kill()
        await asyncio.sleep(dead_for)
        sim.spawn(sim.job().start())
        await sim.until(lambda: sim.oracle.pointer["epoch"] == 2, "the take-over", longest_wait)

    play(scenario)


@at_any_moment
def test_a_resume_waits_for_a_resting_writer_whose_trainer_has_one_more_save_to_make(idle_for):
    async def scenario(sim):
        old = await sim.started(saves=1)
        await asyncio.sleep(idle_for)
        starting = sim.spawn((new := sim.job()).start())
        await asyncio.sleep(100)
        save = await old.trainer.save()
        assert await old.drain() == [0]
        assert await starting
        assert new.resumed_from is save

    play(scenario)


@at_any_moment
@pytest.mark.parametrize("is_alive", [True, False])
def test_a_copy_is_watched_only_if_the_resting_writer_is_dead(idle_for, is_alive):
    async def scenario(sim):
        old = await sim.started(saves=1)
        await asyncio.sleep(idle_for)
        pod = sim.job().pods[0]
        await sim.copy(old.machines[0].volume, pod.machine.volume, sorted)
        if not is_alive:
            old.kill()
        process = pod.start("watch")
        await sim.until(lambda: process.is_writer or not process.is_alive, "its decision", 13)
        assert process.exit_code == (4 if is_alive else None)

    play(scenario)


@pytest.mark.parametrize(("is_node_0_alive", "seconds"), [(True, 14), (False, 18)])
def test_a_large_idle_group_hears_that_a_node_was_replaced(is_node_0_alive, seconds):
    async def scenario(sim):
        job = await sim.started(64, saves=1)
        await asyncio.sleep(30)
        job.is_over = True
        job._judge_exit = lambda process: None  # Or the first to exit would take the others with it.
        job.pods[1 if is_node_0_alive else 0].process.kill()
        sim.job(64).pods[1].start("resume")
        await sim.until(lambda: all(pod.process.has_drained for pod in job.pods[2:]), "the drains", seconds)

    play(scenario)


def test_a_large_idle_group_misses_nobody_until_node_0_is_dead_and_answers_for_an_export():
    async def scenario(sim):
        job = await sim.started(64)
        for _ in range(40):
            await asyncio.sleep(1)
            assert not any(pod.process.progress.missing_nodes for pod in job.pods)
        job.trainer.style = Style("file")
        job.trainer._plan = lambda step, plan=job.trainer._plan: _as_export(plan(step))
        await sim.committed(await job.trainer.save(), 10)
        job.is_over = True
        job.pods[0].process.kill()
        await sim.until(lambda: all(pod.process.progress.missing_nodes for pod in job.pods[1:]), "the alarm", 25)

    play(scenario, node_timeout=15.0)


def _as_export(save):
    (data,) = save.files.values()
    return replace(save, path="best.safetensors", files={(0, "best.safetensors"): data})
