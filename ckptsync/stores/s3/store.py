"""S3, and stores that speak its protocol, through boto3."""

import base64
import functools
import hashlib
import io
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from typing import Any, BinaryIO

from ckptsync.stores.base import (
    MAX_PARTS,
    MIN_PART_SIZE,
    SCRATCH,
    BadChecksum,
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
    new_checksum,
)
from ckptsync.stores.s3.client import S3Client
from ckptsync.stores.s3.errors import PastTheEnd, Unexplained
from ckptsync.stores.s3.keys import FindKeys
from ckptsync.stores.single_writer import holds
from ckptsync.stores.spec import Location, StoreSpec

# Small enough that the server copies one, in silence, well within the request timeout.
COPY_PART_SIZE = 64 << 20
_CHUNK = 256 << 10
_MAX_KEY_BYTES = 1024
# Begins the id of an upload that has no checksum algorithm, as MinIO refuses to copy a part into one that has.
_BY_MD5 = "md5:"
_NO_CONDITIONAL_UPLOADS = (
    "if the store cannot complete an upload on a condition, as older Ceph cannot, pass --single-writer "
    "provided that only one ckptsync will ever write there at a time"
)

Arguments = dict[str, Any]


class S3Store:
    def __init__(self, spec: StoreSpec, find_keys: FindKeys) -> None:
        self._spec = spec
        self._calling = S3Client(spec, find_keys).calling
        self._bucket: Arguments = {"Bucket": spec.location.bucket}
        if spec.requester_pays:
            self._bucket["RequestPayer"] = "requester"
        # S3 Express, by a bucket's name or an access point's. It has no MD5, and lists by whole directories only.
        self._is_express = spec.location.bucket.endswith(("--x-s3", "--xa-s3"))
        self._conditions_copies = not spec.single_writer
        self._at = functools.cache(lambda origin: S3Store(replace(spec, location=origin), find_keys))
        self._begun: dict[str, set[str]] = {}
        """By key, the uploads that `discard` can abort even if the store does not list them."""

    @property
    def checksum_kind(self) -> ChecksumKind:
        return self._spec.quirks.checksum_kind

    @property
    def copies_parts(self) -> bool:
        return True

    def stat(self, key: str) -> Stat | None:
        try:
            try:
                return self._head(key)
            except Unexplained:
                # An expired token and a name that is too long are both a bare 400. A GET's reply tells which.
                return self.get(key, 0, 1)[1]
        except (NotFound, KeyRefused):
            return None

    def get(self, key: str, offset: int, length: int) -> tuple[bytes, Stat]:
        try:
            with self._range(key, offset, length) as (read, wanted, found):
                return read(wanted), found
        except KeyRefused as error:
            raise NotFound(str(error)) from None
        except PastTheEnd:
            with suppress(Unexplained):
                if (found := self._head(key)).size <= offset:
                    return b"", found
            raise Transient(f"{self._url(key)} changed while it was being read") from None

    def stream(self, key: str, offset: int, length: int) -> Chunks:
        try:
            with self._range(key, offset, length) as (read, wanted, _):
                for done in range(0, wanted, _CHUNK):
                    yield read(min(_CHUNK, wanted - done))
        except (KeyRefused, PastTheEnd):
            yield self.get(key, offset, length)[0]

    def put(self, key: str, body: Body, condition: Condition, metadata: Metadata) -> Version:
        with _stream(body) as stream, self._conditional(key, condition) as expected, self._calling(key) as client:
            arguments = self._object(key) | self._attributes(key, metadata) | expected
            arguments |= _content(body, self.checksum_kind)
            return _quoted(client.put_object(Body=stream, **arguments)["ETag"])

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
        # Never CopyObject: it stops at 5 GB, and MinIO ignores its condition on the target.
        if seen.size <= MIN_PART_SIZE:
            return self.put(target, Body.of(holder._read_intact(source, seen), self.checksum_kind), condition, metadata)
        upload = self.begin(target, metadata, copying=True)
        try:
            receipts = self._copy_parts(holder, source, seen, target, upload)
            holder._require_unchanged(source, seen, holder.stat(source))  # Not every store reads the parts' condition.
            return self.complete(target, upload, receipts, condition, metadata)
        except StoreError as error:
            with suppress(StoreError):
                self._abort(target, upload)
            if isinstance(error, UploadGone):
                raise Transient(str(error)) from None  # The next attempt begins an upload of its own.
            raise

    def delete(self, key: str) -> None:
        with suppress(NotFound, KeyRefused), self._calling(key) as client:
            client.delete_object(**self._object(key))

    def list(self, prefix: str) -> Sequence[Listed]:
        root = self._spec.location.prefix
        with self._calling(prefix) as client:
            entries = _entries(client, "Contents", self._bucket | {"Prefix": root + prefix})
            sizes = {entry["Key"].removeprefix(root): entry["Size"] for entry in entries}
        # Consoles make an empty object, named with a final slash, for each "folder".
        return [
            Listed(key, size)
            for key, size in sorted(sizes.items())
            if key and not key.endswith("/") and not key.startswith(SCRATCH)
        ]

    def folders(self, prefix: str) -> Sequence[str]:
        start = self._spec.location.prefix + prefix
        with self._calling(prefix) as client:
            entries = _entries(client, "CommonPrefixes", self._bucket | {"Prefix": start, "Delimiter": "/"})
            return sorted({entry["Prefix"][len(start) : -1] for entry in entries} - {""})

    def begin(self, key: str, metadata: Metadata, *, copying: bool = False) -> str:
        attributes = self._attributes(key, metadata)
        if self.checksum_kind == "md5":
            return self._begin(key, attributes)
        if copying and not self._is_express:
            return _BY_MD5 + self._begin(key, attributes)
        try:
            return self._begin(key, attributes | {"ChecksumAlgorithm": "CRC32C"})
        except StoreError as error:
            if type(error) is not StoreError or self._is_express:
                raise
        return _BY_MD5 + self._begin(key, attributes)  # A store may check the CRC32C of whole objects only.

    def put_part(self, key: str, upload: str, number: int, body: Body) -> str:
        body, kind = (_with_md5(body), "md5") if upload.startswith(_BY_MD5) else (body, self.checksum_kind)
        with _stream(body) as stream, self._calling(key) as client:
            arguments = self._upload(key, upload) | _content(body, kind)
            etag = client.upload_part(PartNumber=number, Body=stream, **arguments)["ETag"]
        return f"{etag} {_base64(body.checksum)}" if kind == "crc32c" else etag

    def copy_part(self, key: str, upload: str, number: int, span: Span) -> str:
        if self.checksum_kind == "crc32c" and not (upload.startswith(_BY_MD5) or self._is_express):
            raise CannotCopy(f"{self._url(key)}: the upload was not begun for copying")
        receipt = self._copy_range(key, upload, number, self, span.key, span.seen, span.offset, span.length)
        self._require_unchanged(span.key, span.seen, self.stat(span.key))  # Not every store reads the condition.
        return receipt

    def complete(
        self, key: str, upload: str, receipts: Sequence[str], condition: Condition, metadata: Metadata
    ) -> Version:
        parts = [_part(number, receipt) for number, receipt in enumerate(receipts, 1)]
        try:
            with self._conditional(key, condition) as expected, self._calling(key) as client:
                arguments = self._upload(key, upload) | expected
                etag = client.complete_multipart_upload(MultipartUpload={"Parts": parts}, **arguments)["ETag"]
        except Conflict as error:
            # Taken for a rival's write, it would have the file sent again and again, in silence.
            if holds(condition, self.stat(key)):
                raise Transient(f"{error}, though it is; {_NO_CONDITIONAL_UPLOADS}") from None
            raise
        except StoreError as error:
            if type(error) is StoreError and condition is not Expect.ANYTHING:
                raise StoreError(f"{error}; {_NO_CONDITIONAL_UPLOADS}") from None
            raise
        self._forget(key, upload)
        return _quoted(etag)

    def unfinished_bytes(self, key: str) -> int:
        size = 0
        for upload in self._uploads_to(key):
            with suppress(UploadGone), self._calling(key) as client:
                pages = client.get_paginator("list_parts").paginate(**self._upload(key, upload))
                size += sum(part["Size"] for page in pages for part in page.get("Parts", []))
        return size

    def discard(self, key: str) -> None:
        for upload in tuple(self._begun.get(key, ())):
            self._abort(key, upload)
        for upload in self._uploads_to(key):
            self._abort(key, upload)

    def _uploads_to(self, key: str) -> Sequence[str]:
        with suppress(KeyRefused):
            name = self._object(key)["Key"]
            prefix = posixpath.join(posixpath.dirname(name), "") if self._is_express else name
            with self._calling(key) as client:
                pages = client.get_paginator("list_multipart_uploads").paginate(**self._bucket, Prefix=prefix)
                # The prefix also matches other keys, whose uploads may be another node's.
                return [each["UploadId"] for page in pages for each in page.get("Uploads", []) if each["Key"] == name]
        return []

    def _head(self, key: str) -> Stat:
        with self._calling(key) as client:
            reply = client.head_object(**self._object(key))
            return _stat(reply["ContentLength"], reply)

    @contextmanager
    def _range(self, key: str, offset: int, length: int) -> Iterator[tuple[Callable[[int], bytes], int, Stat]]:
        """Gives the way to read, and how many bytes there are."""

        def read(size: int) -> bytes:
            data: bytes = stream.read(size)
            if len(data) != size:
                raise Transient(f"{self._url(key)}: the reply was cut short")
            return data

        with self._calling(key) as client:
            reply = client.get_object(Range=f"bytes={offset}-{offset + length - 1}", **self._object(key))
            with closing(reply["Body"]) as stream:
                # A reply with no range is the whole object, as some stores give for an empty one.
                span = reply.get("ContentRange") or f"bytes 0-/{reply['ContentLength']}"
                found = _stat(int(span.rpartition("/")[2]), reply)
                wanted = max(0, min(length, found.size - offset))
                if wanted and not span.startswith(f"bytes {offset}-"):
                    raise StoreError(f"{self._url(key)}: the store, or a proxy before it, does not serve ranges")
                yield read, wanted, found

    def _read_intact(self, key: str, seen: Stat) -> bytes:
        """A bit flipped on the way here would otherwise go back up under a checksum that vouches for it."""
        data, found = self.get(key, 0, seen.size + 1)
        self._require_unchanged(key, seen, found)
        # Under KMS, or after an upload in parts, the ETag is not the MD5.
        is_vouched_for = hashlib.md5(data, usedforsecurity=False).hexdigest() == found.version.strip('"')
        if not is_vouched_for and self.get(key, 0, seen.size + 1)[0] != data:
            raise Transient(f"{self._url(key)}: two reads gave different bytes")
        return data

    def _require_unchanged(self, key: str, seen: Stat, found: Stat | None) -> None:
        if found is None or found.version != seen.version:
            raise Conflict(f"{self._url(key)} has changed")

    def _copy_parts(self, holder: "S3Store", source: str, seen: Stat, target: str, upload: str) -> Sequence[str]:
        part_size = max(COPY_PART_SIZE, -(-seen.size // MAX_PARTS))

        def copy_part(start: int) -> str:
            length = min(part_size, seen.size - start)
            return self._copy_range(target, upload, start // part_size + 1, holder, source, seen, start, length)

        with ThreadPoolExecutor(self._spec.connections) as pool:
            return tuple(pool.map(copy_part, range(0, seen.size, part_size)))

    def _copy_range(
        self, key: str, upload: str, number: int, holder: "S3Store", source: str, seen: Stat, offset: int, length: int
    ) -> str:
        arguments = self._upload(key, upload) | {
            "PartNumber": number,
            "CopySource": {"Bucket": holder._spec.location.bucket, "Key": holder._object(source)["Key"]},
            "CopySourceRange": f"bytes={offset}-{offset + length - 1}",
        }
        condition = {"CopySourceIfMatch": self._etag(seen.version)} if self._conditions_copies else {}
        try:
            return self._copy_as(key, holder, source, seen, arguments | condition)
        except StoreError as error:
            if not condition or type(error) is not StoreError:
                raise
        # R2 copies a part, but takes no condition. Every caller looks at the source's version afterwards.
        receipt = self._copy_as(key, holder, source, seen, arguments)
        self._conditions_copies = False
        return receipt

    def _copy_as(self, key: str, holder: "S3Store", source: str, seen: Stat, arguments: Arguments) -> str:
        try:
            with self._calling(key) as client:
                part = client.upload_part_copy(**arguments)["CopyPartResult"]
                checksum = self._is_express and part.get("ChecksumCRC32C")
                return f"{part['ETag']} {checksum}" if checksum else str(part["ETag"])
        except Transient:
            raise
        except StoreError as error:
            # A source that has shrunk is refused for its range, before its version is looked at.
            holder._require_unchanged(source, seen, holder.stat(source))
            if isinstance(error, Conflict | NotFound | PastTheEnd):
                raise StoreError(f"{error}, though the source of the copy is unchanged") from None
            raise

    def _begin(self, key: str, attributes: Arguments) -> str:
        with self._calling(key) as client:
            upload: str = client.create_multipart_upload(**self._object(key), **attributes)["UploadId"]
        self._begun.setdefault(key, set()).add(upload)
        return upload

    def _abort(self, key: str, upload: str) -> None:
        with suppress(UploadGone), self._calling(key) as client:
            client.abort_multipart_upload(**self._upload(key, upload))
        self._forget(key, upload)

    def _forget(self, key: str, upload: str) -> None:
        if (begun := self._begun.get(key)) is not None:
            begun.discard(upload.removeprefix(_BY_MD5))
            if not begun:
                self._begun.pop(key, None)

    def _url(self, key: str) -> str:
        return self._spec.location.url(key)

    def _object(self, key: str) -> Arguments:
        name = self._spec.location.prefix + key
        if len(name.encode()) > _MAX_KEY_BYTES:
            raise KeyRefused(f"{self._url(key)}: the name is over S3's limit of {_MAX_KEY_BYTES} bytes")
        return self._bucket | {"Key": name}

    def _attributes(self, key: str, metadata: Metadata) -> Arguments:
        # Proxies such as nginx drop a header whose name has an underscore, which breaks the signature.
        attributes: Arguments = {"Metadata": {name.replace("_", "-"): value for name, value in metadata.items()}}
        spec = self._spec
        chosen = {
            "StorageClass": spec.storage_class_of(key),
            "ServerSideEncryption": spec.sse or (spec.kms_key and "aws:kms"),
            "SSEKMSKeyId": spec.kms_key,
            "ACL": spec.acl,
        }
        attributes |= {name: value for name, value in chosen.items() if value}
        return attributes

    def _upload(self, key: str, upload: str) -> Arguments:
        return self._object(key) | {"UploadId": upload.removeprefix(_BY_MD5)}

    def _etag(self, version: Version) -> str:
        return version.strip('"') if self._spec.quirks.unquoted_etags else version

    @contextmanager
    def _conditional(self, key: str, condition: Condition) -> Iterator[Arguments]:
        if isinstance(condition, Expect):
            yield {"IfNoneMatch": "*"} if condition is Expect.ABSENT else {}
            return
        gone = Conflict(f"{self._url(key)} no longer exists")
        # MinIO ignores If-Match on a missing key, and would bring a deleted object back.
        if self.stat(key) is None:
            raise gone
        try:
            yield {"IfMatch": self._etag(condition)}
        except NotFound:
            raise gone from None


def _entries(client: Any, kind: str, arguments: Arguments) -> Iterator[Arguments]:
    """Not the SDK's paginator, which takes a reply that is no listing at all for the last page."""
    while True:
        page = client.list_objects_v2(**arguments)
        yield from page.get(kind, [])
        if not page["IsTruncated"]:
            return
        if arguments.get("ContinuationToken") == page["NextContinuationToken"]:
            raise ValueError("the listing goes round")
        arguments["ContinuationToken"] = page["NextContinuationToken"]


@contextmanager
def _stream(body: Body) -> Iterator[BinaryIO]:
    with body.open() as stream:
        # The server would wait for the missing bytes until the timeout, or take extra ones for the next request.
        if stream.seek(0, io.SEEK_END) != body.size:
            raise BadChecksum("the bytes to store were not as many as were announced")
        stream.seek(0)
        yield stream


def _content(body: Body, kind: str) -> Arguments:
    return {"ContentLength": body.size, "ChecksumCRC32C" if kind == "crc32c" else "ContentMD5": _base64(body.checksum)}


def _with_md5(body: Body) -> Body:
    """The same body under an MD5, which vouches for no other bytes than its CRC32C did."""
    crc32c, md5 = new_checksum("crc32c"), new_checksum("md5")
    with _stream(body) as stream:
        while chunk := stream.read(1 << 20):
            crc32c.update(chunk)
            md5.update(chunk)
    if crc32c.digest() != body.checksum:
        raise BadChecksum("the bytes to store did not match their checksum")
    return Body(body.open, body.size, md5.digest())


def _base64(checksum: bytes) -> str:
    return base64.b64encode(checksum).decode()


def _quoted(etag: str) -> Version:
    """Some stores quote an ETag in a header and not in a body, and one object must have one version."""
    return '"' + etag.strip('"') + '"'


def _stat(size: int, reply: Mapping[str, Any]) -> Stat:
    metadata = {name.lower().replace("-", "_"): value for name, value in reply["Metadata"].items()}
    written_at = None
    with suppress(KeyError, ValueError):
        written_at = parsedate_to_datetime(reply["LastModified"]).timestamp()
    return Stat(size, _quoted(reply["ETag"]), metadata, written_at)


def _part(number: int, receipt: str) -> Arguments:
    etag, _, checksum = receipt.partition(" ")
    return {"PartNumber": number, "ETag": etag} | ({"ChecksumCRC32C": checksum} if checksum else {})
