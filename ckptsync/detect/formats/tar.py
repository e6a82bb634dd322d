"""An uncompressed tar, such as `.nemo`: headers that each give the way to the next, up to two empty blocks."""

import re
from typing import BinaryIO, Final

from ckptsync.detect.formats.errors import Malformed, PastLimit
from ckptsync.detect.formats.reading import read_at, require
from ckptsync.detect.formats.verdict import Verdict

MAX_HEADERS: Final = 200_000
MAX_EXTENDED_HEADER_BYTES: Final = 8192

_BLOCK: Final = 512
_OCTAL: Final = re.compile(rb" *([0-7]+)[ \0]*")
_EXTENDED_SIZE: Final = re.compile(rb"^\d+ size=(\d{1,20})$", re.MULTILINE)
_LINKS_DEVICES_DIRECTORIES: Final = b"123456"


def matches(head: bytes) -> bool:
    return head[257:265] in (b"ustar\x0000", b"ustar  \0")


def check(file: BinaryIO, size: int) -> Verdict:
    at = 0
    extended_size: int | None = None
    for _ in range(MAX_HEADERS):
        header = read_at(file, size, at, _BLOCK)
        at += _BLOCK
        if not any(header):
            read_at(file, size, at, _BLOCK)
            return Verdict("whole", "tar")
        kind = header[156:157]
        if not matches(header) or kind == b"S":  # A sparse member's length is not the room it takes.
            raise Malformed("an unusual header")
        length = _length(header[124:136]) if extended_size is None else extended_size
        extended_size = _extended_size(file, size, at, length) if kind == b"x" else None
        if kind not in _LINKS_DEVICES_DIRECTORIES:
            at += length + -length % _BLOCK
    raise PastLimit(f"more than {MAX_HEADERS} members")


def _length(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    if octal := _OCTAL.fullmatch(field):
        return int(octal[1], 8)
    raise Malformed("a member has no length")


def _extended_size(file: BinaryIO, size: int, at: int, length: int) -> int | None:
    """A member of 8 GiB or more has its length in a pax header before it."""
    require(size, at + length)
    if length > MAX_EXTENDED_HEADER_BYTES:
        raise PastLimit(f"an extended header of {length} bytes")
    found = _EXTENDED_SIZE.search(read_at(file, size, at, length))
    return int(found[1]) if found else None
