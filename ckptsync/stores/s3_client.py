"""Sends one signed request to a bucket, and follows the bucket to its region."""

import hashlib
import os
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Final, NamedTuple
from urllib.parse import quote, unquote
from xml.etree import ElementTree

import urllib3
from urllib3 import BaseHTTPResponse, HTTPConnectionPool
from urllib3.connection import HTTPSConnection
from urllib3.exceptions import HTTPError

from ckptsync.stores.base import Denied, KeyRefused, StoreError
from ckptsync.stores.s3_errors import Refusal, from_refusal, from_wire
from ckptsync.stores.s3_signing import Access, Ask, FindAccess, signed
from ckptsync.stores.spec import StoreSpec

_MAX_KEY_BYTES: Final = 1024
# A page of a thousand names, each escaped at its longest, has under 4 MiB.
_LARGEST_DOCUMENT: Final = 16 << 20
# The timeout covers the sending of a whole chunk, so on a slow link a larger one would look like a hang.
_CHUNK: Final = 128 << 10
_WRONG_REGION: Final = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")


@dataclass(frozen=True)
class Request:
    operation: str
    method: str
    key: str
    """Relative to the destination's prefix."""
    query: Mapping[str, str] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | BinaryIO = b""
    """A stream comes with its length and its checksum among the headers."""
    is_for_the_bucket: bool = False
    """Then `key` only says, in an error, what it was about."""


class _Way(NamedTuple):
    access: Access
    pool: HTTPConnectionPool
    until: float


class S3Client:
    def __init__(self, spec: StoreSpec, find_access: FindAccess) -> None:
        self._spec = spec
        self._find_access = find_access
        self._lock = threading.Lock()
        self._way: _Way | None = None
        self._ask: Ask | None = None

    def name(self, key: str) -> str:
        """The key in the bucket."""
        name = self._spec.location.prefix + key
        if len(name.encode()) > _MAX_KEY_BYTES:
            raise KeyRefused(f"{self._spec.location.url(key)}: the name is over S3's limit of {_MAX_KEY_BYTES} bytes")
        return name

    def headers(self, request: Request) -> Mapping[str, str]:
        with self.reply(request) as reply:
            reply.read(_LARGEST_DOCUMENT)
            return reply.headers

    def document(self, request: Request, root: str) -> ElementTree.Element:
        """Its tags are bare, with no namespace."""
        with self.reply(request) as reply:
            found = _document(reply)
            if found.tag == "Error":  # A long request has its status sent before its outcome is known.
                raise from_refusal(_refusal(request, reply, found), self._spec.location.url(request.key))
            if found.tag != root:
                raise KeyError(root)
            return found

    @contextmanager
    def interpreting(self, key: str) -> Iterator[None]:
        """Inside, a `KeyError` or a `ValueError` means that a reply was not one of S3's."""
        try:
            yield
        except (HTTPError, KeyError, ValueError) as error:
            raise from_wire(error, self._spec.location.url(key)) from None

    @contextmanager
    def reply(self, request: Request) -> Iterator[BaseHTTPResponse]:
        """A successful one, to be read inside, as in `interpreting`."""
        for may_move in (True, False):
            way = self._current_way()
            with self.interpreting(request.key):
                with self._sent(way, request) as reply:
                    if reply.status < 300:
                        yield reply
                        return
                    refusal = _refusal(request, reply, _document(reply))
                region = self._region_meant_by(way, refusal) if may_move else None
            if region in (None, way.access.region):
                break
            self._ask_next(Ask(region=region))
        meaning = from_refusal(refusal, self._spec.location.url(request.key))
        if isinstance(meaning, Denied):
            self._ask_next(Ask(refused=way.access))
        raise meaning

    def _ask_next(self, ask: Ask) -> None:
        with self._lock:
            self._ask = ask

    def _region_meant_by(self, way: _Way, refusal: Refusal) -> str | None:
        is_misplaced = refusal.status in (301, 302, 307) or refusal.code in _WRONG_REGION
        if refusal.region or not is_misplaced:
            return refusal.region if is_misplaced or refusal.status == 400 else None
        with self._sent(way, Request("HeadBucket", "HEAD", "", is_for_the_bucket=True)) as reply:
            return reply.headers.get("x-amz-bucket-region")

    @contextmanager
    def _sent(self, way: _Way, request: Request) -> Iterator[BaseHTTPResponse]:
        access, body = way.access, request.body
        path = (access.path or "/") if request.is_for_the_bucket else f"{access.path}/{quote(self.name(request.key))}"
        query = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(request.query.items()))
        if isinstance(body, bytes):
            payload_hash = hashlib.sha256(body).hexdigest()
        else:
            payload_hash = "UNSIGNED-PAYLOAD"
            body.seek(0)
        is_forwarded = access.proxy and access.origin.startswith("http:")
        reply = way.pool.urlopen(
            request.method,
            f"{access.origin if is_forwarded else ''}{path}{'?' if query else ''}{query}",
            body or None,
            signed(access, request.method, path, query, request.headers, payload_hash) | {"user-agent": "ckptsync"},
            redirect=False,
            assert_same_host=False,
            preload_content=False,
            decode_content=False,
        )
        if body and reply.status >= 300:
            _retire(reply.connection)
        try:
            yield reply
        finally:
            # What is left of its body would be taken for the next reply.
            if reply.length_remaining != 0:
                reply.close()
            else:
                reply.drain_conn()
            reply.release_conn()

    def _current_way(self) -> _Way:
        with self._lock:
            old, ask = self._way, self._ask
            if old and ask is None and time.time() < old.until:
                return old
            access = self._find_access(ask or Ask())
            pool = old.pool if old and _route(old.access) == _route(access) else _pool(self._spec, access)
            # By the wall clock, as the other stands still while a machine sleeps, and credentials end meanwhile.
            self._way, self._ask = _Way(access, pool, time.time() + access.good_for), None
            return self._way


