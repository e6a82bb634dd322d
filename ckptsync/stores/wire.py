"""What the GCS and Azure adapters share: both SDKs send through `requests`."""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Final, TypeVar

import requests
from requests.adapters import HTTPAdapter

from ckptsync.errors import UsageError
from ckptsync.stores.base import BadChecksum, Body, StoreError, Transient
from ckptsync.stores.spec import StoreSpec

# What the SDKs raise when a successful reply holds something other than what they asked for.
UNREADABLE_REPLY: Final = (ValueError, KeyError, AttributeError, TypeError)
# The timeout covers the sending of a whole chunk, so on a slow link a larger one would look like a hang.
_CHUNK: Final = 128 << 10
FIRMWARE = "/sys/class/dmi/id"

S = TypeVar("S", bound=requests.Session)
T = TypeVar("T")


def checked_endpoint(url: str | None) -> str | None:
    if url and not re.fullmatch(r"https?://[^/\s?@;]+(/[^\s?;]*)?", url):
        raise UsageError("the endpoint is not like https://host:port: check --endpoint-url")  # It may hold a secret.
    return url.rstrip("/") if url else None


def in_parallel(spec: StoreSpec, work: Callable[[T], None], items: Iterable[T]) -> None:
    """Raises the first failure, and begins nothing more after it."""
    with ThreadPoolExecutor(spec.connections) as pool:
        list(pool.map(work, items))


def is_passing(status: int) -> bool:
    return status in (408, 429, 499) or (status >= 500 and status not in (501, 505))


def machine_is(field: str, value: str) -> bool:
    """By its firmware, which a container sees too. On a cloud's own machine, a silent metadata server is only late."""
    try:
        return Path(FIRMWARE, field).read_text().startswith(value)
    except OSError:
        return False


def without_secrets(error: object) -> str:
    """One line, less the query of any URL in it: that is where a SAS token travels."""
    return " ".join(re.sub(r"\?[^\s'\"]+", "", str(error)).split())[:600]


def unanswered(what: str, error: BaseException) -> StoreError:
    """The error for a request that got no reply, or none that could be read."""
    cause = f"{type(error).__name__}: {without_secrets(error)}"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return StoreError(f"{what}: the server's certificate is not trusted; name its CA with --ca-bundle ({cause})")
    return Transient(f"{what}: no usable reply; if it lasts, check the network, proxy and endpoint ({cause})")


class Streamed:
    """A request body of known length. Each pass reads it afresh, as the SDKs resend after renewing a token."""

    def __init__(self, body: Body, head: bytes = b"", tail: bytes = b"") -> None:
        self._body, self._head, self._tail = body, head, tail

    def __len__(self) -> int:
        return len(self._head) + self._body.size + len(self._tail)

    def __iter__(self) -> Iterator[bytes]:
        yield self._head
        with self._body.open() as stream:
            left = self._body.size
            while left:
                chunk = stream.read(min(left, _CHUNK))
                if not chunk:  # The server would wait for the rest until the timeout.
                    raise BadChecksum(f"the bytes to send ended {left} short: the file changed while it was read")
                left -= len(chunk)
                yield chunk
        yield self._tail


class _Adapter(HTTPAdapter):
    def __init__(self, spec: StoreSpec) -> None:
        super().__init__(pool_maxsize=spec.connections)
        self._spec = spec

    def send(self, request: requests.PreparedRequest, *_: Any, **options: Any) -> requests.Response:
        # Set here because REQUESTS_CA_BUNDLE would win over a session's `verify`.
        if self._spec.ca_bundle:
            options["verify"] = self._spec.ca_bundle
        if not options.get("timeout"):
            options["timeout"] = self._spec.request_timeout
        return super().send(request, **options)


def configured(session: S, spec: StoreSpec) -> S:
    if spec.ca_bundle and not Path(spec.ca_bundle).exists():
        raise UsageError(f"--ca-bundle {spec.ca_bundle} does not exist: give a file of PEM certificates")
    for scheme in ("http://", "https://"):
        session.mount(scheme, _Adapter(spec))
    session.auth = lambda request: request  # Otherwise an entry in ~/.netrc replaces the Authorization header.
    return session


class TokenSession(requests.Session):
    """Carries requests for tokens, and notes an outage: the credential libraries report one just like a refusal."""

    outage: str | None = None
    """The URL of the last request, if its server was down. It stays, as MSAL repeats a failure without asking again."""

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        try:
            response = super().send(request, **options)
        except requests.RequestException:
            self.outage = request.url
            raise
        # Azure's metadata service answers 410 while it is being updated.
        self.outage = request.url if is_passing(response.status_code) or response.status_code == 410 else None
        return response
