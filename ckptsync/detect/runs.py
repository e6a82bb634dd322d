"""Which folders are runs of their own, such as trials; and which of those are launches of one run."""

import re
from functools import lru_cache
from typing import Final

from ckptsync.detect.names import RUN_WORDS, parent, words
from ckptsync.detect.numbers import NAMES_CACHED, guessed_step, has_time, pattern

_SEPARATE_WORDS: Final = RUN_WORDS - {"node", "rank", "worker", "task"} | {"slurm", "launch"}
_LAUNCH_WORDS: Final = frozenset({"version", "job", "slurm", "attempt", "launch"})
_NAMED_TRIAL: Final = re.compile(r"(?:trial|experiment)[-_=.].", re.IGNORECASE)
_CLOCK_OR_JOB_ID: Final = re.compile(r"[0-2][0-9][-_.:][0-5][0-9][-_.:][0-5][0-9]|[1-9][0-9]{4,}")


def _is_launch(name: str) -> bool:
    has_number = any(map(str.isdigit, name))
    return has_number and (has_time(name) or bool(_CLOCK_OR_JOB_ID.fullmatch(name)) or words(name) <= _LAUNCH_WORDS)


def _is_separate(name: str) -> bool:
    is_numbered_run = any(map(str.isdigit, name)) and bool(words(name) & _SEPARATE_WORDS)
    return is_numbered_run or bool(_NAMED_TRIAL.match(name)) or has_time(name) or bool(_CLOCK_OR_JOB_ID.fullmatch(name))


@lru_cache(NAMES_CACHED)
def _run_at_or_above(directory: str) -> str:
    names = directory.split("/")
    depth = max((depth for depth, name in enumerate(names, 1) if _is_separate(name)), default=0)
    return "/".join(names[:depth])


def run_of(path: str) -> str:
    """The nearest folder above it that is a run of its own; empty for the run directory."""
    return _run_at_or_above(parent(path))


def role_in_run(path: str) -> str:
    """The same for what takes one place in each save, in every trial and launch: `ckpt/model_*.pt`."""
    return "/".join(map(pattern, path.removeprefix(run_of(path)).lstrip("/").split("/")))


@lru_cache(NAMES_CACHED)
def lineage_of(series: str) -> str:
    """The same for a series in each new folder that a trainer makes when it is launched again."""
    *directories, name = series.split("/")
    is_launch = (bool(_is_separate(each) and _is_launch(each)) for each in directories)
    return "/".join(
        [*(pattern(each) if blank else each for each, blank in zip(directories, is_launch, strict=True)), name]
    )


def number_in(path: str) -> int | None:
    """The number in a file's name, or else in its folder's, that may be a step."""
    numbers = map(guessed_step, reversed(path.removeprefix(run_of(path)).split("/")[-2:]))
    return next((number for number in numbers if number is not None), None)
