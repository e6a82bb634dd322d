"""What the words in a name say: weights, state, a config, a log, or a dump of results."""

import re
from functools import lru_cache
from typing import Final, Literal

from ckptsync.detect.numbers import (
    EPOCH_LABELS,
    NAMES_CACHED,
    STEP_LABELS,
    has_time,
    metrics_in,
    numbers_in,
    serial_number,
    split_suffix,
)


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


CHECKPOINT_WORDS: Final = _set("checkpoint ckpt chkpt chkpnt ckp snapshot snap save backup recovery preempt")
CONTAINER_WORDS: Final = _set("checkpoints ckpts chkpts snapshots saves models weights")
LATEST_WORDS: Final = _set("last latest newest current resume")
EXPORT_WORDS: Final = _set("best final export exported merged")
SLOT_WORDS: Final = LATEST_WORDS | EXPORT_WORDS | _set("prev previous old")
COUNTER_WORDS: Final = STEP_LABELS | EPOCH_LABELS
RUN_WORDS: Final = _set(
    "trial run version seed fold split exp experiment job sweep lr bs wd dim layers task attempt node rank worker"
)
HELPER_WORDS: Final = _set(
    "optimizer optimizers optimiser optim opt scheduler sched scaler rng random dataloader loader sampler"
)
"""Training state that is of no use without the weights beside it."""
PART_WORDS: Final = HELPER_WORDS | _set(
    "model weights params net network ema generator discriminator gen disc g d netg netd actor critic policy "
    "encoder decoder student state states dict extra"
)
"""What one file of several is called."""
TRAINING_WORDS: Final = PART_WORDS | SLOT_WORDS | COUNTER_WORDS | CHECKPOINT_WORDS

_MODEL_WORDS: Final = _set("model weights params")
_STATE_WORDS: Final = HELPER_WORDS | _set("state states")
_CONFIG_WORDS: Final = _set(
    "config cfg configuration args arguments hparams hyperparameters options settings tokenizer vocab merges tokens "
    "searcher"
)
_DUMP_WORDS: Final = _set(
    "pred preds prediction predictions sample samples result results output outputs logits features feats embeddings "
    "activations latents images imgs generations rollouts scores metrics stats losses history dataset datasets "
    "labels targets plots figures videos vis traces profile report grads gradients"
)
_SPLIT_WORDS: Final = _set("eval evals evaluation test val valid validation train data cache shard chunk")
# These are common names for a whole run's output.
_NEUTRAL_DIRECTORIES: Final = _set("result results output outputs train")

TORCH_SUFFIXES: Final = _set(".pt .pth")
"""These hold data sets and results as often as weights."""
_WEIGHTS_SUFFIXES: Final = TORCH_SUFFIXES | _set(
    ".pth.tar .pt.tar .ckpt .chkpt .safetensors .keras .distcp .pdparams .pdopt .nemo .eqx .onnx .gguf"
)
EXPORT_SUFFIXES: Final = _set(".onnx .gguf .nemo")
_TEXT_SUFFIXES: Final = _set(".json .yaml .yml .toml .txt .md .ini .cfg .py .sh .jinja .xml .pbtxt .gin .ipynb")
_TABLE_SUFFIXES: Final = _set(".csv .tsv .jsonl .ndjson")
_LOG_SUFFIXES: Final = _TABLE_SUFFIXES | _set(".log .out .err .wandb")
_LOG_WORDS: Final = _set("log logs metrics history progress events loss losses stats scalars monitor results")
_SAVED_TABLE_WORDS: Final = PART_WORDS | _set("data dataset iterator train trainer training rank")
_MEDIA_SUFFIXES: Final = _set(
    ".png .jpg .jpeg .gif .webp .bmp .svg .tif .tiff .pdf .html .mp4 .webm .avi .wav .mp3 .flac .ply .obj "
    ".parquet .arrow .tfrecord"
)
_ARCHIVE_SUFFIXES: Final = _set(".h5 .hdf5 .bin .pkl .pickle .npz .npy .msgpack .joblib .tar .zip .t7")

