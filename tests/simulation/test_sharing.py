"""How the nodes of one filesystem divide the work, what that costs, and what they refuse to be told."""

import asyncio
import fnmatch
from collections import Counter

import pytest

from ckptsync.base.digests import Hasher
from ckptsync.format import keys
from ckptsync.format.orders import Fetch, Order, Report, Send, order_key, report_key
from ckptsync.format.pointer import Pointer
from ckptsync.stores.base import Expect
from ckptsync.transfer import jobs
from tests.simulation.cluster import Simulation
from tests.simulation.disk import RUN
from tests.simulation.process import Runtime
from tests.simulation.store import Trap
from tests.simulation.trainer import Style


def _run(scenario, style, *, is_shrunk=True, **settings):
    sim = Simulation(0, style, **settings)
    sim.is_shared, sim.is_shrunk = True, is_shrunk
    return sim.run(scenario)


def pointer(sim):
    return Pointer.decode(sim.bucket.data(keys.POINTER), "the pointer")


def _watch_for(sim, op, key):
    sim.network.traps.append(trap := Trap(op, key, lambda _: None, times=10**9))
    return trap.caught


@pytest.mark.parametrize("layout", ["file", "dcp"])
def test_equal_nodes_take_equal_shares_at_a_cost_in_line_with_their_number(layout, monkeypatch):
    def work(runtime, job, real=Runtime.work):
        """The link is slow, and hashing is not."""
        runtime._sim.slowness = 1 if jobs.hash_block in (job.func, job.args[0]) else 100
        return real(runtime, job)

    monkeypatch.setattr(Runtime, "work", work)

    def cost(nodes):
        async def scenario(sim):
            job = await sim.started(nodes)
            parts, messages = _watch_for(sim, "put_part", "*"), _watch_for(sim, "*", ".ckptsync/group/shares/*")
            for pod in job.pods:
                pod.freeze()  # So that nothing goes up during the save.
            save = await job.trainer.save()
            job.thaw()
            began = sim.clock.now
            await sim.committed(save)
            print(f"\n{nodes} nodes: {len(parts)} parts, {len(messages)} messages, {sim.clock.now - began:.1f} s")
            await job.drain()
            sim.network.traps.clear()
            ranges = _watch_for(sim, "get", "step-1*")
            await sim.started(nodes)
            for requests in (parts, ranges):
                by_rank = Counter(request.sender.pod.rank for request in requests)
                assert len(by_rank) == nodes
                assert max(by_rank.values()) < 1.5 * len(requests) / nodes
            return len(messages)

        style = Style(layout, parts=24 * (nodes if layout == "file" else 1), only_node_0=layout == "file", pace=0.001)
        return _run(scenario, style, connections=4)

    assert cost(32) < 4 * 1.5 * cost(8)


def test_a_small_checkpoint_makes_no_request_for_sharing():
    async def scenario(sim):
        job = await sim.started(3)
        await asyncio.sleep(10)
        messages = _watch_for(sim, "*", ".ckptsync/group/shares/*")
        await sim.committed(await job.trainer.save())
        await asyncio.sleep(10)
        assert not messages

    _run(scenario, Style(), is_shrunk=False)


def test_a_helper_that_begins_to_listen_just_after_the_bell_looks_for_orders_all_the_same():
    async def scenario(sim):
        sim.slowness = 40
        job = await sim.started(2)
        await asyncio.sleep(10)
        job.pods[0].freeze()  # So that nothing goes up during the save.
        await job.trainer.save()
        ordering = sim.hold("put", order_key(1, 1), then=job.pods[1].process.kill)
        looks, reports = _watch_for(sim, "get", order_key(1, 1)), _watch_for(sim, "put", report_key(1, 1))
        job.thaw()
        await sim.caught(ordering)
        looks.clear()
        await sim.until(lambda: looks, "node 1 to start again")
        await asyncio.sleep(0.2)
        sim.release(ordering)
        await sim.until(lambda: reports, "node 1 to take the order", 1)

    _run(scenario, Style(parts=24))


