"""`--marker NAME`: a directory is finished once it holds a file of that name."""

from collections.abc import Sequence

from ckptsync.detect.claim import Claim, Signal
from ckptsync.detect.names import base, is_essential, join, kind_of
from ckptsync.detect.shape import is_by_product
from ckptsync.detect.tree import Disk


def claim(disk: Disk, directory: str, names: Sequence[str]) -> Claim | None:
    markers = [path for name in names if (path := join(directory, name)) in disk.nodes]
    markers = sorted((path for path in markers if disk.nodes[path].kind != "dir"), key=lambda p: disk.nodes[p].mtime_ns)
    if not markers:
        return None
    skip = len(join(directory, ""))

    def covers(path: str) -> bool:
        is_note = kind_of(base(path)) == "text" and not is_essential(base(path))
        return not is_note and not is_by_product(path[skip:])

    return Claim("marker", signal=Signal(base(markers[-1]), disk.newest(markers), covers), markers=tuple(markers))
