"""An HTTP proxy before a bucket's server, which records requests and fails the ones that a rule picks.

with Proxy(bucket) as proxy:
    proxy.rule = first(LostReply(), when=lambda request: request.is_write)
    proxy.bucket.open().put(...)
"""

import http.client
import json
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from tests.support.servers import Bucket


@dataclass
class Request:
    method: str
    path: str
    """Decoded, and with the bucket's name."""
    query: dict[str, str]
    headers: dict[str, str]
    """Names are in lower case."""
    size: int
    key: str
    """Relative to the destination's prefix, on every cloud; empty if the request names no object."""
    status: int | None = None
    """What the client was answered; None while it waits, and if it never was."""

    @property
    def is_write(self) -> bool:
        return self.method not in ("GET", "HEAD")


@dataclass(frozen=True)
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""


@dataclass(frozen=True)
class Exchange:
    """A request in a fault's hands."""

    proxy: "Proxy"
    method: str
    target: str
    headers: dict[str, str]
    body: bytes

    def forward(self) -> Reply | None:
        """None if the server is down."""
        server = urlsplit(self.proxy.upstream.endpoint).netloc
        with suppress(OSError, http.client.HTTPException), closing(http.client.HTTPConnection(server)) as connection:
            connection.connect()
            with suppress(ConnectionError):  # A server may answer, and hang up, before it has read the body.
                connection.putrequest(self.method, self.target, skip_host=True, skip_accept_encoding=True)
                for name, value in self.headers.items():
                    if name != "expect":
                        connection.putheader(name, value)
                connection.endheaders(self.body)
            reply = connection.getresponse()
            headers = {
                name: value
                for name, value in reply.getheaders()
                if name.lower() not in ("connection", "keep-alive", "transfer-encoding")
            }
            return Reply(reply.status, headers, reply.read())
        return None


Fault = Callable[[Exchange], Reply | None]
"""Gives the client's reply, or None to reset its connection."""

Rule = Callable[[Request], Fault | None]


def first(fault: Fault, when: Callable[[Request], object] = lambda _: True, *, times: int = 1, skip: int = 0) -> Rule:
    """Fails `times` of the requests that `when` picks, after letting `skip` of them by."""
    seen = 0

    def rule(request: Request) -> Fault | None:
        nonlocal seen
        if not when(request):
            return None
        seen += 1
        return fault if skip < seen <= skip + times else None

    return rule


_CODES = {
    400: {"s3": "InvalidRequest", "gs": "invalid", "az": "InvalidInput"},
    403: {"s3": "AccessDenied", "gs": "forbidden", "az": "AuthorizationPermissionMismatch"},
    409: {"s3": "ConditionalRequestConflict", "gs": "conflict", "az": "OperationAborted"},
    412: {"s3": "PreconditionFailed", "gs": "conditionNotMet", "az": "ConditionNotMet"},
    429: {"s3": "TooManyRequests", "gs": "rateLimitExceeded", "az": "TooManyRequests"},
    500: {"s3": "InternalError", "gs": "internalError", "az": "InternalError"},
    501: {"s3": "NotImplemented", "gs": "notImplemented", "az": "NotImplemented"},
    503: {"s3": "SlowDown", "gs": "backendError", "az": "ServerBusy"},
}


@dataclass(frozen=True)
class Refuse:
    """Answers with an error in that cloud's own format. Nothing is forwarded."""

    status: int
    code: str | None = None

    def __call__(self, exchange: Exchange) -> Reply:
        cloud = exchange.proxy.cloud
        code, message = self.code or _CODES[self.status][cloud], "Injected by the proxy."
        if cloud == "gs":
            error = {"code": self.status, "message": message, "errors": [{"reason": code, "message": message}]}
            return Reply(self.status, {"Content-Type": "application/json"}, json.dumps({"error": error}).encode())
        headers = {"Content-Type": "application/xml"} | ({"x-ms-error-code": code} if cloud == "az" else {})
        xml = f'<?xml version="1.0" encoding="UTF-8"?><Error><Code>{code}</Code><Message>{message}</Message></Error>'
        return Reply(self.status, headers, xml.encode())


