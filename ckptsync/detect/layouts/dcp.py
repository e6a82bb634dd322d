"""torch.distributed.checkpoint: `__<rank>_<n>.distcp` shards, then a `.metadata` that gives their sizes."""

import re
from collections.abc import Mapping
from typing import BinaryIO, Final

from ckptsync.detect.claim import Claim, Signal, some
from ckptsync.detect.formats import CutShort, PastLimit
from ckptsync.detect.formats.dcp import shard_sizes
from ckptsync.detect.formats.reading import read_at
from ckptsync.detect.names import base, join
from ckptsync.detect.tree import Disk

_RANK_MARKER: Final = re.compile(r"__[0-9]+\.metadata")
_SHARD: Final = re.compile(r"__([0-9]+)_[0-9]+\.distcp")


def claim(disk: Disk, directory: str) -> Claim | None:
    names = disk.files(directory)
    shards = list(filter(is_shard, names))
    shared = join(directory, ".metadata")
    # Other tools have a `.metadata` too.
    if not shards and not disk.read(shared, _listing):
        return None
    # Without collectives each rank writes a marker of its own, and nothing says how many ranks there are.
    markers = [join(directory, name) for name in sorted(names) if _RANK_MARKER.fullmatch(name)]
    if shared in disk.nodes or not markers:
        markers = [shared]
    else:
        ranks = {match[1] for name in shards if (match := _SHARD.fullmatch(name))}
        markers = sorted({*markers, *(join(directory, f"__{rank}.metadata") for rank in ranks)})
    sizes: dict[str, int] = {}
    is_listed = markers == [shared]
    for marker in markers:
        listing = disk.read(marker, _listing)
        if listing is None:
            return Claim("dcp", f"{base(marker)} is {'not whole' if marker in disk.nodes else 'missing'}")
        if not listing:
            # Too large to read, so the shards that are here must do, and be compared with the last save's.
            is_listed = False
            mine = (name for name in shards if marker == shared or name.startswith(f"{base(marker).split('.')[0]}_"))
            listing = {name: disk.nodes[join(directory, name)].size for name in mine}
        own = {join(directory, name): size for name, size in listing.items()}
        if marker != shared and disk.newest(own.keys() & disk.nodes.keys()) > disk.nodes[marker].mtime_ns:
            return Claim("dcp", f"{base(marker)} is older than its shards")
        sizes |= own
    unlisted = (path for name in shards if (path := join(directory, name)) not in sizes)
    return Claim(
        "dcp",
        lacks=_lacks(disk, sizes),
        signal=Signal(base(markers[-1]), disk.newest(markers), sizes.__contains__, conclusive=markers == [shared]),
        markers=tuple(markers),
        listed=sizes,
        sized=sizes,
        obsolete=[path for path in unlisted if disk.nodes[path].mtime_ns < disk.nodes[markers[0]].mtime_ns],
        expects=sizes if is_listed else None,
        vouches=markers == [shared],
        accounts_for=lambda name: is_listed and is_shard(name),
    )


def is_shard(name: str) -> bool:
    return name.endswith(".distcp")


def _listing(file: BinaryIO, size: int) -> dict[str, int]:
    """Empty if it is too large to read, and ends as a pickle does."""
    try:
        return shard_sizes(file, size)
    except PastLimit:
        if read_at(file, size, size - 1, 1) != b".":
            raise CutShort("the pickle has no end") from None
        return {}


def _lacks(disk: Disk, sizes: Mapping[str, int]) -> str:
    if missing := [base(path) for path in sizes if disk.lacks(path)]:
        return f"lacks {some(missing)}"
    for path, size in sizes.items():
        if disk.is_file(path) and disk.nodes[path].size != size:
            return f"{base(path)} has {disk.nodes[path].size} of {size} bytes"
    return ""
