"""A node with no part in the saves gives node 0's answer."""

import signal

import pytest

from tests.support.files import torch_zip


def watch(nodes, *options):
    """Each has its own state directory, so that only the bucket joins them."""
    watchers = [
        nodes.start("watch", rank, "--resume", "--state-dir", nodes.disks / f"state{rank}", *options) for rank in (0, 1)
    ]
    for watcher in watchers:
        watcher.wait_for("watching")
    return watchers


def save(nodes, step):
    (nodes.dir(0) / f"step_{step}.pt").write_bytes(torch_zip(step))
    return {f"step_{step}.pt": torch_zip(step)}


@pytest.mark.parametrize("writers", ["all", "0"])
def test_a_flush_waits_for_node_0s_commit_and_is_not_safe_without_node_0(nodes, writers):
    nodes = nodes.but(is_shared=writers == "all")
    first, second = watch(nodes, "--writers", writers, "--node-timeout", "5")
    flush = ("flush", nodes.dir(1), "--state-dir", nodes.disks / "state1")
    files = save(nodes, 1)
    assert nodes.cli.run(*flush).events("safe: step_1.pt")
    first.kill()
    save(nodes, 2)
    assert nodes.cli.run(*flush, code=5).events("node 0")
    second.stop(5)
    assert nodes.cli.restored() == files


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_node_0s_last_word_stands_only_for_the_saves_before_it(nodes, is_saved_again):
    nodes = nodes.but(is_shared=True)
    first, second = watch(nodes, "--metrics", "127.0.0.1:0")
    save(nodes, 1)
    first.stop()
    if is_saved_again:
        save(nodes, 2)
        second.wait_until(lambda: second.metric("lag_seconds"), "the lag to rise")
    second.signal(signal.SIGTERM)
    assert bool(second.wait(5 if is_saved_again else 0).events("checkpoint step_2.pt")) == is_saved_again
