"""Syncs from and restores onto a small tmpfs, in a mount namespace of the test's own."""

import itertools
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from ckptsync.stores.base import MIN_PART_SIZE
from tests.faults.rig import FOUR_PARTS, MARKED, differing, is_download, save
from tests.support.cli import tree
from tests.support.objects import put, read
from tests.support.proxy import Hold, first
from tests.support.servers import missing


class SmallDisk:
    def __init__(self, cli, place):
        place.mkdir()
        script = 'mount -t tmpfs -o size=32m,nr_inodes=200 small "$0" && echo mounted && exec sleep 3600'
        if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
            missing("a kernel that allows user namespaces")
        holder = cli.spawn("unshare", "-rm", "sh", "-c", script, place)
        holder.wait_until(lambda: holder.stdout, "the mount")
        self.path = place
        self.seen_from_here = Path(f"/proc/{holder.pid}/root{place}")
        self.entrance = ("nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials", "--wd")

    def fill(self, size):
        (self.seen_from_here / "filler").write_bytes(bytes(size))

    def fill_up(self, *, inodes):
        with suppress(OSError):
            self.fill(32 << 20)
        with suppress(OSError):
            for number in itertools.count() if inodes else ():
                (self.seen_from_here / f"filler-{number}").touch()


@pytest.fixture
def disk(cli, tmp_path):
    return SmallDisk(cli, tmp_path / "small")


def is_range_of_weights(request):
    return is_download(request) and request.key.endswith("/weights")


def test_a_restore_says_that_the_disk_is_full_and_then_carries_on(cli, s3_proxy, disk, tmp_path):
    ckptsync = cli.on(s3_proxy.bucket).with_env(**MARKED, CKPTSYNC_CONNECTIONS="1")
    files = save(tmp_path / "run", "step-1", FOUR_PARTS)
    ckptsync.sync(tmp_path / "run")
    ckptsync = ckptsync.under(*disk.entrance)

    disk.fill(20 << 20)
    refused = ckptsync.resume(disk.path / "run", code=1)
    assert "make room" in refused.stderr and not any(map(is_range_of_weights, s3_proxy.requests))

    disk.fill(0)
    held = Hold()
    s3_proxy.rule = first(held, is_range_of_weights, skip=1)  # The first request is for two blocks.
    process = ckptsync.start("resume", disk.path / "run", ckptsync.dest)
    process.wait_until(held.reached.is_set, "the third block")
    disk.fill(12 << 20)
    held.release()
    assert process.wait(1).stdout == ""
    assert "the disk filled up" in process.stderr and "make room" in process.stderr
    assert not tree(disk.seen_from_here / "run")

    disk.fill(0)
    s3_proxy.requests.clear()
    assert ckptsync.resume(disk.path / "run").stdout == f"{disk.path}/run/step-1\n"
    assert sum(map(is_range_of_weights, s3_proxy.requests)) == 2
    assert not differing(tree(disk.seen_from_here / "run"), files)


def test_what_was_fetched_of_a_damaged_checkpoint_makes_room_for_the_one_before(cli, local_bucket, disk, tmp_path):
    ckptsync = cli.on(local_bucket).with_env(**MARKED, CKPTSYNC_CONNECTIONS="1")
    files = save(tmp_path / "run", "step-1", FOUR_PARTS)
    save(tmp_path / "run", "step-2", FOUR_PARTS)
    ckptsync.sync(tmp_path / "run")
    store = local_bucket.open()
    put(store, "step-2/weights", read(store, "step-2/weights")[: 3 * MIN_PART_SIZE])
    assert ckptsync.under(*disk.entrance).resume(disk.path / "run").events("DAMAGED")
    assert not differing(tree(disk.seen_from_here / "run"), files)


@pytest.mark.parametrize("inodes", [False, True])
def test_a_first_sync_and_a_watcher_store_what_is_on_a_full_disk(cli, local_bucket, disk, inodes):
    ckptsync, run = cli.on(local_bucket).with_env(**MARKED).under(*disk.entrance), disk.path / "run"
    files = save(disk.seen_from_here / "run", "step-1")
    disk.fill_up(inodes=inodes)
    assert ckptsync.sync(run).events("the disk is full")
    assert not differing(ckptsync.restored(), files)
    assert ckptsync.resume(run, code=1).events("make room")

    watcher = ckptsync.watch(run)
    ckptsync.run("flush", run, "--timeout", "60")
    assert ckptsync.sync(run, code=4).events("already at work")
    watcher.stop()


def test_a_flush_is_answered_after_the_disk_has_filled_up(cli, local_bucket, disk):
    ckptsync, run = cli.on(local_bucket).with_env(**MARKED).under(*disk.entrance), disk.path / "run"
    watcher = ckptsync.watch(run)
    files = save(disk.seen_from_here / "run", "step-1")
    watcher.wait_for("committed")
    ckptsync.run("flush", run)
    disk.fill_up(inodes=True)
    for _ in range(2):
        ckptsync.run("flush", run, "--timeout", "60")
    assert not differing(ckptsync.restored(), files)
