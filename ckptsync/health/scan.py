"""Counts the values that are not finite, in bytes that are being read anyway.

A float's bits, read as an integer with the sign cleared, are in the order of its magnitude, with infinity and NaN
above all others. So two maximums, of a signed and of an unsigned view, settle the usual case with no copy.
"""

from collections.abc import Sequence
from typing import Final

import numpy

from ckptsync.health.tensors import FLOATS, Float, Span, Tally

WIDEST: Final = 8
_SIGNED: Final = {width: numpy.dtype(f"<i{width}") for width in (1, 2, 4, 8)}
_UNSIGNED: Final = {width: numpy.dtype(f"<u{width}") for width in _SIGNED}


class Scanner:
    """Takes a file's bytes in order. A value that is cut in two belongs to the chunk in which it ends."""

    def __init__(self, spans: Sequence[Span], position: int = 0, before: bytes = b"") -> None:
        """`before` is the `WIDEST` bytes that come before `position`."""
        self._spans = spans
        self._position = position
        self._before = before
        self.tallies = [Tally()] * len(spans)

    def update(self, chunk: bytes, /) -> None:
        base, view = self._position, memoryview(chunk)
        for index, (offset, length, dtype) in enumerate(self._spans):
            if offset >= base + len(chunk) or offset + length <= base:
                continue
            kind = FLOATS[dtype]
            start, end = (
                at - (at - offset) % kind.width - base
                for at in (max(offset, base), min(offset + length, base + len(chunk)))
            )
            if start < 0 < end:
                cut_in_two = self._before[start:] + chunk[: start + kind.width]
                self.tallies[index] = self.tallies[index].plus(tally(memoryview(cut_in_two), kind))
                start += kind.width
            if start < end:
                self.tallies[index] = self.tallies[index].plus(tally(view[start:end], kind))
        self._position += len(chunk)
        self._before = (self._before + chunk[-WIDEST:])[-WIDEST:]


def tally(data: memoryview, kind: Float) -> Tally:
    bits = numpy.frombuffer(data, _UNSIGNED[kind.width])
    if not bits.flags.aligned:  # NumPy would take them a few at a time, which is slower than one copy.
        bits = numpy.frombuffer(bytes(data), bits.dtype)
    sign = 1 << (8 * kind.width - kind.is_signed)
    signed = bits.view(_SIGNED[kind.width])
    largest = max(int(bits.max()) % sign, int(signed.max()))
    nan = inf = 0
    if not kind.has_negative_zero:
        nan = int(numpy.count_nonzero(bits == sign))
    elif largest >= kind.limit:
        magnitudes = bits & (sign - 1)
        is_finite = magnitudes < kind.limit
        inf = int(numpy.count_nonzero(magnitudes == kind.limit)) if kind.has_inf else 0
        nan = len(bits) - int(numpy.count_nonzero(is_finite)) - inf
        largest = int((magnitudes * is_finite).max()) if nan + inf < len(bits) else 0
    return Tally(nan, inf, kind.value_of(largest) if nan + inf < len(bits) else 0.0)
