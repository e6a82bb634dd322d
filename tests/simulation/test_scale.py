"""What a commit costs in requests, bytes and simulated time, with the product's real sizes. `-s` prints the figures."""

import asyncio
from typing import NamedTuple

import pytest

from tests.simulation.cluster import Simulation
from tests.simulation.store import Trap, Weather
from tests.simulation.trainer import Style

_COMMITS = 10


class GroupCost(NamedTuple):
    commit_requests: int
    commit_bytes: int
    seconds_after_last_part: float
    idle_requests_a_second: float


def _simulate(scenario, style):
    sim = Simulation(0, style, settle=10.0)
    sim.is_shrunk, sim.network.weather = False, Weather(latency=0.03)
    return sim.run(scenario)


def group_cost(nodes, files_a_node=1, idle_seconds=130):
    async def scenario(sim):
        network, times = sim.network, {}
        job = await sim.started(nodes)
        for key in ("*.part", ".ckptsync/latest"):
            network.traps.append(Trap("put", key, lambda _, key=key: times.update({key: sim.clock.now}), times=10**6))
        await asyncio.sleep(5)
        requests, size = network.requests.total(), network.bytes
        await sim.committed(await job.trainer.save())
        delay = times[".ckptsync/latest"] - times["*.part"]
        await sim.until(lambda: all(pod.process.progress.commits for pod in job.pods), "every node to hear of it")
        await sim.until(lambda: not network.bucket.list(".ckptsync/group/answers/"), "the answers to be cleared")
        busy, size = network.requests.total(), network.bytes - size
        await asyncio.sleep(idle_seconds)
        idle = round((network.requests.total() - busy) / idle_seconds, 1)
        await sim.check_restore(job.trainer.last)
        return GroupCost(busy - requests, size, round(delay, 2), idle)

    cost = _simulate(scenario, Style(files_a_node=files_a_node))
    print(f"\n{nodes} nodes: {cost}")
    return cost


@pytest.mark.parametrize("nodes", [64, pytest.param(1024, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])])
def test_a_groups_requests_grow_in_line_with_its_nodes(nodes):
    small, large = group_cost(nodes // 4), group_cost(nodes)
    assert large.commit_requests < 4 * 1.25 * small.commit_requests
    assert 0 < large.seconds_after_last_part < 10
    assert large.idle_requests_a_second <= 15 * nodes / 64


def test_more_files_on_each_node_leave_an_idle_group_within_its_budget():
    assert group_cost(64, files_a_node=8, idle_seconds=270).idle_requests_a_second <= 15


def _commit_cost(length):
    def lengthened(run):
        first = run.latest
        older = (
            first.but(id=f"0-{number:016x}", path=f"step-{number}", step=number, order=(0, number))
            for number in range(length - 1)
        )
        return run.but([*older, first])

    async def scenario(sim):
        job = await sim.started()
        job.trainer.step = 20_000
        await sim.committed(await job.trainer.save())
        await job.drain()
        sim.bucket.on_change = lambda key: None  # The made-up part of the history has no files for the oracle to find.
        await sim.aside("swap", lengthened).exited
        job = await sim.started(job.machines, first=None)
        job.trainer.step = 20_001
        await asyncio.sleep(10)
        network, progress = sim.network, job.pods[0].process.progress
        requests, size = network.requests.total(), network.bytes
        for done in range(1, _COMMITS + 1):
            await job.trainer.save()
            await sim.until(lambda done=done: progress.commits == done, "the commit")
            await asyncio.sleep(0.5)
        assert len(job.pods[0].process.writer.repo.history.run.entries) == length + _COMMITS
        return (network.requests.total() - requests) / _COMMITS, (network.bytes - size) / _COMMITS

    requests, size = _simulate(scenario, Style())
    print(f"\n{length} checkpoints: {requests} requests and {size:.0f} bytes a commit")
    return requests, size


def test_a_long_history_makes_a_commit_no_dearer():
    (few_requests, few_bytes), (requests, size) = _commit_cost(100), _commit_cost(10_000)
    assert requests < 1.1 * few_requests
    assert size < 1.5 * few_bytes
