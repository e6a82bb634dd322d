"""The connections that a link settles on, in simulated time."""

import asyncio
import os

import pytest

from ckptsync.base.limits import most_connections, most_workers
from ckptsync.base.tasks import each
from ckptsync.stores.base import MIN_PART_SIZE as BLOCK
from ckptsync.transfer.link import Link
from tests.simulation.loop import Clock, Loop

pytestmark = pytest.mark.quick
MIB = 1 << 20


def carried(link, rate, rate_of_one, blocks):
    """The bytes a second, over a link that its connections share evenly."""
    clock, busy = Clock(), set()

    async def move(number):
        async with link.slot("checkpoint", BLOCK):
            busy.add(number)
            for _ in range(4):
                await asyncio.sleep(BLOCK / 4 / min(rate_of_one, rate / len(busy)))
            busy.remove(number)

    task = Loop(clock, "link").create_task(each(range(blocks), move, lambda: link.slots))
    clock.run_until(task.done)
    return len(task.result()) * BLOCK / clock.now


def test_a_link_of_100_gbit_is_filled_with_no_flags():
    link, rate = Link(16, most_slots=512), 11_900 * MIB
    assert carried(link, rate, 80 * MIB, 12_000) > 0.75 * rate
    assert rate / (80 * MIB) < link.slots < 2 * rate / (80 * MIB)


@pytest.mark.parametrize("rate", [MIB, 100 * MIB, 1000 * MIB])
def test_a_link_that_is_full_keeps_its_connections(rate):
    link = Link(16, most_slots=512)
    carried(link, rate, 80 * MIB, 400)
    assert link.slots == 16


@pytest.mark.parametrize(("link", "slots"), [(Link(16, most_slots=48), 48), (Link(16, 10**12, 512), 16)])
def test_they_stay_within_the_limits(link, slots):
    carried(link, 11_900 * MIB, 80 * MIB, 1000)
    assert link.slots == slots


def test_an_sdk_that_holds_whole_replies_gets_no_more_connections_than_fit_the_charts_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    (tmp_path / "memory.max").write_text(str(1 << 30))
    workers = most_workers(tmp_path)
    assert [most_connections(scheme, workers) for scheme in ("s3", "gs", "az")] == [64, 32, 16]
