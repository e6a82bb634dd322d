"""Declared layouts as people type them, and the flags that go with restore points."""

import json

import pytest

from ckptsync.errors import UsageError
from ckptsync.settings.loading import load_settings
from tests.support.files import safetensors, torch_zip


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[[layout]]\nmarker = "DONE"', "needs `checkpoints`"),
        ('[[layout]]\ncheckpoint = "c/*"', "did you mean checkpoints"),
        ('[[layout]]\ncheckpoints = "c/*"\nkeep-last = 2', "before the first [[layout]]"),
        ('[[layout]]\ncheckpoints = "../c/*"', "stays inside the run directory"),
        ('[[layout]]\ncheckpoints = "c/{epoch}"', "no other braces"),
        ('[[layout]]\ncheckpoints = "c/*"\nstep = 3', "FILE:KEY"),
        ('layout = "deepspeed"', "keys and values"),
    ],
)
def test_a_layout_that_cannot_be_meant_is_refused_with_the_way_on(tmp_path, text, cause):
    (config := tmp_path / "ckptsync.toml").write_text(text)
    with pytest.raises(UsageError) as refusal:
        load_settings({"config": config})
    assert cause in str(refusal.value)


def write(run, files):
    for path, data in files.items():
        (run / path).parent.mkdir(parents=True, exist_ok=True)
        (run / path).write_bytes(data)


def test_a_declared_marker_and_step_decide_what_is_finished(cli, tmp_path):
    run, config = tmp_path / "run", tmp_path / "ckptsync.toml"
    config.write_text('[layout]\ncheckpoints = "./keep/*/"\nmarker = "ok"\nstep = "info.json:at.step"\n')
    write(
        run, {"keep/a/blob": b"1", "keep/a/info.json": b'{"at": {"step": 70}}', "keep/a/ok": b"", "keep/b/blob": b"2"}
    )
    plan = json.loads(cli.run("plan", run, "--config", config, "--json").stdout)
    found = {save["path"]: (save["state"], save["step"]) for save in plan["checkpoints"]}
    assert found == {"keep/a": ("finished", 70), "keep/b": ("unfinished", None)}
    assert plan["latest"] == "keep/a"


def test_resume_all_brings_the_older_checkpoints_too(cli, tmp_path):
    write(tmp_path / "run", {f"step_{step}.pt": torch_zip(step) for step in (10, 20, 30)})
    cli.run("sync", tmp_path / "run", tmp_path / "dest")
    cli.run("resume", tmp_path / "new", tmp_path / "dest", "--all", "--step", "20")
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["step_10.pt", "step_20.pt"]


def test_sync_finished_stores_a_final_model_that_has_no_optimizer(cli, tmp_path):
    run, dest = tmp_path / "run", tmp_path / "dest"
    write(run, {"epoch_0/model.safetensors": safetensors(0), "epoch_0/recipe_state.pt": torch_zip(0)})
    cli.run("sync", run, dest, "--settle", "0.1")
    write(run, {"epoch_1/model.safetensors": safetensors(1)})
    assert "--finished" in cli.run("sync", run, dest, "--settle", "0.1", code=5).stderr
    cli.run("sync", run, dest, "--finished")
    cli.run("restore", dest, tmp_path / "copy")
    assert (tmp_path / "copy/epoch_1/model.safetensors").read_bytes() == safetensors(1)
