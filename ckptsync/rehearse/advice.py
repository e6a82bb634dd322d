"""The settings that would take the guess out of what the first start showed. No I/O."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Final

from ckptsync.base import paths
from ckptsync.base.paths import shown
from ckptsync.format.manifest import Manifest, Member
from ckptsync.rehearse.counters import kind_of

_SUREST: Final = ("vouches for it", "whole by its own structure")
# A larger file takes time to write, and its being there does not show that it is whole.
_LARGEST_MARKER: Final = 1 << 20
_MARGIN: Final = 3


def for_saves(saves: Sequence[Manifest], written: Mapping[str, int], settle: float) -> Iterator[str]:
    """`saves` are of one series, oldest first. `written` gives each file's turn, for files that share an mtime."""
    last = saves[-1]
    if any(words in last.evidence for words in _SUREST):
        return
    yield f"ckptsync had to guess that {shown(last.path)} was finished ({shown(last.evidence)})."
    in_order = [sorted(_files(save), key=lambda file: (file.mtime_ns, written.get(file.path, 0))) for save in saves]
    if len(in_order[-1]) == 1 and in_order[-1][0].path == last.path:
        yield "To make the guess safe, save it under a name that ends in .tmp, and then rename it."
    elif marker := _marker(saves, in_order):
        yield f"To remove the guess, give --marker {_quoted(marker)}: that file came last in each save."
    else:
        yield "To remove the guess, give each save a directory, end it with an empty file DONE, and give --marker DONE."
    gaps = (after.mtime_ns - before.mtime_ns for files in in_order for before, after in pairwise(files))
    if (pause := max(gaps, default=0) / 1e9) * _MARGIN > settle:
        yield f"Until then, give --settle {math.ceil(pause * _MARGIN)}s: one save paused for {pause:.1f} s."


def _files(save: Manifest) -> list[Member]:
    return [member for member in save.files if member.kind != "dir"]


def _marker(saves: Sequence[Manifest], in_order: Sequence[Sequence[Member]]) -> str | None:
    lasts = [files[-1] for files in in_order if files]
    names = {file.path.removeprefix(f"{save.path}/") for save, file in zip(saves, lasts, strict=False)}
    is_inside = all(file.path.startswith(f"{save.path}/") for save, file in zip(saves, lasts, strict=False))
    if is_inside and len(names) == 1 and "/" not in (name := names.pop()) and lasts[-1].size <= _LARGEST_MARKER:
        return name
    return None


def for_no_saves(sizes: Mapping[str, int]) -> str:
    """`sizes` has each file in the run directory."""
    if not sizes:
        return "The command wrote nothing into RUN_DIR. Have it save there, every few steps."
    largest = max(sizes, key=sizes.__getitem__)
    numbered = (path for path in (*sorted(paths.parents(largest), key=len), largest) if kind_of(path) != path)
    glob = kind_of(next(numbered, largest))
    return (
        f"Have it save every few steps. If {shown(largest)} is of a checkpoint, give --checkpoint-glob {_quoted(glob)}."
    )


def _quoted(word: str) -> str:
    return shown(shlex.quote(word))
