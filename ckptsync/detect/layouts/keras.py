"""Keras: a `.keras` zip stands alone. `BackupAndRestore` overwrites its weights, then the epoch they belong to."""

from collections.abc import Sequence
from typing import Final

from ckptsync.detect.claim import Claim, Signal
from ckptsync.detect.formats import json_marker
from ckptsync.detect.names import base, join, parent
from ckptsync.detect.numbers import as_step
from ckptsync.detect.tree import Disk

_WEIGHTS: Final = "latest.weights.h5"
_MARKER: Final = "training_metadata.json"


def backup_files(disk: Disk, directory: str) -> list[str]:
    if not disk.is_file(join(directory, _WEIGHTS)):
        return []
    return [name for name in (_WEIGHTS, _MARKER) if join(directory, name) in disk.nodes]


def claim(disk: Disk, files: Sequence[str]) -> Claim | None:
    if len(files) == 1 and files[0].endswith(".keras"):
        return Claim("keras", alone=True)
    if base(files[0]) != _WEIGHTS:
        return None
    marker = join(parent(files[0]), _MARKER)
    # `ModelCheckpoint` may be given the same name, and writes no marker.
    if marker not in disk.nodes and "backup" not in parent(marker).lower():
        return None
    state = disk.read(marker, json_marker.load)
    if state is None:
        return Claim("keras", f"{_MARKER} is {'not whole' if marker in disk.nodes else 'missing'}")
    signal = Signal(_MARKER, disk.nodes[marker].mtime_ns)
    return Claim("keras", signal=signal, markers=(marker,), step=as_step(state.get("epoch")))
