"""One commit from several disks."""

import signal
from pathlib import Path

import pytest

from tests.support.cli import tree
from tests.support.files import torch_zip


def stop(*watchers, code=0):
    for watcher in watchers:
        watcher.signal(signal.SIGTERM)
    for watcher in watchers:
        watcher.wait(code)


def test_latest_waits_for_every_node_and_the_bucket_mirrors_the_whole_save(nodes):
    nodes = nodes.but(count=3)
    watchers = nodes.watch("--metrics", "127.0.0.1:0")
    watchers[2].signal(signal.SIGSTOP)
    files = nodes.save("step-1")
    (nodes.dir(1) / "train.log").write_text("of node 1")
    watchers[0].wait_until(lambda: watchers[0].metric("node_missing", rank="2"), "node 2 to be missed")
    assert nodes.cli.listed() == []
    watchers[1].wait_until(Path(nodes.cli.dest, "step-1/__1_0.distcp").exists, "its shard to be stored")
    assert nodes.cli.json("du")["kinds"]["loose"]["size"] <= len("of node 1")

    watchers[2].signal(signal.SIGCONT)
    stop(*watchers)
    assert nodes.cli.restored() == files
    stored = tree(Path(nodes.cli.dest))
    assert files.items() <= stored.items()
    assert stored["_nodes/1/train.log"] == b"of node 1"
    assert [key for key, data in stored.items() if data and "/answers/" in key] == []


def test_a_dead_node_is_named_and_delays_no_later_checkpoint(nodes):
    first, second = nodes.watch("--metrics", "127.0.0.1:0", "--node-timeout", "3")
    second.kill()
    nodes.save("step-1")
    assert "node 1" in first.wait_for("NOT safe", checkpoint="step-1")["cause"]
    assert first.metric("missing_nodes") == 1
    assert first.metric("lag_seconds") > 0
    first.wait_until(lambda: nodes.cli.json("status")["writer"]["missing_nodes"] == [1], "status to name it")

    (nodes.dir(1) / "step-1/__1_0.distcp").unlink()
    second = nodes.start("watch", 1)
    files = nodes.save("step-2")
    first.wait_for("committed", checkpoint="step-2")
    stop(first, second)
    assert first.events("skipped", checkpoint="step-1", reason="missing_node")
    assert nodes.cli.listed() == ["step-2"]
    assert nodes.cli.restored() == files
    assert not (Path(nodes.cli.dest) / "step-1/__0_0.distcp").exists()


def test_a_draining_node_stays_until_its_part_is_listed_or_exits_5(nodes):
    first, second = nodes.watch("--settle", "0.2")
    files = {f"step-1/__{rank}_0.distcp": nodes.shard("step-1", rank) for rank in (0, 1)}
    second.wait_for("checkpoint finished")
    second.signal(signal.SIGTERM)
    second.wait_for("draining")
    files["step-1/.metadata"] = nodes.marker("step-1")
    assert second.wait().events("safe: step-1")
    assert nodes.cli.restored() == files

    second = nodes.start("watch", 1, "--settle", "0.2")
    nodes.shard("step-2", 1)
    second.wait_for("checkpoint finished", checkpoint="step-2")
    stop(first)
    assert second.stop(code=5).events("NOT safe: checkpoint step-2")


def test_a_reused_name_never_takes_the_stale_shard_that_a_resume_lent_a_node(nodes):
    nodes.save("last", seed=1)
    nodes.run("sync")
    nodes.wipe()
    nodes.run("resume")
    watchers = nodes.watch()
    for seed in (2, 3):
        files = nodes.save("last", seed)
        watchers[0].wait_until(lambda seed=seed: len(watchers[0].events("committed")) == seed - 1, "a commit")
    stop(*watchers)
    nodes.wipe()
    nodes.run("resume")
    assert tree(nodes.dir(0)) == tree(nodes.dir(1)) == files


def test_each_node_gets_its_own_version_of_a_path_that_all_have(nodes):
    saved = [{"step_5/state.pt": torch_zip(rank), f"step_5/rng_{rank}.pt": torch_zip((rank, 1))} for rank in (0, 1)]
    for rank, files in enumerate(saved):
        (nodes.dir(rank) / "step_5").mkdir(parents=True)
        for path, data in files.items():
            (nodes.dir(rank) / path).write_bytes(data)
    nodes.run("sync")
    nodes.wipe()
    nodes.run("resume")
    assert [tree(nodes.dir(0)), tree(nodes.dir(1))] == [saved[1] | saved[0], saved[0] | saved[1]]
    nodes.wipe()
    nodes.run("resume", "--own-files")
    assert [tree(nodes.dir(0)), tree(nodes.dir(1))] == saved


