"""A large file carries on from its last part, and what is abandoned is cleared away."""

import asyncio
import hashlib
import os
import random
import signal
import tracemalloc
from dataclasses import replace

import pytest

from ckptsync.disk.files import Disk
from ckptsync.format.blocks import Block
from ckptsync.stores.base import MIN_PART_SIZE, Conflict, Expect, StoreError
from ckptsync.transfer import jobs
from ckptsync.transfer.jobs import Source
from ckptsync.transfer.journal import Journal
from ckptsync.transfer.mover import Upload
from tests.faults.rig import (
    FOUR_PARTS,
    MARKED,
    TWO_PARTS,
    differing,
    in_process,
    is_download,
    is_part,
    restored,
    save,
    unfinished_uploads,
)
from tests.support.cli import tree
from tests.support.objects import put, read, send_parts
from tests.support.proxy import Hang, Proxy, first

ONE_AT_A_TIME = {**MARKED, "CKPTSYNC_CONNECTIONS": "1", "CKPTSYNC_WORKERS": "1"}


def kill_at_third(when, proxy, start):
    hung = []
    proxy.rule = first(lambda exchange: hung.append(exchange) or Hang()(exchange), when, skip=2)
    process = start()
    process.wait_until(lambda: hung, "the third part")
    process.kill()
    proxy.heal()
    proxy.requests.clear()


def is_range_of_weights(request):
    return is_download(request) and request.key.endswith("/weights")


@pytest.mark.parametrize("cloud", ["s3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gcs", "azure"))])
def test_an_upload_and_a_restore_carry_on_after_a_kill(request, cli, cloud, tmp_path):
    bucket = request.getfixturevalue(f"{cloud}_bucket")
    run, back = tmp_path / "run", tmp_path / "back"
    files = save(run, "step-1", FOUR_PARTS)
    with Proxy(bucket) as proxy:
        ckptsync = cli.on(proxy.bucket).with_env(**ONE_AT_A_TIME)
        kill_at_third(is_part, proxy, lambda: ckptsync.start("sync", run, bucket.url))
        ckptsync.sync(run)
        assert sum(map(is_part, proxy.requests)) == 2
        assert not unfinished_uploads(request, bucket)

        # Under a limit, each block is a request of its own.
        ckptsync = ckptsync.with_env(CKPTSYNC_BWLIMIT="10G")
        kill_at_third(is_range_of_weights, proxy, lambda: ckptsync.start("restore", bucket.url, back))
        assert not (back / "step-1").exists()
        ckptsync.run("restore", bucket.url, back)
        assert sum(map(is_range_of_weights, proxy.requests)) == 2
    assert not differing(tree(back), files)


def test_only_our_own_abandoned_uploads_are_cleared(request, cli, s3_proxy, tmp_path):
    bucket, run = s3_proxy.upstream, tmp_path / "run"
    neighbours = [
        (bucket.open(), "step-1/weights.bak"),
        (replace(bucket, url=f"{bucket.url}-b").open(), "step-1/weights"),
    ]
    theirs = [send_parts(store, key, b"theirs") for store, key in neighbours]
    ckptsync = cli.on(s3_proxy.bucket).with_env(**ONE_AT_A_TIME)
    save(run, "step-1", FOUR_PARTS)
    kill_at_third(is_part, s3_proxy, lambda: ckptsync.start("sync", run, bucket.url))
    assert len(unfinished_uploads(request, bucket)) == 3

    (run / "step-1").rename(tmp_path / "rotated-away")
    files = save(run, "step-2")
    ckptsync.sync(run)
    assert unfinished_uploads(request, bucket) == ["runs/one-b/step-1/weights", "runs/one/step-1/weights.bak"]
    for (store, key), upload in zip(neighbours, theirs, strict=True):
        store.complete(key, *upload, Expect.ABSENT, {})
    assert not differing(restored(bucket, tmp_path / "back", "step-2"), files)


def test_an_upload_whose_name_was_taken_meanwhile_is_cleared(request, cli, gcs_bucket, tmp_path):
    with Proxy(gcs_bucket) as proxy:
        ckptsync = cli.on(proxy.bucket).with_env(**ONE_AT_A_TIME)
        files = save(tmp_path / "run", "step-1", FOUR_PARTS)
        kill_at_third(is_part, proxy, lambda: ckptsync.start("sync", tmp_path / "run", gcs_bucket.url))
        put(gcs_bucket.open(), "step-1/weights", b"another tool's")
        ckptsync.sync(tmp_path / "run")
    assert not unfinished_uploads(request, gcs_bucket)
    assert not differing(restored(gcs_bucket, tmp_path / "back"), files)


def upload_of(path, data, owner="ours"):
    path.write_bytes(data)
    return Upload(Source(str(path), Disk().node(str(path)).stamp), "key", Expect.ABSENT, {"owner": owner})


