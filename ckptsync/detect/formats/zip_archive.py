"""A zip's directory and members. `zipfile` has no limits, and accepts an end record that does not close the file."""

import io
import struct
import zlib
from dataclasses import dataclass
from typing import BinaryIO, Final

from ckptsync.detect.formats.errors import CutShort, Malformed, PastLimit
from ckptsync.detect.formats.reading import number, read_at, require

MAGIC: Final = b"PK\x03\x04"
MAX_DIRECTORY_BYTES: Final = 64 << 20
MAX_MEMBERS: Final = 500_000
MAX_INFLATED_BYTES: Final = 64 << 20

_END_MAGIC: Final = b"PK\x05\x06"
_END: Final = struct.Struct("<12xIIH")  # directory length, directory offset, comment length
_LOCATOR_MAGIC: Final = b"PK\x06\x07"
_LOCATOR_BYTES: Final = 20
_END64_MAGIC: Final = b"PK\x06\x06"
_END64: Final = struct.Struct("<4s36xQQ")  # magic, directory length, directory offset
_ENTRY_MAGIC: Final = b"PK\x01\x02"
_ENTRY: Final = struct.Struct("<4s6xH8xIIHHH8xI")  # magic, method, 2 sizes, 3 lengths of what follows, offset
_LOCAL: Final = struct.Struct("<4s22xHH")  # magic, name length, extra length
_SEE_ZIP64: Final = 0xFFFFFFFF
_STORED: Final = 0
_DEFLATED: Final = 8


@dataclass(frozen=True, slots=True)
class Member:
    method: int
    offset: int
    packed_size: int


def members(file: BinaryIO, size: int) -> dict[bytes, Member]:
    offset, length = _find_directory(file, size)
    if length > MAX_DIRECTORY_BYTES:
        raise PastLimit(f"a directory of {length} bytes")
    directory = read_at(file, size, offset, length)
    found: dict[bytes, Member] = {}
    at = 0
    while at < length:
        if at + _ENTRY.size > length or not directory.startswith(_ENTRY_MAGIC, at):
            raise Malformed("its directory is unreadable")
        _, method, packed, unpacked, name_bytes, extra_bytes, comment_bytes, start = _ENTRY.unpack_from(directory, at)
        name_at = at + _ENTRY.size
        extra_at = name_at + name_bytes
        if _SEE_ZIP64 in (packed, start):
            _, packed, start = _widen(directory[extra_at : extra_at + extra_bytes], [unpacked, packed, start])
        require(size, start + packed)
        found[directory[name_at:extra_at]] = Member(method, start, packed)
        if len(found) > MAX_MEMBERS:
            raise PastLimit(f"more than {MAX_MEMBERS} members")
        at = extra_at + extra_bytes + comment_bytes
    return found


def locate(file: BinaryIO, size: int, member: Member) -> tuple[BinaryIO, int, int]:
    """A file that holds the member's bytes, and where in it they start and end."""
    magic, name_bytes, extra_bytes = _LOCAL.unpack(read_at(file, size, member.offset, _LOCAL.size))
    start = member.offset + _LOCAL.size + name_bytes + extra_bytes
    if magic != MAGIC or start + member.packed_size > size:
        raise Malformed("a member is not where the directory says")
    if member.method == _STORED:
        return file, start, start + member.packed_size
    if member.method != _DEFLATED or member.packed_size > MAX_INFLATED_BYTES:
        raise PastLimit("a member is too costly to unpack")
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        data = inflater.decompress(read_at(file, size, start, member.packed_size), MAX_INFLATED_BYTES)
    except zlib.error as error:
        raise Malformed("a member does not unpack") from error
    if not inflater.eof:
        raise PastLimit("a member is too costly to unpack")
    return io.BytesIO(data), 0, len(data)


def _find_directory(file: BinaryIO, size: int) -> tuple[int, int]:
    """The directory's offset and length, from the end record that closes the file."""
    tail_at = max(0, size - _END.size - 0xFFFF)
    tail = read_at(file, size, tail_at, size - tail_at)
    at = max(0, len(tail) - _END.size + 1)
    # A comment, a tensor or a zip stored in this one may hold the magic too, so each candidate has to add up.
    while (at := tail.rfind(_END_MAGIC, 0, at + len(_END_MAGIC) - 1)) >= 0 and at + _END.size <= len(tail):
        length, offset, comment_bytes = _END.unpack_from(tail, at)
        directory_end = tail_at + at
        closes_at = directory_end + _END.size + comment_bytes
        if end64 := _zip64_end(file, size, directory_end):
            directory_end, length, offset = end64
        archive_start = directory_end - length - offset
        if archive_start == 0 and closes_at == size:
            return offset, length
        if archive_start == 0 and closes_at < size:
            raise Malformed("other data follows it")
        if archive_start >= _END.size and read_at(file, size, archive_start - _END.size, 4) == _END_MAGIC:
            raise Malformed("several archives lie end to end")
    raise CutShort("no end record")


def _zip64_end(file: BinaryIO, size: int, end_at: int) -> tuple[int, int, int] | None:
    """Where the zip64 end record starts, and the directory length and offset in it."""
    start = end_at - _LOCATOR_BYTES - _END64.size
    if start < 0:
        return None
    records = read_at(file, size, start, end_at - start)
    if not records.startswith(_LOCATOR_MAGIC, _END64.size):
        return None
    magic, length, offset = _END64.unpack_from(records)
    if magic != _END64_MAGIC:
        raise Malformed("an unusual zip64 end record")
    return start, length, offset


def _widen(extra: bytes, fields: list[int]) -> list[int]:
    """The entry's fields, with each that overflowed taken from its zip64 extra field."""
    at = 0
    while at < len(extra) and number(extra[at : at + 2]) != 1:
        at += 4 + number(extra[at + 2 : at + 4])
    wide = (number(extra[start : start + 8]) for start in range(at + 4, at + 28, 8))
    return [next(wide) if field == _SEE_ZIP64 else field for field in fields]
