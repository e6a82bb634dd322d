"""The ways in which people combine watch, sync, resume and restore on one node."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from ckptsync.stores.base import Body, Expect
from tests.daemon.runs import flush, mirrored, save_file, save_shards, slow, wipe
from tests.support.cli import tree


def committed(process) -> list[str]:
    return [event["checkpoint"] for event in process.events("committed")]


def written(ckptsync) -> dict[str, tuple[int, int]]:
    """An object that is sent again gets a new inode and a new ctime."""
    found = {key: Path(ckptsync.dest, key).stat() for key in mirrored(ckptsync)}
    return {key: (stat.st_ino, stat.st_ctime_ns) for key, stat in found.items()}


@pytest.mark.quick
def test_of_old_checkpoints_the_newest_commits_first_and_the_rest_follow(ckptsync, run):
    saves = [save_shards(run, f"step-{step}") for step in (8, 9, 10, 11)]
    watcher = ckptsync.watch(run)
    watcher.wait_for("committed", checkpoint="step-8")
    watcher.stop()
    assert committed(watcher)[0] == "step-11"
    assert sorted(committed(watcher)) == ["step-10", "step-11", "step-8", "step-9"]
    assert ckptsync.restored() == saves[-1]
    assert mirrored(ckptsync) == tree(run)


def test_after_ctrl_c_the_same_epoch_carries_on_and_sends_nothing_twice(ckptsync, run):
    save_shards(run, "step-1")
    (run / "train.log").write_text("begun\n")
    first = ckptsync.watch(run)
    first.signal(signal.SIGINT)
    first.wait()
    before = written(ckptsync)
    assert before.keys() == tree(run).keys()

    save_shards(run, "step-2")
    second = ckptsync.watch(run).stop()
    from_cron = ckptsync.sync(run)
    assert [each.events("watching")[0]["writer_epoch"] for each in (first, second, from_cron)] == [1, 1, 1]
    assert (committed(second), committed(from_cron)) == (["step-2"], [])
    assert before.items() < written(ckptsync).items()


def test_a_second_writer_of_a_watched_directory_exits_4_and_points_to_flush(ckptsync, run):
    watcher = ckptsync.watch(run)
    for command in ("watch", "sync"):
        assert "ckptsync flush" in ckptsync.run(command, run, ckptsync.dest, code=4).stderr
    save_file(run, "step_1.pt")
    watcher.wait_for("committed")


def test_a_first_start_may_be_restarted_before_the_first_save(ckptsync, run):
    run.rmdir()
    assert ckptsync.resume(run).stdout == ""
    assert tree(run) == {}
    ckptsync.watch(run).kill()
    ckptsync.watch(run).stop()
    watcher = ckptsync.watch(run)
    saved = save_file(run, "step_1.pt")
    watcher.stop()
    assert ckptsync.restored() == saved


def test_a_replacement_finds_the_newest_checkpoint_and_the_old_pod_exits_4_when_it_wakes(ckptsync, run, tmp_path):
    save_shards(run, "step-1")
    newest = save_shards(run, "step-2")
    old = ckptsync.watch(run)
    flush(run)
    old.signal(signal.SIGSTOP)

    elsewhere = tmp_path / "other/run"
    assert ckptsync.resume(elsewhere).stdout == f"{elsewhere}/step-2\n"
    assert tree(elsewhere) == newest
    new = ckptsync.watch(elsewhere)
    theirs = save_shards(elsewhere, "step-3", "new")
    new.stop()

    save_shards(run, "step-3", "old")
    save_shards(run, "step-4", "old")
    old.signal(signal.SIGCONT)
    assert "another writer has taken" in old.wait(4).stderr
    ckptsync.run("watch", run, ckptsync.dest, code=4)
    assert ckptsync.restored() == theirs


@pytest.mark.parametrize("lost", [pytest.param("disk", marks=pytest.mark.quick), slow("run directory")])
def test_plain_watch_after_a_wipe_exits_4_and_names_resume(ckptsync, run, lost):
    saved = save_file(run, "step_5.pt")
    ckptsync.sync(run)
    wipe(run) if lost == "disk" else shutil.rmtree(run)
    assert "--resume" in ckptsync.run("watch", run, ckptsync.dest, code=4).stderr
    assert not run.exists()
    ckptsync.watch(run, "--resume").stop()
    assert tree(run) == saved


@pytest.mark.slow
def test_a_trainer_that_began_again_from_0_buries_the_run_only_by_take_over(ckptsync, run):
    save_file(run, "step_500.pt")
    ckptsync.sync(run)
    wipe(run)
    anew = save_file(run, "step_1.pt")
    assert "--take-over 1" in ckptsync.sync(run, code=4).stderr
    assert "does not name the current epoch" in ckptsync.sync(run, "--take-over", 7, code=4).stderr
    ckptsync.sync(run, "--take-over", 1)
    assert ckptsync.restored() == anew


def test_a_take_over_stores_an_older_save_that_has_the_name_of_a_pruned_one(ckptsync, run):
    for step in (1, 2):
        save_file(run, f"step_{step}.pt")
        ckptsync.sync(run, "--keep-last", 1)
    assert set(mirrored(ckptsync)) == {"step_2.pt"}
    wipe(run)
    other = save_file(run, "step_1.pt", "of another run")
    os.utime(run / "step_1.pt", (1_600_000_000, 1_600_000_000))
    ckptsync.sync(run, "--take-over", 1)
    assert ckptsync.restored() == other


def test_resume_on_a_local_run_with_a_new_destination_keeps_its_checkpoints(ckptsync, run):
    save_shards(run, "step-1")
    newest = save_shards(run, "step-2")
    before = tree(run)
    assert ckptsync.resume(run).stdout == f"{run}/step-2\n"
    assert tree(run) == before
    ckptsync.sync(run)
    assert ckptsync.restored() == newest


def test_restore_and_then_watch_to_a_new_destination_is_a_fork(ckptsync, run, tmp_path):
    base = save_shards(run, "step-1")
    ckptsync.sync(run)
    original = tree(Path(ckptsync.dest))

    fork = ckptsync.restore()
    watcher = ckptsync.start("watch", fork, tmp_path / "forked")
    watcher.wait_for("watching")
    added = save_shards(fork, "step-2")
    watcher.stop()
    ckptsync.run("restore", tmp_path / "forked", tmp_path / "back", "--all")
    assert tree(tmp_path / "back") == base | added
    assert tree(Path(ckptsync.dest)) == original


def test_a_copy_of_the_run_that_lost_its_mtimes_is_accepted_and_not_sent_again(ckptsync, run, tmp_path):
    save_shards(run, "step-1")
    save_shards(run, "step-2")
    ckptsync.sync(run)
    copy = shutil.copytree(run, tmp_path / "copy", copy_function=shutil.copyfile)
    save_shards(copy, "step-3")
    assert committed(ckptsync.sync(copy)) == ["step-3"]


def test_a_requeue_on_a_kept_disk_keeps_the_longer_log_and_the_newer_last_pt(ckptsync, run):
    save_file(run, "last.pt", 1)
    (run / "train.log").write_text("one\n")
    watcher = ckptsync.watch(run)
    flush(run)
    watcher.kill()
    save_file(run, "last.pt", 2)
    (run / "train.log").write_text("one\ntwo\n")
    kept = tree(run)

    assert ckptsync.resume(run).stdout == f"{run}/last.pt\n"
    assert tree(run) == kept
    ckptsync.sync(run)
    assert ckptsync.restored() == kept


def test_a_rollback_outlasts_a_preemption_and_keeps_the_later_saves_in_the_history(ckptsync, run):
    saves = {step: save_file(run, f"step_{step}.pt") for step in (100, 200, 300, 400, 500)}
    ckptsync.sync(run)
    assert ckptsync.resume(run, "--step", 200).stdout == f"{run}/step_200.pt\n"
    assert tree(run) == saves[100] | saves[200]

    wipe(run)
    watcher = ckptsync.watch(run, "--resume")
    assert tree(run) == saves[200]
    again = save_file(run, "step_300.pt", "again")
    watcher.stop()
    assert ckptsync.restored() == again
    assert sorted(entry["step"] for entry in ckptsync.json("ls")) == [100, 200, 300, 300, 400, 500]
    assert ckptsync.restored("--step", 500) == saves[500]


def test_in_a_sweep_each_trials_newest_commits_first_and_comes_back(ckptsync, run):
    trials = ("lr-high", "lr-low", "warmup")
    saves = {(trial, step): save_shards(run, f"{trial}/step-{step}") for trial in trials for step in (1, 2, 3)}
    order = committed(ckptsync.sync(run))
    assert (sorted(order[:3]), len(order)) == ([f"{trial}/step-3" for trial in trials], 9)
    wipe(run)
    ckptsync.resume(run)
    assert tree(run) == {path: data for trial in trials for path, data in saves[trial, 3].items()}


@pytest.mark.quick
def test_logs_alone_are_mirrored_and_restore_exits_3_unless_missing_ok(ckptsync, run):
    (run / "tb").mkdir()
    (run / "tb/events.out.tfevents.1700000000.host.1.0").write_bytes(b"\x18\0\0\0")
    (run / "train.log").write_text("step 1\n")
    ckptsync.sync(run)
    assert mirrored(ckptsync) == tree(run)
    assert ckptsync.restored(code=3) == tree(run)
    assert ckptsync.restored("--missing-ok") == tree(run)


def test_with_no_destination_the_first_line_says_where_it_is_and_resume_finds_it(cli, run):
    saved = save_file(run, "step_1.pt")
    first = cli.run("sync", run).events()[0]["event"]
    assert "on this machine only" in first and "/ckptsync/run-" in first
    wipe(run)
    cli.run("resume", run)
    assert tree(run) == saved


def test_a_newer_format_is_refused_by_every_command_and_left_as_it_is(ckptsync, run, local_bucket):
    save_file(run, "step_1.pt")
    ckptsync.sync(run)
    store = local_bucket.open()
    newer = json.dumps({"format": 99, "laid out": "otherwise"}).encode()
    store.put(".ckptsync/latest", Body.of(newer, store.checksum_kind), Expect.ANYTHING, {})
    save_file(run, "step_2.pt")
    before = tree(run), mirrored(ckptsync)
    for command in (("watch", run, ckptsync.dest), ("resume", run, ckptsync.dest), ("restore", ckptsync.dest, run)):
        assert "upgrade ckptsync" in ckptsync.run(*command, code=1).stderr
    assert (tree(run), mirrored(ckptsync)) == before
    assert Path(ckptsync.dest, ".ckptsync/latest").read_bytes() == newer
