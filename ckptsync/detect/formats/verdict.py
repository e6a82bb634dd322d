"""The outcome of a structure check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Verdict:
    state: Literal["whole", "torn", "opaque"]
    """`whole`: the file's own structure shows that it was written to its end. `opaque`: it cannot show either."""
    detail: str = ""
    """For people: the format, and for a torn file what is missing."""
    step: int | None = None
    """The training step, where the file states it plainly."""


def by_length(kind: str, size: int, stated: int, step: int | None = None) -> Verdict:
    """The verdict on a file whose header states how long it is."""
    if size < stated:
        return Verdict("torn", f"{kind}: {size} bytes of {stated}")
    if size > stated:
        return Verdict("opaque", f"{kind}: other data follows it")
    return Verdict("whole", kind, step)
