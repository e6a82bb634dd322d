"""The scripts in deploy/slurm, on a real SLURM."""

import shutil

import pytest

from tests.job.harness import puppet_line
from tests.job.puppet import checkpoint
from tests.job.slurm import Slurm
from tests.support.servers import REPO

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

LOCAL_DISK = REPO / "deploy/slurm/local-disk.sbatch"
SHARED_DISK = REPO / "deploy/slurm/shared-disk.sbatch"


@pytest.fixture
def slurm(tmp_path_factory):
    cluster = Slurm(tmp_path_factory.mktemp("slurm"))
    cluster.server.start()
    yield cluster
    cluster.server.stop()


def submit(slurm, job, script, run_dir, first, *options):
    """`first` is the trainer of a first start. One that resumes shows what it finds, and saves step 9."""
    later = f'echo found "$CKPTSYNC_RESUME_STEP" $(cat "$RUN_DIR"/step-2* | wc -c); exec {puppet_line("save=9")}'
    trainer = f'if [ -z "$CKPTSYNC_RESUME_FROM" ]; then {first}; else {later}; fi'
    env = {**job.cli.env, "RUN_DIR": str(run_dir)}
    return slurm.submit(*options, script, run_dir, job.cli.dest, "sh", "-c", trainer, env=env)


def lines(slurm, number, word):
    return [line.partition(" ")[2] for line in slurm.output(number).splitlines() if line.startswith(f"{word} ")]


def await_lines(slurm, number, word, times):
    slurm.wait_until(number, lambda: len(lines(slurm, number, word)) >= times, f"{word!r} {times} times")


def await_state(slurm, number, state):
    slurm.wait_until(number, lambda: slurm.field(number, "State") == state, state)
    assert slurm.leftovers() == []
    assert "Traceback" not in slurm.output(number)


def wipe_and_carry_on(slurm, number, *disks):
    await_state(slurm, number, "PENDING")
    for path in (path for disk in disks for path in disk.iterdir()):
        shutil.rmtree(path)
    # Not in the second of the requeue, in which a node would take the new job's credential for the revoked one.
    slurm.call("scontrol", "update", f"JobId={number}", "StartTime=now+2", "TimeLimit=60")
    await_state(slurm, number, "COMPLETED")


def shards(step, nodes):
    names = [f"step-{step}.safetensors"] if nodes == 1 else [f"step-{step}-rank{k}.safetensors" for k in range(nodes)]
    return {name: checkpoint(step, rank) for rank, name in enumerate(names)}


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_warning_saves_and_requeues_and_the_job_resumes_on_wiped_disks(slurm, job, nodes):
    trainer = f"exec {puppet_line('save=1', 'await=SIGUSR1', 'sleep=1', 'save=2', 'exit=138')}"
    number = submit(slurm, job, LOCAL_DISK, slurm.scratch / "run", trainer, f"--nodes={nodes}")
    await_lines(slurm, number, "saved", nodes)

    # The script's own --signal sends the warning, once less than its ten minutes are left.
    slurm.call("scontrol", "update", f"JobId={number}", "TimeLimit=10")
    wipe_and_carry_on(slurm, number, *slurm.disks)

    assert lines(slurm, number, "got") == ["SIGUSR1"] * nodes
    assert slurm.output(number).count("requeuing the job") == 1
    assert lines(slurm, number, "found") == [f"2 {nodes * len(checkpoint(2))}"] * nodes
    assert job.cli.restored("--step", "2") == shards(2, nodes)
    assert job.cli.restored() == shards(9, nodes)


@pytest.mark.parametrize(("ending", "state"), [("scancel", "CANCELLED"), ("scontrol requeue", "PENDING")])
def test_a_save_made_on_sigterm_commits_from_both_nodes(slurm, job, ending, state):
    """Node 1 is the slower by far, and node 0 must still be there for it."""
    trainer = f"exec {puppet_line('await=SIGTERM')} sleep=$((1 + 4 * CKPTSYNC_NODE_RANK)) save=2 exit=143"
    number = submit(slurm, job, LOCAL_DISK, slurm.scratch / "run", trainer, "--nodes=2")
    await_lines(slurm, number, "pid", 2)

    slurm.call(*ending.split(), number)
    await_state(slurm, number, state)

    assert lines(slurm, number, "got") == ["SIGTERM"] * 2
    assert "requeuing the job" not in slurm.output(number)
    assert job.cli.restored() == shards(2, 2)


def test_a_node_that_fails_ends_the_job_though_the_other_would_wait_for_ever(slurm, job):
    trainer = f'[ "$CKPTSYNC_NODE_RANK" = 1 ] && exec {puppet_line("await=SIGTERM")}; sleep 3; exit 7'
    number = submit(slurm, job, LOCAL_DISK, slurm.scratch / "run", trainer, "--nodes=2")
    await_state(slurm, number, "FAILED")
    assert "exit code 7" in slurm.output(number)


def test_on_a_shared_disk_one_ckptsync_covers_the_tasks_of_both_nodes(slurm, job, tmp_path):
    saves = '$([ "$SLURM_PROCID" = 3 ] && echo save=2)'
    trainer = f"exec {puppet_line('await=SIGUSR1')} {saves} exit=138"
    number = submit(slurm, job, SHARED_DISK, job.run_dir, trainer, "--nodes=2", "--ntasks-per-node=2")
    await_lines(slurm, number, "pid", 4)

    slurm.call("scontrol", "update", f"JobId={number}", "TimeLimit=10")
    wipe_and_carry_on(slurm, number, tmp_path)

    assert lines(slurm, number, "got") == ["SIGUSR1"] * 4
    assert job.cli.restored("--step", "2") == shards(2, 1)
    assert [found.split()[0] for found in lines(slurm, number, "found")] == ["2"] * 4


def test_on_a_shared_disk_a_save_made_on_sigterm_commits(slurm, job):
    trainer = f"exec {puppet_line('await=SIGTERM', 'sleep=3', 'save=2', 'exit=143')}"
    number = submit(slurm, job, SHARED_DISK, job.run_dir, trainer)
    await_lines(slurm, number, "pid", 1)

    slurm.call("scancel", number)
    await_state(slurm, number, "CANCELLED")

    assert job.cli.restored() == shards(2, 1)
