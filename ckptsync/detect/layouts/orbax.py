"""Orbax: a directory that gets its name, by a rename, only once it is whole."""

from typing import Final

from ckptsync.detect.claim import Claim, Signal, always
from ckptsync.detect.formats import json_marker
from ckptsync.detect.names import join
from ckptsync.detect.numbers import finite_metrics
from ckptsync.detect.tree import Disk

_METADATA: Final = "_CHECKPOINT_METADATA"
_COMMITTED: Final = "commit_success.txt"


def claim(disk: Disk, directory: str) -> Claim | None:
    metadata = join(directory, _METADATA)
    if metadata not in disk.nodes:
        return None
    state = disk.read(metadata, json_marker.load)
    if state is None:
        return Claim("orbax", f"{_METADATA} is not whole")
    markers = tuple(path for path in (metadata, join(directory, _COMMITTED)) if path in disk.nodes)
    # Where it cannot rename, Orbax writes under the final name, and this file first.
    if len(markers) == 1 and not state.get("commit_timestamp_nsecs"):
        return Claim("orbax", f"{_METADATA} has no commit time")
    handlers = state.get("item_handlers")
    items = [join(directory, name) for name in handlers] if isinstance(handlers, dict) else []
    inner = [join(directory, name) for name in disk.directories(directory)]
    data = {path for item in items or inner for path in disk.below(item)}
    return Claim(
        "orbax",
        lacks=next((f"lacks {item}" for item in items if not disk.is_present(item)), ""),
        signal=Signal("Orbax's commit", disk.newest(markers), data.__contains__),
        markers=markers,
        listed=data,
        sized={path for path in data if "/d/" in path},
        accounts_for=always,  # The number of data files differs from save to save.
        metrics=finite_metrics(disk.read(join(directory, "metrics/metrics"), json_marker.load)),
    )
