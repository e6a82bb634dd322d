"""The probe, against a MinIO that the proxy dresses up as lesser stores."""

import pytest
from structlog.testing import capture_logs

from ckptsync.stores import probe as probe_module
from ckptsync.stores.base import Denied, StoreError, Transient
from ckptsync.stores.probe import probe
from ckptsync.stores.spec import Location, Quirks
from tests.support.minio import Minio
from tests.support.proxy import Fault, LostReply, Proxy, Refuse, Request, RewriteHeaders, Rule, first

CRC32C = "x-amz-checksum-crc32c"


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(probe_module, "WRITE_INTERVAL", 0)


def ignoring(*headers: str) -> Rule:
    return lambda _: RewriteHeaders(dict.fromkeys(headers))


def refusing(header: str, fault: Fault) -> Rule:
    return lambda request: fault if header in request.headers else None


def is_swap(request: Request) -> bool:
    return "if-match" in request.headers


def leftovers(minio: Minio, proxy: Proxy) -> int:
    return minio.client.list_objects_v2(Bucket=Location.parse(proxy.bucket.url).bucket)["KeyCount"]


def test_a_sound_store_is_asked_little_and_left_clean(minio: Minio, s3_proxy: Proxy) -> None:
    with capture_logs() as logs:
        assert probe(s3_proxy.bucket.spec()).quirks == Quirks()
    assert logs == []
    assert len(s3_proxy.requests) <= 10
    assert sum(request.method == "PUT" and request.status == 200 for request in s3_proxy.requests) == 2
    assert leftovers(minio, s3_proxy) == 0


@pytest.mark.parametrize(
    "rule",
    [
        pytest.param(ignoring("if-none-match"), id="ignores create-only"),
        pytest.param(ignoring("if-match"), id="ignores swaps"),
        pytest.param(refusing("if-none-match", Refuse(501)), id="has no create-only"),
        pytest.param(refusing("if-match", Refuse(501)), id="has no swaps"),
        pytest.param(refusing("if-match", Refuse(412)), id="refuses every swap"),
    ],
)
def test_a_store_without_conditions_needs_a_single_writer(minio: Minio, s3_proxy: Proxy, rule: Rule) -> None:
    s3_proxy.rule = rule
    with pytest.raises(StoreError, match="--single-writer"):
        probe(s3_proxy.bucket.spec())
    assert probe(s3_proxy.bucket.spec(single_writer=True)).single_writer
    assert leftovers(minio, s3_proxy) == 0


def test_a_store_that_wants_bare_etags_gets_them(s3_proxy: Proxy) -> None:
    s3_proxy.rule = lambda request: Refuse(412) if '"' in request.headers.get("if-match", "") else None
    assert probe(s3_proxy.bucket.spec()).quirks == Quirks(unquoted_etags=True)


@pytest.mark.parametrize(
    "rule",
    [
        pytest.param(ignoring(CRC32C), id="ignored"),
        pytest.param(refusing(CRC32C, Refuse(400)), id="invalid"),
        pytest.param(refusing(CRC32C, Refuse(501)), id="not implemented"),
        pytest.param(refusing(CRC32C, Refuse(400, "BadDigest")), id="always wrong"),
    ],
)
def test_md5_stands_in_for_crc32c(minio: Minio, s3_proxy: Proxy, rule: Rule) -> None:
    s3_proxy.rule = rule
    with capture_logs() as logs:
        assert probe(s3_proxy.bucket.spec()).quirks == Quirks("md5")
    assert logs == []
    assert leftovers(minio, s3_proxy) == 0


def test_a_store_that_checks_nothing_is_used_with_a_warning(s3_proxy: Proxy) -> None:
    s3_proxy.rule = ignoring(CRC32C, "content-md5")
    with capture_logs() as logs:
        probe(s3_proxy.bucket.spec())
    assert [entry["log_level"] for entry in logs] == ["warning"]


@pytest.mark.parametrize("fault", [Refuse(429), LostReply()], ids=["429", "lost reply"])
def test_a_fault_on_the_swap_is_borne_and_is_no_quirk(s3_proxy: Proxy, fault: Fault) -> None:
    s3_proxy.rule = first(fault, is_swap)
    assert probe(s3_proxy.bucket.spec()).quirks == Quirks()


@pytest.mark.parametrize(("status", "error"), [(429, Transient), (403, Denied)])
def test_a_lasting_failure_is_not_taken_for_a_lack_of_conditions(
    s3_proxy: Proxy, status: int, error: type[StoreError]
) -> None:
    s3_proxy.rule = refusing("if-match", Refuse(status))
    with pytest.raises(error):
        probe(s3_proxy.bucket.spec())


def test_a_refusal_of_every_write_is_reported_as_it_is(s3_proxy: Proxy) -> None:
    s3_proxy.rule = lambda _: Refuse(400, "KMS.NotFoundException")
    with pytest.raises(StoreError, match="NotFoundException") as refusal:
        probe(s3_proxy.bucket.spec(kms_key="alias/misspelt"))
    assert "--single-writer" not in str(refusal.value)


def test_a_denied_delete_is_not_fatal(s3_proxy: Proxy) -> None:
    s3_proxy.rule = lambda request: Refuse(403) if request.method == "DELETE" else None
    assert probe(s3_proxy.bucket.spec()).quirks == Quirks()
