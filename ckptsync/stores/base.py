"""The one interface to a store. A store knows keys and bytes, never checkpoints.

An adapter makes one attempt at each call and classifies what went wrong; its SDK's own retries are off.
The caller resends after `Transient`, so any call may arrive twice, or late.
"""

import enum
import hashlib
import io
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, BinaryIO, Final, Literal, Protocol, Self

import google_crc32c

from ckptsync.base.digests import Algorithm, Digest
from ckptsync.errors import CkptsyncError

if TYPE_CHECKING:
    from ckptsync.stores.spec import Location

MIN_PART_SIZE: Final = 8 << 20
MAX_PARTS: Final = 10_000
_PIECE: Final = 256 << 10
DIGEST: Final = "ckptsync_sha256"
DIGESTS: Final[dict[Algorithm, str]] = {"sha256": DIGEST, "blake3": "ckptsync_blake3"}
# Where an adapter keeps objects of its own, such as the parts of an upload. `list` never shows them.
SCRATCH: Final = ".ckptsync/store/"

Version = str
"""Opaque. On S3 it names content, not a write: equal bytes may have equal versions."""

Metadata = Mapping[str, str]
"""Names are lower-case letters, digits and underscores; values are printable ASCII; under 1 KiB in all."""

Chunks = Generator[bytes, None, None]

ChecksumKind = Literal["crc32c", "md5"]


class Expect(enum.Enum):
    ANYTHING = enum.auto()
    ABSENT = enum.auto()


Condition = Expect | Version
"""What a write must find at its key, atomically, or else raise `Conflict`."""


class StoreError(CkptsyncError):
    """Raised as itself when the store refuses a request for a reason that resending will not mend."""


class Transient(StoreError):
    """May work if sent again; may also have taken effect, or take effect later."""


class BadChecksum(Transient):
    """The server refused a body that did not match its checksum."""


class Garbled(Transient):
    """Bytes did not match their hash. The wire may be at fault, so they are read a few more times."""


class Denied(StoreError):
    """Credentials are missing, wrong, expired or not enough. The next call looks for credentials afresh."""


class Forbidden(Denied):
    """The credentials are valid, and lack a permission. Others are looked for only now and then."""


class NoBucket(StoreError):
    """The bucket or container does not exist."""


class NotFound(StoreError):
    """The bucket exists and the key does not."""


class Conflict(StoreError):
    """A condition did not hold. The rival may be an earlier sending of the same request."""


class UploadGone(StoreError):
    """The upload or one of its parts no longer exists. It may have been completed by an earlier sending."""


class CannotCopy(StoreError):
    """This store, or this upload, takes no copied parts. Nothing is wrong, and the bytes can be sent."""


class KeyRefused(StoreError):
    """The store cannot hold this key: it is too long, or another key is its directory or lies below it."""


def traced(*ids: str | None) -> str:
    """Ends an error's account of a reply, with the ids by which the store's support can find the request."""
    known = [each for each in ids if each and re.fullmatch(r"[!-~]{1,256}", each)]
    return f"; request id {' '.join(known)}" if known else ""


@dataclass(frozen=True)
class Stat:
    size: int
    version: Version
    metadata: Metadata = field(default_factory=dict)
    written_at: float | None = field(default=None, compare=False)
    """Seconds since 1970 by the store's clock, where it has one of its own."""


@dataclass(frozen=True)
class Listed:
    key: str
    size: int


@dataclass(frozen=True)
class Span:
    """Some bytes of one version of an object."""

    key: str
    seen: Stat
    offset: int
    length: int
    digest: Digest


class Checksum(Protocol):
    def update(self, chunk: bytes, /) -> None: ...
    def digest(self) -> bytes: ...


def new_checksum(kind: ChecksumKind) -> Checksum:
    checksum: Checksum = google_crc32c.Checksum() if kind == "crc32c" else hashlib.md5(usedforsecurity=False)
    return checksum


