"""How the S3 adapter finds its endpoint and its credentials, and what it makes of the network."""

import base64
import gc
import io
import json
import os
import select
import shutil
import socket
import socketserver
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from ckptsync.stores import key_finder, open_store
from ckptsync.stores.base import (
    MIN_PART_SIZE,
    Body,
    Conflict,
    Denied,
    Expect,
    StoreError,
    Transient,
    UploadGone,
)
from ckptsync.stores.s3.keys import Keys
from ckptsync.transfer.jobs import SourceChanged
from tests.support.local_http import Answer, LocalHttp
from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.objects import put, read
from tests.support.proxy import Refuse, Reply, RewriteHeaders, first
from tests.support.relay import Relay, private_tls


def error(code, more=""):
    return f"<Error><Code>{code}</Code>{more}</Error>".encode()


@pytest.mark.parametrize(
    "misplaced",
    [
        Answer(301, error("PermanentRedirect"), {"x-amz-bucket-region": "eu-west-3"}),
        Answer(400, error("AuthorizationHeaderMalformed", "<Region>eu-west-3</Region>")),
        Answer(400, error("IllegalLocationConstraintException")),
    ],
    ids=["header", "body", "neither"],
)
def test_a_bucket_is_followed_to_its_region(s3_bucket, misplaced):
    def only_in_paris(call):
        is_in_paris = "/eu-west-3/" in call.headers["authorization"]
        if call.method == "HEAD" and call.path.count("/") == 1:
            return Answer(200 if is_in_paris else 400, b"", {"x-amz-bucket-region": "eu-west-3"})
        return None if is_in_paris else misplaced

    with Relay(s3_bucket.endpoint) as relay:
        relay.intercept = only_in_paris
        store = s3_bucket.via(relay.endpoint).open()
        put(store, "key", b"data")
        relay.calls.clear()
        assert (read(store, "key"), len(relay.calls)) == (b"data", 1)
        assert s3_bucket.via(relay.endpoint).open().stat("key").size == 4

        relay.intercept = lambda _: misplaced
        with pytest.raises(StoreError, match="another region"):
            read(store, "key")


def test_every_page_of_unfinished_uploads_is_cleared(s3_bucket):
    def answer(call):
        if call.method == "DELETE":
            aborted.append(call.query["uploadId"])
            return Answer(204)
        number = int(call.query.get("upload-id-marker", 0)) + 1
        page = f"""<ListMultipartUploadsResult><IsTruncated>{str(number < 3).lower()}</IsTruncated>
            <NextKeyMarker>runs/one/key</NextKeyMarker><NextUploadIdMarker>{number}</NextUploadIdMarker>
            <Upload><Key>runs/one/key</Key><UploadId>{number}</UploadId></Upload>
            <Upload><Key>runs/one/key2</Key><UploadId>a neighbour's</UploadId></Upload></ListMultipartUploadsResult>"""
        return Answer(200, page.encode())

    aborted = []
    with LocalHttp(answer) as server:
        s3_bucket.via(server.endpoint).open().discard("key")
    assert aborted == ["1", "2", "3"]


@pytest.mark.parametrize("name", ["s3_bucket", "s3_https_bucket"])
def test_a_large_body_that_is_refused_unread_is_not_taken_for_an_outage(request, name):
    bucket = request.getfixturevalue(name)
    store, body = bucket.open(), Body.of(bytes(4 * MIN_PART_SIZE), "crc32c")
    put(store, "key", b"first")
    upload = store.begin("other", {})
    store.discard("other")
    with pytest.raises(Conflict):
        store.put("key", body, Expect.ABSENT, {})
    with pytest.raises(UploadGone):
        store.put_part("other", upload, 1, body)
    assert read(store, "key") == b"first"
    with pytest.raises(Denied):
        replace(bucket, env=bucket.env | {"AWS_SECRET_ACCESS_KEY": "wrong"}).open().put("new", body, Expect.ABSENT, {})


def test_a_refused_write_does_not_break_the_next_request(s3_https_bucket):
    store = s3_https_bucket.open()
    put(store, "key", b"first")
    for _ in range(60):
        with pytest.raises(Conflict):
            put(store, "key", b"second", Expect.ABSENT)


