"""The connection to Azure Blob Storage: the SDK's client, its credentials, and what each of their failures means."""

import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Final

import requests
import urllib3
from azure.core.credentials import AccessToken
from azure.core.exceptions import AzureError, HttpResponseError
from azure.core.pipeline.transport import RequestsTransport
from azure.storage.blob import ContainerClient, generate_blob_sas

from ckptsync.errors import UsageError
from ckptsync.stores import wire
from ckptsync.stores.base import (
    BadChecksum,
    Conflict,
    Denied,
    Forbidden,
    KeyRefused,
    NoBucket,
    NotFound,
    StoreError,
    Transient,
    UploadGone,
    traced,
)
from ckptsync.stores.kept import Kept
from ckptsync.stores.spec import StoreSpec

_SCOPE: Final = "https://storage.azure.com/.default"
_FIND_CREDENTIALS: Final = (
    "set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT with AZURE_STORAGE_KEY, "
    "AZURE_STORAGE_SAS_TOKEN or an identity (workload, managed, or `az login`); "
    "for a public container, give --no-sign-request"
)
_AZURE_ASSET_TAG: Final = "7783-7084-3265-9085-8269-3286-77"
_SIGNATURE_LIFE: Final = timedelta(hours=1)
_SECONDS_OF_TOKEN_NEEDED: Final = 120


class PastTheEnd(StoreError):
    """The range begins at or after the end of the blob. Never leaves the adapter."""


_MEANINGS: Final[dict[tuple[str, ...], tuple[type[StoreError], str]]] = {
    ("ContainerNotFound", "ContainerBeingDeleted"): (
        NoBucket,
        "the container does not exist: create it, or check its name and the account",
    ),
    ("BlobNotFound",): (NotFound, "there is no such object"),
    ("BlobAlreadyExists", "ConditionNotMet", "SourceConditionNotMet", "TargetConditionNotMet"): (
        Conflict,
        "the object is not as it was expected to be",
    ),
    ("Md5Mismatch",): (BadChecksum, "the bytes that arrived did not match their checksum"),
    ("InvalidXmlDocument",): (Transient, "the list of parts was damaged on its way"),
    ("InvalidBlockList", "InvalidBlobOrBlock"): (
        UploadGone,
        "a part of the upload no longer exists, or another program is uploading to this name",
    ),
    ("InvalidRange",): (PastTheEnd, "the range is past the object's end"),
    ("PathConflict", "DirectoryIsNotEmpty"): (KeyRefused, "a directory has this name, or a file has its directory's"),
    ("BlobArchived", "BlobBeingRehydrated"): (StoreError, "the object is archived: move it to an online tier first"),
    ("InvalidBlobType",): (StoreError, "an append blob or page blob has this name: remove it"),
    ("SnapshotsPresent",): (StoreError, "the object has snapshots: delete them first"),
    ("BlobImmutableDueToPolicy", "BlobImmutableDueToLegalHold"): (
        StoreError,
        "the container forbids replacing and deleting: use one with no immutability policy",
    ),
    ("BlockCountExceedsLimit",): (StoreError, "too many abandoned parts lie under this name: delete the object"),
    ("BlobUsesCustomerSpecifiedEncryption",): (StoreError, "the object has another encryption scope: check --kms-key"),
}


