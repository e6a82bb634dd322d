"""The connection to GCS: the SDK's client, its credentials, and what each of their failures means."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Final

import google.auth
import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError, from_http_response
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.auth.transport.requests import AuthorizedSession, Request
from google.cloud.storage import Bucket, Client

from ckptsync.stores import wire
from ckptsync.stores.base import BadChecksum, Conflict, Denied, NoBucket, NotFound, StoreError, Transient
from ckptsync.stores.spec import StoreSpec

_SCOPE: Final = "https://www.googleapis.com/auth/devstorage.read_write"
_FIND_CREDENTIALS: Final = (
    "set GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth application-default login`, "
    "or give the machine or pod a service account"
)


@dataclass(frozen=True)
class Connection:
    bucket: Bucket
    session: requests.Session
    timeout: float

    def post(self, path: str, query: Mapping[str, object], **content: Any) -> dict[str, Any]:
        """For writes. The SDK's own hold a body in memory, may delete by name, and compose with no KMS key."""
        given = {name: str(value) for name, value in query.items() if value is not None}
        url = self.bucket.client.api_endpoint + path
        response = self.session.post(url, params=given, timeout=self.timeout, allow_redirects=False, **content)
        if response.status_code != 200:
            raise from_http_response(response)  # type: ignore[no-untyped-call]
        reply: dict[str, Any] = response.json()
        return reply


class GcsClient:
    def __init__(self, spec: StoreSpec) -> None:
        self._spec = spec
        self._connection = wire.Kept(self._connect)
        self._tokens = wire.TokenSession()

    @contextmanager
    def calling(self, key: str) -> Iterator[Connection]:
        """Every request is made inside this, which classifies its errors."""
        url = self._spec.location.url(key)
        with self._connection.until_refused():
            try:
                yield self._connection.get()
            except GoogleAPICallError as error:
                raise _refusal(error, url) from None
            except GoogleAuthError as error:
                raise self._without_token(error, url) from None
            except (requests.RequestException, urllib3.exceptions.HTTPError, *wire.UNREADABLE_REPLY) as error:
                raise wire.unanswered(url, error) from None

    def _connect(self) -> Connection:
        spec = self._spec
        emulator = os.environ.get("STORAGE_EMULATOR_HOST")
        endpoint = wire.checked_endpoint(spec.endpoint_url or emulator)
        ask = Request(wire.configured(self._tokens, spec))
        credentials: Credentials = AnonymousCredentials()  # type: ignore[no-untyped-call]
        if not emulator:
            try:
                credentials, _ = google.auth.default(scopes=[_SCOPE], request=ask)
            except (OSError, *wire.UNREADABLE_REPLY) as error:
                raise Denied(f"Google's credentials file is unreadable ({type(error).__name__}): replace it") from None
        session = AuthorizedSession(credentials, auth_request=ask, max_refresh_attempts=1)  # type: ignore[no-untyped-call]
        wire.configured(session, spec)
        client = Client(project=None, credentials=credentials, _http=session, client_options={"api_endpoint": endpoint})
        # Otherwise the SDK asks, for its traces, for the bucket's metadata, which the least policy denies. Its public
        # switch is an environment variable, which a trainer started by `run` would inherit.
        client._bucket_metadata_cache = None
        return Connection(client.bucket(spec.location.bucket), session, spec.request_timeout)

    def _without_token(self, error: GoogleAuthError, url: str) -> StoreError:
        cause = wire.without_secrets(error.args[0] if error.args else type(error).__name__)
        outage = self._tokens.outage
        if isinstance(error, DefaultCredentialsError):
            # Off Google Cloud the metadata address never answers, and waiting for it would hide the real cause.
            if not (outage and os.environ.keys() & {"GCE_METADATA_HOST", "GCE_METADATA_IP"}):
                return Denied(f"{url}: no usable Google credentials were found: {_FIND_CREDENTIALS} ({cause})")
        elif not (outage or isinstance(error, TransportError)):
            return Denied(f"{url}: Google gave no token for these credentials: {_FIND_CREDENTIALS} ({cause})")
        return wire.unanswered(f"{url}: asking for a token", error)


def _refusal(error: GoogleAPICallError, url: str) -> StoreError:
    status, reason = error.response.status_code, _reason(error.response)
    answer = f"{status}: {wire.without_secrets(reason)}"
    # A 409 says that two writes collided, not that either was stored.
    if wire.is_passing(status) or status == 409:
        return Transient(f"{url}: GCS answered {answer}")
    # We send no malformed JSON, so what does not parse was damaged on its way.
    if status == 400 and ("crc32c" in reason.lower() or "parse error" in reason.lower()):
        return BadChecksum(f"{url}: the bytes that arrived were not the ones meant ({answer})")
    if status in (401, 403):
        return Denied(f"{url}: access was denied ({answer}): check the credentials, and grant roles/storage.objectUser")
    if status == 404 and "bucket does not exist" in reason:
        return NoBucket(f"{url}: the bucket does not exist: create it, or check its name and --endpoint-url")
    # A bare 404 may be a proxy's, or a wrong endpoint's, and must not read as "no checkpoint".
    if status == 404 and "object" in reason.lower():
        return NotFound(f"{url}: there is no such object")
    if status == 412:
        return Conflict(f"{url}: the object is not as it was expected to be ({answer})")
    return StoreError(f"{url}: GCS refused the request ({answer}): check --endpoint-url, --storage-class and --kms-key")


def _reason(response: requests.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except wire.UNREADABLE_REPLY:
        # GCS explains a failed download in plain text. A page of markup is someone else's.
        return response.reason if response.text.lstrip().startswith("<") else response.text or response.reason
