"""Tensors as `inspect` prints them."""

from collections.abc import Sequence
from dataclasses import asdict

from ckptsync.api.checkpoint import Checkpoint
from ckptsync.api.destination import Destination
from ckptsync.base.paths import shown
from ckptsync.cli.listing import print_rows
from ckptsync.restore.inspection import Inspection, TensorChange, TensorInfo


def save_of(stored: Destination, chosen: Checkpoint) -> list[Checkpoint]:
    """As the run was when `chosen` was looked up."""
    run = stored._engine.last_read
    assert run is not None
    return list(map(stored._wrap, run.whole_save(chosen._entry)))


def part_to_show(stored: Destination, parts: Sequence[Checkpoint], compare: str | None) -> Checkpoint:
    """The first would often hide what has diverged, or be compared with another model."""
    series = None if compare is None or _is_step(compare) else stored.get(name=compare).series
    return max(parts, key=lambda each: (each.series == series, each.health == "unhealthy"))


def _is_step(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 19


def counterpart(stored: Destination, chosen: Checkpoint, text: str) -> Checkpoint:
    """A number is a step, and of the same model where several have it."""
    if not _is_step(text):
        return stored.get(name=text)
    same = [each for each in stored.checkpoints() if (each.step, each.series) == (int(text), chosen.series)]
    return same[-1] if same else stored.get(int(text))


def as_json(found: Inspection, changes: Sequence[TensorChange] | None) -> dict[str, object]:
    def fields(tensor: TensorInfo) -> dict[str, object]:
        return asdict(tensor) | {"non_finite": tensor.non_finite}

    if changes is None:
        return {"tensors": list(map(fields, found.tensors)), "unread": found.unread}
    compared = [
        fields(each.after)
        | {"before": each.before and fields(each.before), "growth": each.growth, "blew_up": each.blew_up}
        for each in changes
    ]
    return {"tensors": compared, "unread": found.unread}


def print_tensors(found: Inspection) -> None:
    rows = [
        (*_named(each), "x".join(map(str, each.shape)) or "scalar", shown(each.dtype), _largest(each), _counts(each))
        for each in found.tensors
    ]
    print_rows(("FILE", "TENSOR", "SHAPE", "DTYPE", "MAX ABS", "NOT FINITE"), rows)


def print_changes(changes: Sequence[TensorChange]) -> None:
    rows = [
        (
            *_named(each.after),
            _largest(each.before) if each.before else "absent",
            _largest(each.after),
            "-" if each.growth is None else f"{each.growth:.3g}x",
            _counts(each.before) if each.before else "-",
            _counts(each.after),
        )
        for each in changes
    ]
    print_rows(("FILE", "TENSOR", "MAX ABS BEFORE", "NOW", "GROWTH", "NOT FINITE BEFORE", "NOW"), rows)


def _named(tensor: TensorInfo) -> tuple[str, str]:
    return shown(tensor.file) + (f" (node {tensor.node})" if tensor.node else ""), shown(tensor.name) or "-"


def _largest(tensor: TensorInfo) -> str:
    return "-" if tensor.max_abs is None else f"{tensor.max_abs:.4g}"


def _counts(tensor: TensorInfo) -> str:
    return ", ".join(f"{count} {kind}" for count, kind in ((tensor.nan, "NaN"), (tensor.inf, "inf")) if count) or "0"
