"""Has the AWS SDK find the endpoint, the proxy and the credentials, from all the settings that it knows.

The SDK sends nothing to the bucket: it would spend four times the CPU on a request, and half a second of each worker's
start. Its own error texts are left out, as they can quote a credentials file or an address with its password.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, NoReturn
from urllib.parse import urlsplit

from botocore import exceptions as boto
from botocore.awsrequest import AWSRequest
from botocore.credentials import ContainerProvider, Credentials, RefreshableCredentials
from botocore.httpsession import get_cert_path
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from botocore.session import Session
from botocore.utils import get_environ_proxies

from ckptsync.stores.base import Denied, StoreError, Transient
from ckptsync.stores.s3.signing import Access, Ask
from ckptsync.stores.spec import StoreSpec

_GOOD_FOR: Final = 60
# Shared, since each refusal makes a new client, and loading the API's description is most of what that costs.
_LOADER: Final = create_loader()
_NO_USABLE_CREDENTIALS: Final = (
    boto.NoCredentialsError,
    boto.PartialCredentialsError,
    boto.CredentialRetrievalError,
    boto.MetadataRetrievalError,
    boto.TokenRetrievalError,
    boto.SSOError,
    boto.ConfigParseError,
    boto.InvalidConfigError,
)
_FIND_CREDENTIALS: Final = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the machine a role"


@dataclass(frozen=True)
class _Found:
    origin: str
    path: str
    region: str
    ca_bundle: str
    proxy: str | None
    credentials: Credentials


class AccessFinder:
    """For one thread at a time."""

    def __init__(self, spec: StoreSpec) -> None:
        self._spec = spec
        self._region: str | None = None
        self._found: _Found | None = None
        self._given: Access | None = None

    def __call__(self, ask: Ask) -> Access:
        with _classifying(str(self._spec.location)):
            # A session reads a credentials file only once.
            if (ask.refused and ask.refused == self._given) or ask.region not in (None, self._region):
                self._found = None
            region = ask.region or self._region
            # Unset meanwhile, so that a failure of these credentials also brings a new session.
            found, self._found = self._found, None
            found = found or _find(self._spec, region)
            self._given = _access(found)
            self._found, self._region = found, region
            return self._given


def _access(found: _Found) -> Access:
    keys = found.credentials.get_frozen_credentials()
    key_id, secret = keys.access_key or "", keys.secret_key or ""
    if not all(text.isascii() and text.isprintable() for text in (key_id, keys.token or "")):
        raise Denied("the AWS credentials hold a character that cannot be sent: look for a stray newline")
    ends_soon = isinstance(found.credentials, RefreshableCredentials) and found.credentials.refresh_needed(
        2 * _GOOD_FOR
    )
    good_for = 0.0 if ends_soon else _GOOD_FOR
    return Access(
        found.origin, found.path, found.region, found.ca_bundle, found.proxy, key_id, secret, keys.token, good_for
    )


def _find(spec: StoreSpec, region: str | None) -> _Found:
    session = Session()
    session.register_component("data_loader", _LOADER)
    named = spec.ca_bundle or session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    ca_bundle = str(named or get_cert_path(True))
    if not Path(ca_bundle).exists():
        raise StoreError(f"{ca_bundle} does not exist: check --ca-bundle and AWS_CA_BUNDLE")
    # Before the client is made, or STS too would be asked in the bucket's region, where it may be out of reach.
    if (credentials := session.get_credentials()) is None:
        raise boto.NoCredentialsError
    url, region = _address(session, spec, region)
    parts = urlsplit(url)
    # As other tools do, since a proxy may drop the usual port from the Host header, which is signed.
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(":443" if parts.scheme == "https" else ":80")
    proxy = get_environ_proxies(url).get(parts.scheme)
    return _Found(f"{parts.scheme}://{host}", parts.path.rstrip("/"), region, ca_bundle, proxy, credentials)


class _Addressed(Exception):
    """Stops a request of the SDK's once it is known where it would go."""


def _address(session: Session, spec: StoreSpec, region: str | None) -> tuple[str, str]:
    """The bucket's URL, and the region to sign for."""

    def stop(request: AWSRequest, region_name: str, signing_name: str, **_: Any) -> NoReturn:
        signing = {"region": region_name, "signing_name": signing_name, **request.context.get("signing", {})}
        if signing["signing_name"] != "s3":
            raise StoreError(f"{spec.location} is not a general purpose bucket: choose one that is")
        raise _Addressed(request.url, signing["region"])

    try:
        client: Any = session.create_client("s3", region, endpoint_url=spec.endpoint_url)
        client.meta.events.register("before-sign.s3", stop)
        client.head_bucket(Bucket=spec.location.bucket)
    except _Addressed as addressed:
        url, signing_region = addressed.args
        return url, signing_region
    except boto.InvalidRegionError:
        raise
    except ValueError:
        raise StoreError("the S3 endpoint is not like https://host:port: check --endpoint-url") from None
    raise AssertionError("the SDK sent a request that it had not signed")


@contextmanager
def _classifying(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if meaning := _meaning(error, url):
            raise meaning from None
        raise


def _meaning(error: Exception, url: str) -> StoreError | None:
    kind = type(error).__name__
    match error:
        case boto.ClientError():
            code = error.response.get("Error", {}).get("Code", "")
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if status >= 500 or status == 429 or code in ("Throttling", "IDPCommunicationError"):
                return Transient(f"{url}: the service that gives AWS credentials answered {status} {code}")
            return Denied(f"{url}: {error.operation_name} was denied ({code}): check the role, and its trust policy")
        case boto.ProfileNotFound():
            return Denied(f"{url}: {error}: check AWS_PROFILE")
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
