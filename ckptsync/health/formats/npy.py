"""NumPy's `.npy`: a header, then one array."""

import re
from typing import BinaryIO, Final

from ckptsync.detect.formats import Malformed, npy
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
    if (header := npy.read_header(file, size)) is None:
        raise Malformed("it holds objects or records")
    dtype = dtype_of(header.description)
    if dtype in FLOATS and header.is_big_endian:
        raise Malformed("it is big-endian")
    return Contents([placed(name, dtype, header.shape, header.data_at, size)])
