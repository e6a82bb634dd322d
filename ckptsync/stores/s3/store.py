"""S3, and stores that speak its protocol."""

import base64
import hashlib
import io
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import BinaryIO
from urllib.parse import quote, unquote_plus
from xml.etree import ElementTree

from ckptsync.stores.base import (
    MAX_PARTS,
    MIN_PART_SIZE,
    SCRATCH,
    BadChecksum,
    Body,
    CannotCopy,
    ChecksumKind,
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
from ckptsync.stores.s3.client import Request, S3Client
from ckptsync.stores.s3.errors import PastTheEnd, Unexplained
from ckptsync.stores.s3.signing import FindAccess
from ckptsync.stores.spec import StoreSpec

# Small enough that the server copies one, in silence, well within the request timeout.
COPY_PART_SIZE = 64 << 20
# Begins the id of an upload that has no checksum algorithm, as MinIO refuses to copy a part into one that has.
_BY_MD5 = "md5:"
_METADATA = "x-amz-meta-"
# The parameters that ask for a listing's next page, each with the tag that holds its value.
_NEXT_OBJECTS = {"continuation-token": "NextContinuationToken"}
_NEXT_UPLOADS = {"key-marker": "NextKeyMarker", "upload-id-marker": "NextUploadIdMarker"}

Headers = dict[str, str]


class S3Store:
    def __init__(self, spec: StoreSpec, find_access: FindAccess) -> None:
        self._spec = spec
        self._client = S3Client(spec, find_access)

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
            return self._get_range(key, offset, length)
        except KeyRefused as error:
            raise NotFound(str(error)) from None
        except PastTheEnd:
            with suppress(Unexplained):
                if (found := self._head(key)).size <= offset:
                    return b"", found
            raise Transient(f"{self._url(key)} changed while it was being read") from None

    def put(self, key: str, body: Body, condition: Condition, metadata: Metadata) -> Version:
        with _stream(body) as stream, self._conditional(key, condition) as expected:
            headers = self._attributes(key, metadata) | expected | _content(body, self.checksum_kind)
            return _quoted(self._send(Request("PutObject", "PUT", key, {}, headers, stream)))

    def copy(self, source: str, seen: Stat, target: str, condition: Condition, metadata: Metadata) -> Version:
        # Never CopyObject: it stops at 5 GB, and MinIO ignores its condition on the target.
        if seen.size <= MIN_PART_SIZE:
            return self.put(target, Body.of(self._read_intact(source, seen), self.checksum_kind), condition, metadata)
        # With no checksum algorithm, as MinIO refuses to copy a part into an upload that has one.
        upload = self._begin(target, self._attributes(target, metadata))
        try:
            receipts = self._copy_parts(source, seen, target, upload)
            self._require_unchanged(source, seen, self.stat(source))  # Not every store reads the parts' condition.
            return self.complete(target, upload, receipts, condition, metadata)
        except StoreError as error:
            with suppress(StoreError):
                self._abort(target, upload)
            if isinstance(error, UploadGone):
                raise Transient(str(error)) from None  # The next attempt begins an upload of its own.
            raise

    def delete(self, key: str) -> None:
        with suppress(NotFound, KeyRefused):
            self._client.answer(Request("DeleteObject", "DELETE", key))

    def list(self, prefix: str) -> Sequence[Listed]:
        root = self._spec.location.prefix
        # Escaped, as XML cannot hold every name.
        query = {"list-type": "2", "prefix": root + prefix, "encoding-type": "url"}
        sizes: dict[str, int] = {}
        for page in self._pages("ListObjectsV2", prefix, query, _NEXT_OBJECTS):
            decoded = unquote_plus if page.findtext("EncodingType") == "url" else str
            with self._client.interpreting(prefix):
                for entry in page.iterfind("Contents"):
                    sizes[decoded(_text(entry, "Key")).removeprefix(root)] = int(_text(entry, "Size"))
        # Consoles make an empty object, named with a final slash, for each "folder".
        return [
            Listed(key, size)
            for key, size in sorted(sizes.items())
            if key and not key.endswith("/") and not key.startswith(SCRATCH)
        ]

    def begin(self, key: str, metadata: Metadata, *, copying: bool = False) -> str:
        attributes = self._attributes(key, metadata)
        if self.checksum_kind == "md5":
            return self._begin(key, attributes)
        if copying:
            return _BY_MD5 + self._begin(key, attributes)
        return self._begin(key, attributes | {"x-amz-checksum-algorithm": "CRC32C"})

    def put_part(self, key: str, upload: str, number: int, body: Body) -> str:
        body, kind = (_with_md5(body), "md5") if upload.startswith(_BY_MD5) else (body, self.checksum_kind)
        with _stream(body) as stream:
            etag = self._send(Request("UploadPart", "PUT", key, _part(upload, number), _content(body, kind), stream))
        return f"{etag} {_base64(body.checksum)}" if kind == "crc32c" else etag

    def copy_part(self, key: str, upload: str, number: int, span: Span) -> str:
        if self.checksum_kind == "crc32c" and not upload.startswith(_BY_MD5):
            raise CannotCopy(f"{self._url(key)}: the upload was not begun for copying")
        receipt = self._copy_range(key, upload, number, span.key, span.seen, span.offset, span.length)
        self._require_unchanged(span.key, span.seen, self.stat(span.key))  # Not every store reads the condition.
        return receipt

    def complete(
        self, key: str, upload: str, receipts: Sequence[str], condition: Condition, metadata: Metadata
    ) -> Version:
        with self._conditional(key, condition) as expected:
            request = Request("CompleteMultipartUpload", "POST", key, _upload(upload), expected, _listed(receipts))
            return _quoted(self._field(request, "ETag"))

    def discard(self, key: str) -> None:
        with suppress(KeyRefused):
            name = self._client.name(key)
            query = {"uploads": "", "prefix": name}
            pages = self._pages("ListMultipartUploads", key, query, _NEXT_UPLOADS)
            for entry in [entry for page in pages for entry in page.iterfind("Upload")]:
                # The prefix also matches longer keys, whose uploads may be another node's.
                if entry.findtext("Key") == name and (upload := entry.findtext("UploadId")):
                    self._abort(key, upload)

    def _pages(
        self, operation: str, key: str, query: Mapping[str, str], next_page: Mapping[str, str]
    ) -> Iterator[ElementTree.Element]:
        while True:
            _, page = self._client.answer(Request(operation, "GET", key, query, is_for_the_bucket=True))
            yield page
            with self._client.interpreting(key):
                # A page that is no listing at all must not pass for the last one.
                default = "false" if page.tag == "ListMultipartUploadsResult" else None
                if (page.findtext("IsTruncated", default) or _text(page, "IsTruncated")).lower() == "false":
                    return
                following = {**query, **{name: _text(page, tag) for name, tag in next_page.items()}}
                if following == query:
                    raise ValueError("the listing goes round")
                query = following

    def _send(self, request: Request) -> str:
        """Gives the ETag."""
        headers, _ = self._client.answer(request)
        with self._client.interpreting(request.key):
            return headers["etag"]

    def _field(self, request: Request, tag: str) -> str:
        _, document = self._client.answer(request)
        with self._client.interpreting(request.key):
            return _text(document, tag)

    def _head(self, key: str) -> Stat:
        with self._client.reply(Request("HeadObject", "HEAD", key)) as reply:
            return _stat(int(reply.headers["content-length"]), reply.headers)

    def _get_range(self, key: str, offset: int, length: int) -> tuple[bytes, Stat]:
        request = Request("GetObject", "GET", key, headers={"range": f"bytes={offset}-{offset + length - 1}"})
        with self._client.reply(request) as reply:
            # A reply with no range is the whole object, as some stores give for an empty one.
            span = reply.headers.get("content-range") or f"bytes 0-/{reply.headers['content-length']}"
            found = _stat(int(span.rpartition("/")[2]), reply.headers)
            wanted = max(0, min(length, found.size - offset))
            if wanted and not span.startswith(f"bytes {offset}-"):
                raise StoreError(f"{self._url(key)}: the store, or a proxy before it, does not serve ranges")
            data = reply.read(wanted)
        if len(data) != wanted:
            raise Transient(f"{self._url(key)}: the reply was cut short")
        return data, found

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

    def _copy_parts(self, source: str, seen: Stat, target: str, upload: str) -> Sequence[str]:
        part_size = max(COPY_PART_SIZE, -(-seen.size // MAX_PARTS))

        def copy_part(start: int) -> str:
            length = min(part_size, seen.size - start)
            return self._copy_range(target, upload, start // part_size + 1, source, seen, start, length)

        with ThreadPoolExecutor(self._spec.connections) as pool:
            return tuple(pool.map(copy_part, range(0, seen.size, part_size)))

    def _copy_range(self, key: str, upload: str, number: int, source: str, seen: Stat, offset: int, length: int) -> str:
        headers = {
            "x-amz-copy-source": quote(f"{self._spec.location.bucket}/{self._client.name(source)}"),
            "x-amz-copy-source-range": f"bytes={offset}-{offset + length - 1}",
        }
        if not self._spec.single_writer:
            headers["x-amz-copy-source-if-match"] = self._etag(seen.version)
        try:
            request = Request("UploadPartCopy", "PUT", key, _part(upload, number), headers)
            return self._field(request, "ETag")
        except Transient:
            raise
        except StoreError:
            # A source that has shrunk is refused for its range, before its version is looked at.
            self._require_unchanged(source, seen, self.stat(source))
            raise

    def _begin(self, key: str, attributes: Headers) -> str:
        request = Request("CreateMultipartUpload", "POST", key, {"uploads": ""}, attributes)
        return self._field(request, "UploadId")

    def _abort(self, key: str, upload: str) -> None:
        with suppress(UploadGone):
            self._client.answer(Request("AbortMultipartUpload", "DELETE", key, _upload(upload)))

    def _url(self, key: str) -> str:
        return self._spec.location.url(key)

    def _attributes(self, key: str, metadata: Metadata) -> Headers:
        # Proxies such as nginx drop a header whose name has an underscore, which breaks the signature.
        headers = {_METADATA + name.replace("_", "-"): value for name, value in metadata.items()}
        if storage_class := self._spec.storage_class_of(key):
            headers["x-amz-storage-class"] = storage_class
        if self._spec.kms_key:
            headers["x-amz-server-side-encryption"] = "aws:kms"
            headers["x-amz-server-side-encryption-aws-kms-key-id"] = self._spec.kms_key
        return headers

    def _etag(self, version: Version) -> str:
        return version.strip('"') if self._spec.quirks.unquoted_etags else version

    @contextmanager
    def _conditional(self, key: str, condition: Condition) -> Iterator[Headers]:
        if isinstance(condition, Expect):
            yield {"if-none-match": "*"} if condition is Expect.ABSENT else {}
            return
        gone = Conflict(f"{self._url(key)} no longer exists")
        # MinIO ignores If-Match on a missing key, and would bring a deleted object back.
        if self.stat(key) is None:
            raise gone
        try:
            yield {"if-match": self._etag(condition)}
        except NotFound:
            raise gone from None


@contextmanager
def _stream(body: Body) -> Iterator[BinaryIO]:
    with body.open() as stream:
        # The server would wait for the missing bytes until the timeout, or take extra ones for the next request.
        if stream.seek(0, io.SEEK_END) != body.size:
            raise BadChecksum("the bytes to store were not as many as were announced")
        stream.seek(0)
        yield stream


def _content(body: Body, kind: str) -> Headers:
    name = "x-amz-checksum-crc32c" if kind == "crc32c" else "content-md5"
    return {"content-length": str(body.size), name: _base64(body.checksum)}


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


def _stat(size: int, headers: Mapping[str, str]) -> Stat:
    lowered = {name.lower(): value for name, value in headers.items()}
    metadata = {
        name.removeprefix(_METADATA).replace("-", "_"): value
        for name, value in lowered.items()
        if name.startswith(_METADATA)
    }
    written_at = None
    with suppress(KeyError, ValueError):
        written_at = parsedate_to_datetime(lowered["last-modified"]).timestamp()
    return Stat(size, _quoted(lowered["etag"]), metadata, written_at)


def _text(element: ElementTree.Element, tag: str) -> str:
    if (text := element.findtext(tag)) is None:
        raise KeyError(tag)
    return text


def _upload(upload: str) -> dict[str, str]:
    return {"uploadId": upload.removeprefix(_BY_MD5)}


def _part(upload: str, number: int) -> dict[str, str]:
    return _upload(upload) | {"partNumber": str(number)}


def _listed(receipts: Sequence[str]) -> bytes:
    root = ElementTree.Element("CompleteMultipartUpload", xmlns="http://s3.amazonaws.com/doc/2006-03-01/")
    for number, receipt in enumerate(receipts, 1):
        part = ElementTree.SubElement(root, "Part")
        etag, _, checksum = receipt.partition(" ")
        for tag, text in (("PartNumber", str(number)), ("ETag", etag), ("ChecksumCRC32C", checksum)):
            if text:
                ElementTree.SubElement(part, tag).text = text
    return ElementTree.tostring(root)
