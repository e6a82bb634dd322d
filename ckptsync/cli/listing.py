"""A checkpoint as the commands print it, and the API's `Destination` as they use it."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Final

from ckptsync.api.checkpoint import Checkpoint
from ckptsync.api.destination import Destination
from ckptsync.api.engine import Engine
from ckptsync.base.paths import shown
from ckptsync.base.progress import Progress
from ckptsync.base.units import shown_size
from ckptsync.format import keys
from ckptsync.format.pointer import Entry
from ckptsync.restore.remote_read import mirrored_key
from ckptsync.settings import Settings
from ckptsync.stores.spec import Location

_METRICS_SHOWN: Final = 3
_NO_MEASURE: Final = ("epoch", "step", "runtime", "per_second", "learning_rate", "tokens", "flos")


def destination(settings: Settings, progress: Progress | None = None) -> Destination:
    """It logs as the command does."""
    return Destination._on(Engine(settings, progress, is_guest=False))


def iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def as_json(save: Entry | Checkpoint, location: Location) -> dict[str, object]:
    entry = save._entry if isinstance(save, Checkpoint) else save
    # The mirrored key would give a later save's bytes.
    is_replaced = isinstance(save, Checkpoint) and save._is_replaced
    return {
        "id": entry.id,
        "path": entry.path,
        "step": entry.step,
        "url": location.url(keys.versioned(entry.id, 0, mirrored_key(entry)) if is_replaced else mirrored_key(entry)),
        "size": entry.size,
        "committed_at": iso(entry.committed_at),
        "series": entry.series,
        "role": entry.role,
        "abandoned": entry.abandoned,
        "held": entry.held,
        "saved_with": entry.lead,
        "metrics": entry.metrics,
        "acks": entry.acks,
        "tags": list(entry.tags),
        "health": entry.health_state,
        "health_reason": entry.health_reason,
    }


def print_table(checkpoints: Sequence[Checkpoint], latest: Checkpoint | None = None) -> None:
    rows = [
        (
            shown(each.path),
            "-" if each.step is None else str(each.step),
            shown_size(each.size),
            f"{each.committed_at:%Y-%m-%dT%H:%M:%SZ}",
            each.id,
            ",".join(
                filter(None, ["latest" if each == latest else _state(each._entry), *(f"@{tag}" for tag in each.tags)])
            ),
            each.health,
            _main_metrics(each.metrics),
        )
        for each in checkpoints
    ]
    print_rows(("CHECKPOINT", "STEP", "SIZE", "COMMITTED", "ID", "STATE", "HEALTH", "METRICS"), rows)


def _main_metrics(metrics: Mapping[str, float]) -> str:
    """Losses first. `--json` has all."""
    names = [name for name in metrics if not any(word in name for word in _NO_MEASURE)]
    names.sort(key=lambda name: ("loss" not in name, "grad_norm" in name))
    return " ".join(f"{shown(name)}={metrics[name]:.4g}" for name in names[:_METRICS_SHOWN])


def print_rows(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = [headings, *rows] if rows else []
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _state(entry: Entry) -> str:
    return "held" if entry.held else "abandoned" if entry.abandoned else "companion" if entry.lead else ""
