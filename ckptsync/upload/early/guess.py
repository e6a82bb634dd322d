"""Which files on disk are on their way to being part of a checkpoint, and under what names. No I/O.

A wrong guess costs only bytes on a link that was idle.
"""

import posixpath
from collections.abc import Collection, Iterator, Mapping
from typing import Final, NamedTuple

from ckptsync.base import paths
from ckptsync.detect.model import Known, Save
from ckptsync.detect.names import is_payload
from ckptsync.detect.numbers import pattern, series_of
from ckptsync.disk.excludes import final_name
from ckptsync.disk.scan import Node, Scan
from ckptsync.format.blocks import block_size_for
from ckptsync.stores.base import MIN_PART_SIZE

_MOST_WATCHED: Final = 32


class Growing(NamedTuple):
    path: str
    """Where it is now."""
    final: str
    save: str
    """The path that its checkpoint will have."""
    series: str
    block_size: int = 0
    """For the size that it will probably have. The parts of one upload are of one size, and there is a most."""


def growing(scan: Scan, unfinished: Mapping[str, Save], newest: Collection[Known], patience: float) -> list[Growing]:
    """Of the saves that have changed in the last `patience` seconds. The most lately changed first."""
    since = scan.at - patience
    found: dict[str, tuple[Node, Growing]] = {}
    for save in unfinished.values():
        files = [path for path in save.files if scan.nodes[path].kind == "file"]
        if any(scan.nodes[path].changed_at > since for path in files):
            found |= {path: (scan.nodes[path], Growing(path, path, save.path, save.series)) for path in files}
    for path, node in scan.excluded.items():
        if node.kind == "file" and node.changed_at > since and (name := final_name(paths.name(path))) is not None:
            save_path = next((above for above in paths.parents(path) if above in unfinished), None)
            beside = posixpath.join(posixpath.dirname(path), name)
            final = beside if name else next(_names_by_size(scan, path, save_path, newest), None)
            if final and is_payload(paths.name(final)):
                series = unfinished[save_path].series if save_path else series_of(_save_of(final))
                found[final] = (node, Growing(path, final, save_path or _save_of(final), series))
    ranked = sorted(found.values(), key=lambda pair: (pair[0].changed_at, pair[0].size), reverse=True)
    sizes = ((path, stamp.size) for known in (newest if ranked else ()) for path, stamp in known.files.items())
    huge = {_shape(path): size for path, size in sizes if block_size_for(size) > MIN_PART_SIZE}
    return [
        file._replace(block_size=block_size_for(max(node.size, _last_size(file, newest, huge))))
        for node, file in ranked[:_MOST_WATCHED]
    ]


def _last_size(file: Growing, newest: Collection[Known], huge: Mapping[str, int]) -> int:
    """That of its like in the last save: by its name in there, or else by its path whatever the numbers."""
    for known in (known for known in newest if known.series == file.series):
        if stamp := known.files.get(known.path + file.final.removeprefix(file.save)):
            return stamp.size
    return huge.get(_shape(file.final), 0)


def _shape(path: str) -> str:
    return "/".join(map(pattern, path.split("/")))


def _names_by_size(scan: Scan, path: str, save: str | None, newest: Collection[Known]) -> Iterator[str]:
    """safetensors gives its temporary file a random name, but at once the size that the file had in the last save."""
    directory, size = posixpath.dirname(path), scan.excluded[path].size
    for known in newest:
        for before in sorted(before for before, stamp in known.files.items() if stamp.size == size):
            name = posixpath.join(directory, paths.name(before))
            is_numbered_file = before == known.path and any(map(str.isdigit, paths.name(before)))
            if not is_numbered_file and (name == before or name not in scan.nodes):
                yield name
    if save or _save_of(path) != path:
        yield posixpath.join(directory, "model.safetensors")


def _save_of(path: str) -> str:
    directory = posixpath.dirname(path)
    return directory if any(map(str.isdigit, paths.name(directory))) else path
