"""What the GCS and Azure adapters must both make of the network: one attempt, and an error of the right kind."""

import io
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import pytest

from ckptsync.errors import UsageError
from ckptsync.stores.base import (
    BadChecksum,
    Body,
    Conflict,
    Denied,
    Expect,
    Forbidden,
    Store,
    StoreError,
    Transient,
    UploadGone,
)
from tests.support.local_http import Answer, Call
from tests.support.objects import put, read, send_parts
from tests.support.proxy import ErrorInside200, Fault, FlipRequestByte, LostReply, Proxy, Refuse, first
from tests.support.relay import Relay, private_tls
from tests.support.servers import Bucket

DATA = bytes(range(256)) * 40
T = TypeVar("T")


@pytest.fixture(params=["gcs", "azure"])
def bucket(request: pytest.FixtureRequest) -> Bucket:
    return request.getfixturevalue(f"{request.param}_bucket")


@pytest.fixture
def relay(bucket: Bucket) -> Iterator[Relay]:
    with Relay(bucket.endpoint) as relay:
        yield relay


@pytest.fixture
def store(bucket: Bucket, relay: Relay) -> Store:
    return bucket.via(relay.endpoint).open()


def every_call(store: Store) -> list[Callable[[], object]]:
    body = Body.of(DATA, store.checksum_kind)
    put(store, "key", DATA)
    seen, upload = store.stat("key"), send_parts(store, "new", DATA)
    assert seen is not None
    return [
        lambda: store.stat("key"),
        lambda: store.get("key", 0, 9),
        lambda: store.list(""),
        lambda: store.put("new", body, Expect.ABSENT, {}),
        lambda: store.copy("key", seen, "new", Expect.ABSENT, {}),
        lambda: store.put_part("new", store.begin("new", {}), 1, body),
        lambda: store.complete("new", *upload, Expect.ABSENT, {}),
        lambda: store.discard("new"),
        lambda: store.delete("key"),
    ]


def hang_up(call: Call) -> Answer:
    raise ConnectionResetError


@pytest.mark.parametrize(
    ("intercept", "kind"),
    [
        *[pytest.param(lambda _, s=s: Answer(s), Transient, id=str(s)) for s in (408, 409, 429, 500, 503)],
        pytest.param(hang_up, Transient, id="reset"),
        pytest.param(lambda _: Answer(403), Denied, id="403"),
        pytest.param(lambda _: Answer(404, b"<html>No such object</html>"), StoreError, id="another server's 404"),
        pytest.param(lambda _: Answer(200, b"<Error><Code>InternalError</Code></Error>"), Transient, id="200"),
    ],
)
def test_each_call_tries_once_and_says_what_went_wrong(store: Store, relay: Relay, intercept, kind) -> None:
    calls = every_call(store)
    relay.intercept = intercept
    for number, call in enumerate(calls):
        relay.calls.clear()
        with pytest.raises(StoreError) as raised:
            call()
        sent = [(each.method, each.path, each.query) for each in relay.calls]
        assert (number, Denied if raised.type is Forbidden else raised.type, sent.count(sent[0])) == (number, kind, 1)


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_download_is_not_returned(store: Store, relay: Relay, damage: str) -> None:
    def spoil(call: Call) -> Answer | None:
        answer = relay.forward(call)
        if answer.body != DATA:
            return answer
        spoiled.append(call)
        body = DATA[:100] if damage == "cut" else DATA[::-1]
        return Answer(answer.status, body, {**answer.headers, "Connection": "close"})

    spoiled: list[Call] = []
    put(store, "key", DATA)
    relay.intercept = spoil
    with pytest.raises(Transient):
        read(store, "key")
    assert len(spoiled) == 1


def test_a_silent_server_is_given_up_on(bucket: Bucket, relay: Relay) -> None:
    released = threading.Event()
    relay.intercept = lambda call: released.wait(20) and None
    store = bucket.via(relay.endpoint).open(request_timeout=0.2)
    try:
        for call in (lambda: store.stat("key"), lambda: store.list(""), lambda: put(store, "key", DATA)):
            with pytest.raises(Transient, match="imeout"):
                call()
    finally:
        released.set()


def test_a_listing_whose_second_page_fails_is_an_error(store: Store, relay: Relay) -> None:
    def one_to_a_page(call: Call) -> Answer:
        if fail and call.query.keys() & {"pageToken", "marker"}:
            return Answer.json({"error": "not a page"})
        if "comp" not in call.query:
            return relay.forward(replace(call, query=call.query | {"maxResults": "1"}))
        # Azure's signature covers the query, so its first page is cut here instead.
        page = relay.forward(call)
        if "marker" in call.query:
            return page
        head, _, rest = page.body.partition(b"</Blob>")
        marker = rest.partition(b"<Name>")[2].partition(b"/b</Name>")[0] + b"/a"
        tail = b"</Blob></Blobs><NextMarker>%s</NextMarker></EnumerationResults>" % marker
        return Answer(200, head + tail, {"Content-Type": "application/xml"})

    put(store, "a", b"")
    put(store, "b", b"")
    relay.intercept, fail = one_to_a_page, False
    assert [listed.key for listed in store.list("")] == ["a", "b"]
    fail = True
    with pytest.raises(Transient):
        store.list("")


