"""The numbers that the metrics, the heartbeat and the live view all show."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

SkipReason = Literal["deleted", "overwritten", "pin_budget", "never_finished", "missing_node"]


def _unobserved(seconds: float) -> None:
    """Stands in for a histogram when nobody asked for metrics."""


@dataclass
class Transfer:
    """The checkpoint on its way up or down."""

    verb: str
    path: str
    size: int
    done: int = 0


@dataclass
class Progress:
    started_at: float = 0.0
    alive_at: float = 0.0
    """By the monotonic clock."""
    ready: bool = False
    unsafe_since: float | None = None
    """A time, not an age, so that the lag keeps rising even if whatever updates it is stuck."""
    lag_bytes: int = 0
    pending_files: int = 0
    waiting_checkpoints: int = 0
    settling_checkpoints: int = 0
    unfinished: dict[str, str] = field(default_factory=dict)
    """The reason for each checkpoint not counted as finished."""
    missing_nodes: tuple[int, ...] = ()
    local_step: int | None = None
    committed_step: int | None = None
    steps_behind: int = 0
    """How far the step has gone backwards, with no rollback."""
    latest: str | None = None
    health: str | None = None
    """Of the latest save."""
    last_commit_at: float | None = None
    commits: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    uploaded_bytes: int = 0
    reused_bytes: int = 0
    pinned_bytes: int = 0
    requests: Counter[tuple[str, str]] = field(default_factory=Counter)
    store_trouble: str | None = None
    """The last failure, until a request works again."""
    transfer: Transfer | None = None
    observe_commit: Callable[[float], None] = _unobserved
    observe_restore: Callable[[float], None] = _unobserved
    lag_by_choice: float = 0.0
    """How much of the lag is a loose file's pause between two uploads."""

    def lag(self, now: float) -> float:
        return 0.0 if self.unsafe_since is None else max(0.0, now - self.unsafe_since)
