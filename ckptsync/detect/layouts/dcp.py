"""torch.distributed.checkpoint: `__<rank>_<n>.distcp` shards, then a `.metadata` that gives their sizes."""

import re
from collections.abc import Mapping
from typing import Final

from ckptsync.detect.claim import Claim, Signal, some
from ckptsync.detect.disk import Disk
from ckptsync.detect.formats.dcp import shard_sizes
from ckptsync.detect.names import base, join

_RANK_MARKER: Final = re.compile(r"__[0-9]+\.metadata")
_SHARD: Final = re.compile(r"__([0-9]+)_[0-9]+\.distcp")


def claim(disk: Disk, directory: str) -> Claim | None:
    names = disk.files(directory)
    shards = list(filter(is_shard, names))
    shared = join(directory, ".metadata")
    # Other tools have a `.metadata` too.
    if not shards and not disk.read(shared, shard_sizes):
        return None
    # Without collectives each rank writes a marker of its own, and nothing says how many ranks there are.
    markers = [join(directory, name) for name in sorted(names) if _RANK_MARKER.fullmatch(name)]
    if shared in disk.nodes or not markers:
        markers = [shared]
    else:
        ranks = {match[1] for name in shards if (match := _SHARD.fullmatch(name))}
        markers = sorted({*markers, *(join(directory, f"__{rank}.metadata") for rank in ranks)})
    sizes: dict[str, int] = {}
    for marker in markers:
        listing = disk.read(marker, shard_sizes)
        if listing is None:
            return Claim("dcp", f"{base(marker)} is {'not whole' if marker in disk.nodes else 'missing'}")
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
        expects=sizes if markers == [shared] else None,
        vouches=markers == [shared],
        accounts_for=lambda name: markers == [shared] and is_shard(name),
    )


def is_shard(name: str) -> bool:
    return name.endswith(".distcp")


def _lacks(disk: Disk, sizes: Mapping[str, int]) -> str:
    if missing := [base(path) for path in sizes if disk.lacks(path)]:
        return f"lacks {some(missing)}"
    for path, size in sizes.items():
        if disk.is_file(path) and disk.nodes[path].size != size:
            return f"{base(path)} has {disk.nodes[path].size} of {size} bytes"
    return ""
