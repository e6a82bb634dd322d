"""Google Cloud Storage, through its JSON API. A version is a generation.

The service's own multipart upload cannot be conditional. So each part is a temporary object, at
`SCRATCH/parts/<hash of the key>/<upload>/<piece>`, and `complete` composes them.
"""

import base64
import functools
import hashlib
import json
import secrets
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any, Final
from urllib.parse import quote

from ckptsync.stores import wire
from ckptsync.stores.base import (
    SCRATCH,
    Body,
    CannotCopy,
    ChecksumKind,
    Chunks,
    Condition,
    Conflict,
    Expect,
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
from ckptsync.stores.gcs.client import GcsClient, PastTheEnd
from ckptsync.stores.gcs.pieces import Piece, plan
from ckptsync.stores.pacing import Pacer
from ckptsync.stores.spec import Location, StoreSpec

SECONDS_BETWEEN_WRITES: Final = 1.0
# Small enough that the server copies this much, in silence, well within the request timeout.
_BYTES_PER_REWRITE: Final = 128 << 20
_OBJECTS_REMEMBERED: Final = 256
_MAX_NAME_BYTES: Final = 1024
_CONTENT_TYPE: Final = "application/octet-stream"

Resource = dict[str, Any]


class GcsStore:
    def __init__(self, spec: StoreSpec) -> None:
        self._spec = spec
        self._client = GcsClient(spec)
        self._pacer = Pacer(SECONDS_BETWEEN_WRITES)
        self._interrupted_copies: dict[str, str] = {}
        # A download names its generation, and carries no metadata. That is asked for once, and not for each block.
        self._described = functools.lru_cache(_OBJECTS_REMEMBERED)(self._describe)

    @property
    def checksum_kind(self) -> ChecksumKind:
        return "crc32c"

    @property
    def copies_parts(self) -> bool:
        return False

    def stat(self, key: str) -> Stat | None:
        try:
            return self._describe(key)[0]
        except NotFound:
            return None

    def get(self, key: str, offset: int, length: int) -> tuple[bytes, Stat]:
        try:
            with self._client.calling(key) as gcs:
                blob = gcs.bucket.blob(self._name(key))
                # Raw, as for an object stored with gzip encoding a range means nothing once it is inflated.
                data: bytes = blob.download_as_bytes(
                    start=offset,
                    end=offset + length - 1,
                    raw_download=True,
                    checksum=None,
                    retry=None,
                    timeout=gcs.timeout,
                )
                generation = int(blob.generation)
        except KeyRefused as error:
            raise NotFound(str(error)) from None
        except PastTheEnd:
            if (found := self._describe(key)[0]).size <= offset:
                return b"", found
            raise Transient(f"{self._url(key)} changed while it was being read") from None
        try:
            found, crc32c = self._described(key, generation)
        except NotFound:
            raise Transient(f"{self._url(key)} changed while it was being read") from None
        end = max(offset, min(offset + length, found.size))
        is_whole = len(data) == found.size
        if len(data) != end - offset or (is_whole and _base64(Body.of(data, "crc32c").checksum) != crc32c):
            raise Transient(f"{self._url(key)}: the reply was cut short or damaged on its way")
        return data, found

    def stream(self, key: str, offset: int, length: int) -> Chunks:
        return streamed_by_get(self, key, offset, length)

    def put(self, key: str, body: Body, condition: Condition, metadata: Metadata) -> Version:
        return self._upload(key, body, condition, self._resource(key, metadata))

    def copy(
        self,
        source: str,
        seen: Stat,
        target: str,
        condition: Condition,
        metadata: Metadata,
        origin: Location | None = None,
    ) -> Version:
        holder = GcsStore(replace(self._spec, location=origin)) if origin else self
        path = f"/storage/v1{holder._path(source)}/rewriteTo{self._path(target)}"
        resource = self._resource(target, metadata)
        query = {
            "ifSourceGenerationMatch": self._generation(source, seen.version),
            "ifGenerationMatch": self._generation(target, condition),
            "destinationKmsKeyName": self._spec.kms_key,
            "maxBytesRewrittenPerCall": _BYTES_PER_REWRITE,
        }
        # A terabyte may take thousands of calls. Begun anew after each failure, it would never end.
        this_copy = repr((path, query, resource))
        token = self._interrupted_copies.pop(this_copy, None)
        self._wait_to_replace(target, condition)
        try:
            with self._client.calling(target) as gcs:
                while not (reply := gcs.post(path, query | {"rewriteToken": token}, json=resource))["done"]:
                    token = reply["rewriteToken"]
                return self._written(target, reply["resource"])
        except NotFound:
            raise NotFound(f"{holder._url(source)}: there is no such object") from None
        except Transient:
            if token:
                self._interrupted_copies[this_copy] = token
            raise
        except StoreError as error:
            if token and type(error) is StoreError:  # Its last call may have landed, and used the token up.
                raise Transient(f"{error}; the copy will begin again") from None
            raise

    def delete(self, key: str) -> None:
        with suppress(NotFound, KeyRefused), self._client.calling(key) as gcs:
            gcs.bucket.delete_blob(self._name(key), retry=None, timeout=gcs.timeout)

    def list(self, prefix: str) -> Sequence[Listed]:
        # Consoles make an empty object, named with a final slash, for each "folder".
        return [
            listed
            for listed in self._everything_below(prefix)
            if listed.key and not listed.key.endswith("/") and not listed.key.startswith(SCRATCH)
        ]

    def folders(self, prefix: str) -> Sequence[str]:
        start = self._spec.location.prefix + prefix
        with self._client.calling(prefix) as gcs:
            pages = self._pages(gcs, prefix, "prefixes", delimiter="/")
            return sorted({name[len(start) : -1] for page in pages for name in page.prefixes} - {""})

    def begin(self, key: str, metadata: Metadata, *, copying: bool = False) -> str:
        self._name(key)  # Refused now, not after a terabyte has gone up.
        return secrets.token_hex(8)

    def put_part(self, key: str, upload: str, number: int, body: Body) -> str:
        part = Piece(number, number, body.size, int.from_bytes(body.checksum))
        # In the object's storage class, since compose cannot change it.
        self._upload(f"{_parts_of(key)}{upload}/{part.name}", body, Expect.ANYTHING, self._resource(key, {}))
        return part.name

    def copy_part(self, key: str, upload: str, number: int, span: Span) -> str:
        raise CannotCopy(f"{self._url(span.key)}: GCS copies whole objects only")

    def complete(
        self, key: str, upload: str, receipts: Sequence[str], condition: Condition, metadata: Metadata
    ) -> Version:
        folder = f"{_parts_of(key)}{upload}/"
        if not all(map(Piece.is_name, receipts)):  # Another node may have brought it.
            raise self._upload_gone(key)
        whole = plan([Piece.named(receipt) for receipt in receipts])
        if any(piece.sources for piece in whole.sources):
            present = {listed.key.removeprefix(folder) for listed in self._everything_below(folder)}
            wire.in_parallel(self._spec, lambda piece: self._assemble(key, folder, piece, present), whole.sources)
        try:
            return self._compose(key, folder, whole, condition, self._resource(key, metadata))
        except NotFound:
            raise self._upload_gone(key) from None

    def unfinished_bytes(self, key: str) -> int:
        return sum(listed.size for listed in self._everything_below(_parts_of(key)))

    def discard(self, key: str) -> None:
        wire.in_parallel(self._spec, self.delete, [listed.key for listed in self._everything_below(_parts_of(key))])

    def _describe(self, key: str, generation: int | None = None) -> tuple[Stat, str]:
        try:
            with self._client.calling(key) as gcs:
                # A new one each time: a used one keeps to its generation.
                blob = gcs.bucket.blob(self._name(key), generation=generation)
                blob.reload(retry=None, timeout=gcs.timeout)
                written_at = blob.updated and blob.updated.timestamp()
                return Stat(blob.size or 0, str(int(blob.generation)), blob.metadata or {}, written_at), blob.crc32c
        except KeyRefused as error:
            raise NotFound(str(error)) from None

    def _everything_below(self, prefix: str) -> Sequence[Listed]:
        root = self._spec.location.prefix
        sizes: dict[str, int] = {}
        with self._client.calling(prefix) as gcs:
            for page in self._pages(gcs, prefix, "items(name,size)"):
                sizes |= {blob.name.removeprefix(root): blob.size or 0 for blob in page}
        return [Listed(key, size) for key, size in sorted(sizes.items())]

    def _pages(self, gcs: Any, prefix: str, fields: str, delimiter: str | None = None) -> Iterator[Any]:
        for page in gcs.bucket.list_blobs(
            prefix=self._spec.location.prefix + prefix,
            delimiter=delimiter,
            fields=f"kind,nextPageToken,{fields}",
            retry=None,
            timeout=gcs.timeout,
        ).pages:
            if page.raw_page.get("kind") != "storage#objects":  # The SDK takes any JSON for an empty last page.
                raise Transient(f"{self._url(prefix)}: the reply was not a listing")
            yield page

    def _upload(self, key: str, body: Body, condition: Condition, resource: Resource) -> Version:
        """One request at any size, so the condition and the checksum are checked as the object appears."""
        resource = resource | {"name": self._name(key), "crc32c": _base64(body.checksum)}
        query = {"uploadType": "multipart"} | self._write_query(key, condition)
        boundary = secrets.token_hex(20)
        head = (
            f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{json.dumps(resource)}\r\n"
            f"--{boundary}\r\nContent-Type: {_CONTENT_TYPE}\r\n\r\n"
        )
        content = wire.Streamed(body, head.encode(), f"\r\n--{boundary}--".encode())
        headers = {"Content-Type": f"multipart/related; boundary={boundary}"}
        self._wait_to_replace(key, condition)
        with self._client.calling(key) as gcs:
            path = f"/upload/storage/v1/b/{self._spec.location.bucket}/o"
            return self._written(key, gcs.post(path, query, data=content, headers=headers))

    def _assemble(self, key: str, folder: str, piece: Piece, present: Set[str]) -> None:
        if piece.name in present:
            return
        if not piece.sources:
            raise self._upload_gone(key)
        for source in piece.sources:
            self._assemble(key, folder, source, present)
        try:
            self._compose(folder + piece.name, folder, piece, Expect.ANYTHING, self._resource(key, {}))
        except NotFound:
            # An earlier sending may have just joined them, which is no reason to send every part again.
            raise Transient(f"{self._url(key)}: parts went while they were being joined") from None

    def _compose(self, key: str, folder: str, piece: Piece, condition: Condition, resource: Resource) -> Version:
        request = {
            "sourceObjects": [{"name": self._name(folder + source.name)} for source in piece.sources],
            "destination": resource | {"crc32c": _base64(piece.crc32c.to_bytes(4))},
            # Deleted in any other way, parts are billed for their class's minimum days, and kept by soft delete.
            "deleteSourceObjects": True,
        }
        path, query = f"/storage/v1{self._path(key)}/compose", self._write_query(key, condition)
        self._wait_to_replace(key, condition)
        with self._client.calling(key) as gcs:
            return self._written(key, gcs.post(path, query, json=request))

    def _wait_to_replace(self, key: str, condition: Condition) -> None:
        if condition is not Expect.ABSENT:
            self._pacer.wait(key)

    def _written(self, key: str, resource: Resource) -> Version:
        self._pacer.wrote(key)
        return str(resource["generation"])

    def _write_query(self, key: str, condition: Condition) -> dict[str, Any]:
        return {"ifGenerationMatch": self._generation(key, condition), "kmsKeyName": self._spec.kms_key}

    def _generation(self, key: str, condition: Condition) -> int | None:
        if isinstance(condition, Expect):
            return 0 if condition is Expect.ABSENT else None
        if not condition.isdecimal() or not int(condition):  # Generation 0 would mean "absent".
            raise Conflict(f"{self._url(key)} cannot be at version {condition!r}, which is not one of GCS's")
        return int(condition)

    def _resource(self, key: str, metadata: Metadata) -> Resource:
        # Never empty: a rewrite with an empty body keeps its source's metadata.
        resource: Resource = {"contentType": _CONTENT_TYPE, "metadata": dict(metadata)}
        if storage_class := self._spec.storage_class_of(key):
            resource["storageClass"] = storage_class.upper()
        return resource

    def _name(self, key: str) -> str:
        name = self._spec.location.prefix + key
        if len(name.encode()) > _MAX_NAME_BYTES:
            raise KeyRefused(f"{self._url(key)}: the name is over GCS's limit of {_MAX_NAME_BYTES} bytes")
        return name

    def _path(self, key: str) -> str:
        return f"/b/{self._spec.location.bucket}/o/{quote(self._name(key), safe='')}"

    def _url(self, key: str) -> str:
        return self._spec.location.url(key)

    def _upload_gone(self, key: str) -> UploadGone:
        return UploadGone(f"{self._url(key)}: a part of the upload no longer exists")


def _parts_of(key: str) -> str:
    """A hash, so that no key's parts lie below another's, and the longest key still has room for its parts."""
    return f"{SCRATCH}parts/{hashlib.sha256(key.encode()).hexdigest()[:32]}/"


def _base64(checksum: bytes) -> str:
    return base64.b64encode(checksum).decode()
