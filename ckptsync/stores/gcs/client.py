"""The connection to GCS: the SDK's client, its credentials, and what each of their failures means."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Final
from urllib.parse import urlsplit

import google.auth
import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError, from_http_response
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.auth.transport.requests import AuthorizedSession, Request
from google.cloud.storage import Bucket, Client

from ckptsync.errors import UsageError
from ckptsync.stores import wire
from ckptsync.stores.base import (
    BadChecksum,
    Conflict,
    Denied,
    Forbidden,
    NoBucket,
    NotFound,
    StoreError,
    Transient,
    traced,
)
from ckptsync.stores.kept import Kept
from ckptsync.stores.spec import StoreSpec

_SCOPE: Final = "https://www.googleapis.com/auth/devstorage.read_write"
_FIND_CREDENTIALS: Final = (
    "set GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth application-default login`, "
    "or give the machine or pod a service account; for a public bucket, give --no-sign-request"
)
_NO_BUCKET: Final = re.compile(r"(?<![\w/-])bucket( \S+)? (does not exist|not found)", re.IGNORECASE)
_BUSY: Final = {"rateLimitExceeded", "userRateLimitExceeded", "backendError", "internalError"}


class PastTheEnd(StoreError):
    """The range begins at or after the end of the object. Never leaves the adapter."""


@dataclass(frozen=True)
class Connection:
    bucket: Bucket
    session: requests.Session
    timeout: float

    def post(self, path: str, query: Mapping[str, object], **content: Any) -> dict[str, Any]:
        """For writes. The SDK's own hold a body in memory, may delete by name, and compose with no KMS key."""
        query = {**query, "userProject": self.bucket.user_project}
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
        self._connection = Kept(self._connect)
        self._tokens = wire.TokenSession()
        self._had_credentials = False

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
        project = None
        if not (emulator or spec.no_sign_request):
            try:
                credentials, project = google.auth.default(scopes=[_SCOPE], request=ask)
            except (OSError, *wire.UNREADABLE_REPLY) as error:
                raise Denied(f"Google's credentials file is unreadable ({type(error).__name__}): replace it") from None
            self._had_credentials = True
        payer = spec.billing_project or (spec.requester_pays and (credentials.quota_project_id or project)) or None
        if spec.requester_pays and not payer:
            raise UsageError("--requester-pays: the credentials name no project to bill; give --billing-project")
        session = AuthorizedSession(credentials, auth_request=ask, max_refresh_attempts=1)  # type: ignore[no-untyped-call]
        wire.configured(session, spec)
        client = Client(project=None, credentials=credentials, _http=session, client_options={"api_endpoint": endpoint})
        # Otherwise the SDK asks, for its traces, for the bucket's metadata, which the least policy denies. Its public
        # switch is an environment variable, which a trainer started by `run` would inherit.
        client._bucket_metadata_cache = None
        return Connection(client.bucket(spec.location.bucket, user_project=payer), session, spec.request_timeout)

    def _without_token(self, error: GoogleAuthError, url: str) -> StoreError:
        cause = wire.without_secrets(error.args[0] if error.args else type(error).__name__)
        outage = self._tokens.outage
        if isinstance(error, DefaultCredentialsError):
            # Off Google Cloud the metadata address never answers, and waiting for it would hide the real cause.
            is_named = os.environ.keys() & {"GCE_METADATA_HOST", "GCE_METADATA_IP"}
            if not (outage and (is_named or self._had_credentials or wire.machine_is("product_name", "Google"))):
                return Denied(f"{url}: no usable Google credentials were found: {_FIND_CREDENTIALS} ({cause})")
        elif not (outage or isinstance(error, TransportError)):
            return Denied(f"{url}: Google gave no token for these credentials: {_FIND_CREDENTIALS} ({cause})")
        return wire.unanswered(f"{url}: asking for a token", error)


def _refusal(error: GoogleAPICallError, url: str) -> StoreError:
    response: requests.Response = error.response
    status, document = response.status_code, _document(response)
    reason = str(document.get("message") or _text(response))
    request = response.headers.get("x-guploader-uploadid")
    answer = f"{status}: {wire.without_secrets(reason)}{traced(request)}"
    # A 409 says that two writes collided, not that either was stored.
    if wire.is_passing(status) or status == 409 or not _BUSY.isdisjoint(_causes(document)):
        return Transient(f"{url}: GCS answered {answer}")
    # We send no malformed JSON, so what does not parse was damaged on its way.
    if status in (400, 412) and ("crc32c" in reason.lower() or "parse error" in reason.lower()):
        return BadChecksum(f"{url}: the bytes that arrived were not the ones meant ({answer})")
    if status == 400 and "requester pays" in reason.lower():
        return StoreError(f"{url}: the bucket bills its readers ({answer}): give --requester-pays or --billing-project")
    if status in (401, 403):
        kind = Forbidden if status == 403 else Denied
        return kind(f"{url}: access was denied ({answer}): check the credentials, and grant roles/storage.objectUser")
    # Any other 404 may be a proxy's, or a wrong endpoint's, and must not read as "no checkpoint".
    if status == 404 and (document or request or reason.startswith("No such object") or _NO_BUCKET.search(reason)):
        # A listing and an upload name no object in their path, so there only the bucket can be missing.
        names_no_object = re.search(r"/storage/v1/b/[^/]+/o$", urlsplit(response.url).path)
        if names_no_object or (_NO_BUCKET.search(reason) and not reason.startswith("No such object")):
            return NoBucket(
                f"{url}: the bucket does not exist ({answer}): create it, or check its name and --endpoint-url"
            )
        return NotFound(f"{url}: there is no such object")
    if status == 412:
        return Conflict(f"{url}: the object is not as it was expected to be ({answer})")
    if status == 416:
        return PastTheEnd(f"{url}: the range is past the object's end")
    return StoreError(f"{url}: GCS refused the request ({answer}): check --endpoint-url, --storage-class and --kms-key")


def _document(response: requests.Response) -> dict[str, Any]:
    """Empty unless the reply is an error in the form of Google's APIs."""
    with suppress(*wire.UNREADABLE_REPLY):
        if (document := dict(response.json()["error"]))["code"] == response.status_code:
            return document
    return {}


def _causes(document: dict[str, Any]) -> list[str]:
    with suppress(*wire.UNREADABLE_REPLY):
        return [str(each["reason"]) for each in document["errors"]]
    return []


def _text(response: requests.Response) -> str:
    """GCS explains a failed download in plain text. A page of markup is someone else's."""
    return response.reason if response.text.lstrip().startswith("<") else response.text or response.reason
