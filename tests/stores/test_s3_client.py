"""Our requests to S3 are the ones that the AWS SDK would make, to the place where it would send them."""

import base64
import gc
import io
import json
import os
import select
import socket
import socketserver
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, urlsplit
from xml.etree import ElementTree

import boto3
import psutil
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials

from ckptsync.stores import access_finder, open_store
from ckptsync.stores.base import (
    MIN_PART_SIZE,
    Body,
    Conflict,
    Denied,
    Expect,
    Span,
    Stat,
    StoreError,
    Transient,
    UploadGone,
)
from ckptsync.stores.s3 import connections
from ckptsync.stores.s3.signing import Access, Ask, signed
from ckptsync.stores.spec import Location, StoreSpec
from ckptsync.transfer.jobs import SourceChanged
from tests.support.local_http import Answer, LocalHttp
from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.objects import put, read
from tests.support.proxy import Proxy, Reply, RewriteHeaders, first
from tests.support.relay import Relay, keep_to_loopback, private_tls

ODD = "a b/é+%41~'(x)*?#&=.pt"
UPLOAD = "id/+= 1"
# Not every store names a reply's root as S3 does.
AGREEABLE = Reply(
    200, {"ETag": '"e"'}, b'<R><ETag>"e"</ETag><UploadId>u</UploadId><IsTruncated>false</IsTruncated></R>'
)


def test_each_request_is_the_sdks(s3_bucket):
    def record(exchange):
        headers = {name: value for name, value in exchange.headers.items() if name not in unimportant}
        body = exchange.body
        if body.startswith(b"<"):
            body = sorted((element.tag, element.text or "") for element in ElementTree.fromstring(body).iter())
        path, _, query = exchange.target.partition("?")
        sent.append((exchange.method, path, {pair.removesuffix("=") for pair in query.split("&")}, headers, body))
        return AGREEABLE

    unimportant = {"authorization", "user-agent", "expect", "x-amz-date", "x-amz-content-sha256", "content-length"}
    unimportant |= {"amz-sdk-invocation-id", "amz-sdk-request"}
    with Proxy(s3_bucket, lambda _: record) as proxy:
        store = proxy.bucket.open(storage_class="STANDARD_IA", kms_key="alias/k")
        body, sent = Body.of(b"123456789", "crc32c"), []
        store.put(ODD, body, Expect.ABSENT, {"my_name": "a  b"})
        store.begin(ODD, {"my_name": "a  b"})
        store.put_part(ODD, UPLOAD, 2, body)
        store.copy_part(ODD, f"md5:{UPLOAD}", 3, Span(ODD, Stat(99, '"e"'), 5, 10, ""))
        store.complete(ODD, UPLOAD, ['"e" 4waSgw==', '"f"'], '"e"', {})
        store.get(ODD, 0, 7)
        store.delete(ODD)
        store.list("a b/")
        store.discard(ODD)
        ours, sent = sent, []

        config = Config(request_checksum_calculation="when_required", response_checksum_validation="when_required")
        sdk = boto3.Session().client("s3", config=config)
        location = Location.parse(s3_bucket.url)
        at = {"Bucket": location.bucket, "Key": location.prefix + ODD}
        content = {"Body": b"123456789", "ChecksumCRC32C": "4waSgw=="}
        attributes = {"Metadata": {"my-name": "a  b"}, "StorageClass": "STANDARD_IA"}
        attributes |= {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "alias/k"}
        sdk.put_object(**at, **content, **attributes, IfNoneMatch="*")
        sdk.create_multipart_upload(**at, **attributes, ChecksumAlgorithm="CRC32C")
        sdk.upload_part(**at, **content, UploadId=UPLOAD, PartNumber=2)
        source = {"CopySource": at, "CopySourceRange": "bytes=5-14", "CopySourceIfMatch": '"e"'}
        sdk.upload_part_copy(**at, **source, UploadId=UPLOAD, PartNumber=3)
        sdk.head_object(**at)
        sdk.head_object(**at)
        parts = [{"PartNumber": 1, "ETag": '"e"', "ChecksumCRC32C": "4waSgw=="}, {"PartNumber": 2, "ETag": '"f"'}]
        sdk.complete_multipart_upload(**at, UploadId=UPLOAD, MultipartUpload={"Parts": parts}, IfMatch='"e"')
        sdk.get_object(**at, Range="bytes=0-6")
        sdk.delete_object(**at)
        sdk.list_objects_v2(Bucket=location.bucket, Prefix=f"{location.prefix}a b/")
        sdk.list_multipart_uploads(Bucket=location.bucket, Prefix=at["Key"])
    assert len(ours) == 11
    assert ours == sent


@pytest.mark.quick
@pytest.mark.parametrize("token", [None, "to/ken+="])
def test_the_signature_is_the_sdks(token):
    access = Access("https://b.example:8443", "", "eu-west-3", "", None, "id", "se/cret+", token, 0)
    path, query = f"/{quote(ODD)}", f"partNumber=2&uploadId={quote(UPLOAD, safe='')}&uploads="
    headers = signed(access, "PUT", path, query, {"x-amz-meta-a": " b   c", "if-match": '"e"'}, "UNSIGNED-PAYLOAD")
    authorization = headers.pop("authorization")

    sdk = SigV4Auth(Credentials("id", "se/cret+", token), "s3", "eu-west-3")
    sdk._normalize_url_path = lambda path: path  # As for S3.
    request = AWSRequest("PUT", f"{access.origin}{path}?{query}", headers)
    request.context["timestamp"] = headers["x-amz-date"]
    sdk._inject_signature_to_request(
        request, sdk.signature(sdk.string_to_sign(request, sdk.canonical_request(request)), request)
    )
    assert authorization == request.headers["Authorization"]
    assert headers.get("x-amz-security-token") == token


