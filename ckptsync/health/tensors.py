"""Where a file's tensors lie, and what a scan finds in them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple


class Float(NamedTuple):
    """How a floating-point type uses its bits."""

    width: int
    """In bytes."""
    fraction_bits: int
    bias: int
    limit: int
    """With the sign cleared, the lowest bits that are not finite."""
    has_inf: bool = True
    """Then `limit` is infinity. All else from there on is NaN."""
    has_negative_zero: bool = True
    """If not, the bits that would be -0 are the only NaN."""
    is_signed: bool = True

    def value_of(self, bits: int) -> float:
        """For finite bits with the sign cleared."""
        exponent, fraction = divmod(bits, 1 << self.fraction_bits)
        if exponent == 0 and self.fraction_bits:
            return math.ldexp(fraction, 1 - self.bias - self.fraction_bits)
        return math.ldexp((1 << self.fraction_bits) + fraction, exponent - self.bias - self.fraction_bits)


_REAL: Final = {
    "float64": Float(8, 52, 1023, 0x7FF << 52),
    "float32": Float(4, 23, 127, 0xFF << 23),
    "float16": Float(2, 10, 15, 0x1F << 10),
    "bfloat16": Float(2, 7, 127, 0xFF << 7),
    "float8_e5m2": Float(1, 2, 15, 0x7C),
    "float8_e4m3fn": Float(1, 3, 7, 0x7F, has_inf=False),
    "float8_e5m2fnuz": Float(1, 2, 16, 0x80, has_inf=False, has_negative_zero=False),
    "float8_e4m3fnuz": Float(1, 3, 8, 0x80, has_inf=False, has_negative_zero=False),
    "float8_e8m0fnu": Float(1, 0, 127, 0xFF, has_inf=False, is_signed=False),
}
FLOATS: Final = _REAL | {f"complex{16 * _REAL[part].width}": _REAL[part] for part in ("float16", "float32", "float64")}
"""By PyTorch's names. A complex number is scanned as its two parts."""
_ALWAYS_FINITE: Final = ("bool", "int", "uint", "qint", "quint", "bits", "float4_", "float6_", "str", "datetime")


def is_always_finite(dtype: str) -> bool:
    return dtype.startswith(_ALWAYS_FINITE)


def element_bytes(dtype: str) -> int:
    """Of one of `FLOATS`."""
    return FLOATS[dtype].width * (2 if dtype.startswith("complex") else 1)


class Tally(NamedTuple):
    nan: int = 0
    inf: int = 0
    largest: float = 0.0
    """The largest magnitude that is finite."""

    def plus(self, other: "Tally") -> "Tally":
        return Tally(self.nan + other.nan, self.inf + other.inf, max(self.largest, other.largest))


class Span(NamedTuple):
    """Floating-point values that lie side by side in a file."""

    offset: int
    length: int
    dtype: str

    @property
    def values(self) -> int:
        return self.length // FLOATS[self.dtype].width


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    span: Span | None = None
    """What is to be scanned."""
    tally: Tally | None = None
    """None until it is scanned, and for a type that is always finite."""
    item: int | None = None
    """In a DCP shard, the offset by which `.metadata` names it."""

    @property
    def values(self) -> int:
        return self.span.values if self.span else math.prod(self.shape)


def number(name: str, value: float) -> Tensor:
    """One of the trainer's own, such as its loss."""
    tally = Tally(math.isnan(value) + 0, math.isinf(value) + 0, abs(value) if math.isfinite(value) else 0.0)
    return Tensor(name, "float64", (), tally=tally)


@dataclass(frozen=True)
class Contents:
    """Of one file."""

    tensors: Sequence[Tensor] = ()
    numbers: Sequence[Tensor] = ()
    unread: str = ""
    """Why it may hold more than `tensors`."""
    has_scaler: bool = False
    """It shows that the trainer uses a gradient scaler."""
    item_names: Mapping[tuple[str, int], str] = field(default_factory=dict)
    """DCP's `.metadata`: by the shard and the offset in it."""
    elsewhere: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)
    """torchsnapshot's metadata: the tensors of the files that are bare values."""
