"""What is peculiar to the S3 adapter."""

import os
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from ckptsync.stores.base import (
    MIN_PART_SIZE,
    Conflict,
    Denied,
    Expect,
    Listed,
    Stat,
    StoreError,
    Transient,
    UploadGone,
)
from ckptsync.stores.s3 import store
from ckptsync.stores.spec import Location, Quirks
from tests.support import proxy as faults
from tests.support.minio import ACCESS_KEY, SECRET_KEY, Minio
from tests.support.objects import put, read, send_parts
from tests.support.proxy import Exchange, Proxy, Refuse, Reply, Request, RewriteHeaders, first
from tests.support.servers import Bucket

LARGE = random.Random(0).randbytes(2 * MIN_PART_SIZE + 5)


def is_completion(request: Request) -> bool:
    return request.method == "POST" and "uploadId" in request.query


def is_part(request: Request) -> bool:
    return "partNumber" in request.query


def without_keys(bucket: Bucket, **env: str) -> Bucket:
    return replace(bucket, env={name: value for name, value in bucket.env.items() if "KEY" not in name} | env)


@pytest.mark.quick
def test_no_sdk_is_imported_until_its_store_is_opened() -> None:
    code = "import sys, ckptsync.stores.probe; print({'botocore', 'azure', 'google.cloud.storage'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("prefix", ["", "a b/é+%41"])
def test_objects_are_plain_to_other_tools_under_any_prefix(minio: Minio, prefix: str) -> None:
    bucket = minio.new_bucket(prefix)
    location, store = Location.parse(bucket.url), bucket.open()
    put(store, "dir/key", b"data")
    minio.client.put_object(Bucket=location.bucket, Key=f"{location.prefix}folder/", Body=b"")
    assert minio.client.get_object(Bucket=location.bucket, Key=f"{location.prefix}dir/key")["Body"].read() == b"data"
    assert store.list("") == [Listed("dir/key", 4)]


