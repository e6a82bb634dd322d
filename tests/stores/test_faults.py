"""How each cloud's adapter reports each fault of the proxy; which also shows that the faults do what they say."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from ckptsync.stores.base import BadChecksum, Denied, Expect, NoBucket, Store, StoreError, Transient
from tests.support import proxy as faults
from tests.support.objects import put, read
from tests.support.proxy import Fault, Proxy, Refuse, first
from tests.support.servers import Bucket

PASSING_FAULTS = {
    "500": Refuse(500),
    "503": Refuse(503),
    "429": Refuse(429),
    "reset": faults.Reset(),
}


@pytest.fixture
def proxy(cloud_bucket: Bucket) -> Iterator[Proxy]:
    with Proxy(cloud_bucket) as proxy:
        yield proxy


@pytest.fixture
def store(proxy: Proxy) -> Store:
    return proxy.bucket.open()


def always(fault: Fault) -> faults.Rule:
    return lambda _: fault


def test_opening_a_store_sends_nothing_and_requests_are_recorded(proxy: Proxy, store: Store) -> None:
    assert proxy.requests == []
    put(store, "a b/é", b"x" * 1000)
    assert read(store, "a b/é") == b"x" * 1000
    write, *_, get = proxy.requests
    assert (write.key, write.is_write, write.size >= 1000, write.status in (200, 201)) == ("a b/é", True, True, True)
    assert (get.key, get.is_write, get.size) == ("a b/é", False, 0)


def test_a_passing_fault_is_transient_and_is_not_retried_by_the_sdk(proxy: Proxy, store: Store) -> None:
    for name, fault in PASSING_FAULTS.items():
        proxy.rule = always(fault)
        for call in (
            lambda: put(store, name, b"x", Expect.ABSENT),  # noqa: B023
            lambda: store.stat("key"),
            lambda: store.get("key", 0, 1),
            lambda: store.list(""),
        ):
            proxy.requests.clear()
            with pytest.raises(Transient):
                call()
            assert len(proxy.requests) == 1, name
    proxy.heal()
    assert store.list("") == []


@pytest.mark.parametrize("fault", [Refuse(409), faults.ErrorInside200()], ids=["409", "error inside a 200"])
def test_a_create_that_stored_nothing_is_neither_a_success_nor_a_conflict(
    proxy: Proxy, store: Store, fault: Fault
) -> None:
    proxy.rule = first(fault)
    with pytest.raises(Transient):
        put(store, "key", b"x", Expect.ABSENT)
    assert store.stat("key") is None


def test_a_hung_connection_times_out(proxy: Proxy) -> None:
    proxy.rule = always(faults.Hang())
    with pytest.raises(Transient):
        proxy.bucket.open(request_timeout=0.2).stat("key")


@pytest.mark.parametrize("fault", [Refuse(403), faults.ExpiredToken()], ids=["denied", "expired"])
def test_a_refusal_never_reads_as_absent(proxy: Proxy, store: Store, fault: Fault) -> None:
    proxy.rule = always(fault)
    for call in (lambda: store.stat("key"), lambda: store.list(""), lambda: put(store, "key", b"x")):
        with pytest.raises(Denied):
            call()


@pytest.mark.parametrize("status", [400, 403, 503])
def test_an_error_carries_the_request_id(proxy: Proxy, store: Store, status: int) -> None:
    header = {"s3": "x-amz-request-id", "gs": "X-GUploader-UploadID", "az": "x-ms-request-id"}[proxy.cloud]

    def refuse(exchange: faults.Exchange) -> faults.Reply:
        reply = Refuse(status)(exchange)
        return replace(reply, headers=reply.headers | {header: "4442587FB7D0A2F9"})

    proxy.rule = always(refuse)
    for call in (lambda: store.stat("key"), lambda: put(store, "key", b"x")):
        with pytest.raises(StoreError, match="request id 4442587FB7D0A2F9"):
            call()


def test_a_missing_bucket_is_not_a_missing_key(cloud_bucket: Bucket) -> None:
    store = replace(cloud_bucket, url=cloud_bucket.url.replace("://", "://no-such-")).open()
    for call in (lambda: store.get("key", 0, 1), lambda: store.list(""), lambda: put(store, "key", b"x")):
        with pytest.raises(NoBucket):
            call()


def test_a_write_whose_reply_is_lost_has_happened(proxy: Proxy, store: Store) -> None:
    proxy.rule = first(faults.LostReply())
    with pytest.raises(Transient):
        put(store, "key", b"x", Expect.ABSENT)
    assert read(store, "key") == b"x"
    assert proxy.requests[0].status is None


def test_a_late_write_lands_when_it_is_released(proxy: Proxy, store: Store) -> None:
    proxy.rule = first(late := faults.LateWrite())
    with pytest.raises(Transient):
        put(store, "key", b"late", Expect.ABSENT)
    assert store.stat("key") is None
    assert late.release() in ([200], [201])
    assert read(store, "key") == b"late"


def test_a_held_write_keeps_no_other_request_waiting(proxy: Proxy, store: Store) -> None:
    proxy.rule = first(hold := faults.Hold(), lambda request: request.key == "held", skip=1)
    assert store.stat("held") is None
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(put, store, "held", b"x")
        assert hold.reached.wait(30)
        assert store.stat("held") is None
        hold.release()
        writing.result()
    assert read(store, "held") == b"x"


def test_a_byte_flipped_on_the_way_up_is_refused(proxy: Proxy, store: Store) -> None:
    proxy.rule = first(faults.FlipRequestByte())
    with pytest.raises(BadChecksum):
        put(store, "key", b"payload")
    assert store.stat("key") is None


def test_a_reply_cut_short_is_not_a_shorter_object_or_listing(proxy: Proxy, store: Store) -> None:
    put(store, "key", b"0123456789")
    proxy.rule = always(faults.CutReply())
    for call in (lambda: read(store, "key"), lambda: store.list("")):
        with pytest.raises(Transient):
            call()