def hashes_of(data):
    return [hashlib.sha256(part).hexdigest() for part in (data[:MIN_PART_SIZE], data[MIN_PART_SIZE:])]


class Meddling(Journal):
    """Calls `meddle` each time that an upload's last part has been sent."""

    def __init__(self, meddle, path=None):
        super().__init__(Disk(), path)
        self.meddle = meddle

    def sent(self, key, upload, number, sha256, receipt):
        super().sent(key, upload, number, sha256, receipt)
        if number == 2:
            self.meddle()


def send(bucket, upload, journal):
    """Gives the hashes, and how many bytes went up."""
    with in_process(bucket, connections=1) as source:
        return asyncio.run(source.mover.send(upload, journal)), source.history.client.progress.uploaded_bytes


@pytest.fixture
def data():
    return random.Random(0).randbytes(TWO_PARTS)


def test_parts_that_the_journal_has_are_not_sent_again(request, bucket, data, tmp_path):
    upload, path = upload_of(tmp_path / "file", data), tmp_path / "journal"
    with pytest.raises(ZeroDivisionError):
        send(bucket, upload, Meddling(lambda: 1 / 0, str(path)))
    path.write_bytes(path.read_bytes()[:-5])  # A kill tore the record of the second part.
    assert send(bucket, upload, Journal(Disk(), str(path))) == (hashes_of(data), TWO_PARTS - MIN_PART_SIZE)
    assert read(bucket.open(), "key") == data
    assert not unfinished_uploads(request, bucket)


def test_an_upload_that_a_rival_finished_first_yields_at_once(request, bucket, data, tmp_path):
    store, rounds = bucket.open(), []

    def win():
        rounds.append(put(store, "key", b"theirs"))
        store.discard("key")

    with pytest.raises(Conflict):
        send(bucket, upload_of(tmp_path / "file", data), Meddling(win))
    assert len(rounds) == 1
    assert read(store, "key") == b"theirs"
    assert not unfinished_uploads(request, bucket)


def test_an_aborted_upload_begins_again_and_aborts_nobody(local_bucket, data, tmp_path):
    store, theirs = local_bucket.open(), []

    def abort_then_let_the_rival_win():
        if theirs:
            store.complete("key", *theirs[0], Expect.ABSENT, {})
        else:
            store.discard("key")
            theirs.append(send_parts(store, "key", b"theirs"))

    with pytest.raises(Conflict):
        send(local_bucket, upload_of(tmp_path / "file", data), Meddling(abort_then_let_the_rival_win))
    assert read(store, "key") == b"theirs"


def test_an_upload_that_is_always_aborted_is_given_up(local_bucket, data, tmp_path):
    with pytest.raises(StoreError, match="lifecycle"):
        send(local_bucket, upload_of(tmp_path / "file", data), Meddling(lambda: local_bucket.open().discard("key")))


@pytest.mark.unforked
def test_a_worker_that_is_killed_is_replaced(cli, s3_proxy, tmp_path):
    files, hung = save(tmp_path / "run", "step-1", FOUR_PARTS), []
    s3_proxy.rule = first(lambda exchange: hung.append(exchange) or Hang()(exchange), is_part, skip=2)
    process = cli.on(s3_proxy.bucket).with_env(**ONE_AT_A_TIME).start("sync", tmp_path / "run", s3_proxy.bucket.url)
    process.wait_until(lambda: hung, "the third part")
    (worker,) = process.children()
    os.kill(worker, signal.SIGKILL)
    assert process.wait().events("a worker died")
    assert sum(map(is_part, s3_proxy.requests)) == 5
    assert not differing(restored(s3_proxy.upstream, tmp_path / "back"), files)


@pytest.mark.parametrize("store", ["local", "s3", "azure"])
def test_a_job_never_holds_its_block_whole(request, store, tmp_path):
    """A file of a terabyte has blocks of this size. The servers here are other processes, so only our side counts."""
    bucket = request.getfixturevalue(f"{store}_bucket")
    store, disk, block = bucket.open(), Disk(), Block(1, 0, 128 << 20)
    with (tmp_path / "file").open("wb") as file:
        file.truncate(block.length)
    source = Source(file.name, disk.node(file.name).stamp)
    store.stat("key")
    upload = store.begin("key", {})
    tracemalloc.start()
    try:
        sha256, receipt = jobs.put_part(source, block, None, "key", upload, store, disk)
        store.complete("key", upload, [receipt], Expect.ABSENT, {})
        assert tracemalloc.get_traced_memory()[1] < MIN_PART_SIZE
        assert jobs.fetch_block("key", block, sha256, None, store, disk) == jobs.hash_block(source, block, store, disk)
        # Not tighter, because Azure's SDK reserves eight times the size of a read, which it never touches.
        assert tracemalloc.get_traced_memory()[1] < block.length
    finally:
        tracemalloc.stop()
        store.delete("key")