class _Identity:
    """azure-identity's chain. It reports a server that is down just like a refusal, so this tells them apart."""

    def __init__(self, spec: StoreSpec, has_worked: threading.Event) -> None:
        # Imported here, as it is slow to load, and a key or a SAS token has no need of it.
        from azure.identity import DefaultAzureCredential

        self._has_worked = has_worked
        self._session = wire.TokenSession()
        self._latest: AccessToken | None = None
        try:
            self._chain = DefaultAzureCredential(transport=_transport(self._session, spec), retry_total=0)
        except (ValueError, OSError) as error:
            raise Denied(f"the Azure identity's settings cannot be used: {wire.without_secrets(error)}") from None

    def get_token(self, *scopes: str, **options: Any) -> AccessToken:
        try:
            token = self._latest = self._chain.get_token(*scopes, **options)
        except (AzureError, ValueError, OSError) as error:
            if self._is_outage(self._session.outage):
                raise wire.unanswered("asking Azure for a token", error) from None
            cause = wire.without_secrets(error)
            raise Denied(f"Azure gave no token for this identity: {_FIND_CREDENTIALS} ({cause})") from None
        self._has_worked.set()
        return token

    def bearer(self) -> str:
        """Asked for at each block of a copy, and the chain may run `az` each time that it is asked."""
        token = self._latest
        if token is None or token.expires_on - time.time() < _SECONDS_OF_TOKEN_NEEDED:
            token = self.get_token(_SCOPE)
        return f"Bearer {token.token}"

    def _is_outage(self, silent_url: str | None) -> bool:
        if silent_url is None or "/metadata/identity/" not in silent_url:
            return silent_url is not None
        # Off Azure the metadata address never answers, and waiting for it would hide the real cause.
        is_asked_for = os.environ.get("AZURE_TOKEN_CREDENTIALS", "").lower() == "managedidentitycredential"
        return is_asked_for or self._has_worked.is_set() or wire.machine_is("chassis_asset_tag", _AZURE_ASSET_TAG)


@dataclass(frozen=True)
class Connection:
    container: ContainerClient

    def as_source(self, name: str) -> dict[str, Any]:
        """The arguments that let the service read a blob in order to copy it: it does not use the request's own."""
        url, credential = self.container.get_blob_client(name).url, self.container.credential
        if isinstance(credential, _Identity):
            return {"source_url": url, "source_authorization": credential.bearer()}
        if credential is None:  # The SAS token is in the URL.
            return {"source_url": url}
        signature = generate_blob_sas(
            credential.account_name,
            self.container.container_name,
            name,
            account_key=credential.account_key,
            permission="r",
            expiry=datetime.now(UTC) + _SIGNATURE_LIFE,
        )
        return {"source_url": f"{url}?{signature}"}


class AzureClient:
    def __init__(self, spec: StoreSpec) -> None:
        self._spec = spec
        self._connection = Kept(self._connect)
        self._identity_has_worked = threading.Event()

    @contextmanager
    def calling(self, key: str) -> Iterator[Connection]:
        """Every request is made inside this, which classifies its errors."""
        url = self._spec.location.url(key)
        with self._connection.until_refused():
            try:
                yield self._connection.get()
            except (AzureError, urllib3.exceptions.HTTPError, *wire.UNREADABLE_REPLY) as error:
                raise _meaning(error, url) from None

    def _connect(self) -> Connection:
        spec, settings = self._spec, _connection_string(self._spec)
        needs_no_identity = spec.no_sign_request or any(
            sign in settings.lower() for sign in ("accountkey=", "sharedaccesssignature=", "sig=", "usedevelopment")
        )
        try:
            container = ContainerClient.from_connection_string(
                settings,
                spec.location.bucket,
                credential=None if needs_no_identity else _Identity(spec, self._identity_has_worked),
                transport=_transport(requests.Session(), spec),
                retry_total=0,
                max_single_get_size=1 << 40,  # Otherwise a long range is read in several requests.
                # At INFO the SDK logs each request's headers, some forty lines of them.
                logger=logging.Logger(__name__, logging.WARNING),
            )
        except ValueError as error:
            cause = wire.without_secrets(error)
            raise Denied(f"the Azure settings cannot be used ({cause}): {_FIND_CREDENTIALS}") from None
        return Connection(container)


