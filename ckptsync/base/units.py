"""Durations and sizes, as people type and read them."""

import re
from typing import Annotated, Final

import durationpy
import humanize
from pydantic import BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError

_YEAR: Final = 365 * 24 * 3600
_BYTES: Final = TypeAdapter(ByteSize)


def seconds(value: object) -> float:
    text = "".join(str(value).lower().split())
    try:
        return float(text) if re.fullmatch(r"[-+.0-9e]+", text) else float(durationpy.from_str(text).total_seconds())
    except (ValueError, OverflowError):
        raise ValueError("it takes a duration such as 30, 30s or 5m") from None


def size(value: object) -> int:
    """`500M` is binary, as it is to rsync and Docker. Only `500MB` is decimal."""
    text = re.sub(r"(?i)([kmgt])i?$", r"\1iB", str(value).strip().removesuffix("/s"))
    if re.search(r"[KMGT]b$", text):
        raise ValueError("a small b may mean bits; give it in bytes, such as 500M or 500MB")
    try:
        if not re.fullmatch(r"(?i)[0-9]*\.?[0-9]+\s*([kmgt]i?)?b?", text):
            raise ValueError
        return int(_BYTES.validate_python(text))
    except (ValueError, OverflowError, ValidationError):
        raise ValueError("it takes a size such as 500M, 2GiB or 500MB") from None


def shown_size(amount: float) -> str:
    return humanize.naturalsize(amount, binary=True)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


Duration = Annotated[float, BeforeValidator(seconds), Field(ge=0, le=_YEAR)]
Interval = Annotated[Duration, Field(ge=0.01)]
Size = Annotated[int, BeforeValidator(size)]
