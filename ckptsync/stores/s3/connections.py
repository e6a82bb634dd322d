"""The connections to a bucket: TLS, the proxy, and asking before a large body is sent."""

import http.client
import os
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final, cast
from urllib.parse import unquote

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError

from ckptsync.stores.base import StoreError
from ckptsync.stores.s3.signing import Access
from ckptsync.stores.spec import StoreSpec

# The timeout covers the sending of a whole chunk, so on a slow link a larger one would look like a hang.
_CHUNK: Final = 128 << 10
# This much fits a socket's buffer, so a server that refuses it unread does not break the sending.
_SENT_UNASKED: Final = 32 << 10
_TIME_TO_OBJECT: Final = 1.0


def pool_for(spec: StoreSpec, access: Access) -> urllib3.HTTPConnectionPool:
    options: dict[str, Any] = {"maxsize": spec.connections, "timeout": spec.request_timeout, "retries": False}
    if access.origin.startswith("https:"):
        options["ssl_context"] = _trusting(access.ca_bundle)
    try:
        pool = _manager(access, options).connection_from_url(access.origin)
    except HTTPError:
        # Neither is quoted, as it may hold a password.
        raise StoreError("an address is not like http://host:port: check --endpoint-url and HTTPS_PROXY") from None
    pool.ConnectionCls = cast(Any, _Secure if isinstance(pool, urllib3.HTTPSConnectionPool) else _Connection)
    return pool


def _manager(access: Access, options: dict[str, Any]) -> urllib3.PoolManager:
    if not access.proxy:
        return urllib3.PoolManager(**options)
    proxy = urllib3.util.parse_url(access.proxy if "://" in access.proxy else f"http://{access.proxy.lstrip('/')}")
    if proxy.scheme == "https":
        options = options | {"proxy_ssl_context": _trusting(access.ca_bundle)}
    # urllib3 encodes it as Latin-1, so this keeps the bytes of a password in any alphabet.
    headers = urllib3.make_headers(proxy_basic_auth=proxy.auth and unquote(proxy.auth, "latin-1"))
    return urllib3.ProxyManager(proxy.url, proxy_headers=headers, **options)


def _trusting(ca_bundle: str) -> ssl.SSLContext:
    """One for all connections, since reading the usual authorities takes longer than a handshake."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(*((None, ca_bundle) if os.path.isdir(ca_bundle) else (ca_bundle,)))
    except OSError:
        raise StoreError(f"{ca_bundle} cannot be read as PEM certificates: check --ca-bundle") from None
    return context


class _Connection(HTTPConnection):
    """A server may refuse a body unread. If that passed for a broken connection, it would be retried for ever."""

    def request(  # type: ignore[override]
        self, method: str, url: str, body: Any, headers: Mapping[str, str], **options: Any
    ) -> None:
        # After a hang-up urllib3 reads the reply, unless TLS has given the hang-up one of these names.
        with suppress(ssl.SSLEOFError, ssl.SSLZeroReturnError):
            if int(headers.get("content-length", 0)) <= _SENT_UNASKED:
                super().request(method, url, body, headers, **options)
                return
            super().request(method, url, None, {**headers, "expect": "100-continue"}, **options)
            if not self._is_refused(method):
                while chunk := body.read(_CHUNK):
                    self.send(chunk)

    def close(self) -> None:
        vars(self).pop("response_class", None)  # A reply that was begun and never read would keep the socket open.
        super().close()

    def _is_refused(self, method: str) -> bool:
        reply, timeout = http.client.HTTPResponse(self.sock, method=method), self.sock.gettimeout()
        self.sock.settimeout(_TIME_TO_OBJECT)
        try:
            beginning = reply.fp.peek()
        except TimeoutError:  # Not every server, or proxy, answers the question.
            reply.close()
            return False
        finally:
            self.sock.settimeout(timeout)

        def begun(*_: object, **__: object) -> http.client.HTTPResponse:
            del self.response_class
            return reply

        # What has been read is in this reply's buffer, so `getresponse` must go on with it.
        self.response_class = begun  # type: ignore[assignment]
        return re.match(rb"HTTP/1\.[01] [345]", beginning) is not None


class _Secure(_Connection, HTTPSConnection):
    pass


def retire(connection: object) -> None:
    """After a refusal the server may wait for the body, or hang up unannounced. The reply keeps the socket open."""
    if isinstance(connection, HTTPConnection) and connection.sock is not None:
        connection.sock.close()
        connection.sock = None
