"""Checks what a caller passes, before any of it reaches the bucket."""

import math
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, SupportsFloat, SupportsIndex

from ckptsync.base.log import to_host
from ckptsync.detect.numbers import as_step, finite_metrics
from ckptsync.errors import UsageError
from ckptsync.history.choose import Ask
from ckptsync.history.tags import check_tag
from ckptsync.settings import Settings
from ckptsync.settings.loading import load_settings

Place = str | os.PathLike[str]


def settings_of(dest: Place | None, given: Mapping[str, object]) -> Settings:
    """A directory is made absolute now, since the caller may change its working directory later."""
    settings = load_settings({**given, "dest": None if dest is None else os.fspath(dest)})
    if settings.dest is not None and settings.location.scheme == "file":
        return replace(settings, dest=str(settings.location))
    return settings


def step_of(step: SupportsIndex) -> int:
    try:
        found = as_step(operator.index(step))
    except TypeError:
        found = None
    if found is None:
        raise UsageError(f"a step must be a whole number from 0, not {step!r}")
    return found


def metrics_of(metrics: Mapping[str, SupportsFloat] | None, log: Any = to_host) -> dict[str, float]:
    """Takes tensors too. A diverged run's NaN is left out, so that it is never the best and stops nobody."""
    if not (metrics is None or hasattr(metrics, "items")):
        raise UsageError(f'metrics must map names to numbers, such as {{"loss": 0.2}}, not {metrics!r:.100}')
    found = {}
    for name, value in (metrics or {}).items():
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        except (TypeError, ValueError, RuntimeError):  # RuntimeError: a tensor of several elements.
            raise UsageError(f"the metric {name!r} must be one number, not {value!r:.100}") from None
        if not (isinstance(name, str) and name and name.isprintable()):
            raise UsageError(f"a metric's name must be printable text, not {name!r}")
        if not finite_metrics({name: number}):
            log.warning("a metric is not finite, and is left out", metric=name)
        else:
            found[name] = number
    return found


def several(argument: str, values: str | Iterable[str]) -> tuple[str, ...]:
    found = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)
    if not all(isinstance(value, str) for value in found):
        raise UsageError(f"`{argument}` must be a string or a list of strings, not {values!r:.100}")
    return found


def ask_of(step: SupportsIndex | None, name: str | None, tag: str | None = None) -> Ask:
    if not isinstance(name, str | None):
        raise UsageError(f"`name` must be a checkpoint's path or id, as a string, not {name!r:.100}")
    return Ask(None if step is None else step_of(step), name, tag=None if tag is None else check_tag(tag))


def timeout_of(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise UsageError(f"a timeout must be a number of seconds, or None, not {timeout!r}")
    return timeout