def save_side_by_side(nodes, step):
    files = {f"model_step{step}_rank{rank}.pt": torch_zip((step, rank)) for rank in (0, 1)}
    for rank, (name, data) in enumerate(files.items()):
        nodes.dir(rank).mkdir(parents=True, exist_ok=True)
        (nodes.dir(rank) / name).write_bytes(data)
    return files


def test_files_side_by_side_are_one_checkpoint_and_are_not_sent_again(nodes):
    older, newer = save_side_by_side(nodes, 10), save_side_by_side(nodes, 20)
    nodes.run("sync")
    assert [nodes.cli.restored("--step", "10"), nodes.cli.restored()] == [older, newer]
    for each in nodes.run("sync"):
        assert each.events("checkpoint finished") == each.events("skipped a checkpoint") == []


def test_each_node_is_told_to_resume_from_its_own_file(nodes):
    files = save_side_by_side(nodes, 10)
    nodes.run("sync")
    for options in ((), ("--own-files",)):
        nodes.wipe()
        told = [Path(each.stdout.strip()) for each in nodes.run("resume", *options)]
        assert {path.name: (nodes.dir(rank) / path).read_bytes() for rank, path in enumerate(told)} == files


def test_with_no_file_list_a_node_without_files_holds_the_commit_and_the_way_on_is_named(nodes):
    nodes.dir(1).mkdir(parents=True)
    nodes.dir(0).mkdir(parents=True)
    (nodes.dir(0) / "step_1.pt").write_bytes(torch_zip(1))
    first, second = (nodes.start("sync", rank, "--node-timeout", "3") for rank in (0, 1))
    assert "--writers 0" in first.wait(5).stderr
    second.wait()
    assert nodes.cli.listed() == []


def test_nodes_that_share_a_directory_leave_it_to_node_0(nodes):
    nodes = nodes.but(is_shared=True)
    files = nodes.save("step-1")
    assert nodes.run("sync")[1].events("left to node 0")
    assert nodes.cli.restored() == files
    nodes.wipe()
    first, second = nodes.run("resume")
    assert first.stdout == second.stdout == f"{nodes.dir(0)}/step-1\n"
    assert not second.events("restoring")
    assert tree(nodes.dir(0)) == files


def test_a_draining_node_stays_for_the_final_model_that_only_node_0_saves(nodes):
    watchers = nodes.watch("--node-timeout", "30", "--settle", "20")
    files = nodes.save("step-1")
    watchers[1].wait_for("committed", checkpoint="step-1")
    watchers[0].signal(signal.SIGSTOP)
    files["final_model.pt"] = torch_zip(1)
    (nodes.dir(0) / "final_model.pt").write_bytes(files["final_model.pt"])
    watchers[1].signal(signal.SIGTERM)
    watchers[1].wait_for("draining")
    watchers[0].signal(signal.SIGTERM)
    watchers[0].signal(signal.SIGCONT)
    for watcher in watchers:
        watcher.wait()
    assert nodes.cli.restored() == files


def test_an_empty_directory_on_another_node_does_not_hold_up_a_model_that_only_node_0_saves(nodes):
    for rank in (0, 1):
        (nodes.dir(rank) / "best").mkdir(parents=True)
    (nodes.dir(0) / "best/model.pt").write_bytes(torch_zip(1))
    nodes.run("sync", "--node-timeout", "15")
    assert nodes.cli.restored() == tree(nodes.dir(0))


@pytest.mark.parametrize(("key", "last"), [('marker = "DONE"', "step-1/DONE"), ('tracker = "latest"', "latest")])
def test_a_declared_layouts_marker_is_looked_for_on_node_0_alone(nodes, key, last):
    watchers = nodes.watch("--layout", f'checkpoints = "step-{{step}}", {key}')
    files = {f"step-1/shard-{rank}.pt": torch_zip(rank) for rank in range(2)} | {last: b"step-1"}
    for rank, path in zip((0, 1, 0), files, strict=True):
        (nodes.dir(rank) / "step-1").mkdir(parents=True, exist_ok=True)
        (nodes.dir(rank) / path).write_bytes(files[path])
    stop(*watchers)
    assert nodes.cli.restored() == files
