"""A save of two checkpoints, in which the one that has the score stays finite and the other does not."""

import json
import time

import pytest

from ckptsync import Destination
from tests.health.scanning import NAN, floats, safetensors

pytestmark = pytest.mark.quick


@pytest.fixture
def ckptsync(cli, local_bucket, tmp_path):
    runner = cli.on(local_bucket)
    for step in (10, 20, 30, 40):
        time.sleep(0.3)  # Saves are told apart by the pause between them.
        for part in ("actor", "critic"):
            (directory := tmp_path / f"run/{part}/checkpoint-{step}").mkdir(parents=True)
            weights = floats(NAN) if (part, step) == ("actor", 30) else floats()
            (directory / "model.safetensors").write_bytes(safetensors({"fc.weight": weights}))
            logs = [{"step": step, "loss": abs(step - 28)}] if part == "critic" else []
            (directory / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": logs}))
        (tmp_path / "run/loop.json").write_text(json.dumps({"step": step}))
    runner.sync(tmp_path / "run", "--settle", "0.1")
    return runner


def test_no_part_of_an_unhealthy_save_is_the_best(ckptsync):
    with Destination(ckptsync.dest) as stored:
        assert stored.best("loss:min").path == "critic/checkpoint-20"
        ckptsync.run("prune", ckptsync.dest, "--keep-best", "loss:min")
        assert stored.best("loss:min").path == "critic/checkpoint-20"


def test_inspect_shows_the_part_that_has_diverged(ckptsync):
    found = ckptsync.json("inspect", "--step", "30", "--compare", "20")
    assert found["compared_with"]["path"] == "actor/checkpoint-20"
    assert [each["name"] for each in found["tensors"] if each["blew_up"]] == ["fc.weight"]

    for part in ("actor", "critic"):
        found = ckptsync.json("inspect", "--step", "40", "--compare", f"{part}/checkpoint-20")
        assert found["checkpoint"]["path"] == f"{part}/checkpoint-40"

    named = ckptsync.run("inspect", ckptsync.dest, "--checkpoint", "critic/checkpoint-30")
    assert "NaN" not in named.stdout
    assert "actor/checkpoint-30" in named.stderr