class ExpiredToken:
    def __call__(self, exchange: Exchange) -> Reply:
        refusals = {
            "s3": Refuse(400, "ExpiredToken"),
            "gs": Refuse(401, "authError"),
            "az": Refuse(403, "AuthenticationFailed"),
        }
        return refusals[exchange.proxy.cloud](exchange)


class ErrorInside200:
    def __call__(self, exchange: Exchange) -> Reply:
        return replace(Refuse(500)(exchange), status=200)


class Reset:
    """Before forwarding."""

    def __call__(self, exchange: Exchange) -> None:
        return None


class Hang:
    """Neither forwards nor answers, for as long as the proxy lives."""

    def __call__(self, exchange: Exchange) -> None:
        exchange.proxy.closed.wait()


class LostReply:
    def __call__(self, exchange: Exchange) -> None:
        exchange.forward()


class LateWrite:
    """Resets the client now, and keeps the request for `release`."""

    def __init__(self) -> None:
        self.reached = threading.Event()
        self._kept: list[Exchange] = []

    def __call__(self, exchange: Exchange) -> None:
        self._kept.append(exchange)
        self.reached.set()

    def release(self) -> list[int | None]:
        """Returns the server's statuses, once it has answered."""
        kept, self._kept = self._kept, []
        return [reply.status if (reply := exchange.forward()) else None for exchange in kept]


class Hold:
    """Keeps the client waiting until `release`, then forwards, even if the client has died meanwhile."""

    def __init__(self) -> None:
        self.reached = threading.Event()
        self._released = threading.Event()

    def __call__(self, exchange: Exchange) -> Reply | None:
        self.reached.set()
        while not self._released.wait(0.05):
            if exchange.proxy.closed.is_set():
                return None
        return exchange.forward()

    def release(self) -> None:
        self._released.set()


def _flipped(data: bytes, index: int) -> bytes:
    return data and data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


class FlipRequestByte:
    """The last of the payload."""

    def __call__(self, exchange: Exchange) -> Reply | None:
        is_wrapped = exchange.headers.get("content-type", "").startswith("multipart/")
        end = exchange.body.rindex(b"\r\n--") if is_wrapped else len(exchange.body)
        return replace(exchange, body=_flipped(exchange.body, end - 1)).forward()


