"""Restores onto a small tmpfs, in a mount namespace of the test's own."""

import subprocess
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
        script = 'mount -t tmpfs -o size=32m small "$0" && echo mounted && exec sleep 3600'
        if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
            missing("a kernel that allows user namespaces")
        holder = cli.spawn("unshare", "-rm", "sh", "-c", script, place)
        holder.wait_until(lambda: holder.stdout, "the mount")
        self.path = place
        self.seen_from_here = Path(f"/proc/{holder.pid}/root{place}")
        self.entrance = ("nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials", "--wd")

    def fill(self, size):
        (self.seen_from_here / "filler").write_bytes(bytes(size))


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
    s3_proxy.rule = first(held, is_range_of_weights, skip=2)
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
