"""What was committed is checked again before anything is called safe, and mended from the disk."""

import json
import os
import shutil
from pathlib import Path

import pytest

from ckptsync import Damaged, Destination
from tests.daemon.runs import METRICS, flush, mirrored, save_file, save_shards, wipe
from tests.support.cli import tree
from tests.support.layouts import deepspeed, finish, huggingface
from tests.support.servers import wait_until

POINTER = ".ckptsync/latest"


def delete(ckptsync, pattern):
    found = list(Path(ckptsync.dest).glob(pattern))
    assert found
    for path in found:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def test_a_watcher_sends_again_whatever_is_deleted(ckptsync, run):
    watcher = ckptsync.watch(run)
    saved = save_shards(run, "step-1")
    flush(run)
    data = ".ckptsync/data/*/0/step-1/.metadata"
    for pattern in ("step-1/__1_0.distcp", "step-1/.metadata", data, ".ckptsync/manifests/*", POINTER, "*"):
        delete(ckptsync, pattern)
        flush(run)
        assert mirrored(ckptsync) == saved, pattern
        assert ckptsync.restored() == saved, pattern
    (run / "config.yaml").write_text("a: 1")
    flush(run)
    delete(ckptsync, "*")
    flush(run)
    assert ckptsync.restored() == tree(run)
    assert watcher.stop().events("has been sent again", path="step-1/__1_0.distcp")


@pytest.mark.parametrize("pattern", ["step_2.pt", ".ckptsync/manifests/*", POINTER])
def test_so_does_sync(ckptsync, run, pattern):
    save_file(run, "step_1.pt")
    saved = save_file(run, "step_2.pt")
    ckptsync.sync(run)
    delete(ckptsync, pattern)
    ckptsync.sync(run)
    assert ckptsync.restored() == saved


def test_a_lost_object_that_is_not_on_the_disk_either_is_not_safe(ckptsync, run):
    watcher = ckptsync.watch(run, *METRICS)
    save_shards(run, "step-1")
    flush(run)
    shutil.rmtree(run / "step-1")
    delete(ckptsync, "step-1/__1_0.distcp")
    assert "__1_0.distcp was deleted" in ckptsync.run("flush", run, code=5).stderr
    assert watcher.metric("lag_seconds") > 0
    save_shards(run, "step-2")
    watcher.stop()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")], ids=["deleted", "torn"])
def test_a_run_without_its_pointer_is_not_an_empty_one(ckptsync, run, damage):
    for step in (900, 1000):
        finish(deepspeed(run, step))
    ckptsync.sync(run)
    saved, listed = ckptsync.restored(), ckptsync.json("ls")
    wipe(run)
    damage(Path(ckptsync.dest, POINTER))
    assert "ckptsync repair" in ckptsync.resume(run, code=6).stderr
    with Destination(ckptsync.dest) as stored, pytest.raises(Damaged):
        stored.latest(missing_ok=True)

    ckptsync.run("repair", ckptsync.dest)
    assert [each["id"] for each in ckptsync.json("ls")] == [each["id"] for each in listed]
    ckptsync.resume(run)
    assert tree(run) == saved and "latest" in saved


def test_thousands_of_metrics_leave_the_pointer_small(ckptsync, run):
    for step in range(1, 4):
        finish(huggingface(run, step))
        state = run / f"checkpoint-{step}/trainer_state.json"
        logged = {f"eval_precision_of_class_{number}": 0.5 for number in range(21_000)} | {"eval_loss": step}
        state.write_text(json.dumps({"global_step": step, "log_history": [logged | {"step": step}]}))
    ckptsync.sync(run, "--keep-best", "eval_precision_of_class_20999:max:3")
    assert os.path.getsize(f"{ckptsync.dest}/{POINTER}") < 100_000
    assert {"eval_loss", "eval_precision_of_class_20999"} <= ckptsync.json("latest")["metrics"].keys()


def test_fields_of_a_later_release_outlive_a_rewrite_of_the_pointer(ckptsync, run):
    save_file(run, "step_1.pt")
    ckptsync.sync(run)
    path = Path(ckptsync.dest, POINTER)
    pointer = json.loads(path.read_text()) | {"later_list": {"a": [1]}}
    pointer["history"][0]["later_word"] = pointer["checkpoint"]["later_word"] = "good"
    path.unlink()
    path.write_text(json.dumps(pointer))
    ckptsync.run("ack", ckptsync.dest, "--step", "1", "--consumer", "eval")
    after = json.loads(path.read_text())
    assert (after["later_list"], after["history"][0]["later_word"]) == ({"a": [1]}, "good")
    assert after["checkpoint"]["acks"] == {"eval": "done"}


def test_a_save_that_stays_unfinished_shows_in_the_lag_and_a_silent_writers_lag_is_unknown(ckptsync, run):
    watcher = ckptsync.watch(run, "--poll", "0.2", *METRICS)
    save_shards(run, "step-1")
    flush(run)
    save_file(run, "step-2/__0_0.distcp")
    watcher.wait_until(lambda: watcher.metric("lag_seconds") > 1, "the lag")
    save_shards(run, "step-3")
    flush(run)
    assert watcher.metric("lag_seconds") == 0
    watcher.kill()
    wait_until(lambda: not ckptsync.json("status")["lag_is_known"], "the silence")
    assert ckptsync.json("status")["writer"]["lag_seconds"] > 2
    assert "unknown" in ckptsync.run("status", ckptsync.dest).stdout
