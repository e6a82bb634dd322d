"""`ckptsync plan`, as a process."""

import json
from itertools import islice

import pytest

from tests.support import files, layouts


@pytest.fixture
def run(tmp_path):
    run = tmp_path / "run"
    layouts.finish(layouts.huggingface(run, 100))
    layouts.finish(layouts.link(run / "latest", "checkpoint-100"))
    layouts.finish(layouts.save_pretrained(run / "final"))
    layouts.finish(islice(layouts.huggingface(run, 200), 15))
    (run / "train.log").write_text("step 200\n")
    (run / "scratch.tmp").touch()
    return run


def test_it_says_what_is_taken_for_what_and_touches_nothing(cli, run):
    def everything():
        return {path: (path.lstat().st_mtime_ns, path.lstat().st_ctime_ns) for path in run.parent.rglob("*")}

    before = everything()
    text = cli.run("plan", run).stdout
    assert "checkpoint-100  (huggingface, step 100, 8 files, " in text
    assert "finished: trainer_state.json vouches for it" in text
    assert "unfinished: trainer_state.json is missing" in text
    for line in ("  latest -> checkpoint-100", "  train.log", "  scratch.tmp", "`latest` would be checkpoint-100"):
        assert line in text.splitlines()
    assert everything() == before


def test_the_json_agrees_with_a_sync(cli, local_bucket, run):
    plan = json.loads(cli.run("plan", run, "--json", "--settle", "0", "--exclude", "*.log").stdout)
    ckptsync = cli.on(local_bucket)
    ckptsync.sync(run, "--exclude", "*.log")

    finished = [save for save in plan["checkpoints"] if save["state"] == "finished"]
    fields = ("path", "step", "size", "role")
    assert [[save[f] for f in fields] for save in finished] == [[e[f] for f in fields] for e in ckptsync.json("ls")]
    assert plan["latest"] == ckptsync.json("latest")["path"]
    assert (plan["loose"], plan["excluded"]) == ([], ["scratch.tmp", "train.log"])
    assert set(ckptsync.restored()) == {"latest", *(path for save in finished for path in save["files"])}


def test_long_lists_are_abridged_and_names_cannot_forge_a_line(cli, tmp_path):
    (tmp_path / "samples").mkdir()
    for number in range(300):
        (tmp_path / f"step_{number}.pt").write_bytes(files.torch_zip(number))
        (tmp_path / f"samples/{number}.png").write_bytes(b"image")
        (tmp_path / f"{number}.tmp").touch()
    (tmp_path / "x\n`latest` would be x\x1b").touch()
    lines = cli.run("plan", tmp_path).stdout.splitlines()
    assert len(lines) < 30
    assert "  ... 297 older, finished; --json lists all" in lines
    assert "  samples/  (300 files, 1.5 KiB)" in lines
    assert [line for line in lines if line.startswith("`latest`")] == ["`latest` would be step_299.pt"]


def test_with_nothing_found_it_names_the_way_on(cli, tmp_path):
    assert "--checkpoint-glob" in cli.run("plan", tmp_path).stdout
    assert "does not exist" in cli.run("plan", tmp_path / "absent", code=2).stderr
