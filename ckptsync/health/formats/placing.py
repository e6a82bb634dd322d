"""What every format needs to place a tensor, given numbers that cannot be trusted."""

import io
import math
from typing import Any, BinaryIO, Final, cast

from ckptsync.detect.formats import Malformed, PastLimit
from ckptsync.health.tensors import FLOATS, Span, Tensor, element_bytes, is_always_finite

MAX_TENSORS: Final = 200_000
"""In one file."""
MAX_NAME: Final = 300
_MAX_DIMENSIONS: Final = 64


def shape_of(value: object) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or len(value) > _MAX_DIMENSIONS:
        raise Malformed("a tensor has no shape")
    if not all(isinstance(length, int) and 0 <= length < 2**63 for length in value):
        raise Malformed("a tensor has no shape")
    return tuple(value)


def placed(name: str, dtype: str, shape: tuple[int, ...], start: int, end: int, count: int | None = None) -> Tensor:
    """Its `count` elements, by default those of its shape, begin at `start` and may reach `end`."""
    name = name[-MAX_NAME:]
    if is_always_finite(dtype):
        return Tensor(name, dtype, shape)
    if dtype not in FLOATS:
        raise Malformed(f"{name!r} has the type {dtype[:40]!r}")
    length = (math.prod(shape) if count is None else count) * element_bytes(dtype)
    if start < 0 or start + length > end:
        raise Malformed(f"{name!r} does not fit into its place")
    return Tensor(name, dtype, shape, Span(start, length, dtype))


def require_few(tensors: int) -> None:
    if tensors > MAX_TENSORS:
        raise PastLimit(f"more than {MAX_TENSORS} tensors")


def moved(tensor: Tensor, by: int) -> Tensor:
    """From a `part` to the file that it is a part of."""
    return tensor._replace(span=tensor.span._replace(offset=tensor.span.offset + by)) if tensor.span else tensor


class _Part(io.RawIOBase):
    """Whoever reads it keeps to its size, as `read_at` does."""

    def __init__(self, file: BinaryIO, start: int) -> None:
        self._file = file
        self._start = start

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return self._file.seek(self._start + offset) - self._start

    def read(self, size: Any = -1, /) -> bytes:
        return self._file.read(size)


def part(file: BinaryIO, start: int) -> BinaryIO:
    """The file from `start` on, as a file of its own."""
    return cast(BinaryIO, _Part(file, start))
