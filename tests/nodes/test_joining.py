"""Nodes that come, go and resume."""

from pathlib import Path

import pytest

from ckptsync.errors import UsageError
from ckptsync.nodes.launcher import with_place
from ckptsync.settings.loading import checked
from tests.support.cli import tree

STEP = {"SLURM_STEP_ID": "0", "SLURM_NODEID": "2", "SLURM_STEP_NUM_NODES": "4", "SLURM_JOB_NUM_NODES": "8"}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("given", "env", "place"),
    [
        ({}, {}, (0, 1)),
        ({}, {"RANK": "3", "WORLD_SIZE": "8"}, (0, 1)),
        ({}, STEP, (2, 4)),
        ({}, {"SLURM_NODEID": "0", "SLURM_JOB_NUM_NODES": "8"}, (0, 1)),
        ({}, STEP | {"SLURM_STEP_ID": str(0xFFFFFFFA)}, (0, 1)),
        ({"nodes": 1}, STEP, (0, 1)),
        ({"nodes": 2, "node_rank": 1}, STEP, (1, 2)),
        ({}, {"PET_NODE_RANK": "1", "PET_NNODES": "2"}, (1, 2)),
        ({}, {"GROUP_RANK": "1", "GROUP_WORLD_SIZE": "3"}, (1, 3)),
        ({}, {"JOB_COMPLETION_INDEX": "5"}, (0, 1)),
        ({"nodes": 8}, {"JOB_COMPLETION_INDEX": "5"}, (5, 8)),
        ({}, {"LSB_MCPU_HOSTS": "a 4 b 4"}, (0, 1)),
        ({}, {"LSB_MCPU_HOSTS": "a 4 b 4", "LSF_PM_TASKID": "2"}, (1, 2)),
    ],
)
def test_the_place_comes_from_the_settings_or_the_launcher(given, env, place):
    settings = with_place(checked(**given), env)
    assert (settings.node_rank, settings.nodes) == place


@pytest.mark.quick
@pytest.mark.parametrize("given", [{"nodes": 2}, {"node_rank": 1}, {"nodes": 2, "node_rank": 2}])
def test_a_place_that_cannot_be_is_refused(given):
    with pytest.raises(UsageError, match="--node"):
        with_place(checked(**given), {})


def test_a_node_left_waiting_names_the_missing_one_and_never_takes_a_dead_pods_word(nodes):
    nodes = nodes.but(count=3)
    nodes.run("resume")
    first, second = (nodes.start("resume", rank, "--join-timeout", "6") for rank in (0, 1))
    assert first.wait(1).events("node 2 did not join")
    assert second.wait(1).events("2 did not join")
    assert nodes.cli.json("status")["epoch"] == 1


def test_when_one_node_is_replaced_the_others_exit_4_and_all_resume_the_same_checkpoint(nodes):
    files = nodes.save("step-1")
    first, second = nodes.watch()
    first.wait_for("committed")
    second.kill()
    nodes.shard("step-2", 0)
    replaced = nodes.but(disks=nodes.disks.with_name("new"))
    second = replaced.start("resume", 1)
    assert first.wait(4).events("this group has ended")
    nodes.start("watch", 0).wait(4)

    nodes.start("resume", 0).wait()
    second.wait()
    assert tree(nodes.dir(0)) == tree(replaced.dir(1)) == files
    nodes.start("watch", 1).wait(4)


def test_damage_that_one_node_meets_sends_all_back_together(nodes):
    files = nodes.save("step-1")
    nodes.save("step-2")
    nodes.run("sync")
    Path(nodes.cli.dest, "step-2/__1_0.distcp").write_bytes(b"x" * 501)
    nodes.wipe()
    resumed = nodes.run("resume", "--own-files")
    assert [each.stdout for each in resumed] == [f"{nodes.dir(rank)}/step-1\n" for rank in (0, 1)]
    assert all(each.events("DAMAGED") for each in resumed)
    assert tree(nodes.dir(0)) | tree(nodes.dir(1)) == files


def test_a_run_resumes_and_goes_on_with_another_number_of_nodes(nodes):
    files = nodes.save("last")
    nodes.run("sync")
    for count in (3, 1):
        nodes.wipe()
        nodes = nodes.but(count=count)
        nodes.run("resume")
        assert all(files.items() <= tree(nodes.dir(rank)).items() for rank in range(count))
        files = nodes.save("last", seed=count)
        nodes.run("sync")
        assert files.items() <= nodes.cli.restored().items()


def test_a_rollback_on_kept_disks_leaves_no_later_shard_on_any_node(nodes):
    files = nodes.save("step-1")
    nodes.save("step-2")
    nodes.run("sync")
    nodes.run("resume")
    nodes.run("resume", "--step", "1")
    assert tree(nodes.dir(0)) == tree(nodes.dir(1)) == files
