"""Composer: `ep<E>-ba<B>-rank<R>.pt` for each rank that saves, then a `latest-rank<R>.pt` link to each."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from ckptsync.detect.claim import Claim, always, pointer_link
from ckptsync.detect.layouts import dcp
from ckptsync.detect.layouts.tracker import tracked
from ckptsync.detect.names import base, join, parent
from ckptsync.detect.tree import Disk

_FILE: Final = re.compile(r"ep[0-9]+-ba[0-9]+-(rank[0-9]+\.pt(?:\.tar)?)")
_DIRECTORY: Final = re.compile(r"ep[0-9]+-ba[0-9]+")


def claim(disk: Disk, files: Sequence[str]) -> Claim | None:
    directory = parent(files[0])
    matches = [match for path in files if (match := _FILE.fullmatch(base(path)))]
    if not matches:
        return None
    links = tuple(pointer_link(join(directory, f"latest-{match[1]}"), match[0]) for match in matches)
    found = Claim("composer", listed=files, pointers=links)
    link = disk.nodes.get(links[0].path)
    named = base(link.target or "") if link else None
    return tracked(disk, found, files[0], tracker=links[0].path, named=named, covers=always, conclusive=False)


def claim_sharded(disk: Disk, directory: str) -> Claim | None:
    found = dcp.claim(disk, directory) if _DIRECTORY.fullmatch(base(directory)) else None
    link = pointer_link(join(parent(directory), "latest-rank0.pt"), base(directory))
    return found and replace(found, layout="composer", pointers=(link,))
