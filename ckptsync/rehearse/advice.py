"""The settings that would take the guess out of what the first start showed. No I/O."""

import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Final

from ckptsync.base import paths
from ckptsync.base.paths import shown
from ckptsync.format.manifest import Manifest, Member
from ckptsync.rehearse.counters import kind_of
from ckptsync.rehearse.outcome import listed

_SUREST: Final = ("vouches for it", "whole by its own structure")
# A larger file takes time to write, and its being there does not show that it is whole.
_LARGEST_MARKER: Final = 1 << 20
_MARGIN: Final = 3


def for_saves(
    saves: Sequence[Manifest], beside: Sequence[str], written: Mapping[str, int], settle: float
) -> Iterator[str]:
    """`saves` are of one series, oldest first, and `beside` the other checkpoints that came with each.

    `written` gives each file's turn, for files that share an mtime.
    """
    last = saves[-1]
    own = [file.path for file in _files(last)]
    if companions := [*beside, *(path for path in own if last.path in own and path != last.path)]:
        yield f"ckptsync had to guess that {listed(companions)} and {shown(last.path)} are one save."
        yield "To remove the guess, put this at the end of your --config file:"
        yield "[[layout]]"
        yield f"checkpoints = {json.dumps(_declared(last.path, last.step))}"
        yield f"companions = {json.dumps(sorted({_declared(path, last.step) for path in companions}))}"
        return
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


def _declared(path: str, step: int | None) -> str:
    """As a layout names the same file of any save."""
    found = [number for number in re.finditer(r"[0-9]+", path) if int(number[0]) == step]
    if not found:
        return kind_of(path)
    before, after = path[: found[-1].start()], path[found[-1].end() :]
    return f"{kind_of(before)}{{step}}{kind_of(after)}"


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
