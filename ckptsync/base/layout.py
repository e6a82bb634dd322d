"""Reads a declared layout: a `[[layout]]` table, or the same keys on one line."""

import difflib
import tomllib
from collections.abc import Mapping
from typing import Final, NamedTuple

STEP: Final = "{step}"
_MOST: Final = 64
_EXAMPLE: Final = 'checkpoints = "ckpt/step_{step}", marker = "DONE"'


class Layout(NamedTuple):
    checkpoints: str
    marker: str = ""
    tracker: str = ""
    step: str = ""
    companions: tuple[str, ...] = ()


def layouts(given: object) -> tuple[Layout, ...]:
    """A variable holds one on each line."""
    several = given.splitlines() if isinstance(given, str) else given
    found = several if isinstance(several, list | tuple) and not isinstance(several, Layout) else [several]
    if len(found) > _MOST:
        raise ValueError(f"there may be {_MOST} layouts at most")
    return tuple(_layout(each) for each in found if not (isinstance(each, str) and not each.strip()))


def _layout(given: object) -> Layout:
    if isinstance(given, Layout):
        return given
    if isinstance(given, str):
        try:
            given = tomllib.loads(f"layout = {{{given.strip()}}}")["layout"]
        except (ValueError, RecursionError):
            given = None
    if not isinstance(given, Mapping) or not given:
        raise ValueError(f"it takes keys and values, such as {_EXAMPLE}")
    for key in (str(key) for key in given if key not in Layout._fields):
        near = difflib.get_close_matches(key, Layout._fields, 1)
        # TOML puts every key that follows a table's heading into that table.
        way_on = f"did you mean {near[0]}?" if near else "other settings must come before the first [[layout]]"
        raise ValueError(f"a layout has no key {key[:60]!r}; {way_on}")
    if "checkpoints" not in given:
        raise ValueError(f"a layout needs `checkpoints`, as in {_EXAMPLE}")
    companions = given.get("companions", ())
    companions = companions if isinstance(companions, list | tuple) else [companions]
    if len(companions) > _MOST:
        raise ValueError(f"a layout may have {_MOST} companions at most")
    paths = {key: _path(key, given[key]) for key in ("checkpoints", "marker", "tracker") if key in given}
    step = _step(given["step"]) if "step" in given else ""
    return Layout(**paths, step=step, companions=tuple(_path("companions", each) for each in companions))


def _path(key: str, value: object) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise ValueError(f"a layout's `{key}` takes a path, in quotes")
    path = value.strip().removeprefix("./").rstrip("/")
    if {"", ".", ".."} & set(path.split("/")) or set(path.split("/")) == {"**"} or len(path) > 1024:
        raise ValueError(f"a layout's `{key}` takes a relative path that stays inside the run directory")
    if "{" in path.replace(STEP, "") or path.count(STEP) > 1 or (STEP in path and key == "tracker"):
        raise ValueError(
            f"a layout's `{key}` may have {'no' if key == 'tracker' else 'one'} {STEP}, and no other braces"
        )
    if key in ("marker", "tracker") and any(character in path for character in "*?"):
        raise ValueError(f"a layout's `{key}` takes one file's path, with no wildcard")
    return path


def _step(value: object) -> str:
    file, _, key = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    if not (file and key.strip()):
        raise ValueError(f'a layout\'s `step` takes FILE:KEY, such as "state.json:step"; for one in a name, use {STEP}')
    return f"{_path('step', file)}:{key.strip()}"
