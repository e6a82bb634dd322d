"""AWS credentials as plain values. One process finds them and lends them to its workers.

So a role is assumed once, a `credential_process` runs once, and an MFA code is asked for where there is a terminal.
"""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Keys:
    key_id: str
    secret: str = field(repr=False)
    token: str | None = field(repr=False)
    good_for: float = field(compare=False)
    """Seconds until they are to be asked for again."""


FindKeys = Callable[[Keys | None], Keys]
"""Is given the keys that the store has just refused, if any."""