@contextmanager
def raw_server(reply):
    """Gives this to the first bytes of each connection. Then it reads no more, and hangs up only if it said so."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(4096)
            self.request.sendall(reply)
            if b"Connection: close" not in reply:
                ended.wait()

    ended = threading.Event()
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            ended.set()
            server.shutdown()


def test_a_refusal_is_heard_from_a_server_that_never_reads_the_body(s3_bucket):
    body = error("ExpiredToken")
    with raw_server(b"HTTP/1.1 400 No\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)) as endpoint:
        store = s3_bucket.via(endpoint).open()
        with pytest.raises(Denied, match="expired"):
            put(store, "key", bytes(4 * MIN_PART_SIZE))


def test_a_refusal_that_is_cut_short_is_not_final(s3_bucket):
    cut = b"HTTP/1.1 400 No\r\nConnection: close\r\nContent-Length: 99\r\n\r\n<Error><Code>RequestTime"
    with raw_server(cut) as endpoint, pytest.raises(Transient):
        s3_bucket.via(endpoint).open().delete("key")


def test_an_error_inside_a_200_is_no_success(s3_proxy):
    s3_proxy.rule = lambda _: lambda _: Reply(200, {"ETag": '"e"'}, error("InternalError"))
    store = s3_proxy.bucket.open()
    for call in (lambda: store.delete("key"), lambda: put(store, "key", b"data")):
        with pytest.raises(Transient):
            call()


def test_a_region_that_cannot_be_does_not_spoil_later_requests(s3_proxy):
    s3_proxy.rule = first(lambda _: Reply(301, {"x-amz-bucket-region": "no such/place"}))
    store = s3_proxy.bucket.open()
    with pytest.raises(StoreError):
        store.stat("key")
    assert store.stat("key") is None


def test_a_renewal_that_hangs_holds_up_only_its_own_request(s3_bucket):
    def find_keys(refused):
        if given:
            renewing.set()
            assert released.wait(60)
        given.append(Keys(ACCESS_KEY, SECRET_KEY, None, good_for=1e-9))
        return given[-1]

    given, renewing, released = [], threading.Event(), threading.Event()
    store = open_store(s3_bucket.spec(), find_keys)
    put(store, "key", b"data")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(read, store, "key")
        assert renewing.wait(60)
        assert (read(store, "key"), held.done()) == (b"data", False)
        released.set()
    assert held.result() == b"data"


def test_no_request_goes_out_with_refused_credentials_while_others_are_found(s3_bucket):
    def find_keys(refused):
        if refused is None:
            return Keys(ACCESS_KEY, "rotated away", None, 60)
        renewing.set()
        assert released.wait(60)
        return Keys(ACCESS_KEY, SECRET_KEY, None, 60)

    renewing, released = threading.Event(), threading.Event()
    store = open_store(s3_bucket.spec(), find_keys)
    with pytest.raises(Denied):
        store.list("")
    with ThreadPoolExecutor() as pool:
        renewer = pool.submit(store.list, "")
        assert renewing.wait(60)
        other = pool.submit(store.list, "")
        wait([other], timeout=1)  # Its time to go wrong. It is right not to end.
        released.set()
    assert renewer.result() == other.result() == []


def test_a_missing_permission_does_not_have_credentials_fetched_each_time(s3_proxy):
    asked = []
    store = open_store(s3_proxy.bucket.spec(), lambda _: asked.append(1) or Keys(ACCESS_KEY, SECRET_KEY, None, 60))
    s3_proxy.rule = lambda _: Refuse(403)
    for _ in range(10):
        with pytest.raises(Denied):
            store.discard("key")
    assert len(asked) == 2


def test_a_body_that_breaks_off_leaves_no_socket_open(s3_bucket):
    class Breaking(io.BytesIO):
        def read(self, size=-1):
            raise SourceChanged

    def sockets():
        return {each.laddr for each in psutil.Process().net_connections() if each.raddr[1:] == (port,)}

    store, whole = s3_bucket.open(), Body.of(bytes(1 << 20), "crc32c")
    port = urlsplit(s3_bucket.endpoint).port
    before = sockets()
    gc.disable()
    try:
        for _ in range(5):
            with pytest.raises(SourceChanged):
                store.put(
                    "key", Body(lambda: Breaking(bytes(whole.size)), whole.size, whole.checksum), Expect.ABSENT, {}
                )
        assert sockets() <= before
    finally:
        gc.enable()


@pytest.mark.parametrize(("status", "meaning"), [(503, Transient), (403, Denied)])
def test_an_outage_of_a_containers_credentials_is_not_a_refusal(s3_bucket, monkeypatch, status, meaning):
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    spec = s3_bucket.spec()
    with LocalHttp(lambda _: Answer(status)) as agent:
        del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
        os.environ["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = agent.endpoint
        with pytest.raises(meaning):
            key_finder(spec)(None)


def test_a_credential_process_that_prints_no_object_is_a_wrong_setting(s3_bucket, tmp_path):
    spec = s3_bucket.spec()
    (tmp_path / "config").write_text("[default]\ncredential_process = echo null\n")
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    os.environ["AWS_CONFIG_FILE"] = str(tmp_path / "config")
    with pytest.raises(StoreError, match="AWS settings"):
        key_finder(spec)(None)


@contextmanager
def tunnelling_proxy(port, tls):
    """Leads every CONNECT to this port on loopback. Gives its own port, and what it was asked."""

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            self.request = tls.wrap_socket(self.request, server_side=True) if tls else self.request
            asked.append(self.request.recv(4096).decode())
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                other = {server: self.request, self.request: server}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    asked = []
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        yield proxy.server_address[1], asked
        proxy.shutdown()


@pytest.mark.parametrize("scheme", ["", "https://"])
def test_https_goes_through_a_proxy_that_wants_a_password(s3_https_bucket, tmp_path, scheme):
    server, data, authorities = urlsplit(s3_https_bucket.endpoint), os.urandom(1 << 20), tmp_path / "ca.pem"
    tls = private_tls(authorities)
    authorities.write_text(authorities.read_text() + Path(s3_https_bucket.env["AWS_CA_BUNDLE"]).read_text())
    with tunnelling_proxy(server.port, tls if scheme else None) as (port, asked):
        os.environ["HTTPS_PROXY"] = f"{scheme}me:p%40s@127.0.0.1:{port}"
        store = s3_https_bucket.open(ca_bundle=str(authorities))
        put(store, "key", data)
        assert read(store, "key") == data
    [connect] = asked
    assert connect.startswith(f"CONNECT {server.netloc} ")
    assert base64.b64encode(b"me:p@s").decode() in connect


def test_http_goes_through_a_proxy_unless_it_is_exempt(s3_bucket):
    with Relay(s3_bucket.endpoint) as relay:
        os.environ["HTTP_PROXY"] = relay.endpoint
        put(s3_bucket.open(), "key", b"data")
        os.environ["NO_PROXY"] = "127.0.0.1"
        assert read(s3_bucket.open(), "key") == b"data"
    assert [call.method for call in relay.calls] == ["PUT"]


def test_workers_get_credentials_that_are_renewed_during_an_upload(s3_proxy, cli, tmp_path):
    """Each token is near its end when it is given, so the SDK fetches another whenever it is asked."""
    keys = {"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY}
    (tmp_path / "issue.py").write_text(
        "import json, os, time, uuid\n"
        f"print(os.getppid(), file=open('{tmp_path}/askers', 'a'))\n"
        "end = time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime(time.time() + 100))\n"
        f"print(json.dumps({json.dumps(keys)} | {{'SessionToken': uuid.uuid4().hex, 'Expiration': end}}))"
    )
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {sys.executable} -S {tmp_path}/issue.py\n")
    env = {name: value for name, value in s3_proxy.bucket.env.items() if "KEY" not in name}
    bucket = replace(s3_proxy.bucket, env=env | {"AWS_CONFIG_FILE": str(tmp_path / "config")})
    s3_proxy.rule = lambda _: RewriteHeaders({"x-amz-security-token": None})
    data = os.urandom(2 * MIN_PART_SIZE + 1)
    (run := tmp_path / "run").mkdir()
    (run / "samples.bin").write_bytes(data)

    syncing = cli.on(bucket).sync(run)
    tokens = [each.headers["x-amz-security-token"] for each in s3_proxy.requests if "partNumber" in each.query]
    assert len(tokens) == len(set(tokens)) == 3
    assert read(s3_proxy.upstream.open(), "samples.bin") == data
    assert set((tmp_path / "askers").read_text().split()) == {str(syncing.pid)}, "the workers borrow them"


def test_the_authorities_are_read_again_only_once_they_have_changed(s3_https_bucket, tmp_path, monkeypatch):
    readings, read = [], ssl.SSLContext.load_verify_locations
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *a: readings.append(a) or read(*a))
    authorities = Path(shutil.copy(s3_https_bucket.env["AWS_CA_BUNDLE"], tmp_path))
    store = s3_https_bucket.open(ca_bundle=str(authorities))

    def connect():
        assert store.stat("absent") is None
        with store._calling("") as client:
            client.close()
        return len(readings)

    assert [connect(), connect()] == [1, 1]
    os.utime(authorities, (0, 0))
    assert connect() == 2
