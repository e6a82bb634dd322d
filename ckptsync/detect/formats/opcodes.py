"""A pickle as a sequence of opcodes. Long strings and inline arrays are stepped over, never read."""

import pickletools
import struct
from collections.abc import Iterator
from typing import BinaryIO, Final

from ckptsync.detect.formats.errors import CutShort, Malformed, PastLimit
from ckptsync.detect.formats.reading import read_at

MAX_OPCODES: Final = 12_000_000
"""A tensor takes about 30, so this is some 400,000 tensors."""
MAX_TEXT_BYTES: Final = 4096

UNKNOWN: Final = object()
"""Stands for every value that is not a plain number, boolean or short string."""

_CHUNK_BYTES: Final = 1 << 16
_LOOKAHEAD_BYTES: Final = 2 * MAX_TEXT_BYTES + 16
_BY_CODE: Final = {ord(op.code): op for op in pickletools.opcodes}
_FIXED: Final = {
    "uint1": struct.Struct("<B"),
    "uint2": struct.Struct("<H"),
    "int4": struct.Struct("<i"),
    "uint4": struct.Struct("<I"),
    "uint8": struct.Struct("<Q"),
    "float8": struct.Struct(">d"),
}
_LENGTH_PREFIX: Final = {
    pickletools.TAKEN_FROM_ARGUMENT1: _FIXED["uint1"],
    pickletools.TAKEN_FROM_ARGUMENT4: _FIXED["uint4"],
    pickletools.TAKEN_FROM_ARGUMENT4U: _FIXED["uint4"],
    pickletools.TAKEN_FROM_ARGUMENT8U: _FIXED["uint8"],
}


class Opcodes:
    """Each iteration yields one pickle's opcodes with their arguments, and leaves `position` just after it."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self.position = start
        self._file = file
        self._end = end
        self._allowance = MAX_OPCODES

    def __iter__(self) -> Iterator[tuple[pickletools.OpcodeInfo, object]]:
        base, chunk, at, refill_at = self.position, b"", 0, 0
        for count in range(self._allowance):
            if at >= refill_at:
                base, at = base + at, 0
                if base >= self._end:
                    raise CutShort("the pickle has no end")
                chunk = read_at(self._file, self._end, base, min(_CHUNK_BYTES, self._end - base))
                refill_at = len(chunk) if base + len(chunk) == self._end else len(chunk) - _LOOKAHEAD_BYTES
            op = _BY_CODE.get(chunk[at])
            if op is None:
                raise Malformed("not a pickle opcode")
            if op.arg is not None:
                value, at = _argument(op.arg, chunk, at + 1)
                yield op, value
            elif op.name == "STOP":
                self.position = base + at + 1
                self._allowance -= count
                return
            else:
                at += 1
                yield op, UNKNOWN
        raise PastLimit(f"more than {MAX_OPCODES} pickle opcodes")


def _argument(arg: pickletools.ArgumentDescriptor, chunk: bytes, at: int) -> tuple[object, int]:
    """The argument that starts at `at`, and where the next opcode starts, which may lie beyond the chunk."""
    if arg.n == pickletools.UP_TO_NEWLINE:
        return _line_argument(arg.name, chunk, at)
    field = _FIXED[arg.name] if arg.n > 0 else _LENGTH_PREFIX[arg.n]
    start = at + field.size
    if start > len(chunk):
        raise CutShort("the pickle has no end")
    (value,) = field.unpack_from(chunk, at)
    if arg.n > 0:
        return value, start
    end = start + value
    if value <= MAX_TEXT_BYTES and end <= len(chunk):
        if "string" in arg.name:
            return chunk[start:end].decode(errors="surrogateescape"), end
        if arg.name == "long1" and value <= 8:
            return int.from_bytes(chunk[start:end], "little", signed=True), end
    return UNKNOWN, end


def _line_argument(kind: str, chunk: bytes, at: int) -> tuple[object, int]:
    end = at
    for _ in range(2 if kind == "stringnl_noescape_pair" else 1):
        newline = chunk.find(b"\n", end, end + MAX_TEXT_BYTES)
        if newline < 0:
            raise PastLimit("a long line") if len(chunk) >= end + MAX_TEXT_BYTES else CutShort("the pickle has no end")
        end = newline + 1
    line = chunk[at : end - 1]
    if kind == "stringnl_noescape_pair":
        return line.replace(b"\n", b".").decode(errors="surrogateescape"), end
    if kind == "decimalnl_short" and line.isdigit() and len(line) < 19 and line not in (b"00", b"01"):  # Booleans.
        return int(line), end
    return UNKNOWN, end