@dataclass(frozen=True)
class Body:
    """Bytes to send. They may be a gibibyte of a file, so an adapter streams them and never holds them whole."""

    open: Callable[[], BinaryIO]
    """Gives a seekable stream of just these bytes, at position 0. If the file has changed it may give others, which
    the checksum catches, or raise an error of the caller's own, which the adapter lets through or calls `Transient`."""
    size: int
    checksum: bytes
    """Of the store's `checksum_kind`; CRC32C is big-endian. The adapter has the server verify it."""

    @classmethod
    def of(cls, data: bytes, kind: ChecksumKind) -> Self:
        checksum = new_checksum(kind)
        checksum.update(data)
        return cls(lambda: io.BytesIO(data), len(data), checksum.digest())


class Store(Protocol):
    """Keys are relative to the destination's prefix. All methods may be called from many threads at once.

    A key is UTF-8 text in segments joined by `/`. No segment is empty or ends in a dot, and none holds a backslash
    or a control character. An object appears whole or not at all, and is durable when the call returns.
    """

    @property
    def checksum_kind(self) -> ChecksumKind: ...

    @property
    def copies_parts(self) -> bool:
        """If not, `copy_part` only ever raises `CannotCopy`."""

    def stat(self, key: str) -> Stat | None:
        """None only if the key is absent. Where the reply cannot tell, a missing bucket may read so too."""

    def get(self, key: str, offset: int, length: int) -> tuple[bytes, Stat]:
        """Up to `length` (at least 1) bytes from `offset`, and the `Stat` of the whole object that they came from.

        Fewer bytes, or none, only where the object ends. Raises `NotFound`.
        """

    def stream(self, key: str, offset: int, length: int) -> Chunks:
        """The bytes that `get` would give, in pieces of at most `MIN_PART_SIZE`, which may be of several versions."""

    def put(self, key: str, body: Body, condition: Condition, metadata: Metadata) -> Version: ...

    def copy(
        self,
        source: str,
        seen: Stat,
        target: str,
        condition: Condition,
        metadata: Metadata,
        origin: "Location | None" = None,
    ) -> Version:
        """Copy on the server, at any size, giving the copy `metadata`.

        Raises `Conflict` if the source is no longer the version `seen`, or `NotFound` if it is gone (either, where the
        server does not tell them apart). Only a copy of over `MIN_PART_SIZE` may leave anything for `discard`.
        A store may refuse to copy at all. `origin` is another destination of the same service, which holds `source`.
        """

    def delete(self, key: str) -> None:
        """Deleting an absent key succeeds."""

    def list(self, prefix: str) -> Sequence[Listed]:
        """Every object below `prefix`, which is empty or ends in `/`, sorted by key. All pages, or an error."""

    def folders(self, prefix: str) -> Sequence[str]:
        """The names of the folders directly below `prefix`, sorted, at a cost that what is in them does not raise."""

    def begin(self, key: str, metadata: Metadata, *, copying: bool = False) -> str:
        """Start an upload in parts. Its id works from any process, and after a restart.

        `copying` says that `copy_part` may follow. It can make `put_part` cost more.
        """

    def put_part(self, key: str, upload: str, number: int, body: Body) -> str:
        """Store part `number`, from 1, and return its receipt. All parts but the last have one size."""

    def copy_part(self, key: str, upload: str, number: int, span: Span) -> str:
        """Like `put_part`, but the server takes the bytes from `span`, whose object has over `MIN_PART_SIZE`.

        Raises `Conflict` or `NotFound` as `copy` does. Only a store that sees the bytes checks `span.digest`.
        """

    def complete(
        self, key: str, upload: str, receipts: Sequence[str], condition: Condition, metadata: Metadata
    ) -> Version:
        """Join the parts, in order, into the object. `metadata` is the same as was given to `begin`."""

    def unfinished_bytes(self, key: str) -> int:
        """How much the unfinished uploads to exactly this key hold."""

    def discard(self, key: str) -> None:
        """Remove what every unfinished upload or copy to exactly this key has left. The object itself is untouched."""


def streamed_by_get(store: Store, key: str, offset: int, length: int) -> Chunks:
    """`stream`, for a store whose SDK holds a reply whole anyway."""
    for start in range(offset, offset + length, MIN_PART_SIZE):
        wanted = min(MIN_PART_SIZE, offset + length - start)
        data = store.get(key, start, wanted)[0]
        is_last = len(data) < wanted
        # In small pieces, or the reader would still hold this reply while the next arrives.
        for at in range(0, len(data) or 1, _PIECE):
            yield data[at : at + _PIECE]
        del data
        if is_last:
            return
