"""HDF5 as h5py writes it by default, and so Keras: groups with symbol tables, and datasets in one piece."""

import struct
from collections.abc import Iterator
from typing import BinaryIO, Final

from ckptsync.detect.formats import Malformed, PastLimit
from ckptsync.detect.formats.reading import number, read_at
from ckptsync.health.formats.placing import MAX_NAME, MAX_TENSORS, placed
from ckptsync.health.tensors import Contents, Tensor, is_always_finite

_DATASPACE: Final = 0x01
_DATATYPE: Final = 0x03
_LAYOUT: Final = 0x08
_CONTINUATION: Final = 0x10
_SYMBOL_TABLE: Final = 0x11
_IN_ONE_PIECE: Final = b"\x03\x01"  # The message's version, and the layout's class.
_NOWHERE: Final = 2**64 - 1
_SYMBOL_BYTES: Final = 40
_CLASSES: Final = {3: "str", 8: "int", 9: "str"}
_FLOATS: Final = {(2, 10): "float16", (2, 7): "bfloat16", (4, 23): "float32", (8, 52): "float64"}
"""By the width in bytes, and the bits of the fraction."""
_MOST_READS: Final = 20 * MAX_TENSORS


def contents(file: BinaryIO, size: int) -> Contents:
    reader = _Reader(file, size)
    superblock = reader.read(0, 96)
    if superblock[8] != 0 or superblock[13:15] != b"\x08\x08":
        raise Malformed("HDF5 of a later version")
    tensors, pending, seen = [], [("", number(superblock[64:72]))], set[int]()
    while pending:
        name, address = pending.pop()
        if address in seen or address == _NOWHERE:  # A second link to it, or a link by name.
            continue
        seen.add(address)
        messages = dict(reader.messages(address))
        if _SYMBOL_TABLE in messages:
            members = reader.members(messages[_SYMBOL_TABLE])
            pending += reversed([(f"{name}/{key}".lstrip("/")[-MAX_NAME:], at) for key, at in members])
        else:
            tensors.append(_dataset(name, messages, size))
    return Contents(tensors)


def _dataset(name: str, messages: dict[int, bytes], size: int) -> Tensor:
    space, datatype, layout = (messages.get(kind, b"").ljust(18, b"\0") for kind in (_DATASPACE, _DATATYPE, _LAYOUT))
    if space[0] != 1:
        raise Malformed(f"{name!r} is HDF5 of a later version")
    shape = tuple(number(space[at : at + 8]) for at in range(8, 8 + 8 * space[1], 8))
    kind, width = datatype[0] & 0x0F, number(datatype[4:8])
    if kind == 0:
        dtype = f"{'int' if datatype[1] & 8 else 'uint'}{8 * width}"
    elif kind == 1 and not datatype[1] & 1:
        dtype = _FLOATS.get((width, datatype[15]), "unknown")
    else:
        dtype = _CLASSES.get(kind, "unknown")
    if not is_always_finite(dtype) and not layout.startswith(_IN_ONE_PIECE):
        raise Malformed(f"{name!r} is stored in chunks")
    start = number(layout[2:10])
    return placed(name, dtype, shape, 0, 0, 0) if start == _NOWHERE else placed(name, dtype, shape, start, size)


class _Reader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._size = size
        self._reads = 0

    def read(self, offset: int, length: int) -> bytes:
        # Addresses may lead in a circle.
        self._reads += 1 + length // 64
        if self._reads > min(_MOST_READS, self._size):
            raise PastLimit("too many objects")
        return read_at(self._file, self._size, offset, length)

    def messages(self, address: int) -> Iterator[tuple[int, bytes]]:
        version, length = struct.unpack("<B7xI", self.read(address, 12))
        if version != 1:
            raise Malformed("HDF5 of a later version")
        blocks = [(address + 16, length)]
        while blocks:
            at, length = blocks.pop()
            end = at + length
            while at + 8 <= end:
                kind, length = struct.unpack("<HH4x", self.read(at, 8))
                if kind in (_DATASPACE, _DATATYPE, _LAYOUT, _SYMBOL_TABLE):
                    yield kind, self.read(at + 8, length)
                elif kind == _CONTINUATION:
                    blocks.append(struct.unpack("<QQ", self.read(at + 8, 16)))
                at += 8 + length

    def members(self, symbol_table: bytes) -> Iterator[tuple[str, int]]:
        """A group's: a tree leads to lists of symbols, whose names are in a heap."""
        names_at = number(self.read(number(symbol_table[8:16]) + 24, 8))
        nodes = [number(symbol_table[:8])]
        while nodes:
            at = nodes.pop()
            magic, count = struct.unpack("<4s2xH", self.read(at, 8))
            if magic == b"TREE":
                nodes += reversed([child for (child,) in struct.iter_unpack("<8xQ", self.read(at + 24, 16 * count))])
            elif magic == b"SNOD":
                for name_at, address in struct.iter_unpack("<QQ24x", self.read(at + 8, _SYMBOL_BYTES * count)):
                    start = names_at + name_at
                    name = self.read(start, max(1, min(MAX_NAME, self._size - start))).partition(b"\0")[0]
                    yield name.decode(errors="replace"), address
            else:
                raise Malformed("a group is unreadable")
