"""What the numbers in a name say: its series, its step, its metrics."""

import math
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Final, NamedTuple

NAMES_CACHED: Final = 1 << 16

_NUMBER: Final = re.compile(
    r"(?<==)-?(?:nan|inf)(?![a-z])|(?:(?<==)-|(?<=[-_])-)?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]{1,3}(?![0-9]))?"
)
_LABEL: Final = re.compile(r"([A-Za-z]+)[-_=. ]?\Z")
_SUFFIX: Final = re.compile(r"\.(?:pth?\.tar|data-[0-9]+-of-[0-9]+|[a-z][a-z_]*|h5|hdf5|mp[34]|t7)\Z", re.IGNORECASE)
_RANDOM_ID: Final = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}")
_TIMESTAMP: Final = re.compile(
    r"(?<![0-9])(?:20[0-9]{2}[-_.](?:0[1-9]|1[0-2])[-_.]?[0-3][0-9]|20[2-9][0-9][01][0-9][0-3][0-9](?=[-_T][0-9]))"
    r"(?:[-+_T .:]?[0-9]{2}){0,3}(?:\+[0-9]{2})?(?:\.[0-9]+)?"
)
_METRIC: Final = re.compile(r"([A-Za-z][A-Za-z0-9_]*)=(-?[0-9]+\.[0-9]+(?:e[-+][0-9]+)?)")
_BARE_METRIC: Final = re.compile(r"((?:val_|eval_)?(?:loss|acc|accuracy|score|ppl))[-_]?([0-9]+\.[0-9]+)")

STEP_LABELS: Final = frozenset(
    {"step", "steps", "globalstep", "iter", "iters", "iteration", "it", "ba", "batch", "update", "updates"}
)
EPOCH_LABELS: Final = frozenset({"epoch", "epochs", "ep"})
_RANK_LABELS: Final = frozenset({"rank", "shard", "part", "of", "tp", "pp", "dp", "mp", "process", "proc", "worker"})
_COUNTED_LABELS: Final = frozenset(
    {"checkpoint", "ckpt", "chkpt", "chkpnt", "model", "snapshot", "save", "weights", "e", "s"}
)


class Number(NamedTuple):
    label: str
    """The word before it, in lower case."""
    text: str


class Numbers(NamedTuple):
    counters: tuple[Number, ...]
    """Those that tell one save from the next."""
    ranked: bool
    """Some number tells one piece of a save from the next."""


@lru_cache(NAMES_CACHED)
def split_suffix(name: str) -> tuple[str, str]:
    match = _SUFFIX.search(name, 1)
    return (name[: match.start()], match[0].lower()) if match else (name, "")


@lru_cache(NAMES_CACHED)
def pattern(name: str) -> str:
    """The name with a `*` for each number."""
    stem, suffix = split_suffix(name)
    tail = ".data-*-of-*" if suffix.startswith(".data-") else name[len(stem) :]
    return _NUMBER.sub("*", _RANDOM_ID.sub("*", stem)) + tail


def series_of(path: str) -> str:
    directory, slash, name = path.rpartition("/")
    return directory + slash + pattern(name)


def belongs_to_series(path: str, series: Collection[str]) -> bool:
    """Whether `path`, or a directory above it, has the name of a checkpoint of one of `series`."""
    while path:
        if series_of(path) in series:
            return True
        path = path.rpartition("/")[0]
    return False


@lru_cache(NAMES_CACHED)
def numbers_in(name: str) -> Numbers:
    stem = split_suffix(name)[0]
    whole: list[Number] = []
    glued: list[Number] = []
    fractions: list[Number] = []
    ranked = False
    for match in _NUMBER.finditer(stem):
        before = _LABEL.search(stem, 0, match.start())
        number = Number(before[1].lower() if before else "", match[0])
        if number.label in _RANK_LABELS or stem.startswith("-of-", match.end()):
            ranked = True
        elif not number.text.isdigit():
            fractions.append(number)
        elif before and before[0].isalpha() and number.label not in STEP_LABELS | EPOCH_LABELS | _COUNTED_LABELS:
            glued.append(number)  # The 50 of `resnet50_100.pt` would keep it apart from `optim_100.pt`.
        else:
            whole.append(number)
    return Numbers(tuple(whole or fractions or glued), ranked)


def has_time(name: str) -> bool:
    """A date, or seconds since 1970."""
    return bool(_TIMESTAMP.search(name)) or any(len(n.text.partition(".")[0]) >= 10 for n in numbers_in(name).counters)


def as_step(value: object) -> int | None:
    return value if isinstance(value, int) and not isinstance(value, bool) and 0 <= value < 2**63 else None


def _as_metric(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) > 1e300:
        return None
    return float(value) if math.isfinite(value) else None


def finite_metrics(values: object) -> dict[str, float]:
    items = values.items() if isinstance(values, dict) else ()
    return {str(key): metric for key, value in items if (metric := _as_metric(value)) is not None}


@lru_cache(NAMES_CACHED)
def stated_step(name: str) -> int | None:
    """The number that the name itself calls a step."""
    steps = [n for n in numbers_in(name).counters if n.label in STEP_LABELS and n.text.isdigit()]
    # `batch` may be the batch size, so any other label wins.
    return as_step(int(max(reversed(steps), key=lambda n: n.label != "batch").text)) if steps else None


@lru_cache(NAMES_CACHED)
def guessed_step(name: str) -> int | None:
    if (stated := stated_step(name)) is not None:
        return stated
    counters = [n for n in numbers_in(_TIMESTAMP.sub("", name)).counters if n.text.isdigit()]
    epochs = [n for n in counters if n.label in EPOCH_LABELS]
    for number in reversed(epochs or counters):
        is_version = number.label not in EPOCH_LABELS | _COUNTED_LABELS and f"{number.label}{number.text}" in name
        if int(number.text) < 10**9 and not (number.label and is_version):  # Anything larger is a time.
            return int(number.text)
    return None


@lru_cache(NAMES_CACHED)
def metrics_in(name: str) -> dict[str, float]:
    return finite_metrics({key: float(value) for key, value in _METRIC.findall(name) or _BARE_METRIC.findall(name)})
