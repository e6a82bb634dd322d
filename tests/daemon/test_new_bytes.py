"""A save is new bytes, not a new mtime; and a step that goes backwards is news."""

import os
import shutil
import subprocess
import time

import pytest

from tests.daemon.runs import METRICS, MIB, flush, save_file, wipe
from tests.support.cli import tree
from tests.support.files import torch_zip
from tests.support.layouts import finish, huggingface


def touch_all(run):
    """As `touch` does, with the times a millisecond apart however busy this machine is."""
    now = time.time_ns()
    for number, path in enumerate(sorted(run.rglob("*"))):
        os.utime(path, ns=(now, now + number * 10**6))


def copy_marker_last(source, target):
    target.mkdir()
    for path in sorted(source.iterdir(), key=lambda path: path.name == "trainer_state.json"):
        shutil.copy(path, target)


def write_step(path, step, size=1024):
    path.write_bytes(data := torch_zip(step, size, step=step))
    return data


def test_touching_every_file_changes_nothing_and_sends_nothing(ckptsync, run):
    watcher = ckptsync.watch(run, "--keep-last", "2", *METRICS)
    for step in (800, 900, 1000, 1100):
        finish(huggingface(run, step))
        watcher.wait_for("committed", step=step)
    flush(run)
    before, sent = ckptsync.json("ls"), watcher.metric("uploaded_bytes_total")
    touch_all(run)
    flush(run)
    assert watcher.metric("uploaded_bytes_total") == sent
    assert not watcher.stop().events("unfinished")
    touch_all(run)
    assert not ckptsync.sync(run, "--keep-last", "2").events("committed")
    assert ckptsync.json("ls") == before
    assert [each["step"] for each in before] == [1000, 1100]


def test_a_touch_neither_spoils_nor_reorders_what_is_not_yet_stored(ckptsync, run):
    for step in (900, 1000):
        finish(huggingface(run, step))
    watcher = ckptsync.watch(run, "--bwlimit", "4k")
    watcher.wait_for("checkpoint finished", step=900)
    touch_all(run)
    flush(run)
    assert ckptsync.listed()[-1] == "checkpoint-1000"
    watcher.stop()
    finish(huggingface(run, 1100))
    touch_all(run)
    ckptsync.sync(run)
    assert ckptsync.listed() == ["checkpoint-900", "checkpoint-1000", "checkpoint-1100"]


@pytest.mark.parametrize("between", [0, 0.3], ids=["together", "one after the other"])
def test_a_flush_waits_for_the_newer_of_two_saves_that_are_settling(ckptsync, run, tmp_path, between):
    watcher = ckptsync.watch(run, "--bwlimit", "8k", "--settle", "2")
    watcher.wait_for("watching")
    for step in (900, 1000):
        finish(huggingface(tmp_path / "copy", step))
    touch_all(tmp_path / "copy")
    for name in ("checkpoint-900", "checkpoint-1000"):
        (tmp_path / "copy" / name).rename(run / name)
        time.sleep(between)
    flush(run)
    watcher.kill()
    assert ckptsync.listed() == ["checkpoint-900", "checkpoint-1000"]


@pytest.mark.parametrize("how", [os.rename, copy_marker_last], ids=["mv", "cp"])
def test_an_old_checkpoint_under_a_new_name_does_not_become_the_latest(ckptsync, run, how):
    watcher = ckptsync.watch(run)
    for step in (100, 200):
        finish(huggingface(run, step))
        watcher.wait_for("committed", step=step)
        flush(run)
    how(run / "checkpoint-100", run / "checkpoint-100-keep")
    assert not watcher.wait_for("committed", checkpoint="checkpoint-100-keep")["latest"]
    watcher.stop()
    assert ckptsync.json("latest")["path"] == "checkpoint-200"


def test_a_touch_is_told_from_a_save_that_differs_only_far_from_its_ends(ckptsync, run):
    watcher = ckptsync.watch(run)
    data = bytearray(write_step(run / "last.pt", 1, 41 * MIB))
    watcher.wait_for("committed")
    touch_all(run)
    flush(run)
    assert len(watcher.events("committed")) == 1
    data[12 * MIB] ^= 1
    (run / "last.pt").write_bytes(data)
    flush(run)
    assert ckptsync.restored() == {"last.pt": data}


