"""One `run` on each of two nodes, each with a directory of its own."""

import signal
from dataclasses import replace

import pytest

from tests.job.harness import hear, puppet, puppet_line, said


def node(job, rank):
    on_its_disk = replace(job, run_dir=job.run_dir.parent / f"disk-{rank}" / "run")
    return on_its_disk.with_env(CKPTSYNC_NODES="2", CKPTSYNC_NODE_RANK=str(rank))


@pytest.mark.parametrize("failing", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_when_one_node_fails_all_restart_from_the_same_checkpoint(job, tmp_path, failing):
    def trainer(rank):
        first = puppet_line("save=1", f"gate={tmp_path}/crash" if rank == failing else "await=SIGTERM", "exit=1")
        return ["sh", "-c", f'[ "$CKPTSYNC_RESTART_COUNT" = 0 ] && exec {first}; exec {puppet_line("save=2")}']

    nodes = [node(job, rank).start(trainer(rank), "--restarts", "1") for rank in (0, 1)]
    nodes[0].wait_for("committed")
    (tmp_path / "crash").touch()

    assert [said(each.wait(), "from") for each in nodes] == [["None", "1"]] * 2
    assert job.stored_step(nodes=2) == 2
    assert job.has_ended()


def test_a_stall_on_node_0_stops_every_node_with_exit_4(job):
    """Node 1 writes nothing, which is no stall. Its trainer exits 0, which is no success."""
    options = ["--stall-timeout", "6", "--writers", "0"]
    nodes = [node(job, rank).start(puppet("await=SIGTERM"), *options) for rank in (0, 1)]

    nodes[0].wait(124)
    assert said(nodes[1].wait(4), "got") == ["SIGTERM"]
    assert not nodes[1].events("stalled")
    assert not job.has_ended()


@pytest.mark.slow
def test_a_node_that_fails_for_good_stops_node_0_after_the_grace(job):
    first = node(job, 0).start(puppet("await=SIGTERM"))
    node(job, 1).start(puppet("exit=7"), "--grace", "1").wait(7)
    assert said(first.wait(4), "got") == ["SIGTERM"]


def test_a_node_that_crashes_on_its_way_out_does_not_cost_node_0_its_final_save(job, tmp_path):
    first = node(job, 0).start(puppet(f"gate={tmp_path}/go", "sleep=2", "save=1"), "--writers", "0")
    second = node(job, 1).start(puppet("exit=7"), "--writers", "0", "--grace", "1h")
    second.wait_for("the command exited")
    second.wait_for("no checkpoint yet")
    (tmp_path / "go").touch()

    assert said(first.wait(), "got") == []
    second.wait(7)
    assert job.stored_step() == 1


def test_node_0_alone_requeues_once_the_slower_node_has_stored_its_part(job, tmp_path):
    noting = f'echo $CKPTSYNC_NODE_RANK $(ls "{job.cli.dest}") >> {tmp_path}/requeued; kill $PPID'
    slurm = job.with_program("scontrol", noting).with_env(SLURM_JOB_ID="5")
    scripts = [["save=1"], [f"gate={tmp_path}/go", "save=1"]]
    nodes = [node(slurm, rank).start(puppet("await=SIGUSR1", *scripts[rank]), "--requeue") for rank in (0, 1)]
    for each in nodes:
        hear(each, "pid")
        each.signal(signal.SIGUSR1)
    nodes[0].wait_for("draining")
    (tmp_path / "go").touch()
    for each in nodes:
        each.wait()

    assert (tmp_path / "requeued").read_text() == "0 step-1-rank0.safetensors step-1-rank1.safetensors\n"
    assert job.stored_step(nodes=2) == 1
