"""Has the SDK find credentials from all the settings that it knows, and hands them back to it in any process.

Most of its error texts are left out, as they can quote a credentials file or an address with its password.
"""

import os
import re
import threading
import time
from typing import Final

from botocore import exceptions as boto
from botocore.credentials import (
    ContainerProvider,
    CredentialProvider,
    Credentials,
    ReadOnlyCredentials,
    RefreshableCredentials,
)
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from botocore.session import Session

from ckptsync.stores.base import Denied, StoreError, Transient
from ckptsync.stores.s3.errors import is_passing, request_id
from ckptsync.stores.s3.keys import FindKeys, Keys

_GOOD_FOR: Final = 60
# Less than the time that credentials have left once their `good_for` is over.
_GRACE: Final = 30.0
# Shared, since each refusal makes a new client, and loading the API's description is most of what that costs.
_LOADER: Final = create_loader()
_NO_USABLE_CREDENTIALS: Final = (
    boto.NoCredentialsError,
    boto.PartialCredentialsError,
    boto.CredentialRetrievalError,
    boto.MetadataRetrievalError,
    boto.ConfigParseError,
)
# These say what to do, such as to log in again, and quote nothing but the names of profiles and settings.
_WITH_ADVICE: Final = (
    boto.LoginError,
    boto.SSOError,
    boto.TokenRetrievalError,
    boto.InvalidConfigError,
    boto.MissingDependencyException,
)
_FIND_CREDENTIALS: Final = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the machine a role; "
    "for a public bucket, give --no-sign-request"
)


def load_descriptions() -> None:
    """In the very words that a client asks for them, since those are what the loader's cache goes by."""
    for kind in ("service-2", "endpoint-rule-set-1"):
        _LOADER.load_service_model("s3", kind, api_version=None)
    _LOADER.load_data_with_path("endpoints")


def new_session(profile: str | None = None) -> Session:
    """As with the AWS CLI's --profile, one that is named here beats the keys in the environment."""
    session = Session(profile=profile)
    session.register_component("data_loader", _LOADER)
    if region := os.environ.get("AWS_REGION"):  # The AWS CLI prefers this one, and boto3 does not read it.
        session.set_config_variable("region", region)
    return session


class KeyFinder:
    """For one thread at a time."""

    def __init__(self, url: str, profile: str | None = None) -> None:
        self._url = url
        self._profile = profile
        self._found: Credentials | None = None
        self._given: Keys | None = None

    def __call__(self, refused: Keys | None) -> Keys:
        # A session reads a credentials file only once. Unset meanwhile, so that a failure also brings a new one.
        found, self._found = None if refused and refused == self._given else self._found, None
        try:
            if (found := found or new_session(self._profile).get_credentials()) is None:
                raise boto.NoCredentialsError
            self._given = _keys(found)
        except Exception as error:
            if meaning := _meaning(error, self._url):
                raise meaning from None
            raise
        self._found = found
        return self._given


class Borrowed(Credentials, CredentialProvider):
    """What `find` gives, as the SDK's credentials and as their provider."""

    METHOD = "ckptsync"

    def __init__(self, find: FindKeys, refused: Keys | None) -> None:
        Credentials.__init__(self, "", "", method=self.METHOD)
        self.keys = refused
        """The last that were used."""
        self._find = find
        self._until: float | None = None
        self._lock = threading.Lock()

    def load(self) -> Credentials:
        return self

    def get_frozen_credentials(self) -> ReadOnlyCredentials:
        # By the wall clock, as the other stands still while a machine sleeps, and credentials end meanwhile.
        still_serve = self.keys and self.keys.good_for and self._until and time.time() < self._until + _GRACE
        # A renewal that hangs must hold up one request, and not all of them.
        if self._lock.acquire(blocking=not still_serve):
            try:
                if self._until is None or time.time() >= self._until:
                    self.keys = self._find(self.keys if self._until is None else None)
                    self._until = time.time() + self.keys.good_for
            finally:
                self._lock.release()
        keys = self.keys
        assert keys is not None
        return ReadOnlyCredentials(keys.key_id, keys.secret, keys.token)


def _keys(found: Credentials) -> Keys:
    frozen = found.get_frozen_credentials()
    key_id = frozen.access_key or ""
    if not all(text.isascii() and text.isprintable() for text in (key_id, frozen.token or "")):
        raise Denied("the AWS credentials hold a character that cannot be sent: look for a stray newline")
    ends_soon = isinstance(found, RefreshableCredentials) and found.refresh_needed(2 * _GOOD_FOR)
    return Keys(key_id, frozen.secret_key or "", frozen.token, 0.0 if ends_soon else _GOOD_FOR)


def _meaning(error: Exception, url: str) -> StoreError | None:
    kind = type(error).__name__
    match error:
        case boto.ClientError():
            code = error.response.get("Error", {}).get("Code", "")
            answer = f"{code}{request_id(error)}"
            if is_passing(error) or code == "IDPCommunicationError":
                return Transient(f"{url}: the service that gives AWS credentials answered {answer}")
            return Denied(f"{url}: {error.operation_name} was denied ({answer}): check the role, and its trust policy")
        case _ if isinstance(error, _WITH_ADVICE):
            is_sso = isinstance(error, boto.SSOTokenLoadError | boto.TokenRetrievalError)
            advice = "; run `aws sso login`" if is_sso else ""
            return Denied(f"{url}: the AWS profile gives no credentials: {str(error).rstrip('.')}{advice}")
        case boto.ProfileNotFound():
            return Denied(f"{url}: {error}: check AWS_PROFILE and --profile")
        case boto.CredentialRetrievalError() if _is_container_outage(error):
            return Transient(f"{url}: the service that gives this container its AWS credentials is not answering")
        case _ if isinstance(error, _NO_USABLE_CREDENTIALS):
            return Denied(f"{url}: no usable AWS credentials were found ({kind}): {_FIND_CREDENTIALS}")
        case RuntimeError() if "expired" in str(error):
            return Denied(f"{url}: the credentials are still expired after a refresh: renew them")
        case boto.SSLError() if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return StoreError(f"{url}: the service that gives AWS credentials is not trusted: set AWS_CA_BUNDLE")
        case boto.ConnectionError() | boto.HTTPClientError() | ResponseParserError() | KeyError():
            return Transient(f"{url}: the service that gives AWS credentials gave no usable reply ({kind})")
        case boto.ParamValidationError():
            return StoreError(f"{url}: {error}")
        # The last comes of a `credential_process` that prints something other than a JSON object.
        case boto.BotoCoreError() | ValueError() | AttributeError():
            return StoreError(f"{url}: the AWS settings cannot be used ({kind}): check AWS_* and ~/.aws/config")
        case FileNotFoundError() | PermissionError():
            return Denied(f"{url}: cannot read {error.filename}, which the AWS settings name: {error.strerror}")
    return None


def _is_container_outage(error: boto.CredentialRetrievalError) -> bool:
    """The SDK keeps the status of ECS's or Pod Identity's reply only in its text."""
    is_refused = re.search(r"non 200 response (?!429)4", str(error))
    return error.kwargs.get("provider") == ContainerProvider.METHOD and not is_refused