_WORD: Final = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_METRIC: Final = re.compile(r"(?:(?:val|eval|test|train)[-_]?)?[A-Za-z]+[=_]?-?[0-9]+\.[0-9]+")
_SCRATCH: Final = (
    r"(?:tmp|temp(?![-_=]?[0-9]*\.[0-9])|partial|incomplete|in[-_]?progress|staging|writing|saving|delete|trash)"
)
_TEMPORARY_WORD: Final = re.compile(rf"\A[._]?{_SCRATCH}[-_.]|[-_.]{_SCRATCH}(?![a-z])", re.IGNORECASE)

Kind = Literal["weights", "binary", "config", "text", "dump", "log"]
"""`binary` and `text` may be part of a checkpoint, but do not show that there is one."""


@lru_cache(NAMES_CACHED)
def words(name: str) -> frozenset[str]:
    return frozenset(word.lower() for word in _WORD.findall(name))


def stem_words(name: str) -> frozenset[str]:
    return words(split_suffix(name)[0])


@lru_cache(NAMES_CACHED)
def kind_of(name: str) -> Kind:
    stem, suffix = split_suffix(name)
    said = words(_METRIC.sub("", stem))
    if suffix in _TABLE_SUFFIXES and said & {"vocab", "merges", "tokenizer"} and not said & _LOG_WORDS:
        return "config"
    if suffix in _TABLE_SUFFIXES and "state" in said and said <= _SAVED_TABLE_WORDS | COUNTER_WORDS:
        return "text"
    if suffix in _LOG_SUFFIXES or "tfevents" in name or ".log." in name:
        return "log"
    if said & {"log", "logs", "stdout", "stderr"} and suffix in ("", ".txt", ".json"):
        return "log"
    if is_media(name) or said >= {"memory", "snapshot"}:
        return "dump"
    of_a_model = bool(said & (PART_WORDS - {"g", "d", "gen", "random", "extra", "dict"} | CHECKPOINT_WORDS))
    if suffix in _WEIGHTS_SUFFIXES and (suffix == ".ckpt" or said & CHECKPOINT_WORDS):
        return "weights"
    if said & _DUMP_WORDS and not said & (_STATE_WORDS | _CONFIG_WORDS):
        return "dump"
    if said & _CONFIG_WORDS and suffix not in _WEIGHTS_SUFFIXES:
        return "config"
    if said & (_SPLIT_WORDS - {"shard", "chunk"}) and not of_a_model and not said & SLOT_WORDS:
        return "dump"
    if suffix in _TEXT_SUFFIXES:
        return "text"
    if suffix in _WEIGHTS_SUFFIXES or suffix.startswith(".data-"):
        return "config" if said & _CONFIG_WORDS and not of_a_model else "weights"
    if suffix in _ARCHIVE_SUFFIXES:
        is_step = is_counted(name) and said <= COUNTER_WORDS and suffix != ".npy"
        return "weights" if of_a_model or is_step or (said & SLOT_WORDS and suffix in (".h5", ".hdf5")) else "binary"
    is_named = said & CHECKPOINT_WORDS or (said & _MODEL_WORDS and said <= TRAINING_WORDS)
    return "weights" if is_named and numbers_in(name).counters and suffix != ".meta" else "binary"


def is_table(name: str) -> bool:
    """Whether only its format suggests a log. `order.csv` may as well be written once with each save."""
    return kind_of(name) == "log" and split_suffix(name)[1] in _TABLE_SUFFIXES and not words(name) & _LOG_WORDS


def is_media(name: str) -> bool:
    return split_suffix(name)[1] in _MEDIA_SUFFIXES


def base(path: str) -> str:
    return path.rpartition("/")[2]


def parent(path: str) -> str:
    """Empty for the run directory."""
    return path.rpartition("/")[0]


