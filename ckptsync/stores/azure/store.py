"""Azure Blob Storage. An object is a block blob, a version is its ETag, and a part is a block.

The service has no upload id: all uploads to a name share one set of staged blocks, and any write to the name drops
them. So a block's id says which upload it belongs to and what it holds.
"""

import base64
import functools
import hashlib
import io
import secrets
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Final

from azure.core import MatchConditions
from azure.storage.blob import BlobBlock, BlobClient, BlobProperties, StandardBlobTier

from ckptsync.base.digests import digits_of
from ckptsync.errors import UsageError
from ckptsync.stores import wire
from ckptsync.stores.azure.client import AzureClient, PastTheEnd
from ckptsync.stores.base import (
    MIN_PART_SIZE,
    SCRATCH,
    Body,
    ChecksumKind,
    Chunks,
    Condition,
    Conflict,
    Expect,
    Forbidden,
    KeyRefused,
    Listed,
    Metadata,
    NotFound,
    Span,
    Stat,
    StoreError,
    Transient,
    UploadGone,
    Version,
    streamed_by_get,
)
from ckptsync.stores.spec import Location, StoreSpec

# Small enough that the server copies one, in silence, well within the request timeout.
COPY_BLOCK_SIZE = 32 << 20
_MAX_BLOCKS: Final = 50_000
_MAX_NAME_LENGTH: Final = 1024
_BEFORE_ANY_BLOB: Final = datetime(2000, 1, 1, tzinfo=UTC)
# Not Archive, whose blobs cannot be read, copied or verified.
_TIERS: Final = {"hot": StandardBlobTier.HOT, "cool": StandardBlobTier.COOL, "cold": StandardBlobTier.COLD}

Arguments = dict[str, Any]


