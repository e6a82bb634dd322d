"""What each failure of a request to S3 means. The SDK's own texts are left out, as they can quote a header."""

import re
from typing import Any, Final, cast

from botocore import exceptions as boto
from botocore.parsers import ResponseParserError
from botocore.retries.standard import RetryContext, ThrottledRetryableChecker, TransientRetryableChecker
from urllib3.exceptions import HTTPError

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


class PastTheEnd(StoreError):
    """The range begins at or after the end of the object. Never leaves the adapter."""


class Unexplained(StoreError):
    """A HEAD was refused, and its reply has no body to say why. Never leaves the adapter."""


_WRONG_REGION = "the bucket is in another region: set AWS_REGION, or check --endpoint-url"
# By the codes of CoreWeave and Alibaba OSS, or in any store's words.
_WANTS_VIRTUAL_HOSTS: Final = re.compile(r"path.?style|virtual.?host|SecondLevelDomainForbidden", re.IGNORECASE)
_CHECK_POLICY: Final = "check the credentials and their policy, and whether the bucket needs --requester-pays"
_CREATING: Final = ("PutObject", "CreateMultipartUpload")

_MEANINGS: Final[dict[tuple[str, ...], tuple[type[StoreError], str]]] = {
    ("NoSuchBucket",): (NoBucket, "the bucket does not exist: create it, or check its name and --endpoint-url"),
    ("InvalidBucketName",): (NoBucket, "no bucket can have this name: check the destination"),
    ("NoSuchKey",): (NotFound, "there is no such object"),
    ("NoSuchUpload", "InvalidPart"): (UploadGone, "the upload, or a part of it, no longer exists"),
    ("PreconditionFailed",): (Conflict, "the object is not as it was expected to be"),
    ("InvalidRange",): (PastTheEnd, "the range is past the object's end"),
    ("BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"): (
        BadChecksum,
        "the bytes that arrived did not match their checksum",
    ),
    ("MalformedXML", "InvalidPartOrder"): (Transient, "the list of parts was damaged on its way"),
    ("KeyTooLongError", "XMinioInvalidObjectName", "XMinioObjectExistsAsDirectory", "XMinioParentIsObject"): (
        KeyRefused,
        "the store cannot hold this name",
    ),
    ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"): (
        Denied,
        "the credentials have expired: renew them; a rewritten credentials file is read without a restart",
    ),
    ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId", "InvalidIdentityToken"): (
        Denied,
        "the credentials are wrong: check the key, its secret and its token; AWS_* variables win over a role",
    ),
    ("RequestTimeTooSkewed",): (Denied, "this machine's clock is too far from the store's: set it"),
    ("PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException"): (
        StoreError,
        _WRONG_REGION,
    ),
    ("InvalidObjectState",): (StoreError, "the object is archived: restore it from its storage class first"),
    ("InvalidStorageClass",): (StoreError, "the store has no such storage class: check --storage-class"),
    ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded"): (
        StoreError,
        "the store is full: free some space, or raise the quota",
    ),
    ("AccessControlListNotSupported",): (StoreError, "the bucket has ACLs turned off: leave --acl out"),
    ("IncompleteBody", "KMS.ThrottlingException"): (Transient, "the store did not take the request"),
}


