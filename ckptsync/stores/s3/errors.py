"""What each failure of a request to S3 means. urllib3's own texts are left out, as they can quote a header."""

from typing import Final, NamedTuple

from urllib3 import exceptions as wire

from ckptsync.stores.base import (
    BadChecksum,
    Conflict,
    Denied,
    KeyRefused,
    NoBucket,
    NotFound,
    StoreError,
    Transient,
    UploadGone,
)


class PastTheEnd(StoreError):
    """The range begins at or after the end of the object. Never leaves the adapter."""


class Unexplained(StoreError):
    """A HEAD was refused, and its reply has no body to say why. Never leaves the adapter."""


class Refusal(NamedTuple):
    operation: str
    status: int
    code: str
    message: str
    region: str | None


_WRONG_REGION = "the bucket is in another region: set AWS_DEFAULT_REGION, or check --endpoint-url"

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
    ("RequestTimeout", "IncompleteBody", "SlowDown", "Throttling", "KMS.ThrottlingException"): (
        Transient,
        "the store did not take the request",
    ),
}


def from_wire(error: Exception, url: str) -> StoreError:
    kind = type(error).__name__
    match error:
        case wire.HTTPError() if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return StoreError(f"{url}: the server's certificate is not trusted: give its authority with --ca-bundle")
        case wire.HTTPError() if "WRONG_VERSION_NUMBER" in str(error):
            return StoreError(f"{url}: the server does not speak TLS: check --endpoint-url")
        case wire.NewConnectionError() | wire.ProxyError():
            return Transient(f"{url}: cannot connect ({kind}): check the network, any proxy and --endpoint-url")
        case wire.TimeoutError():
            return Transient(f"{url}: the store did not answer in time")
        case wire.HTTPError():
            return Transient(f"{url}: the connection broke ({kind})")
    return Transient(f"{url}: the reply was not one of S3's: if this goes on, check --endpoint-url")


def from_refusal(refusal: Refusal, url: str) -> StoreError:
    operation, status, code, message, _ = refusal
    for codes, (kind, meaning) in _MEANINGS.items():
        if code in codes:
            return kind(f"{url}: {meaning} ({code})")
    answer = f"{status} {code}: {message[:600]}"
    if status == 409 and operation == "CompleteMultipartUpload":
        return UploadGone(f"{url}: another write collided with the upload, which must begin again ({answer})")
    # A 409 says that two writes collided, not that either was stored. A status below 300 is an error inside a 200.
    if status in (408, 409, 429, 499) or status < 300 or (status >= 500 and status not in (501, 505)):
        return Transient(f"{url}: the store answered {answer}")
    if operation == "HeadObject":
        return NotFound(f"{url}: there is no such object") if status == 404 else Unexplained(f"{url}: {answer}")
    if status == 412:
        return Conflict(f"{url}: the object is not as it was expected to be")
    if status == 416:
        return PastTheEnd(f"{url}: the range is past the object's end")
    if status in (401, 403):
        return Denied(f"{url}: {operation} was denied ({answer}): check the credentials and their policy")
    return StoreError(f"{url}: the store refused {operation} ({answer})")