class AzureStore:
    def __init__(self, spec: StoreSpec) -> None:
        if spec.storage_class and spec.storage_class.lower() not in _TIERS:
            raise UsageError(f"--storage-class {spec.storage_class} is not an online Azure tier: use Hot, Cool or Cold")
        self._spec = spec
        self._client = AzureClient(spec)
        self._at = functools.cache(lambda origin: AzureStore(replace(spec, location=origin)))

    @property
    def checksum_kind(self) -> ChecksumKind:
        return "md5"

    @property
    def copies_parts(self) -> bool:
        return True

    def stat(self, key: str) -> Stat | None:
        with suppress(NotFound, KeyRefused), self._calling(key) as blob:
            properties = blob.get_blob_properties()
            return None if _is_directory(properties) else _stat(properties.size, properties)
        return None

    def get(self, key: str, offset: int, length: int) -> tuple[bytes, Stat]:
        absent = NotFound(f"{self._url(key)}: there is no such object")
        try:
            with self._calling(key) as blob:
                download = blob.download_blob(offset, length, decompress=False, raw_response_hook=_read_at_once)
                data, properties = download.readall(), download.properties
                found = _stat(int(str(properties.content_range).rpartition("/")[2]), properties)
        except KeyRefused:
            raise absent from None
        except PastTheEnd:
            if (now := self.stat(key)) is None:
                raise absent from None
            if now.size > offset:
                raise Transient(f"{self._url(key)} changed while it was being read") from None
            return b"", now
        if _is_directory(properties):
            raise absent
        md5 = properties.content_settings.content_md5  # A blob made of blocks has none.
        is_damaged = md5 and len(data) == found.size and Body.of(data, "md5").checksum != md5
        if is_damaged or len(data) != max(0, min(length, found.size - offset)):
            raise Transient(f"{self._url(key)}: the reply was cut short or damaged on its way")
        return data, found

    def stream(self, key: str, offset: int, length: int) -> Chunks:
        return streamed_by_get(self, key, offset, length)

    def put(self, key: str, body: Body, condition: Condition, metadata: Metadata) -> Version:
        def attach_body(request: Any) -> None:
            """Given the body itself, the SDK would hold it whole, or send it as blocks that a rival's write drops."""
            request.http_request.data = wire.Streamed(body)
            request.http_request.headers["Content-Length"] = str(body.size)

        with self._conditional(key, condition) as expected, self._calling(key) as blob:
            arguments = expected | self._attributes(key, metadata) | _checksum(body)
            return _quoted(blob.upload_blob(b"", overwrite=True, raw_request_hook=attach_body, **arguments)["etag"])

    def copy(
        self,
        source: str,
        seen: Stat,
        target: str,
        condition: Condition,
        metadata: Metadata,
        origin: Location | None = None,
    ) -> Version:
        holder = self._at(origin) if origin else self
        # Never Copy Blob: it may empty the target first and fill it later, and it takes no encryption scope.
        if seen.size <= MIN_PART_SIZE:
            return self.put(target, Body.of(holder._read_intact(source, seen), "md5"), condition, metadata)
        block_size = max(COPY_BLOCK_SIZE, -(-seen.size // _MAX_BLOCKS))
        # The ids depend only on what is copied, so that a second try finds the blocks that the first one staged.
        content = hashlib.sha256(repr((holder._url(source), seen.version, block_size)).encode()).digest()[:16]
        blocks = {_block_id("c" * 16, at // block_size + 1, content): at for at in range(0, seen.size, block_size)}
        staged = self._staged_if_listed(target) or set()

        def copy_block(block: str) -> None:
            length = min(block_size, seen.size - blocks[block])
            self._stage_copy(target, block, holder, source, seen, blocks[block], length)

        try:
            wire.in_parallel(self._spec, copy_block, [block for block in blocks if block not in staged])
            holder._require_unchanged(source, seen, holder.stat(source))  # It may have changed since the first try.
            return self.complete(target, "", tuple(blocks), condition, metadata)
        except UploadGone as error:
            raise Transient(str(error)) from None  # The next try stages the missing blocks again.

    def delete(self, key: str) -> None:
        with suppress(NotFound, KeyRefused), self._calling(key) as blob:
            blob.delete_blob()

    def list(self, prefix: str) -> Sequence[Listed]:
        root = self._spec.location.prefix
        with self._client.calling(prefix) as azure:
            blobs = azure.container.list_blobs(name_starts_with=root + prefix or None, include=["metadata"])
            sizes = {blob.name.removeprefix(root): blob.size for blob in blobs if not _is_directory(blob)}
        return [Listed(key, size) for key, size in sorted(sizes.items()) if not key.startswith(SCRATCH)]

    def folders(self, prefix: str) -> Sequence[str]:
        start = self._spec.location.prefix + prefix
        with self._client.calling(prefix) as azure:
            names = (each.name for each in azure.container.walk_blobs(name_starts_with=start or None, delimiter="/"))
            return sorted({name[len(start) : -1] for name in names if name.endswith("/")} - {""})

    def begin(self, key: str, metadata: Metadata, *, copying: bool = False) -> str:
        self._name(key)
        return secrets.token_hex(8)

    def put_part(self, key: str, upload: str, number: int, body: Body) -> str:
        block = _block_id(upload, number, body.checksum)
        with self._calling(key) as blob:
            blob.stage_block(block, wire.Streamed(body), body.size, **_checksum(body) | self._encryption())
        return block

    def copy_part(self, key: str, upload: str, number: int, span: Span) -> str:
        block = _block_id(upload, number, bytes.fromhex(digits_of(span.digest))[:16])
        self._stage_copy(key, block, self, span.key, span.seen, span.offset, span.length)
        return block

    def complete(
        self, key: str, upload: str, receipts: Sequence[str], condition: Condition, metadata: Metadata
    ) -> Version:
        # A commit alone also takes blocks that are already committed and, on Azurite, blocks that were discarded.
        staged = self._staged_if_listed(key)
        if staged is not None and not set(receipts) <= staged:
            raise UploadGone(f"{self._url(key)}: a part of the upload no longer exists")
        with self._conditional(key, condition) as expected, self._calling(key) as blob:
            blocks = [BlobBlock(receipt) for receipt in receipts]
            arguments = expected | self._attributes(key, metadata)
            return _quoted(str(blob.commit_block_list(blocks, validate_content=True, **arguments)["etag"]))

    def unfinished_bytes(self, key: str) -> int:
        with suppress(NotFound, KeyRefused), self._calling(key) as blob:
            return sum(block.size for block in blob.get_block_list("uncommitted")[1])
        return 0

    def discard(self, key: str) -> None:
        """Blocks staged beside an existing object stay, until its next write or for a week: only a write drops them."""
        with suppress(KeyRefused):
            if not self._staged(key) or self.stat(key) is not None:
                return
            # No object meets this condition, so one committed a moment ago is spared. `If-None-Match: *` would say
            # it better, but Azurite ignores that on a delete, and notes that the service does on some writes too.
            with suppress(NotFound, Conflict), self._calling(key) as blob:
                blob.delete_blob(if_unmodified_since=_BEFORE_ANY_BLOB)

    def _stage_copy(
        self, target: str, block: str, holder: "AzureStore", source: str, seen: Stat, offset: int, length: int
    ) -> None:
        try:
            with holder._client.calling(source) as theirs:
                readable = theirs.as_source(holder._name(source))
            with self._client.calling(source) as azure:
                azure.container.get_blob_client(self._name(target)).stage_block_from_url(
                    block,
                    source_offset=offset,
                    source_length=length,
                    headers={"x-ms-source-if-match": seen.version},  # The SDK has no keyword for it.
                    **readable | self._encryption(),
                )
        except (PastTheEnd, Conflict, NotFound) as error:
            # A source that the service cannot reach, as behind a firewall, can look like one that is gone.
            holder._require_unchanged(source, seen, holder.stat(source))
            raise StoreError(f"{error}, though the source of the copy is unchanged") from None

    def _staged(self, key: str) -> Set[str]:
        with suppress(NotFound), self._calling(key) as blob:
            return {block.id for block in blob.get_block_list("uncommitted")[1]}
        return set()

    def _staged_if_listed(self, key: str) -> Set[str] | None:
        """None if the service will not say. A commit checks its blocks anyway."""
        try:
            return self._staged(key)
        except StoreError as error:
            if type(error) not in (StoreError, Forbidden):
                raise
        return None

    def _read_intact(self, key: str, seen: Stat) -> bytes:
        """A bit flipped on the way here would otherwise go back up under a checksum that vouches for it."""
        data, found = self.get(key, 0, seen.size + 1)
        self._require_unchanged(key, seen, found)
        if self.get(key, 0, seen.size + 1)[0] != data:
            raise Transient(f"{self._url(key)}: two reads gave different bytes")
        return data

    def _require_unchanged(self, key: str, seen: Stat, found: Stat | None) -> None:
        if found is None or found.version != seen.version:
            raise Conflict(f"{self._url(key)} has changed")

    @contextmanager
    def _conditional(self, key: str, condition: Condition) -> Iterator[Arguments]:
        if isinstance(condition, Expect):
            yield {"match_condition": MatchConditions.IfMissing} if condition is Expect.ABSENT else {}
            return
        try:
            yield {"match_condition": MatchConditions.IfNotModified, "etag": condition}
        except NotFound:
            raise Conflict(f"{self._url(key)} no longer exists") from None

    @contextmanager
    def _calling(self, key: str) -> Iterator[BlobClient]:
        name = self._name(key)
        with self._client.calling(key) as azure:
            yield azure.container.get_blob_client(name)

    def _attributes(self, key: str, metadata: Metadata) -> Arguments:
        tier = self._spec.storage_class_of(key)
        return {"metadata": dict(metadata), "standard_blob_tier": tier and _TIERS[tier.lower()]} | self._encryption()

    def _encryption(self) -> Arguments:
        return {"encryption_scope": self._spec.kms_key} if self._spec.kms_key else {}

    def _name(self, key: str) -> str:
        name = self._spec.location.prefix + key
        if len(name) > _MAX_NAME_LENGTH:
            raise KeyRefused(f"{self._url(key)}: the name is over Azure's limit of {_MAX_NAME_LENGTH} characters")
        return name

    def _url(self, key: str) -> str:
        return self._spec.location.url(key)


def _block_id(upload: str, number: int, content: bytes) -> str:
    """Always 55 characters: the service refuses ids of mixed length, or of over 64."""
    return f"{upload}-{number:05}-{content.hex()}"


def _checksum(body: Body) -> Arguments:
    return {"headers": {"Content-MD5": base64.b64encode(body.checksum).decode()}}


def _read_at_once(response: Any) -> None:
    """Left to read the body itself, the SDK sleeps and asks again after a failure, whatever its retry settings."""
    reply = response.http_response.internal_response
    if reply.status_code in (200, 206):
        reply.raw = io.BytesIO(reply.raw.read(decode_content=False))


def _is_directory(blob: BlobProperties) -> bool:
    """With a hierarchical namespace, and under some mounts, each directory shows as an empty blob."""
    is_marked = any(name.lower() == "hdi_isfolder" for name in blob.metadata or {})
    return is_marked or blob.name.endswith("/")


def _quoted(etag: str) -> Version:
    return '"' + etag.strip('"') + '"'


def _stat(size: int, blob: BlobProperties) -> Stat:
    metadata = {name.lower(): value for name, value in (blob.metadata or {}).items()}
    return Stat(size, _quoted(blob.etag), metadata, blob.last_modified.timestamp() if blob.last_modified else None)
