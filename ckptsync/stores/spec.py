"""Where a store is and how to talk to it: plain values, which a worker process can be given."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self, cast
from urllib.parse import unquote

from ckptsync.errors import UsageError
from ckptsync.stores.base import ChecksumKind

Scheme = Literal["file", "s3", "gs", "az"]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):/+(.*)", re.DOTALL)
# `s3:bucket/x`, `s3//bucket/x`, `me@host:runs`, or a URL with a quote or an empty variable before it.
_MISTYPED_URL = re.compile(
    r"(?:s3[an]?|gc?s|az|azure|abfss?|wasbs?|r2|https?|file|arn)(?::|;?//)|[^/]*://|[^/@]+@[^/]+:", re.IGNORECASE
)
_FORMS = "use s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or a directory's path"


@dataclass(frozen=True)
class Location:
    scheme: Scheme
    bucket: str
    """The bucket or container; for `file`, the directory's absolute path."""
    prefix: str = ""
    """Empty, or ends in `/`."""
    may_mean_a_bucket: bool = field(default=False, compare=False, repr=False)
    """It was typed like `bucket/x`, which is a directory but may be a URL that lacks its scheme."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text.strip():
            raise UsageError(f"the destination is empty: {_FORMS}")
        url = _URL.fullmatch(text.strip())
        if url is None:
            if _MISTYPED_URL.match(text.strip()):
                raise UsageError(f"the destination looks like a mistyped URL: {_FORMS}, which may begin with ./")
            is_bare = not text.startswith(("/", ".", "~"))
            return cls("file", str(Path(text).expanduser().resolve()), may_mean_a_bucket=is_bare)
        scheme, rest = url[1].lower(), url[2]
        if scheme == "file":
            return cls("file", str(Path("/", unquote(rest.removeprefix("localhost/"))).resolve()))
        if scheme not in ("s3", "gs", "az"):
            raise UsageError(f"{scheme}:// is not a kind of destination: {_FORMS}")
        bucket, _, path = rest.partition("/")
        # The text is not echoed, as it may hold a key typed as `user:secret@bucket`.
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", bucket) or text.strip()[len(scheme) :].startswith(":///"):
            raise UsageError(f"the destination does not begin with a bucket's name: {_FORMS}")
        segments = [segment for segment in path.split("/") if segment]
        if any(segment in (".", "..") for segment in segments) or not path.isprintable() or "\\" in path:
            raise UsageError(f"the prefix {path!r} has a `.` or `..` segment, a backslash or a control character")
        return cls(cast(Scheme, scheme), bucket, "".join(f"{segment}/" for segment in segments))

    def url(self, key: str = "") -> str:
        """The address that other tools know the key by; for `file`, a plain path."""
        root = self.bucket if self.scheme == "file" else f"{self.scheme}://{self.bucket}"
        return f"{root}/{self.prefix}{key}".rstrip("/")

    def __str__(self) -> str:
        return self.url()


@dataclass(frozen=True)
class Quirks:
    """How an S3-compatible store departs from S3. The start-up probe finds these."""

    checksum_kind: ChecksumKind = "crc32c"
    unquoted_etags: bool = False


@dataclass(frozen=True)
class StoreSpec:
    location: Location
    endpoint_url: str | None = None
    ca_bundle: str | None = None
    storage_class: str | None = None
    """For the run's files. What lies under `.ckptsync/`, other than `.ckptsync/data/`, keeps the bucket's default."""
    kms_key: str | None = None
    """A customer-managed key: a KMS key on S3 and GCS, an encryption scope on Azure."""
    request_timeout: float = 30.0
    """Seconds of silence after which a connection counts as hung."""
    connections: int = 16
    single_writer: bool = False
    """The store does not honour conditions, so they are checked by a read before the write."""
    quirks: Quirks = Quirks()

    def storage_class_of(self, key: str) -> str | None:
        """The pointer and the heartbeat are replaced all the time, and a cold class bills each copy for weeks."""
        return None if key.startswith(".ckptsync/") and not key.startswith(".ckptsync/data/") else self.storage_class