def test_the_helper_that_is_dealt_a_slow_ones_blocks_is_given_time_for_them():
    lines = []

    async def scenario(sim):
        sim.slowness = 10
        job = await sim.started(3)
        sim.hold("put_part", "*", sender=job.pods[2], times=10**9)
        job.freeze()  # So that nothing goes up during the save.
        job.trainer.is_frozen = False
        save = await job.trainer.save()
        job.thaw()
        await sim.committed(save)

    _run(scenario, Style(parts=6), echo=lines.append, connections=2)
    assert {rank for rank in (1, 2) for line in lines if f"node {rank} is slow" in line} == {2}


def test_the_messages_of_earlier_jobs_do_not_pile_up():
    async def scenario(sim):
        sim.slowness = 40
        for nodes in (4, 2, 2):
            await (await sim.started(nodes, saves=1)).drain()
        left = {each.key for each in sim.bucket.list(keys.GROUP)}
        assert order_key(3, 1) in left
        assert not fnmatch.filter(left, f"{keys.GROUP}*/[12]/*")

    _run(scenario, Style(parts=24))


def test_a_helper_that_starts_again_in_a_resume_is_still_known_to_share():
    async def scenario(sim):
        sim.volumes = {"links": False}  # So node 0 stages in the run directory, and clears that when it has all.
        await (await sim.started(2, saves=1)).drain()
        job = sim.job(2)
        fetching = sim.hold("get", "step-1/*", sender=job.pods[0], then=lambda: job.pods[1].process.kill())
        sim.spawn(job.start())
        await sim.caught(fetching)
        await sim.until(lambda: pointer(sim).epoch == 3, "the group to form again", 200)
        assert pointer(sim).sharing == (1,)

    _run(scenario, Style())


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_resume_clears_what_a_node_that_was_killed_left_in_the_run_directory(is_shared):
    async def scenario(sim):
        sim.is_shared = is_shared
        job = sim.job(2)
        sim.hold("put", keys.announcement(1), then=lambda: job.pods[1].process.kill())
        assert await job.start()
        assert not any(machine.volume.get(RUN).names for machine in job.machines)

    _run(scenario, Style())


def test_no_order_makes_a_watcher_write_or_read_what_is_not_synced():
    secret = b"not of this run"

    async def scenario(sim):
        sim.volumes = {"hides_state": True}
        job = await sim.started(2)
        volume = job.machines[0].volume
        volume.store("/scratch/secret", secret)
        volume.store(f"{RUN}/plain", secret)
        volume.make_dirs(f"{RUN}/.git")
        volume.store(f"{RUN}/.git/config", secret)
        volume.create(f"{RUN}/link", "symlink", "../secret")
        volume.make_dirs(f"{RUN}/.ckptsync-restore")
        volume.store(f"{RUN}/.ckptsync-restore/a.lent", b"")
        sim.bucket.on_change = lambda key: None
        sim.bucket.put("source", secret, Expect.ANYTHING, {})
        upload, hasher = sim.bucket.begin("loot"), Hasher("sha256")
        hasher.update(secret)
        block = {"number": 1, "offset": 0, "length": len(secret), "digest": hasher.digest()}
        send = Send(**block, path="plain", pin=None, key="loot", upload=upload)
        seqs = iter(range(1, 100))

        async def outcome(task):
            seq = next(seqs)
            order = Order(writer="a", seq=seq, tasks={}).but(tasks={seq: task})
            sim.bucket.put(order_key(1, 1), order.encode(), Expect.ANYTHING, {})
            await asyncio.sleep(10)
            report = sim.bucket.data(report_key(1, 1))
            return report and Report.decode(report, "the report").done.get(seq)

        for task in (
            send.but(path="../secret"),
            send.but(path="/scratch/secret"),
            send.but(path="absent", pin="../../secret"),
            send.but(path="link"),
            send.but(path=".git/config"),
            Fetch(**block, keys=("source",), loan="a"),
        ):
            assert await outcome(task) is None
        assert not sim.bucket.unfinished_bytes("loot")
        assert await outcome(send)

    _run(scenario, Style())


@pytest.mark.parametrize("hides_state", [False, True])
def test_64_idle_nodes_make_15_requests_a_second_at_most(hides_state):
    async def scenario(sim):
        sim.volumes = {"hides_state": hides_state}
        await sim.started(64, saves=1)
        await asyncio.sleep(20)
        before = sim.network.requests.total()
        await asyncio.sleep(64)
        rate = (sim.network.requests.total() - before) / 64
        print(f"{rate:.1f} requests a second")
        assert rate <= 15

    _run(scenario, Style(), is_shrunk=False)