def test_a_body_is_sent_with_our_checksum_and_no_other_hash(s3_proxy: Proxy) -> None:
    put(s3_proxy.bucket.open(), "key", b"123456789")
    [request] = s3_proxy.requests
    assert {name: value for name, value in request.headers.items() if "checksum" in name} == {
        "x-amz-checksum-crc32c": "4waSgw=="
    }
    assert request.headers["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD"


def test_a_store_with_quirks_is_sent_md5_and_bare_etags(s3_proxy: Proxy) -> None:
    store = s3_proxy.bucket.open(quirks=Quirks("md5", unquoted_etags=True))
    version = store.complete("key", *send_parts(store, "key", LARGE), put(store, "key", b"old"), {})
    store.copy("key", Stat(len(LARGE), version), "copy", Expect.ABSENT, {})
    assert read(store, "copy") == LARGE
    sent = [header for request in s3_proxy.requests for header in request.headers.items()]
    assert not [name for name, _ in sent if "checksum" in name]
    assert {'"' in value for name, value in sent if name.endswith("if-match")} == {False}


def test_md5_stands_in_where_only_an_upload_in_parts_takes_no_crc32c(s3_proxy: Proxy) -> None:
    s3_proxy.rule = lambda request: Refuse(501) if "x-amz-checksum-algorithm" in request.headers else None
    store = s3_proxy.bucket.open()
    store.complete("key", *send_parts(store, "key", LARGE), Expect.ABSENT, {})
    assert read(store, "key") == LARGE
    assert ["content-md5" in request.headers for request in s3_proxy.requests if is_part(request)] == [True] * 3


def test_a_single_writer_sends_no_conditional_header(s3_proxy: Proxy) -> None:
    store = s3_proxy.bucket.open(single_writer=True)
    version = put(store, "key", LARGE, put(store, "key", b"old", Expect.ABSENT))
    store.copy("key", Stat(len(LARGE), version), "copy", Expect.ABSENT, {})
    assert not [name for request in s3_proxy.requests for name in request.headers if "if-" in name]


def test_the_storage_class_spares_our_own_objects_and_the_kms_key_spares_none(s3_proxy: Proxy) -> None:
    s3_proxy.rule = lambda _: Refuse(503)
    store = s3_proxy.bucket.open(storage_class="GLACIER_IR", kms_key="alias/runs")
    for key in ("model.pt", ".ckptsync/data/1/0/model.pt", ".ckptsync/latest"):
        with pytest.raises(Transient):
            put(store, key, b"x")
        with pytest.raises(Transient):
            store.begin(key, {})
    sent = [request.headers for request in s3_proxy.requests]
    assert [headers.get("x-amz-storage-class") for headers in sent] == ["GLACIER_IR"] * 4 + [None] * 2
    assert {headers["x-amz-server-side-encryption-aws-kms-key-id"] for headers in sent} == {"alias/runs"}


def test_a_large_copy_goes_in_parts_and_no_bytes_pass_through_us(
    s3_proxy: Proxy, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(store, "COPY_PART_SIZE", MIN_PART_SIZE)
    direct = s3_proxy.upstream.open()
    s3_proxy.bucket.open().copy("source", Stat(len(LARGE), put(direct, "source", LARGE)), "copy", Expect.ABSENT, {})
    assert read(direct, "copy") == LARGE
    assert [request.size for request in s3_proxy.requests if is_part(request)] == [0, 0, 0]


@pytest.mark.parametrize(
    ("fault", "when"),
    [(faults.ErrorInside200(), is_part), (faults.ErrorInside200(), is_completion), (Refuse(409), is_completion)],
)
def test_a_failed_copy_is_transient_and_leaves_no_upload(minio: Minio, s3_proxy: Proxy, fault, when) -> None:
    seen = Stat(len(LARGE), put(s3_proxy.upstream.open(), "source", LARGE))
    store = s3_proxy.bucket.open()
    s3_proxy.rule = first(fault, when)
    with pytest.raises(Transient):
        store.copy("source", seen, "copy", Expect.ABSENT, {})
    assert store.stat("copy") is None
    assert minio.open_uploads(s3_proxy.bucket) == []


def test_a_copy_notices_a_changed_source_where_the_store_does_not(s3_proxy: Proxy) -> None:
    direct = s3_proxy.upstream.open()
    seen = Stat(len(LARGE), put(direct, "source", LARGE))
    put(direct, "source", LARGE[::-1])
    s3_proxy.rule = lambda _: RewriteHeaders({"x-amz-copy-source-if-match": None})
    with pytest.raises(Conflict):
        s3_proxy.bucket.open().copy("source", seen, "copy", Expect.ABSENT, {})


def test_a_small_copy_does_not_store_a_byte_flipped_on_the_way_down(s3_proxy: Proxy) -> None:
    store = s3_proxy.bucket.open()
    seen = Stat(7, put(store, "source", b"payload"))
    s3_proxy.rule = first(faults.FlipReplyByte(), lambda request: request.method == "GET")
    with pytest.raises(Transient):
        store.copy("source", seen, "copy", Expect.ABSENT, {})
    assert store.stat("copy") is None


def test_a_completion_can_be_sent_again_unless_it_collided(s3_proxy: Proxy) -> None:
    store = s3_proxy.bucket.open()
    upload = send_parts(store, "key", b"data")
    for fault, error in [
        (faults.ErrorInside200(), Transient),
        (faults.FlipRequestByte(), Transient),
        (Refuse(409), UploadGone),
    ]:
        s3_proxy.rule = first(fault, is_completion)
        with pytest.raises(error):
            store.complete("key", *upload, Expect.ABSENT, {})
    assert store.stat("key") is None


def test_a_swap_on_a_key_deleted_at_the_last_moment_is_a_conflict(s3_proxy: Proxy) -> None:
    store = s3_proxy.bucket.open()
    version = put(store, "key", b"1")
    s3_proxy.rule = first(Refuse(404, "NoSuchKey"), lambda request: request.is_write)
    with pytest.raises(Conflict):
        put(store, "key", b"2", version)


def test_a_listing_follows_its_pages_and_fails_with_any_of_them(s3_proxy: Proxy) -> None:
    store = s3_proxy.bucket.open()
    for key in "abcde":
        put(store, key, b"")

    def two_to_a_page(exchange: Exchange) -> Reply | None:
        return RewriteHeaders({})(replace(exchange, target=f"{exchange.target}&max-keys=2"))

    s3_proxy.rule = lambda _: two_to_a_page
    assert [listed.key for listed in store.list("")] == list("abcde")
    s3_proxy.rule = lambda request: Refuse(500) if "continuation-token" in request.query else two_to_a_page
    with pytest.raises(Transient):
        store.list("")


def test_a_web_page_in_place_of_a_reply_is_neither_an_empty_store_nor_an_object(s3_proxy: Proxy) -> None:
    store = s3_proxy.bucket.open()
    s3_proxy.rule = lambda _: lambda _: Reply(200, body=b"<html><body>Please sign in</body></html>")
    for call in (lambda: store.list(""), lambda: store.stat("key"), lambda: read(store, "key")):
        with pytest.raises(Transient):
            call()


def test_a_store_that_ignores_ranges_does_not_give_the_wrong_bytes(s3_proxy: Proxy) -> None:
    store = s3_proxy.bucket.open()
    put(store, "key", b"0123456789")
    s3_proxy.rule = lambda _: RewriteHeaders({"range": None})
    assert store.get("key", 0, 3)[0] == b"012"
    with pytest.raises(StoreError, match="does not serve ranges"):
        store.get("key", 3, 3)


def test_a_rewritten_credentials_file_is_read_without_a_restart(s3_bucket: Bucket, tmp_path: Path) -> None:
    file = tmp_path / "credentials"
    store = without_keys(s3_bucket, AWS_SHARED_CREDENTIALS_FILE=str(file)).open()
    with pytest.raises(Denied, match="AWS_ACCESS_KEY_ID"):
        store.stat("key")
    for text in ("aws_secret_access_key hunter2", f"aws_access_key_id={ACCESS_KEY}\naws_secret_access_key=hunter2"):
        file.write_text(f"[default]\n{text}\n")
        with pytest.raises(Denied) as refusal:
            store.stat("key")
        assert "hunter2" not in str(refusal.value)
    file.write_text(f"[default]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n")
    assert store.stat("key") is None


def test_a_token_that_cannot_be_sent_is_not_quoted(s3_bucket: Bucket) -> None:
    store = replace(s3_bucket, env=s3_bucket.env | {"AWS_SESSION_TOKEN": "hunter2\nx"}).open()
    with pytest.raises(Denied) as refusal:
        store.stat("key")
    assert "hunter2" not in str(refusal.value)


def test_a_private_authority_is_trusted_only_when_named(s3_https_bucket: Bucket) -> None:
    env = dict(s3_https_bucket.env)
    authority = env.pop("AWS_CA_BUNDLE")
    bucket = replace(s3_https_bucket, env=env)
    for ca_bundle in (None, os.devnull + ".pem"):
        with pytest.raises(StoreError, match="--ca-bundle") as refusal:
            bucket.open(ca_bundle=ca_bundle).stat("key")
        assert not isinstance(refusal.value, Transient)
    assert bucket.open(ca_bundle=authority).stat("key") is None


def test_the_endpoint_may_come_from_the_environment_and_must_be_a_url(s3_bucket: Bucket) -> None:
    assert s3_bucket.open(endpoint_url=None).list("") == []
    with pytest.raises(StoreError, match=re.escape("https://host:port")):
        s3_bucket.open(endpoint_url=s3_bucket.endpoint.removeprefix("http://")).list("")


def test_an_upload_outlives_a_restart_of_the_server(minio: Minio, s3_bucket: Bucket) -> None:
    store = s3_bucket.open()
    upload = send_parts(store, "key", b"data")
    minio.stop()
    with pytest.raises(Transient):
        store.stat("key")
    minio.start()
    store.complete("key", *upload, Expect.ABSENT, {})
    assert read(store, "key") == b"data"
