"""Bytes that the store already holds are copied there. What was sent is counted by a proxy."""

import json
import os
import random
import struct
from pathlib import Path

import pytest

from ckptsync.stores.base import MIN_PART_SIZE as BLOCK
from tests.support.cli import tree
from tests.support.objects import put
from tests.support.proxy import Proxy, Refuse


def weights(*seeds):
    """A safetensors file with one block for each seed."""
    size = len(seeds) * BLOCK - 128
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode().ljust(120)
    return struct.pack("<Q", 120) + header + b"".join(random.Random(seed).randbytes(BLOCK) for seed in seeds)[128:]


def save(run, name, data):
    run.mkdir(exist_ok=True)
    (run / name).write_bytes(data)
    return {name: data}


def blocks_sent(proxy):
    """Since it was last asked."""
    total = sum(request.size for request in proxy.requests)
    proxy.requests.clear()
    return total // BLOCK


def is_copy(request):
    return "x-amz-copy-source" in request.headers


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def proxy(s3_bucket):
    with Proxy(s3_bucket) as proxy:
        yield proxy


def test_only_what_changed_is_sent_and_the_copy_outlives_its_source(cli, cloud_bucket, run):
    with Proxy(cloud_bucket) as proxy:
        ckptsync = cli.on(proxy.bucket)
        save(run, "step-1.safetensors", weights(1, 2))
        ckptsync.sync(run)
        assert blocks_sent(proxy) == 2
        save(run, "step-2.safetensors", weights(1, 2))
        ckptsync.sync(run)
        assert blocks_sent(proxy) == 0
        newest = save(run, "step-3.safetensors", weights(9, 2))
        ckptsync.sync(run, "--keep-last", "1")
        assert blocks_sent(proxy) == (2 if cloud_bucket.url.startswith("gs:") else 1)
    assert cli.on(cloud_bucket).restored("--all") == newest


def test_a_log_that_grew_is_sent_from_its_last_block_and_a_rewritten_one_whole(cli, proxy, run):
    ckptsync, text = cli.on(proxy.bucket), b"loss=0.5\n" * (2 * BLOCK // 9 + 100)
    for data, expected in ((text, 2), (text + b"loss=0.4\n", 0), (b"LOSS" + text + b"loss=0.4\n", 2)):
        written = save(run, "train.log", data)
        ckptsync.sync(run)
        assert blocks_sent(proxy) == expected
        if not expected:
            assert ckptsync.restored("--missing-ok") == written


def test_a_store_that_will_not_copy_is_sent_the_bytes(cli, proxy, run):
    ckptsync = cli.on(proxy.bucket)
    save(run, "step-1.safetensors", weights(1, 2))
    ckptsync.sync(run)
    proxy.rule = lambda request: Refuse(500) if is_copy(request) else None
    newest = save(run, "step-2.safetensors", weights(1, 2))
    assert ckptsync.sync(run).events("did not copy")
    assert ckptsync.restored() == newest


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, marks=pytest.mark.slow) for case in ("all weights changed", "no reuse")),
        "another tool replaced the source",
    ],
)
def test_nothing_is_copied(cli, proxy, s3_bucket, run, case):
    ckptsync = cli.on(proxy.bucket)
    save(run, "step-1.safetensors", weights(1, 2))
    ckptsync.sync(run)
    if case == "another tool replaced the source":
        put(s3_bucket.open(), "step-1.safetensors", weights(7, 8))
    newest = save(run, "step-2.safetensors", weights(3, 4) if case == "all weights changed" else weights(1, 2))
    ckptsync.sync(run, *(["--no-reuse"] if case == "no reuse" else []))
    assert not any(is_copy(request) or "content-md5" in request.headers for request in proxy.requests)
    assert ckptsync.restored() == newest


def test_a_directory_does_not_pass_on_damage(cli, local_bucket, run):
    ckptsync = cli.on(local_bucket)
    save(run, "step-1.safetensors", weights(1, 2))
    ckptsync.sync(run)
    stored = Path(local_bucket.url, "step-1.safetensors")
    before = stored.stat()
    stored.write_bytes(weights(1, 3))
    os.utime(stored, ns=(before.st_atime_ns, before.st_mtime_ns))
    newest = save(run, "step-2.safetensors", weights(1, 2))
    assert "damaged" in ckptsync.sync(run).events("did not copy")[0]["cause"]
    assert tree(ckptsync.restore()) == newest


def test_a_file_that_goes_up_while_it_is_written_is_copied_too(cli, proxy, run):
    ckptsync = cli.on(proxy.bucket)
    save(run, "step-1.safetensors", weights(1, 2, 3))
    watcher = ckptsync.watch(run, "--poll", "0.2")
    watcher.wait_for("committed", step=1)
    blocks_sent(proxy)
    data = weights(1, 2, 9)
    with (run / "step-2.safetensors").open("wb", buffering=0) as file:
        file.write(data[: 2 * BLOCK])
        watcher.wait_until(lambda: sum(map(is_copy, proxy.requests)) == 2, "two blocks to be copied")
        file.write(data[2 * BLOCK :])
    watcher.wait_for("committed", step=2)
    watcher.stop()
    assert blocks_sent(proxy) == 1
    assert ckptsync.restored() == {"step-2.safetensors": data}
