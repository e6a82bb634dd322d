"""Which files on disk are on their way to being part of a checkpoint, and under what names. No I/O.

A wrong guess costs only bytes on a link that was idle.
"""

import posixpath
from collections.abc import Collection, Iterator, Mapping
from typing import Final, NamedTuple

from ckptsync.base import paths
from ckptsync.detect.model import Known, Save
from ckptsync.detect.names import is_payload
from ckptsync.detect.numbers import series_of
from ckptsync.disk.excludes import final_name
from ckptsync.disk.scan import Node, Scan

_MOST_WATCHED: Final = 32
_PATIENCE: Final = 60.0


class Growing(NamedTuple):
    path: str
    """Where it is now."""
    final: str
    save: str
    """The path that its checkpoint will have."""
    series: str


def growing(scan: Scan, unfinished: Mapping[str, Save], newest: Collection[Known], settle: float) -> list[Growing]:
    """The most lately changed first."""
    since = scan.at - max(_PATIENCE, 2 * settle)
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
    return [file for _, file in ranked[:_MOST_WATCHED]]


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
