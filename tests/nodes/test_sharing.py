"""The nodes of one filesystem share a large upload and a large resume."""

import json
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from ckptsync.format.orders import report_key
from tests.support.cli import tree
from tests.support.files import dcp_metadata, safetensors

MIB = 1 << 20
# Slow enough that a share is still under way when a test strikes.
SLOW = ("--bwlimit", "32M", "--connections", "2")


@pytest.fixture
def nodes(nodes):
    return nodes.but(count=3, is_shared=True)


def one_file(nodes):
    """Renamed into place, so that none of it goes up during the save."""
    (draft := nodes.disks / "draft").write_bytes(data := safetensors(1, 140 * MIB))
    nodes.dir(0).mkdir(parents=True, exist_ok=True)
    draft.rename(nodes.dir(0) / "step-1.safetensors")
    return {"step-1.safetensors": data}


def many_shards(nodes):
    shards = {f"__{rank}_0.distcp": os.urandom(9 * MIB) for rank in range(16)}
    shards[".metadata"] = dcp_metadata({name: len(data) for name, data in shards.items()})
    (draft := nodes.disks / "draft").mkdir()
    for name, data in shards.items():
        (draft / name).write_bytes(data)
    nodes.dir(0).mkdir(parents=True, exist_ok=True)
    draft.rename(nodes.dir(0) / "step-1")
    return {f"step-1/{name}": data for name, data in shards.items()}


def stored_by_one_node(nodes):
    nodes.disks.mkdir()
    files = one_file(nodes)
    nodes.cli.sync(nodes.dir(0))
    nodes.wipe()
    return files


def message(nodes, key):
    path = Path(nodes.cli.dest, key)
    return json.loads(path.read_bytes()) if path.exists() else {}


def wait_until_at_work(nodes, process, epoch):
    process.wait_until(lambda: message(nodes, report_key(epoch, 1)).get("busy"), "node 1 to take a share")


@contextmanager
def stopped(process):
    """With its workers, as when a container is frozen."""
    family = [process.pid, *process.children()]
    for pid in family:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in family:
            os.kill(pid, signal.SIGCONT)


def shares_up_and_down(nodes, save, *options):
    watchers = nodes.watch("--metrics", "127.0.0.1:0", *SLOW, *options)
    files = save(nodes)
    watchers[0].wait_for("committed")
    sent = [each.metric("uploaded_bytes_total") for each in watchers]
    assert min(sent) > 16 * MIB
    assert watchers[0].wait_for("took a share")["nodes"] == 2
    for watcher in watchers:
        watcher.stop()
    nodes.wipe()
    assert nodes.run("resume", *SLOW)[0].wait_for("took a share")["nodes"] == 2
    assert tree(nodes.dir(0)) == files


@pytest.mark.parametrize("save", [one_file, pytest.param(many_shards, marks=pytest.mark.slow)])
def test_every_node_sends_and_fetches_a_share(nodes, s3_bucket, save):
    shares_up_and_down(nodes.but(cli=nodes.cli.on(s3_bucket)), save)


@pytest.mark.slow
@pytest.mark.parametrize("store", ["local", "gcs", "azure"])
def test_it_does_on_every_store(nodes, request, store):
    shares_up_and_down(nodes.but(cli=nodes.cli.on(request.getfixturevalue(f"{store}_bucket"))), one_file)


@pytest.mark.slow
def test_nodes_that_see_neither_the_pins_nor_the_bell_help_with_the_drain(nodes):
    watchers = [
        nodes.start("watch", rank, "--resume", "--state-dir", nodes.disks / f"state{rank}", "--bwlimit", "8M")
        for rank in range(3)
    ]
    for watcher in watchers:
        watcher.wait_for("watching")
    files = one_file(nodes)
    for watcher in watchers:
        watcher.signal(signal.SIGTERM)
    for watcher in watchers:
        watcher.wait()
    assert watchers[0].events("took a share")
    assert nodes.cli.restored() == files


@pytest.mark.slow
def test_a_node_that_is_killed_while_it_sends_hands_its_share_back(nodes):
    first, second, _ = nodes.watch(*SLOW)
    files = one_file(nodes)
    wait_until_at_work(nodes, second, epoch=1)
    second.kill()
    first.wait_for("committed")
    assert first.events("the others take over its share")
    assert nodes.cli.restored() == files


@pytest.mark.slow
@pytest.mark.unforked
def test_a_node_that_is_stopped_while_it_sends_holds_nothing_up(nodes):
    first, second, _ = nodes.watch(*SLOW)
    files = one_file(nodes)
    wait_until_at_work(nodes, second, epoch=1)
    with stopped(second):
        first.wait_for("committed")
    first.stop()
    second.stop()
    assert nodes.cli.restored() == files


@pytest.mark.unforked
def test_a_node_that_is_stopped_while_it_fetches_cannot_reach_the_restored_file(nodes):
    files = stored_by_one_node(nodes)
    first, second, third = (nodes.start("resume", rank, *SLOW) for rank in range(3))
    wait_until_at_work(nodes, second, epoch=2)
    [lent] = nodes.dir(0).glob(".ckptsync-restore/*.lent")
    with lent.open("r+b", buffering=0) as as_its_worker_has_it, stopped(second):
        first.wait()
        as_its_worker_has_it.write(b"late")
    second.wait()
    third.wait()
    assert tree(nodes.dir(0)) == files


@pytest.mark.slow
def test_a_shared_resume_that_is_killed_carries_on_with_one_node(nodes):
    files = stored_by_one_node(nodes)
    resuming = [nodes.start("resume", rank, *SLOW) for rank in range(3)]
    resuming[0].wait_until(lambda: message(nodes, report_key(2, 1)).get("done"), "node 1 to fetch a block")
    for each in resuming:
        each.kill()
    # Only what was fetched already can make up for the loss.
    [lent] = nodes.dir(0).glob(".ckptsync-restore/*.lent")
    stored, fetched = Path(nodes.cli.dest, "step-1.safetensors"), lent.read_bytes()
    data, found = files["step-1.safetensors"], stored.stat()
    offset = next(at for at in range(0, len(data), 8 * MIB) if fetched[at:][: 8 * MIB] == data[at:][: 8 * MIB])
    with stored.open("r+b") as file:
        file.seek(offset)
        file.write(b"rot")
    os.utime(stored, ns=(found.st_atime_ns, found.st_mtime_ns))
    nodes.cli.resume(nodes.dir(0))
    assert tree(nodes.dir(0)) == files
