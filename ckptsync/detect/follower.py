"""A node other than 0, with a disk of its own: it has its ranks' files, and usually no marker."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from ckptsync.detect import side_by_side
from ckptsync.detect.claim import Claim, never
from ckptsync.detect.layouts import dcp, torchsnapshot
from ckptsync.detect.model import Save
from ckptsync.detect.names import base, parent
from ckptsync.detect.numbers import numbers_in, pattern


def own_part(claim: Claim, *, is_vouched: bool = False) -> Claim:
    """What still holds of a layout's claim on a disk that lacks the rest of the save."""
    claim = replace(claim, lacks="", unproven="", signal=None, pointers=(), expects=None, vouches=is_vouched)
    return replace(claim, accounts_for=_is_listed_on_node_0 if is_vouched else never)


def _is_listed_on_node_0(name: str) -> bool:
    return dcp.is_shard(name) or torchsnapshot.is_data(name)


def counterpart(offered: str, saves: Iterable[Save]) -> Save | None:
    """This node's part of the save that node 0 calls `offered`. Of files side by side, the main one differs by rank."""
    near = [save for save in saves if parent(save.path) == parent(offered)]
    exact = [save for save in near if save.path == offered]
    if exact:
        return exact[0]
    key = side_by_side.key_of(base(offered))
    alike = [save for save in near if side_by_side.key_of(name := base(save.path)) == key and numbers_in(name).ranked]
    return max(alike, key=lambda save: pattern(base(save.path)) == pattern(base(offered)), default=None)


def has_counterpart_among(files: Iterable[str]) -> Callable[[str], bool]:
    """Tells whether one of `files` may be this node's part of the save that node 0 calls by a given path."""
    keys: dict[str, set[side_by_side.Key]] = defaultdict(set)
    for path in files:
        if numbers_in(base(path)).ranked:
            keys[parent(path)].add(side_by_side.key_of(base(path)))
    return lambda named: parent(named) in keys and side_by_side.key_of(base(named)) in keys[parent(named)]
