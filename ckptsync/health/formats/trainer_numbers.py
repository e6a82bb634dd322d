"""The loss and the gradients' norm, as a trainer writes them into JSON or into a checkpoint's name."""

import itertools
import math
import re
from typing import BinaryIO, Final

from ckptsync.detect.formats import json_file, json_marker
from ckptsync.detect.formats.reading import read_at
from ckptsync.health.formats.placing import MAX_NAME
from ckptsync.health.roles import role_of_number
from ckptsync.health.tensors import Contents, Tensor, number

STUCK_SCALER: Final = "grad_norm at every logged step"
# A scaler halves its scale at each overflow, so after this many steps it has none left to give up.
_STEPS_TO_RECOVER: Final = 32
_LOGS_IN_A_ROW: Final = 3
_MOST_BYTES: Final = 1 << 18
_STATE_FILE: Final = re.compile(r"metrics|.*(?:metrics|state|meta|metadata)(?:[-_][0-9]+)?\.json")
_IN_A_NAME: Final = re.compile(r"([A-Za-z][A-Za-z_]*)=(-?(?:nan|inf)(?![a-z])|-?[0-9]+(?:\.[0-9]+)?)")


def is_state_file(name: str) -> bool:
    return _STATE_FILE.fullmatch(name) is not None


def in_name(name: str) -> list[Tensor]:
    """As in `epoch=3-val_loss=nan.ckpt`."""
    return [number(key, float(text)) for key, text in _IN_A_NAME.findall(name) if role_of_number(key)]


def in_json(file: BinaryIO, size: int, name: str) -> Contents:
    if name == "trainer_state.json":
        return _hugging_face(file, size)
    document = json_file.load(file, size) if size <= _MOST_BYTES else None
    values = dict(document) if isinstance(document, dict) else {}
    if isinstance(metrics := values.get("metrics"), dict):
        values |= metrics
    return Contents(numbers=_numbers(values))


def _numbers(values: dict[str, object]) -> list[Tensor]:
    named = ((key[-MAX_NAME:], value) for key, value in values.items())
    return [number(key, value) for key, value in named if isinstance(value, float) and role_of_number(key)]


def _hugging_face(file: BinaryIO, size: int) -> Contents:
    """The last value of each. The history only grows, so just its end is read."""
    length = min(size, _MOST_BYTES)
    objects = json_marker.Abridged("", read_at(file, size, size - length, length).decode(errors="replace"))
    history = [each for each in objects.last_objects() if isinstance(each, dict) and isinstance(each.get("step"), int)]
    numbers = _numbers({key: value for entry in history for key, value in entry.items()})
    norms = (entry for entry in reversed(history) if isinstance(entry.get("grad_norm"), float))
    streak = list(itertools.takewhile(lambda entry: not math.isfinite(entry["grad_norm"]), norms))
    # A forward pass that overflows leaves the weights finite, since the scaler skips every step from then on.
    if len(streak) >= _LOGS_IN_A_ROW and streak[0]["step"] - streak[-1]["step"] >= _STEPS_TO_RECOVER:
        numbers.append(number(STUCK_SCALER, streak[0]["grad_norm"]))
    return Contents(numbers=numbers)
