"""A run may hold checkpoints of both hashes."""

import hashlib
import json

import pytest
from blake3 import blake3

from ckptsync.stores.base import MIN_PART_SIZE as BLOCK
from tests.faults.rig import MARKED, committed, is_part, save
from tests.support.cli import tree
from tests.support.objects import put, read
from tests.support.proxy import Hang, Proxy, first


def member_of(bucket, entry):
    files = json.loads(read(bucket.open(), entry["manifest"]))["files"]
    return next(member for member in files if member["path"].endswith("/weights"))


def test_each_checkpoint_is_verified_by_the_hash_that_its_manifest_names(cli, local_bucket, tmp_path):
    ckptsync, run = cli.on(local_bucket).with_env(**MARKED), tmp_path / "run"
    for step, kind, hash_of, options in (
        (1, "sha256", hashlib.sha256, ["--hash", "SHA256"]),
        (2, "blake3", blake3, []),
    ):
        data = save(run, f"step-{step}", BLOCK + 1)[f"step-{step}/weights"]
        ckptsync.sync(run, *options)
        hashes = [hash_of(part).hexdigest() for part in (data[:BLOCK], data[BLOCK:])]
        assert member_of(local_bucket, committed(local_bucket)[-1])[kind] == hashes
    (run / "step-1/weights").touch()
    (run / "step-1/DONE").touch()
    ckptsync.sync(run)
    assert ckptsync.listed() == ["step-1", "step-2"] and len(committed(local_bucket)) == 2
    assert ckptsync.restored("--all") == tree(run)
    for step in (1, 2):
        put(local_bucket.open(), f"step-{step}/weights", bytes(BLOCK + 1))
        assert (
            "does not match its hash"
            in ckptsync.run("restore", local_bucket.url, tmp_path / "back", "--step", step, code=6).stderr
        )


@pytest.mark.parametrize(("size", "when"), [(BLOCK + 1, is_part), (1000, lambda r: "/manifests/" in r.key)])
def test_an_upload_that_was_begun_under_the_other_hash_carries_on(cli, s3_bucket, tmp_path, size, when):
    run, hung = tmp_path / "run", []
    files = save(run, "step-1", size)
    with Proxy(s3_bucket) as proxy:
        ckptsync = cli.on(proxy.bucket).with_env(**MARKED, CKPTSYNC_CONNECTIONS="1")
        proxy.rule = first(lambda exchange: hung.append(exchange) or Hang()(exchange), when, skip=size // BLOCK)
        process = ckptsync.start("sync", run, s3_bucket.url, "--hash", "sha256")
        process.wait_until(lambda: hung, "the upload")
        process.kill()
        proxy.heal()
        proxy.requests.clear()
        ckptsync.sync(run)
        assert sum(request.size for request in proxy.requests if request.key.endswith("/weights")) < 1000
        assert ckptsync.restored() == files
    assert member_of(s3_bucket, committed(s3_bucket)[-1])["blake3"]
