"""Stores that refuse, or keep failing, one kind of request. The run is stored and pruned all the same."""

import asyncio
import json
import random

import pytest

from ckptsync.format import keys
from ckptsync.stores.base import Conflict, Expect, Stat
from ckptsync.transfer import client as client_module
from ckptsync.transfer import copying
from tests.faults.rig import MARKED, TWO_PARTS, differing, in_process, is_download, save, unfinished_uploads
from tests.support.objects import put, read
from tests.support.proxy import FlipReplyByte, Hang, Proxy, Refuse, first

DATA = random.Random(0).randbytes(TWO_PARTS)
slow = pytest.mark.slow


def is_copy(request):
    return "/rewriteTo/" in request.path or bool({"x-amz-copy-source", "x-ms-copy-source"} & request.headers.keys())


def lists_uploads(request):
    """As each cloud's `discard` does."""
    is_on_gcs = "/store/parts/" in request.query.get("prefix", "")
    return request.method == "GET" and ("uploads" in request.query or "blocklisttype" in request.query or is_on_gcs)


def always(fault, when):
    return lambda request: fault if when(request) else None


def stored_saves(bucket):
    return len(bucket.open().list(".ckptsync/manifests/"))


@pytest.fixture
def proxy(request):
    with Proxy(request.getfixturevalue(f"{request.param}_bucket")) as proxy:
        yield proxy


@pytest.mark.parametrize(
    ("proxy", "status"),
    [
        ("s3", 501),
        pytest.param("gcs", 403, marks=slow),
        pytest.param("azure", 403, marks=slow),
        pytest.param("s3", 412, marks=slow),
        pytest.param("azure", 412, marks=slow),
    ],
    indirect=["proxy"],
)
def test_a_refused_copy_is_made_by_sending_the_bytes(request, cli, proxy, status, tmp_path):
    proxy.rule = always(Refuse(status), is_copy)
    (run := tmp_path / "run").mkdir()
    ckptsync = cli.on(proxy.bucket).with_env(**MARKED)
    watcher = ckptsync.watch(run, "--keep-last", 1)
    for number in range(3):
        files = save(run, "last", TWO_PARTS, seed=number)
        ckptsync.run("flush", run)
    watcher.stop()
    store = proxy.upstream.open()
    assert not differing({path: read(store, path) for path in files}, files)
    assert not differing(ckptsync.restored(), files)
    assert (len(watcher.events("did not copy")), stored_saves(proxy.upstream)) == (1, 1)
    assert not watcher.events(level="error") and not unfinished_uploads(request, proxy.upstream)


def copy(bucket, seen, condition=Expect.ABSENT):
    with in_process(bucket) as source:
        asyncio.run(copying.copy(source.history.client, "source", seen, "target", condition, {"a": "b"}))


def test_a_store_that_refuses_only_the_condition_still_copies(s3_proxy):
    direct = s3_proxy.upstream.open()
    s3_proxy.rule = always(Refuse(501), lambda request: "x-amz-copy-source-if-match" in request.headers)
    copy(s3_proxy.bucket, Stat(len(DATA), put(direct, "source", DATA)))
    assert read(direct, "target") == DATA
    assert not any(map(is_download, s3_proxy.requests))


@pytest.mark.parametrize("nth", [0, 1, 2])
def test_a_copy_through_this_machine_stores_no_flipped_bit(s3_proxy, nth):
    direct, flip = s3_proxy.upstream.open(), first(FlipReplyByte(), is_download, skip=nth)
    s3_proxy.rule = lambda request: Refuse(501) if is_copy(request) else flip(request)
    copy(s3_proxy.bucket, Stat(len(DATA), put(direct, "source", DATA)))
    data, found = direct.get("target", 0, len(DATA))
    assert (data == DATA, found.metadata) == (True, {"a": "b"})


def test_a_copy_through_this_machine_keeps_both_conditions(s3_proxy):
    def replace_source(exchange):
        put(direct, "source", DATA[::-1])
        return exchange.forward()

    direct, refusing = s3_proxy.upstream.open(), always(Refuse(501), is_copy)
    seen = Stat(len(DATA), put(direct, "source", DATA))
    put(direct, "target", b"a rival's")
    s3_proxy.rule = refusing
    with pytest.raises(Conflict):
        copy(s3_proxy.bucket, seen)
    replacing = first(replace_source, is_download)
    s3_proxy.rule = lambda request: refusing(request) or replacing(request)
    with pytest.raises(Conflict):
        copy(s3_proxy.bucket, seen, Expect.ANYTHING)
    assert read(direct, "target") == b"a rival's"


@pytest.mark.parametrize(
    ("proxy", "fault"),
    [
        ("s3", Refuse(403)),
        pytest.param("s3", Refuse(501), marks=slow),
        ("azure", Refuse(501)),
        pytest.param("gcs", Refuse(501), marks=slow),
        pytest.param("s3", Refuse(503), marks=slow),
        pytest.param("s3", Hang(), marks=slow),
    ],
    indirect=["proxy"],
)
def test_tidying_never_blocks_a_commit(cli, proxy, fault, tmp_path):
    proxy.rule = always(fault, lists_uploads)
    files = save(tmp_path / "run", "step-1", TWO_PARTS) | save(tmp_path / "run", "step-2", TWO_PARTS)
    ckptsync = cli.on(proxy.bucket).with_env(**MARKED)
    syncing = ckptsync.sync(tmp_path / "run", "--retry-for", "1h", "--request-timeout", "1h")
    assert len(syncing.events("cannot clear unfinished uploads")) == 1
    assert not differing(ckptsync.restored("--all"), files)