def _retire(connection: Any) -> None:
    """MinIO hangs up, unannounced, after refusing a body. The reply can still be read: it holds the socket open."""
    if connection is not None and connection.sock is not None:
        connection.sock.close()
        connection.sock = None


def _route(access: Access) -> tuple[object, ...]:
    return access.origin, access.proxy, access.ca_bundle


def _pool(spec: StoreSpec, access: Access) -> HTTPConnectionPool:
    options: dict[str, Any] = {"maxsize": spec.connections, "timeout": spec.request_timeout, "retries": False}
    options["blocksize"] = _CHUNK
    if is_secure := access.origin.startswith("https:"):
        options["ssl_context"] = _trusting(access.ca_bundle)
    try:
        manager = _through(access.proxy, options) if access.proxy else urllib3.PoolManager(**options)
        pool = manager.connection_from_url(access.origin)
    except HTTPError:
        # Neither is quoted, as it may hold a password.
        raise StoreError("an address is not like http://host:port: check --endpoint-url and HTTPS_PROXY") from None
    if is_secure:
        pool.ConnectionCls = _HearsRefusals
    return pool


def _through(proxy: str, options: dict[str, Any]) -> urllib3.ProxyManager:
    url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    headers = urllib3.make_headers(proxy_basic_auth=url.auth and unquote(url.auth))
    return urllib3.ProxyManager(url.url, proxy_headers=headers, **options)


class _HearsRefusals(HTTPSConnection):
    """A server may refuse a body unread, and hang up. urllib3 then reads the reply only if there is no TLS, and a
    refusal that passed for a broken connection would be retried for ever."""

    def request(self, *arguments: Any, **options: Any) -> None:
        with suppress(ssl.SSLEOFError, ssl.SSLZeroReturnError):
            super().request(*arguments, **options)


def _trusting(ca_bundle: str) -> ssl.SSLContext:
    """One for all connections, since reading the usual authorities takes longer than a handshake."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(*((None, ca_bundle) if os.path.isdir(ca_bundle) else (ca_bundle,)))
    except OSError:
        raise StoreError(f"{ca_bundle} cannot be read as PEM certificates: check --ca-bundle") from None
    return context


def _document(reply: BaseHTTPResponse) -> ElementTree.Element:
    with suppress(ElementTree.ParseError, LookupError, ValueError):
        # S3 sends spaces to keep a long request alive.
        root = ElementTree.fromstring(reply.read(_LARGEST_DOCUMENT).lstrip())
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
        return root
    return ElementTree.Element("")


def _refusal(request: Request, reply: BaseHTTPResponse, error: ElementTree.Element) -> Refusal:
    return Refusal(
        request.operation,
        reply.status,
        reply.headers.get("x-minio-error-code") or error.findtext("Code") or str(reply.status),
        error.findtext("Message") or "no reason given",
        reply.headers.get("x-amz-bucket-region") or error.findtext("Region"),
    )