def classified(error: Exception, url: str) -> Exception | None:
    """None for an error that is not the SDK's."""
    kind = type(error).__name__
    match error:
        case boto.ClientError():
            return _from_reply(error, url)
        case boto.SSLError() if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return StoreError(f"{url}: the server's certificate is not trusted: give its authority with --ca-bundle")
        case boto.SSLError() if "WRONG_VERSION_NUMBER" in str(error):
            return StoreError(f"{url}: the server does not speak TLS: check --endpoint-url")
        case boto.SSLError() if "NO_CERTIFICATE" in str(error) or "PEM lib" in str(error):
            return StoreError(f"{url}: the authorities cannot be read as PEM certificates: check --ca-bundle")
        case boto.ReadTimeoutError() | boto.ConnectTimeoutError():
            return Transient(f"{url}: the store did not answer in time")
        case boto.SSLError():
            return Transient(f"{url}: the connection broke ({kind})")
        case boto.ConnectionError():
            return Transient(f"{url}: cannot connect ({kind}): check the network, any proxy and --endpoint-url")
        case boto.HTTPClientError() if type(error.kwargs.get("error")).__module__.startswith("ckptsync."):
            return error.kwargs["error"]  # The body raised it.
        case boto.HTTPClientError() | boto.IncompleteReadError() | HTTPError():
            return Transient(f"{url}: the connection broke ({kind})")
        case boto.ProfileNotFound():
            return Denied(f"{url}: {error}: check AWS_PROFILE")
        case boto.ConfigParseError():
            return Denied(f"{url}: {error.kwargs['path']} cannot be parsed: mend it")
        case boto.ParamValidationError() | boto.EndpointResolutionError() | boto.MissingDependencyException():
            return StoreError(f"{url}: {' '.join(str(error).split())}")
        case boto.BotoCoreError():
            return StoreError(f"{url}: the AWS settings cannot be used ({kind}): check AWS_* and ~/.aws/config")
        case ResponseParserError() | KeyError() | ValueError():
            return Transient(f"{url}: the reply was not one of S3's: if this goes on, check --endpoint-url")
    return None


def is_passing(error: boto.ClientError) -> bool:
    """Whatever the SDK would send again, and a few statuses more."""
    status = _about(error).get("HTTPStatusCode", 0)
    context = RetryContext(1, parsed_response=cast(Any, error.response))
    is_retried = any(each().is_retryable(context) for each in (ThrottledRetryableChecker, TransientRetryableChecker))
    return is_retried or status in (408, 429, 499) or (status >= 500 and status not in (501, 505))


def request_id(error: boto.ClientError) -> str:
    """AWS's support asks for both ids."""
    about = _about(error)
    return traced(about.get("RequestId") or about.get("HTTPHeaders", {}).get("x-amz-request-id"), about.get("HostId"))


def _about(error: boto.ClientError) -> dict[str, Any]:
    return dict(error.response.get("ResponseMetadata", {}))


def _from_reply(error: boto.ClientError, url: str) -> StoreError:
    details, operation = error.response.get("Error", {}), error.operation_name
    status = _about(error).get("HTTPStatusCode", 0)
    code = _about(error).get("HTTPHeaders", {}).get("x-minio-error-code") or details.get("Code") or str(status)
    for codes, (kind, meaning) in _MEANINGS.items():
        if code in codes:
            return kind(f"{url}: {meaning} ({code}{request_id(error)})")
    message = (details.get("Message") or "no reason given")[:600]
    answer = f"{status} {code}: {message}{request_id(error)}"
    if status == 409 and operation == "CompleteMultipartUpload":
        return UploadGone(f"{url}: another write collided with the upload, which must begin again ({answer})")
    # A 409 says that two writes collided, not that either was stored. A status below 300 is an error inside a 200.
    if is_passing(error) or status == 409 or status < 300:
        return Transient(f"{url}: the store answered {answer}")
    if operation == "HeadObject":
        return NotFound(f"{url}: there is no such object") if status == 404 else Unexplained(f"{url}: {answer}")
    if status == 412:
        return Conflict(f"{url}: the object is not as it was expected to be ({answer})")
    if status == 416:
        return PastTheEnd(f"{url}: the range is past the object's end")
    if _WANTS_VIRTUAL_HOSTS.search(f"{code} {message}"):
        return StoreError(f"{url}: the address's form was refused ({answer}): try --addressing-style virtual")
    if status in (401, 403):
        headers = ", or its policy demands --sse, --kms-key or --acl" if operation in _CREATING else ""
        kind = Forbidden if code == "AccessDenied" else Denied
        return kind(f"{url}: {operation} was denied ({answer}): {_CHECK_POLICY}{headers}")
    return StoreError(f"{url}: the store refused {operation} ({answer})")