def join(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory else name


def is_payload(path: str) -> bool:
    return kind_of(base(path)) in ("weights", "binary")


@lru_cache(NAMES_CACHED)
def is_essential(name: str) -> bool:
    """Whether the name is that of state which changes with every save."""
    kind, said = kind_of(name), stem_words(name)
    if kind in ("log", "dump", "config") or split_suffix(name)[1] in EXPORT_SUFFIXES:
        return False
    if said & _STATE_WORDS or name.endswith(".distcp"):
        return True
    return kind != "text" and (numbers_in(name).ranked or (bool(said & PART_WORDS) and said <= TRAINING_WORDS))


def is_helper(path: str) -> bool:
    said = stem_words(base(path))
    return bool(said & HELPER_WORDS) and not said & (CHECKPOINT_WORDS | {"model"}) and not _is_opt_model(said)


def is_training_state(path: str) -> bool:
    said = stem_words(base(path))
    return is_helper(path) or (bool(said & {"state", "states"}) and not said & {"dict", *_MODEL_WORDS})


def without_temporary_word(name: str) -> str | None:
    """`step40` for `step40-tmp`; None if the name has no such word. In `temp_0.7` it is a temperature."""
    stripped = _TEMPORARY_WORD.sub("", name, 1)
    return None if stripped == name else stripped


def is_only_temporary(name: str) -> bool:
    """`tmp.pt` does not say which name it is on its way to."""
    return split_suffix(name)[0].strip("._").lower() in ("tmp", "temp")


def is_state_directory(name: str) -> bool:
    """`training_state`, but not `training_states`, which holds many."""
    said = words(without_temporary_word(name) or name)
    return "state" in said and said <= {"state", "train", "training", "trainer"} and not numbers_in(name).counters


def _is_opt_model(said: frozenset[str]) -> bool:
    """`opt-125m.pt` and `random_init.pt` are weights; `opt_100.pt` and `random_states_0.pkl` are not."""
    return said & HELPER_WORDS <= {"opt", "random"} and not said <= TRAINING_WORDS | {"rank"}


@lru_cache(NAMES_CACHED)
def is_container(name: str) -> bool:
    """Whether a directory of this name is where checkpoints are put."""
    said = words(name)
    return bool(said & CONTAINER_WORDS) or (bool(said & CHECKPOINT_WORDS) and not numbers_in(name).counters)


@lru_cache(NAMES_CACHED)
def is_dump_directory(name: str) -> bool:
    said = words(_METRIC.sub("", name)) - _NEUTRAL_DIRECTORIES
    return bool(said & (_DUMP_WORDS | _SPLIT_WORDS - {"shard"})) and not said & (CHECKPOINT_WORDS | CONTAINER_WORDS)


@lru_cache(NAMES_CACHED)
def is_counted(name: str) -> bool:
    """Whether the name says outright that it is one save of many: `checkpoint-200`, `step_200`."""
    counters = numbers_in(name).counters
    if not counters or words(name) & (CONTAINER_WORDS - {"weights"}):
        return False
    return bool(words(name) & CHECKPOINT_WORDS) or any(n.label in COUNTER_WORDS - {"batch"} for n in counters)


def is_export(name: str) -> bool:
    said = stem_words(name) | (words(name) & EXPORT_WORDS)  # In `params.best` it looks like a suffix.
    if "pretrained" in said and not is_counted(name):
        return True
    return split_suffix(name)[1] in EXPORT_SUFFIXES or (bool(said & EXPORT_WORDS) and not said & LATEST_WORDS)


def is_serial(name: str) -> bool:
    """Whether a number in the name may count saves. Those of `resnet50` and `bs32_wd0.1` describe a run."""
    said = words(name)
    if not numbers_in(name).counters or said & RUN_WORDS:
        return False
    return serial_number(name) is not None or has_time(name) or bool(said & TRAINING_WORDS or metrics_in(name))


_SCORE_WORDS: Final = _set("wer cer bleu rouge acc accuracy auc fid ppl perplexity psnr iou miou score loss eval")
_BY_HAND_WORDS: Final = _set("readme note notes todo")


def is_result(path: str) -> bool:
    """A score or a report, which an evaluator may write after each save, and no trainer reads."""
    *directories, name = path.split("/")
    is_filed = any(words(each) & {"results", "reports"} for each in directories[-1:]) and not any(
        map(str.isalpha, split_suffix(name)[0])
    )
    return is_filed or (bool(stem_words(name) & _SCORE_WORDS) and not is_essential(name))


def is_written_by_hand(name: str) -> bool:
    """People edit these between two jobs, and must find them as they left them."""
    is_prose = name.endswith((".md", ".py", ".sh", ".ipynb")) or bool(stem_words(name) & _BY_HAND_WORDS)
    return is_prose or kind_of(name) == "config"
