"""A checkpoint as the commands print it."""

from datetime import UTC, datetime

from ckptsync.protocol import keys
from ckptsync.protocol.pointer import Entry
from ckptsync.stores.spec import Location


def iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def as_json(entry: Entry, location: Location) -> dict[str, object]:
    return {
        "id": entry.id,
        "path": entry.path,
        "step": entry.step,
        "url": location.url("" if entry.path == "." else keys.plain(entry.path)),
        "size": entry.size,
        "committed_at": iso(entry.committed_at),
        "series": entry.series,
        "role": entry.role,
        "abandoned": entry.abandoned,
        "metrics": entry.metrics,
    }
