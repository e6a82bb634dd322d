"""A restore's long requests, its forked workers, and the blocks that it takes from the disk."""

import os
import signal
from pathlib import Path

import pytest

from ckptsync.stores.base import MIN_PART_SIZE as BLOCK
from tests.faults.rig import is_download
from tests.speed.test_reuse import weights
from tests.support.cli import tree
from tests.support.proxy import CutReply, FlipReplyByte, Hang, Proxy, first
from tests.support.servers import wait_until


def is_weights(request):
    return is_download(request) and request.key.endswith(".safetensors")


def blocks_asked_for(proxy):
    """By each request since it was last asked."""
    ranges = [request.headers["range"][6:].split("-") for request in proxy.requests if is_weights(request)]
    proxy.requests.clear()
    return [(int(last) + 1 - int(start)) // BLOCK for start, last in ranges]


def save(run, path, *seeds):
    (run / path).parent.mkdir(parents=True, exist_ok=True)
    (run / path).write_bytes(weights(*seeds))


@pytest.fixture
def proxy(s3_bucket):
    with Proxy(s3_bucket) as proxy:
        yield proxy


@pytest.mark.parametrize("name", ["step-{}/model.safetensors", "model-{}.safetensors", "last.safetensors"])
def test_a_resume_fetches_only_the_blocks_that_an_earlier_save_on_disk_lacks(cli, proxy, tmp_path, name):
    ckptsync, left, other = cli.on(proxy.bucket), tmp_path / "left", tmp_path / "other"
    save(left, name.format(1), 1, 2, 3)
    ckptsync.sync(left, "--settle", 0.1)
    ckptsync.resume(other)
    save(other, name.format(2), 1, 9, 3)
    ckptsync.sync(other, "--settle", 0.1, "--keep-last", 1, "--no-reuse")
    blocks_asked_for(proxy)
    ckptsync.resume(left)
    assert blocks_asked_for(proxy) == [1]
    assert tree(left)[name.format(2)] == weights(1, 9, 3)


@pytest.mark.parametrize("name", ["step-{}.safetensors", "saves/model-{}.safetensors"])
def test_a_save_that_the_resume_moves_aside_still_gives_its_blocks(cli, proxy, tmp_path, name):
    ckptsync, run = cli.on(proxy.bucket), tmp_path / "run"
    save(run, name.format(1), 1, 2, 3)
    ckptsync.sync(run, "--settle", 0.1)
    first_save = tree(run)
    save(run, name.format(2), 1, 9, 3)
    (run / name.format(1)).unlink()
    ckptsync.sync(run, "--settle", 0.1)
    save(run, name.format(3), 1, 9, 3)
    os.truncate(run / name.format(3), BLOCK + 1)
    blocks_asked_for(proxy)
    ckptsync.resume(run, "--step", 1)
    assert blocks_asked_for(proxy) == [1]
    assert tree(run) == first_save


def test_a_save_behind_a_link_is_not_read(cli, proxy, tmp_path):
    ckptsync, run, back = cli.on(proxy.bucket), tmp_path / "run", tmp_path / "back"
    save(run, "step-2/model.safetensors", 1, 2)
    ckptsync.sync(run, "--settle", 0.1)
    back.mkdir()
    (back / "step-1").symlink_to(run / "step-2")
    ckptsync.run("restore", proxy.bucket.url, back)
    assert sum(blocks_asked_for(proxy)) == 2


def test_a_long_request_that_goes_wrong_costs_only_its_own_blocks(cli, proxy, tmp_path):
    ckptsync, run = cli.on(proxy.bucket), tmp_path / "run"
    save(run, "step-1.safetensors", *range(6))
    ckptsync.sync(run)
    for fault, asked in ((FlipReplyByte(), [3, 1, 1, 1, 1]), (CutReply(), [3, 1, 1, 1, 1, 1, 1])):
        proxy.requests.clear()
        proxy.rule = first(fault, is_weights)
        assert ckptsync.restored("--connections", 1) == tree(run)
        assert blocks_asked_for(proxy) == asked


@pytest.mark.unforked
def test_forked_workers_are_replaced_if_killed_and_end_with_their_command(cli, proxy, tmp_path):
    ckptsync, run = cli.on(proxy.bucket), tmp_path / "run"
    save(run, "step-1.safetensors", 1)
    ckptsync.sync(run)

    def hung_restore(directory):
        proxy.requests.clear()
        proxy.rule = first(Hang(), is_weights)
        process = ckptsync.start("restore", proxy.bucket.url, directory, "--workers", 2)
        process.wait_until(lambda: any(map(is_weights, proxy.requests)), "the download")
        workers = process.children()
        assert [b"restore" in Path(f"/proc/{pid}/cmdline").read_bytes() for pid in workers] == [True, True]
        return process, workers

    process, workers = hung_restore(tmp_path / "back")
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    assert process.wait() and tree(tmp_path / "back") == tree(run)

    def has_ended(pid):
        try:
            return not Path(f"/proc/{pid}/cmdline").read_bytes()
        except OSError:
            return True

    process, workers = hung_restore(tmp_path / "again")
    os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, workers)), "the workers to end")
