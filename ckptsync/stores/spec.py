"""Where a store is and how to talk to it: plain values, which a worker process can be given."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Final, Literal, Self
from urllib.parse import unquote

from ckptsync.errors import UsageError
from ckptsync.stores.base import ChecksumKind

Scheme = Literal["file", "s3", "gs", "az"]

_SCHEMES: Final[dict[str, Scheme]] = {
    **dict.fromkeys(("s3", "s3a", "s3n"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "abfs", "abfss", "wasb", "wasbs", "https"), "az"),
}
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):/+(.*)", re.DOTALL)
# `s3:bucket/x`, `s3//bucket/x`, `me@host:runs`, or a URL with a quote or an empty variable before it.
_MISTYPED_URL = re.compile(
    r"(?:s3[an]?|gc?s|az|azure|abfss?|wasbs?|r2|https?|file|arn)(?::|;?//)|[^/]*://|[^/@]+@[^/]+:", re.IGNORECASE
)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_ACCESS_POINT = re.compile(
    r"(arn:aws[a-z-]*:s3(?:-outposts)?:[a-z0-9-]*:[0-9]{12}:(?:outpost[/:][a-z0-9-]+[/:])?accesspoint[/:][a-z0-9.-]+)"
    r"(?:/(.*))?",
    re.DOTALL,
)
# Only Azure's own hosts, since an identity's token is sent to whichever is named.
_AZURE_HOST = re.compile(
    r"([a-z0-9]{3,24})\.(?:blob|dfs)\.(core\.(?:windows\.net|chinacloudapi\.cn|usgovcloudapi\.net))", re.IGNORECASE
)
_FORMS = "use s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or a directory's path"


@dataclass(frozen=True)
class Location:
    scheme: Scheme
    bucket: str
    """The bucket, access point or container; for `file`, the directory's absolute path."""
    prefix: str = ""
    """Empty, or ends in `/`."""
    may_mean_a_bucket: bool = field(default=False, compare=False, repr=False)
    """It was typed like `bucket/x`, which is a directory but may be a URL that lacks its scheme."""
    account_host: str | None = None
    """On Azure, the account's blob service, if the destination named it."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """No error echoes the text, as it may hold a key typed as `user:secret@bucket`, or a SAS token."""
        if not text.strip():
            raise UsageError(f"the destination is empty: {_FORMS}")
        url = _URL.fullmatch(f"s3://{text.strip()}" if _ACCESS_POINT.fullmatch(text.strip()) else text.strip())
        if url is None:
            if _MISTYPED_URL.match(text.strip()):
                raise UsageError(f"the destination looks like a mistyped URL: {_FORMS}, which may begin with ./")
            is_bare = not text.startswith(("/", ".", "~"))
            return cls("file", str(Path(text).expanduser().resolve()), may_mean_a_bucket=is_bare)
        typed, rest = url[1].lower(), url[2]
        if typed == "file":
            return cls("file", str(Path("/", unquote(rest.removeprefix("localhost/"))).resolve()))
        if (scheme := _SCHEMES.get(typed)) is None:
            endpoint = "; for a store that speaks S3, use s3:// with --endpoint-url"
            raise UsageError(f"{typed}:// is not a kind of destination: {_FORMS}{endpoint}")
        bucket, _, path = rest.partition("/")
        host = None
        if scheme == "az":
            host, bucket, path = _on_azure(typed, bucket, path)
        if scheme == "s3" and (access_point := _ACCESS_POINT.fullmatch(rest)):
            bucket, path = access_point[1], access_point[2] or ""
        elif not _BUCKET.fullmatch(bucket) or url[0][len(typed) :].startswith(":///"):
            raise UsageError(f"the destination does not begin with a bucket's name: {_FORMS}")
        segments = [segment for segment in path.split("/") if segment]
        if any(segment in (".", "..") for segment in segments) or not path.isprintable() or "\\" in path:
            raise UsageError(f"the prefix {path!r} has a `.` or `..` segment, a backslash or a control character")
        return cls(scheme, bucket, "".join(f"{segment}/" for segment in segments), account_host=host)

    def url(self, key: str = "") -> str:
        """The address that other tools know the key by; for `file`, a plain path."""
        root = self.bucket if self.scheme == "file" else f"{self.scheme}://{self.bucket}"
        account = f"@{self.account_host}" if self.account_host else ""
        return f"{root}{account}/{self.prefix}{key}".rstrip("/")

    def below(self, path: str) -> Self:
        if self.scheme == "file":
            return replace(self, bucket=f"{self.bucket}/{path}")
        return replace(self, prefix=f"{self.prefix}{path}/")

    def __str__(self) -> str:
        return self.url()


def _on_azure(typed: str, authority: str, path: str) -> tuple[str | None, str, str]:
    """The account's host, the container and the path."""
    if typed == "https":
        container, host = "", authority
    else:
        container, _, host = authority.partition("@")
    account = _AZURE_HOST.fullmatch(host)
    if account is None and typed == "https":
        raise UsageError(
            f"an https:// destination must be like https://ACCOUNT.blob.core.windows.net/container/prefix: {_FORMS}, "
            "and give any other store's address with --endpoint-url"
        )
    if account is None and host:
        raise UsageError("the destination's account is not like container@ACCOUNT.blob.core.windows.net")
    if re.search(r"[?&]sig=", path) or (typed == "https" and "?" in path):
        raise UsageError("the destination is shown in logs: move its `?...` to AZURE_STORAGE_SAS_TOKEN")
    if typed == "https":
        container, _, path = unquote(path).partition("/")
    return account and f"{account[1]}.blob.{account[2]}".lower(), container, path


@dataclass(frozen=True)
class Quirks:
    """How an S3-compatible store departs from S3. The start-up probe finds these."""

    checksum_kind: ChecksumKind = "crc32c"
    unquoted_etags: bool = False


@dataclass(frozen=True)
class StoreSpec:
    location: Location
    endpoint_url: str | None = None
    profile: str | None = None
    ca_bundle: str | None = None
    storage_class: str | None = None
    """For the run's files. What lies under `.ckptsync/`, other than `.ckptsync/data/`, keeps the bucket's default."""
    kms_key: str | None = None
    """A customer-managed key: a KMS key on S3 and GCS, an encryption scope on Azure."""
    sse: str | None = None
    """S3's kind of encryption, for a bucket whose policy wants each write to name one."""
    acl: str | None = None
    addressing_style: str | None = None
    no_sign_request: bool = False
    requester_pays: bool = False
    billing_project: str | None = None
    request_timeout: float = 30.0
    """Seconds of silence after which a connection counts as hung."""
    connections: int = 16
    single_writer: bool = False
    """The store does not honour conditions, so they are checked by a read before the write."""
    quirks: Quirks = Quirks()

    def __post_init__(self) -> None:
        """A setting that protects data must not be dropped in silence."""
        if self.location.scheme in ("gs", "az") and (self.sse or self.acl):
            raise UsageError(f"--{'sse' if self.sse else 'acl'} is for S3 only, and the destination is {self.location}")
        if self.sse == "AES256" and self.kms_key:
            raise UsageError("--sse AES256 takes no --kms-key: leave one out")

    def storage_class_of(self, key: str) -> str | None:
        """The pointer and the heartbeat are replaced all the time, and a cold class bills each copy for weeks."""
        return None if key.startswith(".ckptsync/") and not key.startswith(".ckptsync/data/") else self.storage_class
