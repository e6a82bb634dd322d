"""Sends one signed request to a bucket, and follows the bucket to its region."""

import hashlib
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import BinaryIO, Final, NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

from urllib3 import BaseHTTPResponse, HTTPConnectionPool
from urllib3.exceptions import HTTPError, ProtocolError

from ckptsync.stores.base import Denied, KeyRefused, StoreError
from ckptsync.stores.s3.connections import pool_for, retire
from ckptsync.stores.s3.errors import Refusal, from_refusal, from_wire
from ckptsync.stores.s3.signing import Access, Ask, FindAccess, signed
from ckptsync.stores.spec import StoreSpec

_MAX_KEY_BYTES: Final = 1024
# A page of a thousand names, each escaped at its longest, has under 4 MiB.
_LARGEST_DOCUMENT: Final = 16 << 20
# Less than the time that credentials have left once their `good_for` is over.
_GRACE: Final = 30.0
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

    def answer(self, request: Request) -> tuple[Mapping[str, str], ElementTree.Element]:
        """The headers and the document of a successful reply."""
        with self.reply(request) as reply:
            document = _document(reply)
            if document.tag == "Error":  # A long request has its status sent before its outcome is known.
                raise from_refusal(_refusal(request, reply, document), self._spec.location.url(request.key))
            return reply.headers, document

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
        if refusal.status not in (301, 302, 307) and refusal.code not in _WRONG_REGION:
            # A HEAD's refusal has no body to give a code.
            return refusal.region if (refusal.operation, refusal.status) == ("HeadObject", 400) else None
        if refusal.region:
            return refusal.region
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
            retire(reply.connection)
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
        # By the wall clock, as the other stands still while a machine sleeps, and credentials end meanwhile.
        ask, old = self._ask, self._way
        still_serves = old and old.access.good_for and ask is None and time.time() < old.until + _GRACE
        # A renewal that hangs must hold up one request, and not all of them.
        if not self._lock.acquire(blocking=not still_serves):
            assert old is not None
            return old
        try:
            if self._way is None or self._ask is not None or time.time() >= self._way.until:
                self._way = self._renewed(self._way, self._ask or Ask())
            return self._way
        finally:
            # Only now, or other requests would meanwhile go out with what has just been refused.
            self._ask = None
            self._lock.release()

    def _renewed(self, old: _Way | None, ask: Ask) -> _Way:
        try:
            access = self._find_access(ask)
        except StoreError:
            self._way = None  # It may be the one that was refused.
            raise
        pool = old.pool if old and _route(old.access) == _route(access) else pool_for(self._spec, access)
        return _Way(access, pool, time.time() + access.good_for)


def _route(access: Access) -> tuple[object, ...]:
    return access.origin, access.proxy, access.ca_bundle


def _document(reply: BaseHTTPResponse) -> ElementTree.Element:
    """With bare tags, in no namespace. Empty if the body is not XML."""
    # S3 sends spaces to keep a long request alive.
    body = reply.read(_LARGEST_DOCUMENT).lstrip()
    if reply.length_remaining:
        raise ProtocolError("the reply was cut short")
    with suppress(ElementTree.ParseError, LookupError, ValueError):
        if body:
            root = ElementTree.fromstring(body)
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