@pytest.mark.parametrize("fault", [FlipRequestByte(), LostReply(), ErrorInside200()], ids=lambda f: type(f).__name__)
def test_an_upload_in_parts_outlasts_a_fault_at_each_write(bucket: Bucket, fault: Fault) -> None:
    def sent_twice(call: Callable[[], T]) -> T:
        proxy.rule = first(fault, lambda request: request.is_write)
        with pytest.raises(Transient):
            call()
        return call()

    with Proxy(bucket) as proxy:
        store = proxy.bucket.open()
        upload = store.begin("key", {})
        receipt = sent_twice(lambda: store.put_part("key", upload, 1, Body.of(DATA, store.checksum_kind)))
        if isinstance(fault, FlipRequestByte) and proxy.cloud == "az":
            fault = Refuse(400, "InvalidXmlDocument")  # The service's answer to a broken block list. Azurite's is bare.
        with suppress(UploadGone, Conflict):  # The first sending may have landed.
            sent_twice(lambda: store.complete("key", upload, [receipt], Expect.ABSENT, {}))
        assert read(store, "key") == DATA


def test_no_request_is_logged(store: Store, caplog: pytest.LogCaptureFixture) -> None:
    caplog.set_level(logging.INFO)
    put(store, "key", DATA)
    assert caplog.messages == []


def test_a_body_is_sent_as_it_is_read(bucket: Bucket) -> None:
    class Endless(io.RawIOBase):
        def read(self, size: int = -1) -> bytes:
            nonlocal taken
            taken += size
            assert 0 < taken < 64 << 20, "far more was read than the socket could take"
            return bytes(size)

    with socket.create_server(("127.0.0.1", 0)) as never_reads:
        store = bucket.via(f"http://127.0.0.1:{never_reads.getsockname()[1]}").open(request_timeout=0.2)
        body = replace(Body.of(b"", store.checksum_kind), open=Endless, size=1 << 30)
        for send in (lambda: store.put("key", body, Expect.ABSENT, {}), lambda: store.put_part("key", "a", 1, body)):
            taken = 0
            with pytest.raises(Transient):
                send()
            assert taken


def test_a_file_that_shrank_fails_at_once(store: Store) -> None:
    shrunk = replace(Body.of(DATA, store.checksum_kind), open=lambda: io.BytesIO(DATA[:10]))
    with pytest.raises(BadChecksum):
        store.put("key", shrunk, Expect.ABSENT, {})
    assert store.stat("key") is None


def test_a_private_authority_is_trusted_only_when_named(
    bucket: Bucket, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    private_tls(tmp_path / "other.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "other.pem"))
    with Relay(bucket.endpoint, private_tls(tmp_path / "ca.pem")) as relay:
        secure = bucket.via(relay.endpoint)
        with pytest.raises(StoreError, match="--ca-bundle") as raised:
            secure.open().list("")
        assert raised.type is StoreError
        put(secure.open(ca_bundle=str(tmp_path / "ca.pem")), "key", DATA)
    assert read(bucket.open(), "key") == DATA


def test_the_proxy_variables_are_honoured(bucket: Bucket, relay: Relay, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HTTP_PROXY", relay.endpoint)
    put(bucket.open(), "key", DATA)
    assert len(relay.calls) == 1
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert read(bucket.open(), "key") == DATA
    assert len(relay.calls) == 1


@pytest.mark.parametrize("setting", [{"endpoint_url": "127.0.0.1:1"}, {"ca_bundle": "/no/such/file"}])
def test_a_wrong_setting_is_named(bucket: Bucket, setting: dict[str, str]) -> None:
    store = bucket.open(**setting)
    with pytest.raises(UsageError, match=f"--{next(iter(setting)).replace('_', '-')}"):
        store.list("")


def test_a_server_that_restarts_keeps_an_upload(bucket: Bucket, request: pytest.FixtureRequest) -> None:
    server = request.getfixturevalue("gcs_server" if bucket.url.startswith("gs:") else "azurite")
    store = bucket.open()
    upload = send_parts(store, "key", DATA, 4096)
    server.stop()
    with pytest.raises(Transient):
        store.complete("key", *upload, Expect.ABSENT, {})
    server.start()
    store.complete("key", *upload, Expect.ABSENT, {})
    assert read(store, "key") == DATA