class FlipReplyByte:
    """The one in the middle."""

    def __call__(self, exchange: Exchange) -> Reply | None:
        reply = exchange.forward()
        return reply and replace(reply, body=_flipped(reply.body, len(reply.body) // 2))


class CutReply:
    """Announces the whole body, sends half of it, and hangs up."""

    def __call__(self, exchange: Exchange) -> Reply | None:
        reply = exchange.forward()
        return reply and Reply(reply.status, _with_length(reply), reply.body[: len(reply.body) // 2])


@dataclass(frozen=True)
class RewriteHeaders:
    """Sets request headers, named in lower case, or strips those given None.

    An S3 request is signed again. An Azure request is not, so there only unsigned headers can be changed.
    """

    changes: Mapping[str, str | None]

    def __call__(self, exchange: Exchange) -> Reply | None:
        headers = {name: value for name, value in {**exchange.headers, **self.changes}.items() if value is not None}
        exchange = replace(exchange, headers=headers)
        return (_signed_for_s3(exchange) if exchange.proxy.cloud == "s3" else exchange).forward()


class SmallPages:
    """Has S3 list three keys a page."""

    def __call__(self, exchange: Exchange) -> Reply | None:
        return _signed_for_s3(replace(exchange, target=f"{exchange.target}&max-keys=3")).forward()


def _signed_for_s3(exchange: Exchange) -> Exchange:
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    env = exchange.proxy.upstream.env
    url = f"http://{exchange.headers['host']}{exchange.target}"
    request = AWSRequest(exchange.method, url, exchange.headers, exchange.body)
    credentials = Credentials(env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"])
    S3SigV4Auth(credentials, "s3", env["AWS_DEFAULT_REGION"]).add_auth(request)
    return replace(exchange, headers={name.lower(): value for name, value in request.headers.items()})


def _with_length(reply: Reply) -> dict[str, str]:
    has_length = any(name.lower() == "content-length" for name in reply.headers)
    return reply.headers if has_length else reply.headers | {"Content-Length": str(len(reply.body))}


class Proxy(ThreadingHTTPServer):
    """Passes the Host header on unchanged, so that signatures hold. Bodies are held whole in memory."""

    request_queue_size = 256

    def __init__(self, upstream: Bucket, rule: Rule = lambda _: None) -> None:
        assert upstream.endpoint.startswith("http://127.0.0.1:"), "only a plain-HTTP server on loopback"
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.cloud = urlsplit(upstream.url).scheme
        self.bucket = upstream.via(f"http://127.0.0.1:{self.server_port}")
        self.rule = rule
        """May be replaced at any time. It is called for one request at a time, so it must not block."""
        self.requests: list[Request] = []
        self.closed = threading.Event()
        self._rule_lock = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closed.set()
        self.shutdown()
        self.server_close()

    def heal(self) -> None:
        self.rule = lambda _: None

    def admit(self, exchange: Exchange) -> tuple[Request, Fault]:
        url = urlsplit(exchange.target)
        path, query = unquote(url.path), dict(parse_qsl(url.query, keep_blank_values=True))
        key = self._key(path, query, exchange.body)
        request = Request(exchange.method, path, query, exchange.headers, len(exchange.body), key)
        with self._rule_lock:
            self.requests.append(request)
            return request, self.rule(request) or Exchange.forward

    def _key(self, path: str, query: dict[str, str], body: bytes) -> str:
        destination = urlsplit(self.upstream.url)
        name = path.partition(f"/{destination.netloc}/")[2]
        if self.cloud == "gs":
            # A rewrite names its target last. An upload names it in the query, or in the body's first part.
            name = name.rpartition(f"/rewriteTo/b/{destination.netloc}/")[2].removeprefix("o").removeprefix("/")
            name = name.removesuffix("/compose") or query.get("name", "")
            if not name and query.get("uploadType") == "multipart":
                name = json.loads(body.split(b"\r\n\r\n", 2)[1].partition(b"\r\n--")[0])["name"]
        return name.removeprefix(f"{destination.path[1:]}/")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # Brings keep-alive, and the answer to Expect: 100-continue.
    disable_nagle_algorithm = True
    server: Proxy

    def handle(self) -> None:
        with suppress(OSError):  # Tests kill clients.
            super().handle()

    def relay(self) -> None:
        assert "Transfer-Encoding" not in self.headers, "the proxy needs a request's length in advance"
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if len(body) < size or self.server.closed.is_set():
            return self._reset()
        headers = {name.lower(): value for name, value in self.headers.items()}
        exchange = Exchange(self.server, self.command, self.path, headers, body)
        request, fault = self.server.admit(exchange)
        reply = fault(exchange)
        if reply is None:
            return self._reset()
        request.status = reply.status
        self.send_response_only(reply.status)
        for name, value in _with_length(reply).items():
            self.send_header(name, value)
            if name.lower() == "content-length" and self.command != "HEAD" and int(value) > len(reply.body):
                self.close_connection = True
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = relay

    def _reset(self) -> None:
        self.close_connection = True
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()

    def log_message(self, *_: object) -> None:
        pass


@pytest.fixture
def s3_proxy(s3_bucket: Bucket) -> Iterator[Proxy]:
    with Proxy(s3_bucket) as proxy:
        yield proxy