@pytest.mark.parametrize("command", ["sync", "run"])
def test_in_a_copy_steps_decide(ckptsync, run, tmp_path, command):
    for step in (700, 800, 900, 1000):
        finish(huggingface(tmp_path / "original", step))
    for name in sorted(os.listdir(tmp_path / "original")):
        subprocess.run(["cp", "-r", tmp_path / "original" / name, run], check=True)
    trainer = ["--", "sh", "-c", "echo $CKPTSYNC_RESUME_STEP"] if command == "run" else []
    done = ckptsync.run(command, run, ckptsync.dest, "--keep-last", "1", *trainer)
    assert done.stdout == ("1000\n" if trainer else "")
    assert not done.events("went backwards")
    pruning = ckptsync.json("prune", "--keep-last", "1", "--dry-run")
    reasons = {each["step"]: each["reasons"] for each in pruning["kept"]}
    assert reasons.keys() == {900, 1000}
    assert "it is the latest" in reasons[1000] and "in doubt" in reasons[900][0]


def test_new_bytes_with_the_old_size_and_time_are_a_save(ckptsync, run):
    def rewrite(step):
        data = write_step(run / "last.ckpt", step)
        os.utime(run / "last.ckpt", ns=(old.st_atime_ns, old.st_mtime_ns))
        assert len(data) == old.st_size
        return {"last.ckpt": data}

    write_step(run / "last.ckpt", 1)
    old = (run / "last.ckpt").stat()
    ckptsync.sync(run)
    rewrite(2)
    ckptsync.sync(run).wait_for("committed", step=2)
    watcher = ckptsync.watch(run)
    for step in (3, 4):
        last = rewrite(step)
        watcher.wait_for("committed", step=step)
    (run / "last.ckpt").chmod(0o600)
    flush(run)
    assert [event["step"] for event in watcher.stop().events("committed")] == [3, 4]
    assert ckptsync.restored() == last


def test_a_trainer_that_ignores_its_checkpoint_is_reported_and_buries_nothing(ckptsync, run):
    furthest = write_step(run / "ckpt.pt", 9000)
    ckptsync.sync(run)
    for steps in ((10, 20, 30), (11, 21, 31)):
        wipe(run)
        watcher = ckptsync.watch(run, "--resume", *METRICS)
        for step in steps:
            write_step(run / "ckpt.pt", step)
            watcher.wait_for("committed", step=step)
        warning = watcher.wait_for("went backwards", step=steps[0], highest_step=9000)["event"]
        assert watcher.metric("steps_behind") == 9000 - steps[-1]
        watcher.stop()
    assert "went backwards" in ckptsync.run("status", ckptsync.dest).stdout

    ckptsync.resume(run, "--checkpoint", warning.split("--checkpoint ")[1].partition("`")[0])
    assert tree(run) == {"ckpt.pt": furthest}
    assert ckptsync.json("status")["step_went_back"] is None


def test_a_run_directory_made_anew_under_a_watcher_buries_nothing_but_can_be_told_to(ckptsync, run):
    watcher = ckptsync.watch(run, "--keep-last", "2")
    for step in (9000, 10000, 100, 200):
        if step == 100:
            shutil.rmtree(run)
        save_file(run, f"step_{step}.pt")
        watcher.wait_for("committed", step=step)
    flush(run)
    assert watcher.events("went backwards", step=100, highest_step=10000)
    assert ckptsync.listed() == ["step_9000.pt", "step_10000.pt", "step_100.pt", "step_200.pt"]

    assert "latest" in ckptsync.run("prune", ckptsync.dest, "--step", "200", code=2).stderr
    ckptsync.run("prune", ckptsync.dest, "--step", "10000")
    assert ckptsync.listed() == ["step_9000.pt", "step_100.pt", "step_200.pt"]


def test_folds_are_not_one_series(ckptsync, run):
    saves = {name: data for fold in range(3) for name, data in save_file(run, f"best_model_fold{fold}.pt").items()}
    ckptsync.sync(run, "--keep-last", "1")
    wipe(run)
    ckptsync.resume(run)
    assert tree(run) == saves


def test_what_a_checkpoint_links_to_is_kept_and_comes_back(ckptsync, run):
    def save(step, backbone=None):
        save_file(run, f"step-{step}/head.pt")
        if backbone:
            (run / f"step-{step}/backbone.pt").symlink_to(f"../step-{backbone}/backbone.pt")
        else:
            save_file(run, f"step-{step}/backbone.pt")
        (run / f"step-{step}/DONE").touch()
        flush(run)

    watcher = ckptsync.watch(run, "--keep-last", "1", "--marker", "DONE")
    save(1)
    save(2)
    watcher.wait_for("pruned", step=1)
    save(3, backbone=1)
    save(4, backbone=3)
    watcher.stop()
    assert ckptsync.listed() == ["step-1", "step-3", "step-4"]
    backbone = (run / "step-1/backbone.pt").read_bytes()
    wipe(run)
    ckptsync.resume(run, "--marker", "DONE")
    assert (run / "step-4/backbone.pt").read_bytes() == backbone

    ckptsync.run("prune", ckptsync.dest, "--step", "1")
    assert "links to" in ckptsync.run("verify", ckptsync.dest, "--all", code=6).stdout
