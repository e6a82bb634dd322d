"""Logs, and the other files that are no checkpoint's."""

import itertools
import threading

import pytest

from tests.daemon.runs import flush, mirrored, save_file, wipe


@pytest.mark.parametrize("head_start", [pytest.param(0, marks=pytest.mark.quick), 9 << 20], ids=["small", "in parts"])
def test_a_growing_log_is_always_an_exact_prefix_and_whole_after_the_drain(ckptsync, run, head_start):
    watcher = ckptsync.watch(run, "--poll", "0.1")
    seen, enough = set(), threading.Event()

    def write():
        with (run / "train.log").open("wb", buffering=0) as log:
            log.write(b"-" * head_start)
            for step in itertools.takewhile(lambda _: not enough.wait(0.002), itertools.count()):
                log.write(b"step %d\n" % step)

    def has_grown_thrice():
        seen.update(ckptsync.restored("--missing-ok").values())
        return len(seen) > 3

    writer = threading.Thread(target=write)
    writer.start()
    try:
        watcher.wait_until(has_grown_thrice, "the stored log to grow")
        flush(run)  # It must not wait for the log to stand still.
    finally:
        enough.set()
        writer.join()
    watcher.stop()
    whole = (run / "train.log").read_bytes()
    assert all(whole.startswith(version) for version in seen)
    assert mirrored(ckptsync) == {"train.log": whole}


def test_an_earlier_epochs_log_is_kept_unless_the_new_one_extends_it(ckptsync, run):
    saved = save_file(run, "step_1.pt")
    for name in ("appended.log", "truncated.log"):
        (run / name).write_bytes(b"first\n" * 1000)
    ckptsync.sync(run)
    wipe(run)
    watcher = ckptsync.watch(run, "--resume")
    with (run / "appended.log").open("ab") as log:
        log.write(b"second\n")
    (run / "truncated.log").write_bytes(b"second\n")
    flush(run)
    (run / "truncated.log").write_bytes(b"third\n")
    watcher.stop()
    assert mirrored(ckptsync) == saved | {
        "appended.log": b"first\n" * 1000 + b"second\n",
        "truncated.log": b"third\n",
        "_epochs/1/truncated.log": b"first\n" * 1000,
    }


def test_deleting_local_files_deletes_nothing_remote(ckptsync, run):
    saved = save_file(run, "step_1.pt")
    (run / "notes.txt").write_bytes(b"notes")
    watcher = ckptsync.watch(run)
    flush(run)
    for path in run.iterdir():
        path.unlink()
    watcher.stop()
    assert mirrored(ckptsync) == saved | {"notes.txt": b"notes"}
