"""Ray Train: workers copy files into `checkpoint_<time>`, then a JSON file beside it lists that directory."""

import json
import re
from typing import BinaryIO, Final, NamedTuple

from ckptsync.detect.claim import Claim, Signal, pointer_file
from ckptsync.detect.formats import Malformed, json_marker
from ckptsync.detect.names import base, join, parent
from ckptsync.detect.numbers import as_step, finite_metrics
from ckptsync.detect.shape import is_by_product
from ckptsync.detect.tree import Disk

TRACKER: Final = "checkpoint_manager_snapshot.json"
_NAME: Final = re.compile(r"checkpoint_[0-9]{4}(?:[-_][0-9]{2}){5}\.[0-9]{6}")
_RESULTS: Final = "checkpoint_results"
_DIRECTORY: Final = "checkpoint_dir_name"
_INDICES: Final = "checkpoint_report_indices"
_LATEST: Final = "latest_checkpoint_result"


class Snapshot(NamedTuple):
    names: tuple[str, ...]
    """The newest first."""
    positions: dict[str, int]
    document: dict[str, object]


def claim(disk: Disk, directory: str) -> Claim | None:
    name, tracker = base(directory), join(parent(directory), TRACKER)
    listing = disk.read(tracker, snapshot)
    if listing is None or name not in listing.positions:
        return Claim("ray", f"{TRACKER} does not list it") if _NAME.fullmatch(name) else None
    position = listing.positions[name]
    result = _nth(listing.document, _RESULTS, position)
    reported = result[0].get("metrics") if result and isinstance(result[0], dict) else None
    steps = [reported.get(key) for key in ("step", "global_step", "epoch")] if isinstance(reported, dict) else []
    # Ray refuses a list that names an absent directory, so the one for a rollback names nothing else.
    alone = {key: [] if isinstance(value, list) else value for key, value in listing.document.items()}
    alone |= {_RESULTS: result, _LATEST: result[0] if result else None}
    if _INDICES in alone:
        alone[_INDICES] = _nth(listing.document, _INDICES, position)
    return Claim(
        "ray",
        signal=Signal(TRACKER, disk.nodes[tracker].mtime_ns, lambda path: not is_by_product(base(path))),
        step=next((step for value in steps if (step := as_step(value)) is not None), None),
        metrics=finite_metrics(reported),
        pointers=(pointer_file(tracker, json.dumps(alone)),) if result else (),
    )


def snapshot(file: BinaryIO, size: int) -> Snapshot:
    document = json_marker.load(file, size)
    if isinstance(document, json_marker.Abridged):
        names = json_marker.texts_under(_DIRECTORY, file, size)
        return Snapshot(tuple(sorted(names, reverse=True)), {name: n for n, name in enumerate(names)}, document)
    if not isinstance(results := document.get(_RESULTS), list):
        raise Malformed("no list of checkpoints")
    positions = {name: position for position, result in enumerate(results) if (name := _directory(result))}
    latest = _directory(document.get(_LATEST))
    return Snapshot(tuple(dict.fromkeys([latest, *positions])) if latest else (), positions, document)


def _directory(result: object) -> str | None:
    name = result.get(_DIRECTORY) if isinstance(result, dict) else None
    return name if isinstance(name, str) else None


def _nth(document: dict[str, object], key: str, position: int) -> list[object]:
    values = document.get(key)
    return values[position : position + 1] if isinstance(values, list) else []
