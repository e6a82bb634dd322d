"""Stands before a server, to show a test each request as it was sent, and to let the test answer some itself."""

import http.client
import socket
import ssl
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, urlencode

import pytest
import trustme

from tests.support.local_http import Answer, Call, LocalHttp


class Relay(LocalHttp):
    def __init__(self, upstream: str, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(self._answer, tls)
        self._upstream = upstream.removeprefix("http://")
        self.calls: list[Call] = []
        self.intercept: Callable[[Call], Answer | None] = lambda call: None
        """Its answer is given in place of the server's. It may raise `ConnectionError`, to hang up."""

    def _answer(self, call: Call) -> Answer:
        self.calls.append(call)
        return self.intercept(call) or self.forward(call)

    def forward(self, call: Call) -> Answer:
        with closing(http.client.HTTPConnection(self._upstream)) as upstream:
            target = f"{call.path}?{urlencode(call.query, quote_via=quote)}".removesuffix("?")
            upstream.request(call.method, target, call.body or None, dict(call.headers))
            reply = upstream.getresponse()
            headers = {name.title(): value for name, value in reply.getheaders()}
            headers.pop("Transfer-Encoding", None)
            return Answer(reply.status, reply.read(), headers)


def private_tls(ca_bundle: Path) -> ssl.SSLContext:
    """For a server on loopback. Writes the certificate of its made-up authority to `ca_bundle`."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(str(ca_bundle))
    return context


def keep_to_loopback(monkeypatch: pytest.MonkeyPatch) -> None:
    """For a test that runs a credential chain: should the chain look elsewhere, it fails before it connects."""
    resolve = socket.getaddrinfo

    def checked(host: str, *arguments: object, **options: object) -> object:
        if host != "127.0.0.1":
            pytest.fail(f"the test was about to connect to {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", checked)
