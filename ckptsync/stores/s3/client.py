"""The connection to S3: boto3's client, set to make one attempt and to read no body for a checksum of its own."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any, Final
from weakref import proxy

import boto3
from botocore import UNSIGNED
from botocore.awsrequest import AWSPreparedRequest, AWSResponse
from botocore.config import Config
from botocore.credentials import CredentialResolver
from botocore.exceptions import BotoCoreError

from ckptsync.stores.base import StoreError
from ckptsync.stores.kept import Kept
from ckptsync.stores.s3.credentials import Borrowed, new_session
from ckptsync.stores.s3.errors import classified
from ckptsync.stores.s3.keys import FindKeys
from ckptsync.stores.spec import StoreSpec

# This much fits a socket's buffer, so a server that refuses it unread does not break the sending.
_SENT_UNASKED: Final = 32 << 10


class S3Client:
    def __init__(self, spec: StoreSpec, find_keys: FindKeys) -> None:
        self._spec = spec
        self._find_keys = find_keys
        self._credentials: Borrowed | None = None
        self._client: Kept[Any] = Kept(self._connect)

    @contextmanager
    def calling(self, key: str) -> Iterator[Any]:
        """Every request is made inside this, which classifies its errors."""
        with self._client.until_refused():
            try:
                yield self._client.get()
            except Exception as error:
                if meaning := classified(error, self._spec.location.url(key)):
                    raise meaning from None
                raise

    def _connect(self) -> Any:
        spec, session = self._spec, new_session(self._spec.profile)
        ca_bundle = spec.ca_bundle or session.get_config_variable("ca_bundle")
        if ca_bundle and not Path(ca_bundle).exists():
            raise StoreError(f"{ca_bundle} does not exist: check --ca-bundle and AWS_CA_BUNDLE")
        self._credentials = Borrowed(self._find_keys, refused=self._credentials.keys if self._credentials else None)
        session.register_component("credential_provider", CredentialResolver([self._credentials]))
        # Parsing dates is most of what a listing costs, and only `doctor` looks at one.
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        try:
            client = boto3.Session(botocore_session=session).client(
                "s3", endpoint_url=spec.endpoint_url, verify=ca_bundle, config=_config(spec)
            )
        except BotoCoreError:
            raise
        except ValueError:
            raise StoreError("the S3 endpoint is not like https://host:port: check --endpoint-url") from None
        _read_authorities_once(client)
        client.meta.events.register("before-send.s3", _drop_needless_expect)
        for operation in ("PutObject", "UploadPart"):
            client.meta.events.register(f"after-call.s3.{operation}", partial(_hang_up_if_refused, proxy(client)))
        return client


def _config(spec: StoreSpec) -> Config:
    """What is not set here comes from the user's profile, as it does for the AWS CLI."""
    s3: Any = {"payload_signing_enabled": False}
    if spec.addressing_style:
        s3["addressing_style"] = spec.addressing_style
    unsigned: dict[str, Any] = {"signature_version": UNSIGNED} if spec.no_sign_request else {}
    return Config(
        retries={"mode": "standard", "total_max_attempts": 1},
        connect_timeout=spec.request_timeout,
        read_timeout=spec.request_timeout,
        max_pool_connections=spec.connections,
        # Each body comes with its checksum, in a signed header, so the SDK need not read it for another.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3=s3,
        parameter_validation=False,
        user_agent_extra="ckptsync",
        **unsigned,
    )


def _read_authorities_once(client: Any) -> None:
    """urllib3 reads them for each connection, at 25 ms a time, into a context that all the connections share."""
    with suppress(AttributeError, KeyError):  # The SDK has no public way to it, and without this is only slower.
        context = client._endpoint.http_session._manager.connection_pool_kw["ssl_context"]
        read, lock, seen = context.load_verify_locations, Lock(), set()

        def read_if_changed(file: str, *others: Any) -> None:
            with lock:
                if (state := (file, Path(file).stat().st_mtime_ns)) not in seen:
                    read(file, *others)
                    seen.add(state)

        context.load_verify_locations = read_if_changed


def _hang_up_if_refused(client: Any, http_response: AWSResponse, **_: object) -> None:
    """A server that refused a body unread may hang up unannounced, and the next request would meet that."""
    if 400 <= http_response.status_code < 429:
        client.close()  # Only its idle connections.


def _drop_needless_expect(request: AWSPreparedRequest, **_: object) -> None:
    """It costs a round trip. And a server may skip it for an empty body, after which the SDK misreads a reply."""
    if "Expect" in request.headers and int(request.headers.get("Content-Length", 0)) <= _SENT_UNASKED:
        del request.headers["Expect"]
