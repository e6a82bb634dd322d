"""The Python API's own saves: the directory appears whole, with a marker that lists its files."""

from typing import BinaryIO, Final, NamedTuple

from ckptsync.detect.claim import Claim, Signal, always, some
from ckptsync.detect.formats import Malformed, json_marker
from ckptsync.detect.names import join
from ckptsync.detect.numbers import as_step, finite_metrics
from ckptsync.detect.tree import Disk

MARKER: Final = ".ckptsync-save.json"


class _Marker(NamedTuple):
    step: int | None
    metrics: dict[str, float]
    sizes: dict[str, object]
    """By path within the directory. A link has None."""


def claim(disk: Disk, directory: str) -> Claim | None:
    path = join(directory, MARKER)
    if path not in disk.nodes:
        return None
    marker = disk.read(path, _parse)
    if marker is None:
        return Claim("explicit", f"{MARKER} is not valid")
    listed = {join(directory, name): size for name, size in marker.sizes.items()}
    wrong = [name for name, size in marker.sizes.items() if not _is_as_listed(disk, join(directory, name), size)]
    return Claim(
        "explicit",
        f"{some(wrong)} is missing or has another size than {MARKER} gives" if wrong else "",
        Signal(MARKER, disk.nodes[path].mtime_ns, listed.__contains__),
        markers=(path,),
        listed=listed or set(disk.below(directory)),  # Its list may be too large to read.
        accounts_for=always,
        step=marker.step,
        metrics=marker.metrics,
    )


def _is_as_listed(disk: Disk, path: str, size: object) -> bool:
    return disk.nodes[path].size == size if disk.is_file(path) else disk.is_present(path)


def _parse(file: BinaryIO, size: int) -> _Marker:
    document = json_marker.load(file, size)
    sizes = document.get("files", {} if isinstance(document, json_marker.Abridged) else None)
    if not isinstance(sizes, dict):
        raise Malformed("no list of files")
    return _Marker(as_step(document.get("step")), finite_metrics(document.get("metrics")), sizes)
