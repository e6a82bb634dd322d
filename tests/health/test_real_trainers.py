"""Real trainers that are driven to NaN recover with one flag, and those that are not raise no alarm."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.nodes.conftest import Nodes
from tests.trainers.catalogue import TRAINERS
from tests.trainers.harness import Outcome, train, training

pytestmark = [pytest.mark.timeout(900), pytest.mark.xdist_group("trainers")]
slow = pytest.mark.slow
TWO_NODES = replace(TRAINERS["dcp-two-ranks"], command="../../nodes/two_nodes.py")


def variant(trainer, option):
    return replace(trainer, command=f"{Path(__file__).parent / 'variant.py'} {trainer.command} {option}")


def train_with_step_6_safe(ckptsync, trainer, run_dir):
    """These trainers are so quick that they may delete a save before any watcher has seen it."""
    never_frozen = replace(trainer, freeze=replace(trainer.freeze, rank=-1))
    with training(never_frozen, run_dir, held=True) as running:
        running.wait_until_held()
        ckptsync.run("flush", run_dir)
        (running._signals / "go").touch()
        running.outcome()


def health_by_step(ckptsync):
    return {(each["step"], each["health"]) for each in ckptsync.json("ls") if not each["abandoned"]}


@pytest.fixture
def ckptsync(cli, local_bucket):
    return cli.on(local_bucket)


@pytest.fixture
def run_dir(tmp_path):
    (tmp_path / "disk/run").mkdir(parents=True)
    return tmp_path / "disk/run"


@pytest.mark.parametrize(
    ("name", "disk"),
    [
        ("hf", "wiped"),
        pytest.param("hf", "kept", marks=slow),
        *(
            pytest.param(name, disk, marks=slow)
            for name in ("lightning-link", "lightning-copy", "torch-in-place")
            for disk in ("wiped", "kept")
        ),
    ],
)
def test_a_diverged_run_recovers_under_keep_last_1(name, disk, ckptsync, run_dir, tmp_path):
    trainer = TRAINERS[name]
    watcher = ckptsync.watch(run_dir, "--keep-last", "1")
    train_with_step_6_safe(ckptsync, variant(trainer, "diverge"), run_dir)
    watcher.stop(code=None)
    assert "NaN among" in watcher.events("unhealthy", step=12)[0]["cause"]
    assert health_by_step(ckptsync) - {(9, "unhealthy")} == {(6, "healthy"), (12, "unhealthy")}
    if disk == "wiped":
        shutil.rmtree(run_dir.parent)

    ckptsync.resume(run_dir, "--healthy")
    watcher = ckptsync.watch(run_dir, "--keep-last", "1")
    assert train(trainer, run_dir) == Outcome(6, train(trainer, tmp_path / "uninterrupted").weights)
    watcher.stop(code=None)
    assert health_by_step(ckptsync) == {(6, "healthy"), (12, "healthy")}


def test_two_nodes_of_which_one_has_a_bad_shard(ckptsync, tmp_path):
    nodes = Nodes(ckptsync, tmp_path / "disks")
    watchers = nodes.watch("--keep-last", "1")
    train(variant(TWO_NODES, "bad-rank"), nodes.disks)
    for watcher in watchers:
        watcher.popen.terminate()
    for watcher in watchers:
        watcher.wait()
    assert "in __1_0.distcp on node 1 has" in watchers[0].events("unhealthy", step=12)[0]["cause"]
    assert health_by_step(ckptsync) == {(9, "healthy"), (12, "unhealthy")}
    tensors = ckptsync.json("inspect", "--compare", "9")["tensors"]
    assert {each["file"] for each in tensors if each["blew_up"]} == {"__1_0.distcp"}
    assert {each["file"] for each in tensors if not each["non_finite"]} >= {"__0_0.distcp"}
    nodes.wipe()

    nodes.run("resume", "--healthy")
    assert train(TWO_NODES, nodes.disks) == Outcome(9, train(TWO_NODES, tmp_path / "uninterrupted").weights)


@slow
@pytest.mark.parametrize("name", TRAINERS)
def test_no_trainer_raises_an_alarm(name, ckptsync, run_dir):
    watcher = ckptsync.watch(run_dir)
    with training(TRAINERS[name], run_dir, held=True) as running:
        running.wait_until_held()
        watcher.wait_for("committed", step=TRAINERS[name].calls_step_6)
    watcher.stop(code=None)
    # Orbax compresses its arrays.
    assert {health for _, health in health_by_step(ckptsync)} == {"unchecked" if name == "orbax" else "healthy"}


@slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", ["hf", "lightning-link"])
def test_nor_does_mixed_precision(name, precision, ckptsync, run_dir):
    watcher = ckptsync.watch(run_dir)
    train_with_step_6_safe(ckptsync, variant(TRAINERS[name], precision), run_dir)
    watcher.stop()
    assert health_by_step(ckptsync) - {(9, "healthy")} == {(step, "healthy") for step in (3, 6, 12)}
    if (name, precision) == ("hf", "fp16"):
        history = json.loads((run_dir / "checkpoint-12/trainer_state.json").read_text())["log_history"]
        assert not math.isfinite(history[2]["grad_norm"]), "the scaler was meant to overflow at the first save"
        assert math.isfinite(history[-1]["grad_norm"])