@pytest.mark.parametrize(
    ("bucket", "env", "url", "region"),
    [
        ("runs", {}, "https://runs.s3.amazonaws.com", "us-east-1"),
        ("runs", {"AWS_DEFAULT_REGION": "eu-west-3"}, "https://runs.s3.eu-west-3.amazonaws.com", "eu-west-3"),
        ("runs", {"AWS_DEFAULT_REGION": "aws-global"}, "https://runs.s3.amazonaws.com", "us-east-1"),
        ("a.b", {"AWS_DEFAULT_REGION": "eu-west-3"}, "https://s3.eu-west-3.amazonaws.com/a.b", "eu-west-3"),
        ("runs", {"AWS_DEFAULT_REGION": "cn-north-1"}, "https://runs.s3.cn-north-1.amazonaws.com.cn", "cn-north-1"),
        (
            "runs",
            {"AWS_DEFAULT_REGION": "us-west-2", "AWS_USE_FIPS_ENDPOINT": "true"},
            "https://runs.s3-fips.us-west-2.amazonaws.com",
            "us-west-2",
        ),
        ("runs", {"AWS_ENDPOINT_URL_S3": "https://S3.example:443/x/"}, "https://s3.example/x/runs", "us-east-1"),
    ],
)
def test_the_sdks_settings_say_where_a_bucket_is(monkeypatch, bucket, env, url, region):
    keep_to_loopback(monkeypatch)
    os.environ.update(env, AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="hunter2")
    access = access_finder(StoreSpec(Location("s3", bucket)))(Ask())
    assert (access.origin + access.path, access.region, access.secret) == (url, region, "hunter2")
    assert "hunter2" not in repr(access)


def test_a_directory_bucket_is_refused(monkeypatch):
    keep_to_loopback(monkeypatch)
    os.environ.update(AWS_DEFAULT_REGION="us-west-2", AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="secret")
    with pytest.raises(StoreError, match="general purpose"):
        access_finder(StoreSpec(Location("s3", "runs--usw2-az1--x-s3")))(Ask())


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
        if "/eu-west-3/" in call.headers["authorization"]:
            return None
        is_about_the_bucket = call.method == "HEAD" and call.path.count("/") == 1
        return Answer(400, b"", {"x-amz-bucket-region": "eu-west-3"}) if is_about_the_bucket else misplaced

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
@pytest.mark.parametrize("time_to_object", [1e-6, 1])
def test_a_large_body_that_is_refused_unread_is_not_taken_for_an_outage(request, monkeypatch, name, time_to_object):
    monkeypatch.setattr(connections, "_TIME_TO_OBJECT", time_to_object)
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


def test_a_refusal_is_heard_from_a_server_that_never_reads_the_body(s3_bucket, monkeypatch):
    monkeypatch.setattr(connections, "_TIME_TO_OBJECT", 30)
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
    def find_access(ask):
        if given:
            renewing.set()
            assert released.wait(60)
        given.append(replace(access, good_for=1e-9))
        return given[-1]

    given, renewing, released = [], threading.Event(), threading.Event()
    access = access_finder(s3_bucket.spec())(Ask())
    store = open_store(s3_bucket.spec(), find_access)
    put(store, "key", b"data")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(read, store, "key")
        assert renewing.wait(60)
        assert (read(store, "key"), held.done()) == (b"data", False)
        released.set()
    assert held.result() == b"data"


def test_no_request_goes_out_with_refused_credentials_while_others_are_found(s3_bucket):
    def find_access(ask):
        if ask.refused is None:
            return replace(access, secret="rotated away")
        renewing.set()
        assert released.wait(60)
        return access

    renewing, released = threading.Event(), threading.Event()
    access = access_finder(s3_bucket.spec())(Ask())
    store = open_store(s3_bucket.spec(), find_access)
    with pytest.raises(Denied):
        store.list("")
    with ThreadPoolExecutor() as pool:
        renewer = pool.submit(store.list, "")
        assert renewing.wait(60)
        other = pool.submit(store.list, "")
        wait([other], timeout=1)  # Its time to go wrong. It is right not to end.
        released.set()
    assert renewer.result() == other.result() == []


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
            access_finder(spec)(Ask())


def test_a_credential_process_that_prints_no_object_is_a_wrong_setting(s3_bucket, tmp_path):
    spec = s3_bucket.spec()
    (tmp_path / "config").write_text("[default]\ncredential_process = echo null\n")
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    os.environ["AWS_CONFIG_FILE"] = str(tmp_path / "config")
    with pytest.raises(StoreError, match="AWS settings"):
        access_finder(spec)(Ask())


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
        os.environ["HTTPS_PROXY"] = f"{scheme}me:p%40s€@127.0.0.1:{port}"
        store = s3_https_bucket.open(ca_bundle=str(authorities))
        put(store, "key", data)
        assert read(store, "key") == data
    [connect] = asked
    assert connect.startswith(f"CONNECT {server.netloc} ")
    assert base64.b64encode("me:p@s€".encode()).decode() in connect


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
        "import json, time, uuid\n"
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

    said = cli.on(bucket).with_env(PYTHONPROFILEIMPORTTIME="1").sync(run).stderr
    tokens = [each.headers["x-amz-security-token"] for each in s3_proxy.requests if "partNumber" in each.query]
    assert len(tokens) == len(set(tokens)) == 3
    assert read(s3_proxy.upstream.open(), "samples.bin") == data
    assert said.count(" botocore\n") == 1 < said.count(" urllib3\n"), "only the first process loads the SDK"
