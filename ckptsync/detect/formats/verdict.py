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
