"""`doctor` finds each thing that is wrong with a store, says how to mend it, and leaves nothing behind."""

import asyncio
import json
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from ckptsync.cli.doctor_checks import Doctor
from ckptsync.format import keys
from ckptsync.stores.contract import CLAUSES
from tests.faults.rig import MARKED, in_process, is_download, is_part, save, unfinished_uploads
from tests.support.cli import tree
from tests.support.objects import put
from tests.support.proxy import FlipReplyByte, Refuse, Reset, RewriteHeaders, first


def examined(bucket, *, read_only=False, full=False, patience=60, **settings):
    findings = []
    with in_process(bucket, patience=patience) as source:
        doctor = Doctor(source.history.client, bucket.spec(**settings), findings.append)
        asyncio.run(doctor.examine(1, read_only=read_only, full=full))
    return findings


def amiss(findings):
    return {each.check: each.detail for each in findings if each.outcome in ("failed", "warning")}


def test_a_sound_store_passes_and_is_left_as_it_was(request, bucket):
    findings = examined(bucket)
    assert {each.outcome for each in findings} == {"ok"}, amiss(findings)
    assert {"conditional writes", "clock", "upload", "download", "delete"} <= {each.check for each in findings}
    assert bucket.open().list("") == []
    assert not unfinished_uploads(request, bucket)


def refusing(when):
    return lambda request: Refuse(403) if when(request) else None


def is_conditional_completion(request):
    return request.method == "POST" and "if-none-match" in request.headers


def stripping(*headers):
    return lambda request: RewriteHeaders(dict.fromkeys(headers)) if request.is_write else None


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (refusing(bool), {"read": "s3:GetObject", "list": "s3:ListBucket", "write": "s3:PutObject"}),
        (refusing(lambda each: each.is_write), {"write": "s3:PutObject"}),
        (refusing(lambda each: "list-type" in each.query), {"list": "s3:ListBucket"}),
        (refusing(lambda each: each.method == "DELETE" and not each.query), {"delete": "s3:DeleteObject"}),
        (refusing(lambda each: each.method == "GET" and "uploads" in each.query), {"abort": "MultipartUploads"}),
        (refusing(lambda each: "x-amz-copy-source" in each.headers), {"copy": "denied"}),
        (stripping("if-match", "if-none-match"), {"conditional writes": "--single-writer"}),
        (
            lambda each: Refuse(501) if is_conditional_completion(each) else None,
            {"conditional upload": "--single-writer"},
        ),
        (lambda each: each.method == "POST" and stripping("if-match")(each), {"conditional upload": "--single-writer"}),
        (stripping("x-amz-meta-ckptsync-kind"), {"metadata": "drops headers"}),
        (lambda each: FlipReplyByte() if is_download(each) and "-large" in each.key else None, {"download": "proxy"}),
        (first(Refuse(503), is_part), {"steadiness": "sent again"}),
    ],
    ids=[
        "all",
        "write",
        "list",
        "delete",
        "abort",
        "copy",
        "conditions",
        "refused completion",
        "ignored completion",
        "metadata",
        "garbled",
        "unsteady",
    ],
)
def test_each_flaw_is_put_down_to_its_own_check(s3_proxy, rule, expected):
    s3_proxy.rule = rule
    found = amiss(examined(s3_proxy.bucket))
    assert found.keys() == expected.keys()
    assert all(mend in found[check] for check, mend in expected.items()), found


def test_what_ckptsync_can_do_without_is_only_a_warning(s3_proxy):
    s3_proxy.rule = refusing(
        lambda each: "x-amz-copy-source" in each.headers or (not each.is_write and "uploads" in each.query)
    )
    outcomes = {each.check: each.outcome for each in examined(s3_proxy.bucket) if each.outcome != "ok"}
    assert outcomes == {"copy": "warning", "abort": "warning"}


