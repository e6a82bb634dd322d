"""Reads and checks the settings. A flag beats the environment, which beats the TOML file."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Final

from pydantic import TypeAdapter, ValidationError

from ckptsync.base.paths import shown
from ckptsync.errors import UsageError, cause_of
from ckptsync.settings import ABOUT, Settings, StoreSettings, names_in, takes_several
from ckptsync.settings.values import local_path

_PREFIX: Final = "CKPTSYNC_"
_LARGEST_FILE: Final = 1 << 20
_NAMES: Final = ("dest", *ABOUT)
_CHECKER: Final = TypeAdapter(Settings)


def checked(**values: object) -> Settings:
    return _CHECKER.validate_python(values | {"given": frozenset(values)})


def load_settings(flags: Mapping[str, object]) -> Settings:
    """`flags` are named as the fields are, and `config` among them names the file. None stands for not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    variables = _variables()
    file = given.pop("config", variables.pop("config", None))
    values = (_read_file(Path(os.path.expanduser(str(file)))) if file else {}) | variables | given
    if (name := next((name for name in values if name not in _NAMES), None)) is not None:
        cause = _unknown(name)
    else:
        try:
            return checked(**values)
        except ValidationError as error:
            # The value is not echoed: a secret may have been pasted into the wrong place.
            first = error.errors()[0]
            name, cause = str(first["loc"][0]), first["msg"].removeprefix("Value error, ")
    flag = name.replace("_", "-")
    where = f"--{flag}" if name in given else _PREFIX + name.upper() if name in variables else f"{flag} in {file}"
    raise UsageError(f"{shown(where)}: {cause[0].lower()}{cause[1:]}")


def handed_on(settings: Settings) -> dict[str, str]:
    """Our environment, with what a child needs to reach the same store and watcher.

    No more than that: a `sync` in the script would inherit our excludes, and silently leave files out.
    """
    names = settings.given & {"dest", "state_dir", *names_in(StoreSettings)}
    ours = {_PREFIX + name.upper(): str(value) for name in names if (value := getattr(settings, name)) is not None}
    if file := _variables().get("config"):
        ours[f"{_PREFIX}CONFIG"] = str(local_path(file))
    return {name: value for name, value in os.environ.items() if name.upper() not in ours} | ours


def _variables() -> dict[str, object]:
    """Only names that are settings are looked up, since Kubernetes sets CKPTSYNC_ variables of its own."""
    names = {_PREFIX + name.upper(): name for name in [*_NAMES, "config"]}
    return {names[name.upper()]: text for name, text in os.environ.items() if text and name.upper() in names}


def _read_file(path: Path) -> dict[str, object]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError("it has over 1 MiB")
        keys = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"cannot read the settings in {path}: it is not UTF-8; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read the settings in {path}: {cause_of(error)}") from None
    named = {key.replace("-", "_"): value for key, value in keys.items()}
    if len(named) < len(keys):
        raise UsageError(f"{path} gives one setting twice, with a dash and with an underscore; keep one")
    # One pattern may hold a comma, and a file has real lists for several.
    return {name: [value] if takes_several(name) and isinstance(value, str) else value for name, value in named.items()}


def _unknown(name: str) -> str:
    near = difflib.get_close_matches(name, _NAMES, 1)
    way_on = f"did you mean {near[0].replace('_', '-')}?" if near else "keys are the flags' names, outside any [table]"
    return f"there is no such setting; {way_on}"
