"""Puts bytes to the structure checks."""

import io

from ckptsync.detect import formats


def verdict(name: str, data: bytes) -> formats.Verdict:
    return formats.check(name, io.BytesIO(data), len(data))


def state(name: str, data: bytes) -> str:
    return verdict(name, data).state


def states_of_cuts(name: str, data: bytes, start: int = 0) -> set[str]:
    """The states of all proper prefixes; of a long file, those near its ends and a few hundred between."""
    size = len(data)
    cuts = {*range(start, min(size, 700)), *range(max(start, size - 300), size), *range(start, size, size // 300 + 1)}
    return {state(name, data[:cut]) for cut in cuts}
