"""NumPy's `.npy`: a header, then one array."""

import re
from typing import BinaryIO, Final

from ckptsync.detect.formats import Malformed, npy
from ckptsync.detect.formats.reading import number, read_at
from ckptsync.health.formats.placing import placed
from ckptsync.health.tensors import FLOATS, Contents

_DESCRIPTION: Final = re.compile(r"[<>|=]?([a-zA-Z])([0-9]{1,10})")
_KINDS: Final = {"f": "float", "c": "complex", "i": "int", "u": "uint"}
_OTHERS: Final = {"b": "bool", "S": "str", "U": "str", "m": "datetime", "M": "datetime"}


def dtype_of(description: str) -> str:
    """`float32` for `<f4`."""
    if found := _DESCRIPTION.match(description):
        if found[1] in _KINDS:
            return f"{_KINDS[found[1]]}{8 * int(found[2])}"
        return _OTHERS.get(found[1], description)
    return description


def contents(file: BinaryIO, size: int, name: str) -> Contents:
    length_bytes = 2 if read_at(file, size, len(npy.MAGIC), 1) == b"\x01" else 4
    header_bytes = min(number(read_at(file, size, 8, length_bytes)), npy.MAX_HEADER_BYTES + 1)
    header = read_at(file, size, 8 + length_bytes, header_bytes)
    element, shape = npy._ELEMENT.search(header), npy._SHAPE.search(header)
    if not element or not shape or header_bytes > npy.MAX_HEADER_BYTES:
        raise Malformed("it holds objects or records")
    dtype = dtype_of((element[1] + element[2]).decode())
    if dtype in FLOATS and b"'>" in element[0]:
        raise Malformed("it is big-endian")
    lengths = tuple(map(int, re.findall(rb"\d+", shape[1])))
    return Contents([placed(name, dtype, lengths, 8 + length_bytes + header_bytes, size)])
