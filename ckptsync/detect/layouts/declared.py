"""Layouts that the user has declared. What they say takes the place of every guess."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from ckptsync.base.layout import STEP, Layout
from ckptsync.detect.claim import Candidate, Claim, Signal
from ckptsync.detect.flags import Globs
from ckptsync.detect.follower import own_part
from ckptsync.detect.formats import json_marker
from ckptsync.detect.layouts.tracker import tracked
from ckptsync.detect.names import base, is_payload, join, parent
from ckptsync.detect.numbers import as_step, guessed_step, split_suffix
from ckptsync.detect.tree import Disk

_NUMBER: Final = re.compile("[0-9]{1,18}")


class Pattern:
    """A glob from the top of the run directory, in which `{step}` stands for a number."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._around = Globs([f"./{text.replace(STEP, '*')}"])

    def matches(self, path: str) -> bool:
        return self._around.match(path) and (STEP not in self.text or self.step_in(path) is not None)

    def step_in(self, path: str) -> int | None:
        numbers = reversed(_NUMBER.findall(path)) if STEP in self.text else ()
        return next((int(text) for text in numbers if Globs([f"./{self.text.replace(STEP, text)}"]).match(path)), None)


class Declared:
    def __init__(self, layouts: Sequence[Layout]) -> None:
        self._checkpoints = [(Pattern(layout.checkpoints), layout) for layout in layouts]
        self._companions = [Pattern(text) for layout in layouts for text in layout.companions]
        self.trackers = {layout.tracker for layout in layouts if layout.tracker}

    def __bool__(self) -> bool:
        return bool(self._checkpoints)

    def has(self, path: str) -> bool:
        return any(pattern.matches(path) for pattern, _ in self._checkpoints) or self.has_companion(path)

    def has_companion(self, path: str) -> bool:
        return any(pattern.matches(path) for pattern in self._companions) and not self._layout_of(path)

    def _layout_of(self, path: str) -> tuple[Pattern, Layout] | None:
        return next(((pattern, layout) for pattern, layout in self._checkpoints if pattern.matches(path)), None)

    def amend(self, disk: Disk, candidate: Candidate) -> Candidate:
        path = candidate.path
        if found := next(filter(None, map(self._layout_of, (path, *candidate.files[:8]))), None):
            return _as_declared(disk, candidate, *found)
        if not self.has_companion(path):
            return candidate
        steps = (step for pattern in self._companions if (step := pattern.step_in(path)) is not None)
        claim = candidate.claim
        lacks = claim.lacks if claim.layout != "directory" or not candidate.files else ""
        alone = not candidate.directories
        return replace(candidate, claim=replace(claim, lacks=lacks, is_part=True, alone=alone, step=next(steps, None)))


def _as_declared(disk: Disk, candidate: Candidate, pattern: Pattern, layout: Layout) -> Candidate:
    path, found = candidate.path, candidate.claim
    home = path if candidate.directories else parent(path)
    step = pattern.step_in(path)
    number = _digits_of(step, path)
    is_guess = found.layout in ("directory", "files", "file")
    claim = Claim(
        "declared",
        "" if candidate.files else "has no files yet",
        listed=found.listed,
        alone=len(candidate.files) == 1 and not candidate.directories,
        step=step if step is not None else found.step,
        role="resume",
        metrics=found.metrics,
        needs=found.needs,
        companions=layout.companions,
    )
    files = candidate.files
    if layout.marker:
        marker = join(home, layout.marker.replace(STEP, number))
        files = tuple(dict.fromkeys((*files, marker))) if disk.is_file(marker) else files
        claim = _marked(disk, claim, marker)
    if layout.tracker and not claim.lacks:
        claim = _tracked(disk, claim, path, layout.tracker)
    if layout.step and not claim.lacks:
        claim = _with_step(disk, claim, home, layout.step.replace(STEP, number))
    # A known layout's list of files still has to add up.
    has_own_signal = bool(layout.marker or layout.tracker)
    if not is_guess and not has_own_signal:
        claim = replace(
            found, step=claim.step, role="resume", lacks=claim.lacks or found.lacks, companions=layout.companions
        )
    if disk.share == "follower" and claim.layout != "explicit":
        # What was declared is written on node 0's disk, and would be waited for here for ever.
        claim = replace(own_part(claim, is_vouched=found.vouches), alone=claim.alone and not has_own_signal)
    parts = (*candidate.parts, *([found] if has_own_signal and found.signal else []))
    return replace(candidate, files=files, claim=claim, parts=parts)


def _digits_of(step: int | None, path: str) -> str:
    """As the name has them, with their leading zeros."""
    return next((text for text in reversed(_NUMBER.findall(path)) if int(text) == step), "")


def _marked(disk: Disk, claim: Claim, marker: str) -> Claim:
    if not disk.is_file(marker):
        return replace(claim, lacks=f"{base(marker)} is missing")
    return replace(claim, signal=Signal(base(marker), disk.nodes[marker].mtime_ns, is_payload), markers=(marker,))


def _tracked(disk: Disk, claim: Claim, path: str, tracker: str) -> Claim:
    node = disk.nodes.get(tracker)
    named = base(((node and node.target) or disk.text(tracker) or "").strip().rstrip("/"))
    if not named:
        return replace(claim, lacks=f"{base(tracker)} does not name it")
    step = claim.step if claim.step is not None else guessed_step(base(path))
    is_named = named == split_suffix(base(path))[0] or (_NUMBER.fullmatch(named) and step in (None, int(named)))
    return tracked(
        disk, claim, path, tracker=tracker, named=base(path) if is_named else named, covers=is_payload, conclusive=True
    )


def _with_step(disk: Disk, claim: Claim, home: str, where: str) -> Claim:
    file, _, keys = where.rpartition(":")
    value: object = disk.read(join(home, file), json_marker.load)
    for key in keys.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    step = as_step(value)
    return replace(claim, lacks=f"{file} has no {keys} yet") if step is None else replace(claim, step=step)
