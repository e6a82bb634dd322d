"""torchtitan: distributed checkpoints in `step-N`, of which the last holds only the weights."""

import re
from dataclasses import replace
from typing import BinaryIO, Final

from ckptsync.detect.claim import Claim
from ckptsync.detect.layouts import dcp
from ckptsync.detect.names import base, join, parent
from ckptsync.detect.tree import Disk

_NAME: Final = re.compile(r"step-[0-9]+")
_BLOCK: Final = 1 << 20


def claim(disk: Disk, directory: str) -> Claim | None:
    if not _NAME.fullmatch(base(directory)) or base(parent(directory)) not in ("checkpoint", ""):
        return None
    found = dcp.claim(disk, directory)
    if found is None or found.lacks:
        return found
    # Other scripts use these names too, and resume from whatever they save.
    if parent(directory) and disk.read(join(directory, ".metadata"), _has_training_state) is False:
        return replace(found, role="export")
    return found


def _has_training_state(file: BinaryIO, size: int) -> bool | None:
    """None if the keys are not those of a torchtitan model."""
    is_titan, tail = False, b""
    while block := file.read(_BLOCK):
        window, tail = tail + block, block[-32:]
        if b"train_state" in window or b"optimizer" in window:
            return True
        is_titan = is_titan or b"tok_embeddings" in window
    return False if is_titan else None
