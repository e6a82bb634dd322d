"""Loose files that are replaced or deleted, and which of them come back."""

import os
import shutil
from pathlib import Path

from tests.daemon.runs import flush, mirrored, save_file, save_shards, wipe
from tests.support.cli import tree


def write(run: Path, files: dict[str, bytes]) -> dict[str, bytes]:
    for name, data in files.items():
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_bytes(data)
    return files


def kept(ckptsync) -> list[bytes]:
    return sorted(data for key, data in mirrored(ckptsync).items() if key.startswith("_epochs/1/"))


def test_a_log_that_begins_anew_is_kept_but_one_that_is_always_rewritten_only_once(ckptsync, run):
    watcher = ckptsync.watch(run)
    for number, text in enumerate((b"a", b"a1", b"b", b"b1", b"c")):
        write(run, {"train.log": text, "status.csv": b"%d" % number, "results.json": b"[%d]" % number})
        flush(run)
    assert watcher.stop().events("begun anew", path="train.log")
    assert kept(ckptsync) == [b"0", b"a1", b"b1"]


def test_a_wipe_under_the_watcher_is_not_the_trainer_deleting_its_files(ckptsync, run):
    saved = save_file(run, "step_9.pt")
    old = write(run, {"first.log": b"1", "notes.txt": b"2", "config.yaml": b"old"})
    watcher = ckptsync.watch(run)
    flush(run)
    (run / "first.log").unlink()  # A scan falls in the middle of the wipe.
    flush(run)
    shutil.rmtree(run)
    run.mkdir()
    flush(run)
    new = write(run, {"config.yaml": b"new"})
    watcher.stop()
    assert kept(ckptsync) == [b"old"]
    wipe(run)
    ckptsync.resume(run)
    assert tree(run) == saved | old | new


def test_new_bytes_with_the_old_size_and_mtime_are_sent_and_a_touch_sends_nothing(ckptsync, run):
    saved = save_file(run, "step_1.pt")
    write(run, {"results.json": b"[1]", "notes.txt": b"same"})
    ckptsync.sync(run)
    before, untouched = (run / "results.json").stat(), Path(ckptsync.dest, "notes.txt").stat().st_mtime_ns
    write(run, {"results.json": b"[2]"})
    os.utime(run / "results.json", ns=(before.st_atime_ns, before.st_mtime_ns))
    (run / "notes.txt").touch()
    ckptsync.sync(run)
    assert mirrored(ckptsync) == saved | {"results.json": b"[2]", "notes.txt": b"same"}
    assert Path(ckptsync.dest, "notes.txt").stat().st_mtime_ns == untouched


def test_resume_leaves_out_what_was_deleted_or_is_excluded_and_restore_brings_it(ckptsync, run):
    saved = save_file(run, "step_1.pt")
    videos = write(run, {f"videos/{number}.mp4": b"%d" % number for number in range(3)})
    write(run, {"wandb/a/debug.log": b"debug"})
    (run / "plots").mkdir()
    ckptsync.sync(run)
    whole = tree(run)
    for name in ("videos/0.mp4", "videos/1.mp4"):
        (run / name).unlink()
    ckptsync.sync(run)
    write(run, {"videos/1.mp4": b"1"})
    ckptsync.sync(run)
    wipe(run)
    ckptsync.resume(run, "--exclude", "wandb/", "--exclude", "plots/")
    del videos["videos/0.mp4"]
    assert tree(run) == saved | videos
    assert ckptsync.restored() == whole


def test_samples_in_a_directory_named_like_a_checkpoint_come_back_unless_they_would_mislead(ckptsync, run):
    earlier = write(run, {"epoch_1/sample.png": b"1"})
    saved = save_shards(run, "epoch_2")
    later = write(run, {"epoch_3/sample.png": b"3"})
    ckptsync.sync(run)
    restored = ckptsync.restore()
    assert tree(restored) == saved | earlier
    assert max(restored.iterdir(), key=os.path.getmtime).name == "epoch_2"
    other_node = write(Path(ckptsync.dest), {"_nodes/1/train.log": b"node 1"})
    assert ckptsync.restored("--all") == saved | earlier | later | other_node
