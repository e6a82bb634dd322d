"""Accelerate's `save_state`: no marker, but every rank ends with its `random_states_<rank>.pkl`."""

import re
from typing import Final

from ckptsync.detect.claim import Claim, some
from ckptsync.detect.names import base, is_helper, is_payload, join, parent
from ckptsync.detect.tree import Disk

_RANK_FILE: Final = re.compile(r"random_states_[0-9]+\.pkl")
_AUTOMATIC: Final = re.compile(r"checkpoint_[0-9]+")


def claim(disk: Disk, directory: str) -> Claim | None:
    names = disk.files(directory)
    ranks = sum(1 for name in names if _RANK_FILE.fullmatch(name))
    if not ranks and "optimizer.bin" not in names:
        return None
    if "training_args.bin" in names or "trainer_state.json" in names:
        return None
    if not ranks and not (_AUTOMATIC.fullmatch(base(directory)) and base(parent(directory)) == "checkpoints"):
        return None
    expected = [f"random_states_{rank}.pkl" for rank in range(max(ranks, 1))]
    missing = [name for name in expected if not disk.is_present(join(directory, name))]
    if not any(
        is_payload(path) and not is_helper(path) for path in (*disk.below(directory), *disk.excluded(directory))
    ):
        missing.append("the weights")
    return Claim("accelerate", f"lacks {some(missing)}" if missing else "")


def may_be_begun(disk: Disk, directory: str) -> bool:
    """Whether it holds just the weights, which come first, under one of Accelerate's automatic names."""
    is_named = bool(_AUTOMATIC.fullmatch(base(directory))) and base(parent(directory)) == "checkpoints"
    return is_named and list(disk.files(directory)) == ["model.safetensors"]
