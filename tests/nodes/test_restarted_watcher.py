"""A supervisor starts the same `watch --resume` again."""

import pytest

from tests.faults.rig import MARKED, save
from tests.support.cli import tree


@pytest.mark.parametrize("rank", [0, 1])
def test_one_node_carries_on_and_the_finished_save_commits(nodes, rank):
    watchers = nodes.watch("--resume")
    watchers[rank].kill()
    files = nodes.save("step-1")
    watchers[rank] = nodes.start("watch", rank, "--resume")
    for watcher in watchers:
        watcher.wait_for("committed", checkpoint="step-1")
    assert nodes.cli.restored() == files

    for watcher in watchers:
        watcher.kill()
    nodes.shard("step-2", 1)
    assert all(watcher.events("ready to resume") for watcher in nodes.watch("--resume"))
    assert tree(nodes.dir(0)) == tree(nodes.dir(1)) == files


def test_a_save_is_moved_aside_only_if_nobody_is_writing_it(cli, local_bucket, tmp_path):
    ckptsync, run = cli.on(local_bucket).with_env(**MARKED), tmp_path / "run"
    files = save(run, "step-1")
    ckptsync.sync(run)
    (run / "step-2").mkdir()
    with (run / "step-2/weights").open("wb", buffering=0) as weights:
        weights.write(b"half")
        ckptsync.watch(run, "--resume").kill()
        assert (run / "step-2/weights").exists()
    ckptsync.watch(run, "--resume").kill()
    assert tree(run) == files
