"""Each real trainer, unchanged, finds its own checkpoint after `resume` and ends as if it had never been stopped."""

import contextlib
import functools
import shutil
import sys
from pathlib import Path

import pytest

from tests.trainers.catalogue import TRAINERS
from tests.trainers.harness import Outcome, train, training

pytestmark = pytest.mark.timeout(900)

# Starting a trainer costs seconds, so CI tries one disk for most, and leaves the rest to `--all`.
IN_CI = {
    "wiped": "torch-rename dcp-two-ranks hf-best-sharded orbax",
    "kept": "torch-in-place dcp-async torchsnapshot hf-two-ranks accelerate lightning-copy",
}


def on_both_disks(in_ci):
    return [
        pytest.param(name, disk, marks=() if name in names.split() else pytest.mark.slow)
        for name in TRAINERS
        for disk, names in in_ci.items()
    ]


KILLS = on_both_disks(IN_CI)
ROLLBACKS = on_both_disks({"wiped": "lightning-all", "kept": "hf"})


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    @functools.cache
    def weights(name):
        outcome = train(TRAINERS[name], tmp_path_factory.mktemp(name) / "run")
        assert outcome.resumed_from == 0
        return outcome.weights

    return lambda name: weights(TRAINERS[name].ends_like or name)


@pytest.fixture
def ckptsync(cli, s3_bucket):
    return cli.on(s3_bucket)


@pytest.fixture
def run_dir(tmp_path):
    (tmp_path / "disk/run").mkdir(parents=True)
    return tmp_path / "disk/run"


@contextlib.contextmanager
def held_with_step_6_safe(ckptsync, trainer, run_dir):
    watcher = ckptsync.watch(run_dir)
    with training(trainer, run_dir, held=True) as running:
        running.wait_until_held()
        watcher.wait_for("committed", step=trainer.calls_step_6)
        ckptsync.run("flush", run_dir)
        yield watcher, running


def wipe(run_dir):
    """With ckptsync's state, which is beside it."""
    shutil.rmtree(run_dir.parent)
    run_dir.parent.mkdir()


@pytest.mark.parametrize(("name", "disk"), KILLS)
def test_a_kill_in_the_middle_of_a_save(name, disk, ckptsync, run_dir, uninterrupted):
    trainer = TRAINERS[name]
    with held_with_step_6_safe(ckptsync, trainer, run_dir) as (watcher, running):
        running.release_until_frozen(trainer.freeze)
        running.kill()
    # The watcher outlives the settle time, so that it has had every chance to take the torn save for a whole one.
    ckptsync.run("flush", run_dir)
    watcher.kill()
    if disk == "wiped":
        wipe(run_dir)

    point = Path(ckptsync.resume(run_dir).stdout.strip())
    assert point in run_dir.glob(trainer.resume_point)
    assert train(trainer, run_dir) == Outcome(resumed_from=6, weights=uninterrupted(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINERS)
def test_a_stop_between_saves_and_a_wiped_disk(name, ckptsync, run_dir, uninterrupted):
    trainer = TRAINERS[name]
    with held_with_step_6_safe(ckptsync, trainer, run_dir) as (watcher, running):
        running.kill()
    watcher.stop()
    wipe(run_dir)

    ckptsync.resume(run_dir)
    watcher = ckptsync.watch(run_dir)
    assert train(trainer, run_dir) == Outcome(resumed_from=6, weights=uninterrupted(name))
    if name == "keras-backup":  # It overwrites a backup, or deletes the last, perhaps before that is pinned.
        watcher.stop(code=None)
        reasons = {event["reason"] for event in watcher.events("skipped a checkpoint")}
        assert watcher.popen.returncode in ((0, 5) if reasons else (0,))
        assert reasons <= {"deleted", "overwritten", "never_finished"}
    else:
        watcher.stop()
        assert ckptsync.json("latest")["step"] == trainer.calls_step_12


@pytest.mark.parametrize(("name", "disk"), ROLLBACKS)
def test_a_rollback(name, disk, ckptsync, run_dir, uninterrupted):
    trainer = TRAINERS[name]
    with held_with_step_6_safe(ckptsync, trainer, run_dir) as (watcher, running):
        running.release()
        running.outcome()
    watcher.stop(code=None if name == "keras-backup" else 0)
    if disk == "wiped":
        wipe(run_dir)

    ckptsync.resume(run_dir, "--step", trainer.calls_step_6)
    assert train(trainer, run_dir) == Outcome(resumed_from=6, weights=uninterrupted(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, trainer in TRAINERS.items() if not trainer.isolated])
def test_a_rehearsal_passes(name, run_dir):
    line = ["env", "TRAINER_PACE=0.5", "TRAINER_STEPS=300", sys.executable, "-m", "ckptsync", "rehearse", run_dir]
    with training(TRAINERS[name], run_dir, under=[*line, "--settle", "0.7", "--"]) as running:
        assert running.exit_code() == 0 and "\nPASSED: " in running.output, running.output


def test_the_readmes_run_line_takes_the_hugging_face_trainer_through_a_kill_and_a_wipe(
    ckptsync, run_dir, uninterrupted
):
    trainer, variables = TRAINERS["hf"], [f"{name}={value}" for name, value in ckptsync.env.items()]
    line = [
        "env",
        *variables,
        sys.executable,
        "-m",
        "ckptsync",
        "run",
        run_dir,
        ckptsync.dest,
        "--keep-last",
        "2",
        "--",
    ]
    with training(trainer, run_dir, held=True, under=line) as running:
        running.wait_until_held()
        ckptsync.run("flush", run_dir)
        running.release_until_frozen(trainer.freeze)
    wipe(run_dir)
    assert train(trainer, run_dir, under=line) == Outcome(resumed_from=6, weights=uninterrupted("hf"))
    # The one that the run last resumed from stays too.
    assert ckptsync.listed() == ["checkpoint-6", "checkpoint-9", "checkpoint-12"]
    ckptsync.run("verify", ckptsync.dest, "--all")
