"""NumPy's `.npy`: a header that gives the element type and the shape, then the elements."""

import math
import re
from typing import BinaryIO, Final, NamedTuple

from ckptsync.detect.formats.errors import PastLimit
from ckptsync.detect.formats.reading import number, read_at, require
from ckptsync.detect.formats.verdict import Verdict, by_length

MAGIC: Final = b"\x93NUMPY"
MAX_HEADER_BYTES: Final = 1 << 16

_ELEMENT: Final = re.compile(rb"'descr': *'([<>|=])([biufcmMSVU])(\d{1,10})(?:\[\w+\])?'")
_SHAPE: Final = re.compile(rb"'shape': *\(((?:\d{1,19}(?:, *|(?=\)))){0,64})\)")


class Header(NamedTuple):
    is_big_endian: bool
    description: str
    """Such as `f4`."""
    shape: tuple[int, ...]
    data_at: int


def check(file: BinaryIO, size: int) -> Verdict:
    if (found := read_header(file, size)) is None:
        return Verdict("opaque", "npy of objects or records")
    element_bytes = int(found.description[1:]) * (4 if found.description[0] == "U" else 1)
    return by_length("npy", size, found.data_at + math.prod(found.shape) * element_bytes)


def read_header(file: BinaryIO, size: int) -> Header | None:
    """None for an array of objects or records."""
    length_bytes = 2 if read_at(file, size, len(MAGIC), 1) == b"\x01" else 4
    header_bytes = number(read_at(file, size, 8, length_bytes))
    require(size, 8 + length_bytes + header_bytes)
    if header_bytes > MAX_HEADER_BYTES:
        raise PastLimit(f"a header of {header_bytes} bytes")
    header = read_at(file, size, 8 + length_bytes, header_bytes)
    element, shape = _ELEMENT.search(header), _SHAPE.search(header)
    if not element or not shape:
        return None
    lengths = tuple(map(int, re.findall(rb"\d+", shape[1])))
    return Header(element[1] == b">", (element[2] + element[3]).decode(), lengths, 8 + length_bytes + header_bytes)