def test_full_tries_the_whole_contract_beside_a_run_and_removes_what_it_wrote(cli, local_bucket, tmp_path):
    save(tmp_path / "run", "step-1")
    ckptsync, stored = cli.on(local_bucket), Path(local_bucket.url)
    ckptsync.with_env(**MARKED).sync(tmp_path / "run")
    before = {path: data for path, data in tree(stored).items() if data}
    findings = ckptsync.json("doctor", "--full", "--size", 1)
    assert {each["outcome"] for each in findings} == {"ok"}
    assert {each["detail"] for each in findings if each["check"] == "contract"} == {each.promise for each in CLAUSES}
    assert {path: data for path, data in tree(stored).items() if data} == before
    assert not list(stored.rglob("doctor-*"))
    ckptsync.run("doctor", local_bucket.url, "--full", "--read-only", code=2)


@pytest.mark.slow
def test_full_names_the_promise_that_a_store_breaks(minio, s3_proxy):
    s3_proxy.rule = lambda each: (
        RewriteHeaders({"range": "bytes=0-9"}) if each.key.endswith("digits") and is_download(each) else None
    )
    [failed] = (each for each in examined(s3_proxy.bucket, full=True) if each.outcome != "ok")
    assert (failed.outcome, failed.detail.partition(":")[0]) == (
        "failed",
        "a range is short only where the object ends",
    )
    assert minio.client.list_objects_v2(Bucket=s3_proxy.bucket.url.split("/")[2])["KeyCount"] == 0
    assert minio.open_uploads(s3_proxy.upstream) == []


@pytest.mark.slow
def test_an_interrupted_doctor_removes_what_it_wrote(cli, minio, s3_proxy):
    doctor = cli.on(s3_proxy.bucket).start("doctor", s3_proxy.bucket.url, "--full", "--size", 1)
    doctor.wait_until(lambda: any("/many/" in each.key for each in s3_proxy.requests[-9:]), "the long listing")
    doctor.signal(signal.SIGINT)
    doctor.wait(None)
    assert minio.client.list_objects_v2(Bucket=s3_proxy.bucket.url.split("/")[2])["KeyCount"] == 0


def test_a_store_that_cannot_be_reached_fails_one_check(s3_proxy):
    absent = replace(s3_proxy.bucket, url="s3://no-such-bucket/run")
    assert "does not exist" in amiss(examined(absent))["read"]
    s3_proxy.rule = lambda _: Reset()
    assert list(amiss(examined(s3_proxy.bucket, patience=0.1))) == ["read"]


def test_a_storage_class_that_the_store_lacks_is_found(s3_bucket):
    assert "--storage-class" in amiss(examined(s3_bucket, storage_class="LUKEWARM"))["write"]


@pytest.mark.parametrize(("ahead", "words"), [(600, "s behind the store"), (-600, "s ahead of the store")])
def test_a_wrong_clock_is_a_warning(gcs_bucket, gcs_contents, ahead, words):
    gcs_contents.clock_ahead = ahead
    found = amiss(examined(gcs_bucket, single_writer=True))
    assert words in found["clock"] and "nothing stops a second writer" in found["conditional writes"]


def test_the_exit_code_and_the_output(cli, s3_proxy):
    ckptsync, dest = cli.on(s3_proxy.bucket), s3_proxy.bucket.url
    s3_proxy.rule = refusing(lambda each: each.is_write)
    assert "AWS_ACCESS_KEY_ID" in ckptsync.run("doctor", dest, "--read-only").stdout
    assert not any(each.is_write for each in s3_proxy.requests)
    lines = [line.split() for line in ckptsync.run("doctor", dest, code=1).stdout.splitlines()]
    assert ["FAILED", "write"] in [line[:2] for line in lines] and ["skipped", "upload"] in [line[:2] for line in lines]
    put(s3_proxy.upstream.open(), keys.POINTER, b"{}")
    findings = json.loads(ckptsync.run("doctor", dest, "--read-only", "--json", code=6).stdout)
    assert [each["check"] for each in findings if each["outcome"] == "failed"] == ["run"]
    ckptsync.run("doctor", dest, "--size", "lots", code=2)
