"""The Hugging Face Trainer's `checkpoint-N`, ended by `trainer_state.json`; and what `save_pretrained` writes."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import BinaryIO, Final, NamedTuple

from ckptsync.detect.claim import Claim, Signal, some
from ckptsync.detect.formats import json_marker, torch_zip
from ckptsync.detect.names import base, is_helper, is_payload, join, kind_of, parent
from ckptsync.detect.numbers import as_step, finite_metrics
from ckptsync.detect.tree import Disk

_MARKER: Final = "trainer_state.json"
_ARGUMENTS: Final = "training_args.bin"
_INCOMPLETE: Final = "checkpoint-is-incomplete.txt"
_SHARDED: Final = "pytorch_model_fsdp"
"""With sharded weights it writes no `training_args.bin`."""
_MOST_RANKS: Final = 1 << 18
_NAME: Final = re.compile(r"checkpoint-[0-9]+")
_RANK_FILE: Final = re.compile(r"rng_state_[0-9]+\.pth")
_WEIGHTS: Final = re.compile(
    r"((?:adapter_|(?:diffusion_)?pytorch_)?model)(?:-[0-9]+-of-([0-9]+))?(\.safetensors|\.bin)"
)
_CONFIGS: Final = ("config.json", "adapter_config.json")
_BESIDE_WEIGHTS: Final = re.compile(
    r"(?:(?:adapter|generation|tokenizer|preprocessor|processor)_)?config\.json|.*model\.(?:safetensors|bin)\.index\.json"
    r"|tokenizer\.(?:json|model)|vocab\.(?:json|txt)|merges\.txt|spiece\.model|(?:special_tokens_map|added_tokens)\.json"
    r"|chat_template\.jinja|training_args\.bin"
)
_TRAINING_STATE: Final = (
    "optimizer.pt",
    "optimizer.bin",
    "scheduler.pt",
    "scaler.pt",
    "rng_state.pth",
    "rng_state_0.pth",
)


class _State(NamedTuple):
    step: int | None
    best: str | None
    metrics: dict[str, float]


def claim(disk: Disk, directory: str) -> Claim | None:
    names = disk.files(directory)
    if not _is_trainers(disk, directory, names):
        return None
    marker = join(directory, _MARKER)
    if disk.is_present(join(directory, _INCOMPLETE)):
        return Claim("huggingface", f"{_INCOMPLETE} is still there")
    state = disk.read(marker, _state)
    if state is None:
        return Claim("huggingface", f"{_MARKER} is {'not whole' if marker in disk.nodes else 'missing'}")
    rank_files = [name for name in names if _RANK_FILE.fullmatch(name)]
    ranks = disk.read(join(directory, _ARGUMENTS), _world_size) if rank_files else 1
    obsolete = _of_former_ranks(disk, directory, rank_files, ranks) if ranks else set()
    rank_files = [name for name in rank_files if join(directory, name) not in obsolete]
    # A single process writes `rng_state.pth`, so a numbered file means at least two.
    count = max(min(ranks or 0, _MOST_RANKS), len(rank_files), 2) if rank_files else 0
    expected = [f"rng_state_{rank}.pth" for rank in range(count)]
    missing = [name for name in expected if disk.lacks(join(directory, name))]
    # Nothing says which of the ranks are this node's, so there a late one shows only beside the last save.
    is_listed = ranks is not None and disk.share == "whole"
    missing += _missing_weights(disk, directory, names)
    inner = disk.directories(directory)
    if not inner and not any(is_payload(name) and not is_helper(name) for name in (*names, *disk.excluded(directory))):
        missing.append("the weights")
    return Claim(
        "huggingface",
        lacks=f"lacks {some(missing)}" if missing else "",
        signal=Signal(_MARKER, disk.nodes[marker].mtime_ns, _precedes_marker, conclusive=is_listed),
        markers=(marker,),
        listed={join(directory, name) for name in expected},
        obsolete=obsolete,
        accounts_for=lambda name: is_listed and name.startswith("rng_state") and _has_rng(names),
        expects={join(directory, name): None for name in expected} if ranks and expected else None,
        step=state.step,
        role=None if inner or any(map(is_helper, (*names, *disk.excluded(directory)))) else "export",
        needs=(state.best,) if state.best else (),
        metrics=state.metrics,
    )


def export_files(disk: Disk, directory: str) -> list[str]:
    """The names that `save_pretrained` wrote among others, the weights first; or none."""
    names = disk.files(directory)
    if not any(name in names for name in _CONFIGS):
        return []
    weights = sorted(name for name in names if _WEIGHTS.fullmatch(name) and disk.is_file(join(directory, name)))
    # With an optimizer beside them, they are a home-made checkpoint.
    if not weights or any(kind_of(name) == "weights" and is_helper(name) for name in names):
        return []
    return weights + [name for name in names if _BESIDE_WEIGHTS.fullmatch(name)]


def claim_export(disk: Disk, files: Sequence[str]) -> Claim | None:
    names = [base(path) for path in files]
    if not _WEIGHTS.fullmatch(names[0]) or not any(name in names for name in _CONFIGS):
        return None
    missing = _missing_weights(disk, parent(files[0]), names)
    found = Claim("huggingface-export", f"lacks {some(missing)}" if missing else "", listed=files)
    indexes = [name for name in missing if name.endswith(".index.json") and name not in names]
    if missing and missing == indexes and all(_numbered_shards(index, names) <= set(names) for index in indexes):
        found = replace(found, lacks="", unproven=found.lacks)  # Some trainers never write one.
    return found if any(map(is_helper, names)) else replace(found, role="export")


def _is_trainers(disk: Disk, directory: str, names: Collection[str]) -> bool:
    if _NAME.fullmatch(base(directory)):
        if _MARKER in names or _ARGUMENTS in names or any(map(_RANK_FILE.fullmatch, names)):
            return True
        # A home-made loop may use the same names and never write the marker. Its second save shows that.
        return disk.is_present(join(directory, _INCOMPLETE))
    # `save_state` puts the marker into the run directory too, beside the checkpoints.
    has_state = _MARKER in names and any(name in names for name in _TRAINING_STATE)
    return has_state and not any(map(_NAME.fullmatch, disk.directories(directory)))


def may_be_begun(disk: Disk, directory: str) -> bool:
    """Whether it holds just what the Trainer writes before `training_args.bin` gives it away."""
    names, inner = disk.files(directory), disk.directories(directory)
    if _NAME.fullmatch(base(directory)) and any(name.startswith(_SHARDED) for name in (*names, *inner)):
        return True
    return (
        bool(_NAME.fullmatch(base(directory)))
        and any(name in names for name in _CONFIGS)
        and all(_WEIGHTS.fullmatch(name) or _BESIDE_WEIGHTS.fullmatch(name) or name == "README.md" for name in names)
    )


def _of_former_ranks(disk: Disk, directory: str, rank_files: Sequence[str], ranks: int) -> set[str]:
    """What a try at this step with more processes left behind."""
    current = {f"rng_state_{rank}.pth" for rank in range(min(ranks, _MOST_RANKS))} if ranks > 1 else set()
    others = (join(directory, name) for name in rank_files if name not in current)
    return {path for path in others if disk.nodes[path].mtime_ns < disk.nodes[join(directory, _ARGUMENTS)].mtime_ns}


def _has_rng(names: Collection[str]) -> bool:
    return "rng_state.pth" in names or "rng_state_0.pth" in names


def _precedes_marker(path: str) -> bool:
    name = base(path)
    return name in _TRAINING_STATE or bool(_WEIGHTS.fullmatch(name) or _BESIDE_WEIGHTS.fullmatch(name))


def _missing_weights(disk: Disk, directory: str, names: Collection[str]) -> list[str]:
    indexes = {f"{m[1]}{m[3]}.index.json" for name in names if (m := _WEIGHTS.fullmatch(name)) and m[2]}
    indexes.update(name for name in names if name.endswith((".safetensors.index.json", ".bin.index.json")))
    missing = []
    for index in indexes:
        shards = disk.read(join(directory, index), _shards)
        if shards is not None and not shards:
            shards = _numbered_shards(index, names)
        missing += [index] if shards is None else [s for s in shards if not disk.is_present(join(directory, s))]
    return missing


def _numbered_shards(index: str, names: Collection[str]) -> frozenset[str]:
    """For an index that is too large to read: `model-00001-of-00003` says which others there are."""
    found = (m for name in names if (m := _WEIGHTS.fullmatch(name)) and m[2] and index == f"{m[1]}{m[3]}.index.json")
    m = next(found, None)
    count = min(int(m[2]), _MOST_RANKS) if m else 0
    return frozenset(f"{m[1]}-{shard + 1:05d}-of-{m[2]}{m[3]}" for shard in range(count) if m)


def _world_size(file: BinaryIO, size: int) -> int | None:
    return as_step(torch_zip.plain_values(file, size, ["num_processes"]).get("num_processes"))


def _shards(file: BinaryIO, size: int) -> frozenset[str]:
    weight_map = json_marker.load(file, size).get("weight_map")
    return frozenset(map(str, weight_map.values())) if isinstance(weight_map, dict) else frozenset()


def _state(file: BinaryIO, size: int) -> _State:
    state = json_marker.load(file, size)
    step, best, history = (
        as_step(state.get("global_step")),
        state.get("best_model_checkpoint"),
        state.get("log_history"),
    )
    if isinstance(state, json_marker.Abridged):
        history = list(state.last_objects())
    metrics: dict[str, float] = {}
    for entry in history if isinstance(history, list) else ():
        # An earlier step's evaluation says nothing of these weights.
        if isinstance(entry, dict) and entry.get("step") == step:
            metrics |= finite_metrics(entry)
    metrics.pop("step", None)
    return _State(step, best if isinstance(best, str) else None, metrics)
