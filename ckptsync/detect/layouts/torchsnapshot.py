"""torchsnapshot: data under `<rank>/` and `batched/`, then a `.snapshot_metadata` that lists it."""

import math
import re
from typing import BinaryIO, Final, NamedTuple

from ckptsync.detect.claim import Claim, Signal, some
from ckptsync.detect.formats import Malformed, json_marker
from ckptsync.detect.names import RUN_WORDS, base, is_container, is_counted, is_dump_directory, join, kind_of, words
from ckptsync.detect.numbers import as_step
from ckptsync.detect.tree import Disk

_MARKER: Final = ".snapshot_metadata"
_SHARED: Final = ("batched", "replicated", "sharded", "replicated_sharded")
_STEP_KEY: Final = re.compile(r"0/(?:.*/)?(?:global_|current_)?(?:step|iteration)")
_BITS: Final = re.compile(r"torch\.[a-z]+?([0-9]+)")


class _Listing(NamedTuple):
    sizes: dict[str, int]
    """The least size of each file; 0 for a pickled object, which states none."""
    step: int | None


def claim(disk: Disk, directory: str) -> Claim | None:
    if found := claim_marked(disk, directory):
        return found
    return Claim("torchsnapshot", f"{_MARKER} is missing") if _is_begun(disk, directory) else None


def claim_marked(disk: Disk, directory: str) -> Claim | None:
    marker = join(directory, _MARKER)
    if marker not in disk.nodes:
        batches = disk.files(join(directory, "batched"))
        is_begun = any(len(name) == 36 and name.count("-") == 4 for name in batches)
        return Claim("torchsnapshot", f"{_MARKER} is missing") if is_begun else None
    listing = disk.read(marker, _listing)
    if listing is None:
        return Claim("torchsnapshot", f"{_MARKER} is not whole")
    sizes = {join(directory, name): size for name, size in listing.sizes.items()}
    missing = [name for name in listing.sizes if disk.lacks(join(directory, name))]
    short = [base(path) for path, size in sizes.items() if disk.is_file(path) and disk.nodes[path].size < size]
    skip = len(join(directory, ""))
    return Claim(
        "torchsnapshot",
        lacks=f"lacks {some(missing)}" if missing else f"{some(short)} is cut short" if short else "",
        # A second save into the directory begins with new batches, which the old marker does not list.
        signal=Signal(_MARKER, disk.nodes[marker].mtime_ns, lambda path: is_data(path[skip:])),
        markers=(marker,),
        listed=sizes,
        sized={path for path in disk.below(directory) if sizes.get(path) or path.startswith("batched/", skip)},
        accounts_for=is_data,
        expects=dict.fromkeys(sizes),
        vouches=True,
        step=listing.step,
    )


def is_data(name: str) -> bool:
    top, slash, _ = name.partition("/")
    return bool(slash) and (top.isdigit() or top in _SHARED)


def _is_begun(disk: Disk, directory: str) -> bool:
    """Whether it holds nothing but `<rank>/<key>/...` with no file that another layout would write."""
    name, inner = base(directory), disk.directories(directory)
    if not directory or not inner or disk.files(directory) or is_dump_directory(name):
        return False
    if not all(child.isdigit() or child in _SHARED for child in inner):
        return False
    if not (is_counted(name) or name.isdigit()) and (is_container(name) or words(name) & RUN_WORDS):
        return False
    if any(disk.files(join(directory, child)) for child in inner if child.isdigit()):
        return False
    files = disk.below(directory)
    if not files:
        return is_counted(name) or name.isdigit()
    return all(kind_of(base(path)) == "binary" and base(path)[0] not in "._" for path in files)


def _listing(file: BinaryIO, size: int) -> _Listing:
    document = json_marker.load(file, size)
    if isinstance(document, json_marker.Abridged):
        return _Listing(dict.fromkeys(json_marker.texts_under("location", file, size), 0), None)
    manifest = document.get("manifest")
    if not isinstance(manifest, dict):
        raise Malformed("no manifest")
    sizes: dict[str, int] = {}
    entries: list[object] = list(manifest.values())
    for entry in entries:
        if not isinstance(entry, dict):
            continue
        if isinstance(location := entry.get("location"), str):
            sizes[location] = max(sizes.get(location, 0), _least_size(entry))
        for key in ("shards", "chunks"):
            if isinstance(pieces := entry.get(key), list):
                entries.extend(piece.get("tensor") for piece in pieces if isinstance(piece, dict))
    steps = (
        str(entry.get("serialized_value"))
        for key, entry in manifest.items()
        if isinstance(entry, dict) and entry.get("type") == "int" and _STEP_KEY.fullmatch(key)
    )
    return _Listing(sizes, next((as_step(int(text)) for text in steps if re.fullmatch("[0-9]{1,19}", text)), None))


def _least_size(entry: dict[str, object]) -> int:
    span, shape, dtype = entry.get("byte_range"), entry.get("shape"), str(entry.get("dtype"))
    if isinstance(span, list) and span:
        return as_step(span[-1]) or 0
    if entry.get("serializer") != "buffer_protocol" or not isinstance(shape, list) or len(shape) > 64:
        return 0
    width = int(bits[1][:3]) // 8 if (bits := _BITS.match(dtype)) else 1
    return width * math.prod(as_step(length) or 0 for length in shape)
