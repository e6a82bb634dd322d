"""What the numbers in a name say: its series, its step, its metrics."""

import math
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Final, Literal, NamedTuple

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

_LAST_WORD: Final = re.compile(r"([A-Z]?[a-z]+|[A-Z]+)(?:[-_](?:id|idx|index|no|num))?[-_=. ]?\Z")
_WHICH_LABEL: Final = re.compile(
    r".*(?:fold|seed|trial|stage|phase|split)|cv|expert|client|member|task|exp|experiment|variant|version|ver|v|rep"
    r"|repeat|replica|subject|class|level|layers?|block|depth|width|dim|hidden|heads|size|bs|wd|decay|dropout|momentum"
)
_FAMILY: Final = re.compile(r"(?:res|dense|efficient|mobile)net|llama|qwen|gpt|phi", re.IGNORECASE)
# `agent_1.pt` is one of several agents, and `agent_5000.pt` one agent's step. Each has its first number that is not.
_WHICH_IF_BELOW: Final = {"agent": 100, "player": 100, "run": 10_000}
_SCHEDULED_LABEL: Final = re.compile(r"lr|rate|alpha|beta|gamma|lambda|eps|epsilon|sigma|tau|temp|temperature")
_ASIDE_LABEL: Final = re.compile(
    r"slot|job|jobid|slurm|pid|run|.*(?:loss|acc|accuracy|score|reward)|ppl|auc|m?ap|m?iou|dice|psnr|bleu|[wc]er|fid|val"
)
_PROGRESS_LABEL: Final = re.compile(
    r".*(?:epoch|step|iter|episode|round|checkpoint|ckpt|model)s?|generation|cycle|frames?|tokens|samples|kimg|t"
    r"|opt|optim|optimizer|sched|scheduler|ema|net|net[gd]|g|d|gen|disc|generator|discriminator|actor|critic|policy"
    r"|agent|encoder|decoder|state|params|meta|best|last|latest|snap|backup"
)
_SIZE_UNIT: Final = re.compile(r"(?:[bm]|bit|px|layers?)(?![a-z])", re.IGNORECASE)
_PROGRESS_UNIT: Final = re.compile(r"[kmb]?[-_]?(?:step|epoch|token|frame|sample)s(?![-_=]?[0-9])", re.IGNORECASE)

_Meaning = Literal["progress", "which", "aside"]
"""`which` says which model it is: a fold, a seed, a size. `aside` varies within a series, but is no step: a slot."""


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
    """The path with a `*` for each number in its name, but for those that say which model it is."""
    directory, slash, name = path.rpartition("/")
    return directory + slash + _series_name(name)


def series_now(path: str, stored_series: str) -> str:
    """The series of a save that was given `stored_series`, perhaps by a release that put all folds into one."""
    own = which_model(path)
    # Files side by side may go by the series of another file of theirs.
    stored = tuple(_NUMBER.findall(split_suffix(stored_series.rpartition("/")[2])[0]))
    return series_of(path) if own and own != stored else stored_series


def which_model(path: str) -> tuple[str, ...]:
    """The numbers that stay in the name of its series."""
    return tuple(_NUMBER.findall(split_suffix(_series_name(path.rpartition("/")[2]))[0]))


@lru_cache(NAMES_CACHED)
def _series_name(name: str) -> str:
    stem, suffix = split_suffix(name)
    tail = ".data-*-of-*" if suffix.startswith(".data-") else name[len(stem) :]
    stem = _RANDOM_ID.sub("*", stem)
    meanings = _meanings(stem, suffix)
    return _NUMBER.sub(lambda number: number[0] if next(meanings) == "which" else "*", stem) + tail


def _meanings(stem: str, suffix: str) -> Iterator[_Meaning]:
    """Of each number in turn."""
    times = [range(*time.span()) for time in _TIMESTAMP.finditer(stem)]
    follows_a_counter = False
    for number in _NUMBER.finditer(stem):
        is_lightnings = suffix == ".ckpt" and stem[: number.start()].endswith("-v") and number.end() == len(stem)
        if is_lightnings or any(number.start() in time for time in times):
            yield "aside"
        else:
            yield (meaning := _meaning(number, follows_a_counter))
            follows_a_counter = follows_a_counter or meaning == "progress"


def _meaning(number: re.Match[str], follows_a_counter: bool) -> _Meaning:
    stem, text = number.string, number[0]
    before = _LAST_WORD.search(stem, 0, number.start())
    label = before[1].lower() if before else ""
    is_glued = bool(before and before[0].isalpha())
    if label in STEP_LABELS | EPOCH_LABELS or _PROGRESS_UNIT.match(stem, number.end()):
        return "progress"
    if label in _RANK_LABELS or stem.startswith("-of-", number.end()):
        return "aside"
    if label != "seed" and text.isdigit() and len(text) >= 10:  # Seconds since 1970.
        return "aside"
    if _WHICH_LABEL.fullmatch(label) or (text.isdigit() and int(text) < _WHICH_IF_BELOW.get(label, 0)):
        return "which"
    if not before and _WHICH_LABEL.fullmatch(re.split("[-_]", stem[number.end() + 1 :])[0]):  # `0_fold_best.pt`
        return "which"
    if _SIZE_UNIT.match(stem, number.end()) or (is_glued and _FAMILY.fullmatch(label) and len(text) < 4):
        return "which"
    if _SCHEDULED_LABEL.fullmatch(label):
        return "aside" if follows_a_counter else "which"  # In `epoch3_lr0.01` it may decay from save to save.
    if not text.isdigit() or _ASIDE_LABEL.fullmatch(label):
        return "aside"
    # Under a word that we do not know: `vgg16` and `b3` are models; `sac_50`, `dqn500` and `dqn0050` are steps.
    is_counted = label in _COUNTED_LABELS or _PROGRESS_LABEL.fullmatch(label) or re.fullmatch("0.+|.+00|.{4,}", text)
    return "which" if is_glued and not is_counted else "progress"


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
def epoch_in(name: str) -> int | None:
    """The number that the name itself calls an epoch."""
    epochs = [n for n in numbers_in(name).counters if n.label in EPOCH_LABELS and n.text.isdigit()]
    return as_step(int(epochs[-1].text)) if epochs else None


@lru_cache(NAMES_CACHED)
def _with_only_progress(name: str) -> str:
    stem, suffix = split_suffix(name)
    stem = _RANDOM_ID.sub("*", stem)
    meanings = _meanings(stem, suffix)
    return _NUMBER.sub(lambda number: number[0] if next(meanings) == "progress" else "*", stem) + suffix


def guessed_step(name: str) -> int | None:
    """The likeliest step among the numbers that may count progress."""
    return serial_number(_with_only_progress(name))


@lru_cache(NAMES_CACHED)
def unexplained_numbers(name: str) -> tuple[int, ...]:
    """The numbers that its step was guessed from, unless the name says which is the step or the epoch."""
    if stated_step(name) is not None or epoch_in(name) is not None:
        return ()
    return tuple(int(each.text[:18]) for each in numbers_in(_with_only_progress(name)).counters if each.text.isdigit())


def has_unknown_label(name: str) -> bool:
    """Whether the word before its number says nothing of progress, as in `teacher_0.pt`."""
    labels = (each.label for each in numbers_in(_with_only_progress(name)).counters)
    return any(label and label not in _COUNTED_LABELS and not _PROGRESS_LABEL.fullmatch(label) for label in labels)


@lru_cache(NAMES_CACHED)
def serial_number(name: str) -> int | None:
    """The number that tells the name from others of its pattern, be it a step, a slot or a fold.

    Buckets record it for their retired names, so its results must never change.
    """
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
