"""Events only hurry the scanner, and a worker is nobody's single point of failure."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from ckptsync.disk.excludes import compile_excludes
from ckptsync.disk.files import Disk
from ckptsync.disk.scanner import Scanner
from tests.daemon.machines import with_inotify_watches
from tests.daemon.runs import MIB, flush, is_part, is_running, save_file, save_shards
from tests.support.proxy import Hang, first
from tests.support.servers import wait_until

BY_EVENTS_ALONE = ("--poll", "1d")


def let_scans_end():
    """A commit and a new watch each prompt a scan, which would cover for a missing event. No pass depends on this."""
    time.sleep(1.2)


def test_events_find_saves_in_a_directory_that_comes_late_is_made_again_and_is_renamed(ckptsync, run):
    run.rmdir()
    watcher = ckptsync.watch(run, *BY_EVENTS_ALONE)
    assert not run.exists()
    upheavals = (lambda: None, lambda: shutil.rmtree(run), lambda: run.rename(run.with_name("old")))
    for number, upheaval in enumerate(upheavals):
        upheaval()
        save_shards(run, f"step-{2 * number + 1}")
        watcher.wait_for("committed", step=2 * number + 1)
        let_scans_end()
        saved = save_shards(run, f"step-{2 * number + 2}")
        watcher.wait_for("committed", step=2 * number + 2)
    watcher.stop()
    assert ckptsync.restored() == saved


@pytest.mark.parametrize("watches", [0, 1], ids=["none at all", "none below the root"])
def test_scans_find_what_sends_no_events(ckptsync, run, watches):
    watcher = with_inotify_watches(ckptsync, watches).watch(run, "--poll", "0.3")
    for step in (1, 2):
        saved = save_shards(run, f"checkpoints/step-{step}")
        watcher.wait_for("committed", step=step)
    watcher.wait_for("file events", level="warning")
    watcher.stop()
    assert ckptsync.restored() == saved


def test_events_are_seen_again_after_the_kernels_queue_has_overflowed(ckptsync, run):
    watcher = ckptsync.watch(run, *BY_EVENTS_ALONE)
    save_shards(run, "step-1")
    watcher.wait_for("committed", step=1)
    watcher.signal(signal.SIGSTOP)
    for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())):
        (run / f"{number % 2}.tmp").write_bytes(b"")  # Two names, as the kernel merges repeats.
    save_shards(run, "made-in-the-gap/step-2")
    watcher.signal(signal.SIGCONT)
    watcher.wait_for("committed", step=2)
    let_scans_end()
    save_shards(run, "made-in-the-gap/step-3")
    watcher.wait_for("committed", step=3)


@pytest.mark.quick
def test_an_entry_that_cannot_be_looked_at_is_reported_and_hides_no_other(tmp_path):
    # The absolute path of this entry is too long for the kernel, and its neighbour's is not.
    tmp_path = tmp_path.joinpath(*["r" * 200] * 3)
    deep = tmp_path
    while len(os.fsencode(deep)) < 3900:
        deep /= "d" * 100
    save_file(deep, "z.pt")
    directory = os.open(deep, os.O_RDONLY)
    os.mkdir("a" * 250, dir_fd=directory)
    os.close(directory)
    scan = Scanner(Disk(), str(tmp_path), compile_excludes()).scan(0)
    assert str(deep.relative_to(tmp_path) / "z.pt") in scan.nodes
    assert scan.unreadable == {str(deep.relative_to(tmp_path)): f"{'a' * 250}: File name too long"}


@pytest.mark.unforked
def test_a_killed_workers_job_is_done_again_and_workers_die_with_their_parent(proxied, s3_proxy, run):
    options = ("--workers", 1, "--request-timeout", "1h", "--metrics", "127.0.0.1:0")
    watcher = proxied.watch(run, *options)

    def save_and_hang(step):
        s3_proxy.requests.clear()
        s3_proxy.rule = first(Hang(), is_part)
        saved = save_file(run, f"step_{step}.pt", size=9 * MIB)
        watcher.wait_until(lambda: any(map(is_part, s3_proxy.requests)), "a part to be on its way")
        (worker,) = watcher.children()
        return saved, worker

    saved, worker = save_and_hang(1)
    os.kill(worker, signal.SIGKILL)
    flush(run)
    assert watcher.events("a worker died", pid=worker)
    assert watcher.metric("store_requests_total", outcome="error") >= 1

    _, worker = save_and_hang(2)
    watcher.signal(signal.SIGKILL)
    wait_until(lambda: not is_running(worker), "the worker to follow its parent")
    assert proxied.restored() == saved