def _connection_string(spec: StoreSpec) -> str:
    def setting(name: str) -> str:
        return os.environ.get(f"AZURE_STORAGE_{name}", "").strip()  # A mounted secret often ends in a newline.

    host = spec.location.account_host
    account = host and host.partition(".")[0]
    fields = {"BlobEndpoint": wire.checked_endpoint(spec.endpoint_url)}
    whole = setting("CONNECTION_STRING").rstrip(";")
    if spec.no_sign_request:
        whole = ";".join(each for each in whole.split(";") if not re.match(r"(?i)\s*(AccountKey|SharedAccess)", each))
    named = re.search(r"(?i)(?:AccountName=|BlobEndpoint=https://(?=\w+\.blob\.))(\w+)", whole)
    if account and named and named[1].lower() != account:
        raise UsageError(
            f"{spec.location} is in the account {account}, but AZURE_STORAGE_CONNECTION_STRING is for {named[1]}"
        )
    if host and not fields["BlobEndpoint"] and "blobendpoint=" not in whole.lower():
        fields["BlobEndpoint"] = f"https://{host}"
    if not whole:
        key = setting("KEY") or setting("ACCOUNT_KEY")
        fields["AccountName"] = account or setting("ACCOUNT")
        if not any(fields.values()):
            raise Denied(f"{spec.location}: no Azure storage account is named: {_FIND_CREDENTIALS}")
        if not spec.no_sign_request:
            fields |= {"AccountKey": key} if key else {"SharedAccessSignature": setting("SAS_TOKEN").lstrip("?")}
    # Of two fields with one name, the SDK takes the later.
    return ";".join(filter(None, [whole, *(f"{name}={value}" for name, value in fields.items() if value)]))


def _transport(session: requests.Session, spec: StoreSpec) -> RequestsTransport:
    return RequestsTransport(
        session=wire.configured(session, spec),
        session_owner=False,
        connection_timeout=spec.request_timeout,
        read_timeout=spec.request_timeout,
        connection_data_block_size=256 << 10,
    )


def _meaning(error: Exception, url: str) -> StoreError:
    if type(error).__name__ == "AzureSigningError":  # The SDK does not export the class.
        return Denied(f"{url}: the account key is not valid base64: copy it again")
    if not isinstance(error, HttpResponseError) or error.response is None or (error.status_code or 0) < 300:
        return wire.unanswered(url, error)
    status, headers = error.status_code or 0, error.response.headers  # type: ignore[attr-defined]
    named = getattr(error, "error_code", None)
    code = headers.get("x-ms-error-code") or getattr(named, "value", named) or "no code"
    # Only the first line: those after it may quote a signature.
    request = traced(headers.get("x-ms-request-id"))
    answer = f"{status} {code}: {wire.without_secrets(error.message.partition(chr(10))[0])}{request}"
    if wire.is_passing(status):
        return Transient(f"{url}: Azure answered {answer}")
    if code == "CannotVerifyCopySource":
        by_status = {304: "ConditionNotMet", 404: "BlobNotFound", 412: "ConditionNotMet", 416: "InvalidRange"}
        code = headers.get("x-ms-copy-source-error-code") or by_status.get(status, code)
    elif status == 400 and "contentMD5 doesn't match" in error.message:  # Azurite's words for it.
        code = "Md5Mismatch"
    for codes, (kind, meaning) in _MEANINGS.items():
        if code in codes:
            return kind(f"{url}: {meaning} ({code}{request})")
    # Any other 409 says that two writes collided, not that either was stored.
    if status == 409 or code in ("ServerBusy", "InternalError", "OperationTimedOut"):
        return Transient(f"{url}: Azure answered {answer}")
    if status in (401, 403):
        is_about_a_permission = code in ("AuthorizationPermissionMismatch", "CannotVerifyCopySource")
        return (Forbidden if is_about_a_permission else Denied)(
            f"{url}: access was denied ({answer}): check the key or SAS token and this machine's clock, "
            "or grant the identity Storage Blob Data Contributor"
        )
    return StoreError(f"{url}: Azure refused the request ({answer}): check the endpoint, --storage-class and --kms-key")
