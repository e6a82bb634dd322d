"""The plan for joining an upload's parts on GCS, where one compose takes at most 32 objects."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Self

MAX_SOURCES: Final = 32

# Polynomials over GF(2) in CRC32C's bit order: the highest bit is the constant term.
_CASTAGNOLI: Final = 0x82F63B78
_ONE: Final = 1 << 31
_X_TO_THE_8: Final = _ONE >> 8


@dataclass(frozen=True)
class Piece:
    """Parts `first` to `last` of an upload as one temporary object, made of `sources` unless it is a single part."""

    first: int
    last: int
    size: int
    crc32c: int
    sources: tuple["Piece", ...] = ()

    @property
    def name(self) -> str:
        """Holds the checksum, so that a late sending of a part's earlier bytes cannot replace its later ones."""
        return f"{self.first:05}-{self.last:05}-{self.size}-{self.crc32c:08x}"

    @staticmethod
    def is_name(name: str) -> bool:
        return bool(re.fullmatch(r"[0-9]{5}-[0-9]{5}-[0-9]{1,13}-[0-9a-f]{8}", name))

    @classmethod
    def named(cls, name: str) -> Self:
        first, last, size, crc32c = name.split("-")
        return cls(int(first), int(last), int(size), int(crc32c, 16))


def plan(parts: Sequence[Piece]) -> Piece:
    """The whole object, as a tree. The same parts always give the same tree, so a second try finds the first's work."""
    while len(parts) > MAX_SOURCES:
        groups = [parts[at : at + MAX_SOURCES] for at in range(0, len(parts), MAX_SOURCES)]
        # Joined alone, a piece would get its own name, and be deleted as its own source.
        parts = [_joined(group) if len(group) > 1 else group[0] for group in groups]
    return _joined(parts)


def _joined(pieces: Sequence[Piece]) -> Piece:
    crc32c = 0
    for piece in pieces:
        crc32c = _multiply(crc32c, _shift_by(piece.size)) ^ piece.crc32c
    return Piece(pieces[0].first, pieces[-1].last, sum(piece.size for piece in pieces), crc32c, tuple(pieces))


@functools.lru_cache(maxsize=256)
def _shift_by(size: int) -> int:
    """x ** (8 * size): what a CRC is multiplied by when `size` more bytes follow."""
    if size == 0:
        return _ONE
    half = _shift_by(size // 2)
    square = _multiply(half, half)
    return _multiply(square, _X_TO_THE_8) if size % 2 else square


def _multiply(left: int, right: int) -> int:
    product = 0
    for power in range(32):
        if left & (_ONE >> power):
            product ^= right
        right = (right >> 1) ^ (_CASTAGNOLI if right & 1 else 0)
    return product