def test_an_upload_is_aborted_by_its_id_where_uploads_cannot_be_listed(minio, s3_proxy):
    async def abandon(client):
        await client.request("begin", lambda store: store.begin("key", {}))
        await client.discard("key")

    s3_proxy.rule = always(Refuse(501), lists_uploads)
    with in_process(s3_proxy.bucket) as source:
        asyncio.run(abandon(source.history.client))
    assert minio.open_uploads(s3_proxy.upstream) == []


def test_a_chore_waits_out_an_outage_but_not_its_own_failure(s3_proxy, monkeypatch):
    async def delete_beside_other_requests(client):
        deleting = asyncio.ensure_future(client.delete("key"))
        while not deleting.done():
            await client.stat("other")
        await deleting

    monkeypatch.setattr(client_module, "_SECONDS_BEFORE_STUCK", 0)
    monkeypatch.setattr(client_module, "_LONGEST_PAUSE", 0.05)
    with in_process(s3_proxy.bucket) as source:
        s3_proxy.rule = first(Refuse(503), times=20)
        asyncio.run(delete_beside_other_requests(source.history.client))
        s3_proxy.rule = always(Refuse(503), lambda request: request.method == "DELETE")
        with pytest.raises(client_module.Stuck):
            asyncio.run(delete_beside_other_requests(source.history.client))


@pytest.mark.parametrize("status", [400, pytest.param(412, marks=slow), pytest.param(503, marks=slow)])
def test_a_mirrored_key_that_cannot_be_written_holds_up_neither_commits_nor_retention(cli, s3_proxy, tmp_path, status):
    def is_stuck(request):
        return request.is_write and request.key == "last/weights" and request.method != "DELETE"

    (run := tmp_path / "run").mkdir()
    ckptsync = cli.on(s3_proxy.bucket).with_env(**MARKED)
    watcher = ckptsync.watch(run, "--keep-last", 1)
    for number in range(3):
        files = save(run, "last", seed=number)
        ckptsync.run("flush", run)
        s3_proxy.rule = always(Refuse(status), is_stuck)
    assert watcher.events("mirrored keys are out of date", level="error")
    assert (stored_saves(s3_proxy.upstream), ckptsync.restored()) == (1, files)
    store = s3_proxy.upstream.open()
    assert store.stat("last/DONE") is None

    s3_proxy.heal()
    if status == 400:
        watcher.stop()
        ckptsync.sync(run)
    else:
        watcher.wait_until(lambda: store.stat("last/DONE"), "the next try")
    assert {path: read(store, path) for path in files} == files


def test_an_object_that_cannot_be_deleted_holds_up_no_other_checkpoint(cli, s3_proxy, tmp_path):
    (run := tmp_path / "run").mkdir()
    s3_proxy.rule = always(Refuse(400), lambda request: request.method == "DELETE" and request.key == "step-1/state")
    ckptsync = cli.on(s3_proxy.bucket).with_env(**MARKED)
    watcher = ckptsync.watch(run, "--keep-last", 1)
    for step in range(1, 5):
        files = save(run, f"step-{step}")
        ckptsync.run("flush", run)
    watcher.stop()
    assert watcher.events("not yet deleted", level="error")
    left = {each.key for each in s3_proxy.upstream.open().list("") if not each.key.startswith(keys.RESERVED)}
    assert left == {"step-1/state", *files}

    save(run, "step-5")
    ckptsync.sync(run)
    ckptsync.run("prune", ckptsync.dest, "--keep-last", 1, code=1)
    assert (ckptsync.listed(), stored_saves(s3_proxy.upstream)) == (["step-5"], 2)
    s3_proxy.heal()
    ckptsync.run("prune", ckptsync.dest, "--keep-last", 1)
    assert s3_proxy.upstream.open().list("step-1/") == []


@pytest.mark.parametrize("status", [501, 412])
def test_a_store_that_takes_no_condition_on_an_upload_names_the_way_on(cli, s3_proxy, tmp_path, status):
    def is_conditional(request):
        return request.method == "POST" and bool({"if-none-match", "if-match"} & request.headers.keys())

    s3_proxy.rule = always(Refuse(status), is_conditional)
    files = save(tmp_path / "run", "step-1", TWO_PARTS)
    ckptsync = cli.on(s3_proxy.bucket).with_env(**MARKED)
    assert "--single-writer" in ckptsync.sync(tmp_path / "run", "--retry-for", 0.2, code=1).stderr
    ckptsync.sync(tmp_path / "run", "--single-writer")
    assert not differing(ckptsync.restored(), files)


def test_a_public_bucket_is_restored_with_no_credentials(cli, minio, s3_bucket, tmp_path):
    files = save(tmp_path / "run", "step-1")
    cli.on(s3_bucket).with_env(**MARKED).sync(tmp_path / "run")
    name = s3_bucket.url.split("/")[2]
    allowed = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    allowed["Resource"] = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
    minio.client.put_bucket_policy(Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [allowed]}))
    stranger = cli.on(s3_bucket).with_env(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
    assert "--no-sign-request" in stranger.run("ls", s3_bucket.url, code=1).stderr
    assert stranger.restored("--no-sign-request") == files
