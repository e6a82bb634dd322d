"""A name that is saved to again: are its files from one save, or from two?"""

from collections.abc import Mapping
from typing import Final, Literal

from ckptsync.detect.claim import some
from ckptsync.detect.draft import Draft
from ckptsync.detect.model import Known
from ckptsync.detect.names import base, is_essential, is_helper, kind_of
from ckptsync.detect.numbers import numbers_in
from ckptsync.detect.shape import is_by_product
from ckptsync.detect.tree import Disk
from ckptsync.disk.scan import Stamp

Stamps = Mapping[str, Stamp]

_SLOWEST_WRITE_NS_PER_BYTE: Final = 200
_LEAST_GAP_NS: Final = 2 * 10**9


def compare(disk: Disk, save: Known) -> Literal["intact", "reduced", "changed"]:
    """`reduced`: some or all of its files are gone, and none has changed."""
    is_reduced = False
    for path, stamp in save.files.items():
        node = disk.nodes.get(path)
        if node is None:
            is_reduced = is_reduced or not disk.is_present(path)
        elif node.kind != "symlink" and (node.size, node.mtime_ns) != stamp:
            return "changed"
    return "reduced" if is_reduced else "intact"


def left_over(draft: Draft, before: Stamps) -> list[str]:
    """The files that are still an earlier save's, where the trainer is expected to write them again."""
    shared = [path for path in draft.files if path in before and draft.disk.is_file(path)]
    changed = [path for path in shared if draft.stamps[path] != before[path]]
    if not changed:
        return []
    kept = [path for path in shared if draft.stamps[path] == before[path] and not is_by_product(draft.name(path))]
    if signal := draft.claim.signal:
        if markers := [path for path in kept if path in draft.claim.markers[-1:]]:
            return markers
        # A new signal speaks for the files before it, but not for those of ranks that it does not wait for.
        return [path for path in kept if is_essential(base(path)) and not signal.covers(path)]
    reached_ns = max(before[path].mtime_ns for path in changed)
    return [
        path
        for path in kept
        # A trainer keeps its order, so a file that it has gone past is one that it writes only once.
        if is_essential(base(path)) or (kind_of(base(path)) != "config" and before[path].mtime_ns >= reached_ns)
    ]


def without_the_half_written(draft: Draft, seen: Stamps) -> Stamps:
    """A file with no structure passes its check while it is written, so that it has gone on shows no second save."""
    newest_ns = max(stamp.mtime_ns for stamp in seen.values())

    def was_under_way(path: str) -> bool:
        is_opaque = path in draft.verdicts and draft.verdicts[path].state == "opaque"
        return is_opaque and (draft.stamps[path].size > seen[path].size or seen[path].mtime_ns == newest_ns)

    return {path: stamp for path, stamp in seen.items() if not was_under_way(path) or draft.stamps[path] == stamp}


def out_of_turn(draft: Draft, before: Stamps) -> list[str]:
    """The file that ended the earlier save, if the others have since overtaken it: a later save has begun."""
    paths = [path for path in _in_turn(draft) if path in before]
    if len(paths) < 2:
        return []
    last = max(paths, key=lambda path: before[path].mtime_ns)
    lead_ns = draft.disk.newest(paths) - draft.stamps[last].mtime_ns
    return [last] if lead_ns > span_ns({path: before[path] for path in paths}) > 0 else []


def far_behind(draft: Draft, settle_ns: int) -> list[str]:
    """With no earlier save to compare: optimizer state that is older than the weights by more than writing takes."""
    paths = _in_turn(draft)
    if len(paths) < 2 or numbers_in(base(draft.candidate.path)).counters:
        return []
    writing_ns = sum(stamp.size for stamp in draft.stamps.values()) * _SLOWEST_WRITE_NS_PER_BYTE
    limit_ns = draft.disk.newest(path for path in paths if not is_helper(path)) - writing_ns
    limit_ns -= max(settle_ns, _LEAST_GAP_NS)
    return [path for path in paths if is_helper(path) and draft.stamps[path].mtime_ns < limit_ns]


def span_ns(stamps: Stamps) -> int:
    times = [stamp.mtime_ns for path, stamp in stamps.items() if is_essential(base(path))]
    return max(times) - min(times) if times else 0


def describe(draft: Draft, paths: list[str]) -> str:
    return f"{some([draft.name(path) for path in paths])} is still an earlier save's" if paths else ""


def _in_turn(draft: Draft) -> list[str]:
    """The state files that one process writes one after another. Ranks write in any order."""
    names = ((path, base(path)) for path in draft.files if draft.disk.is_file(path))
    return [p for p, name in names if is_essential(name) and not any(c.isdigit() for c in draft.name(p).split(".")[0])]
