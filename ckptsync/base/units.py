"""Durations and sizes, as people type and read them. Each library is loaded when first used, to keep `--help` quick."""

import re

_UNITS = {
    spelling: unit
    for unit, spellings in {
        "ms": "msec millisecond",
        "s": "sec second",
        "m": "min minute",
        "h": "hr hour",
        "d": "day",
        "w": "wk week",
    }.items()
    for singular in spellings.split()
    for spelling in (singular, f"{singular}s")
}


def seconds(value: object) -> float:
    import durationpy

    words = re.sub(r"(?<=[a-z]),|\band\b", " ", str(value).lower())
    text = "".join(re.sub(r"[a-z]+", lambda word: _UNITS.get(word[0], word[0]), words).split())
    try:
        if re.search(r"[0-9]\s+[0-9]|[a-z]\s+[a-z]", words):  # `1 30s` is not 130 s, nor `5m s` 5 ms.
            raise ValueError
        return float(text) if re.fullmatch(r"[-+.0-9e]+", text) else float(durationpy.from_str(text).total_seconds())
    except (ValueError, OverflowError):
        raise ValueError("it takes a duration such as 30, 30s or 5m") from None


def size(value: object) -> int:
    """`500M` is binary, as it is to rsync and Docker. Only `500MB` is decimal."""
    from pydantic import ByteSize, TypeAdapter

    text = re.sub(r"(?i)([kmgt])i?$", r"\1iB", str(value).strip().removesuffix("/s"))
    if re.search(r"[KMGT]b$", text):
        raise ValueError("a small b may mean bits; give it in bytes, such as 500M or 500MB")
    try:
        if not re.fullmatch(r"(?i)[0-9]*\.?[0-9]+\s*([kmgt]i?)?b?", text):
            raise ValueError
        return int(TypeAdapter(ByteSize).validate_python(text))
    except (ValueError, OverflowError):
        raise ValueError("it takes a size such as 500M, 2GiB or 500MB") from None


def shown_size(amount: float) -> str:
    import humanize

    return humanize.naturalsize(amount, binary=True)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
