"""`--requeue`, with stand-ins for the schedulers' commands. The tests send the signals that LSF is documented to."""

import os
import shutil
import signal

import pytest

from tests.job.harness import hear, puppet, said
from tests.support.servers import REPO


@pytest.fixture
def lsf(job):
    """`brequeue` prints its arguments, and what is in the destination as it is called."""
    script = 'echo "$@" $(ls "$DEST") >> "$DEST.requeued"'
    return job.with_program("brequeue", script).with_env(LSB_JOBID="77", LSB_JOBINDEX="0", DEST=job.cli.dest)


def requeues(job):
    path = job.run_dir.joinpath(f"{job.cli.dest}.requeued")
    return path.read_text().splitlines() if path.exists() else []


def warn(process, number=signal.SIGUSR1):
    hear(process, "pid")
    os.killpg(process.pid, number)


def end_as_lsf_does(job, process, code, times=1):
    process.wait_until(lambda: len(requeues(job)) == times, "the requeue")
    process.signal(signal.SIGINT)
    return process.stop(code)


def test_the_lsf_script_saves_requeues_and_resumes_on_an_empty_disk(lsf, tmp_path):
    (tmp_path / "train.py").write_text("from ckptsync.toy import main\nmain()\n")
    submit = lsf.with_env(RUN_DIR=str(tmp_path / "scratch/run")).cli.spawn
    first = submit("sh", REPO / "deploy/lsf/train.lsf", cwd=tmp_path)
    hear(first, "starting")
    os.killpg(first.pid, signal.SIGUSR1)
    end_as_lsf_does(lsf, first, 128 + signal.SIGUSR1)
    saved = said(first, "saved")[-1]
    assert requeues(lsf)[0].startswith("77 ") and f"{saved}.safetensors" in requeues(lsf)[0]
    shutil.rmtree(tmp_path / "scratch")

    second = submit("sh", REPO / "deploy/lsf/train.lsf", cwd=tmp_path)
    assert hear(second, "resumed") == f"from step {saved.removeprefix('step-')}"
    os.killpg(second.pid, signal.SIGTERM)
    second.wait(143)
    assert len(requeues(lsf)) == 1


def test_a_trainer_that_saves_and_trains_on_is_stopped_once_that_save_is_safe(lsf):
    element = lsf.with_env(LSB_JOBINDEX="3")
    process = element.start(puppet("await=SIGUSR2", "save=1", "await=SIGTERM"), "--requeue", "--grace", "1h")
    warn(process, signal.SIGUSR2)
    end_as_lsf_does(lsf, process, 0)

    assert said(process, "got") == ["SIGUSR2", "SIGTERM"]
    assert requeues(lsf) == ["77[3] step-1.safetensors"]


def test_a_trainer_that_ignores_the_warning_is_stopped_after_the_grace(lsf):
    process = lsf.start(puppet("await=SIGTERM", "save=1", "exit=143"), "--requeue", "--grace", "2")
    warn(process)
    end_as_lsf_does(lsf, process, 143)
    assert requeues(lsf) == ["77 step-1.safetensors"]


def test_a_job_that_is_cancelled_after_the_warning_stays_cancelled(lsf):
    process = lsf.start(puppet("await=SIGINT", "await=SIGTERM", "save=1", "exit=143"), "--requeue")
    warn(process)
    os.killpg(process.pid, signal.SIGINT)
    hear(process, "got", 2)
    os.killpg(process.pid, signal.SIGTERM)
    process.wait(143)

    assert lsf.stored_step() == 1
    assert requeues(lsf) == []


def test_a_save_that_is_not_safe_is_not_requeued(lsf):
    process = lsf.start(puppet("await=SIGUSR1", "save=1"), "--requeue", "--bwlimit", "10", "--drain-timeout", "1")
    warn(process)
    assert process.wait(5).events("NOT requeued")
    assert requeues(lsf) == []


@pytest.mark.slow
def test_a_job_that_never_saves_does_not_go_round_for_ever(lsf):
    for times in (1, 2):
        process = lsf.start(puppet("await=SIGUSR1"), "--requeue")
        warn(process)
        end_as_lsf_does(lsf, process, 0, times)
    process = lsf.start(puppet("await=SIGUSR1"), "--requeue")
    warn(process)
    assert "go round for ever" in process.wait(1).stderr


def test_a_requeue_that_is_refused_fails_the_job(job):
    slurm = job.with_program("scontrol", 'echo "will not $*" >&2; exit 1')
    slurm = slurm.with_env(SLURM_JOB_ID="40", SLURM_ARRAY_JOB_ID="40", SLURM_ARRAY_TASK_ID="0")
    process = slurm.start(puppet("await=SIGUSR1", "save=1"), "--requeue")
    warn(process)
    assert "will not requeue 40_0" in process.wait(1).stderr


def test_requeue_is_refused_at_the_start_where_it_could_not_work(job):
    assert "inside a SLURM or LSF job" in job.start(puppet(), "--requeue").wait(2).stderr
    assert "needs brequeue" in job.with_env(LSB_JOBID="1", PATH="/none").start(puppet(), "--requeue").wait(2).stderr
