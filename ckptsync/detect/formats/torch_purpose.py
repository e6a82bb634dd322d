"""What a torch.save file is for, by the keys in its pickle. That comes first, so an unfinished file shows it too."""

import re
from typing import BinaryIO, Final, Literal

from ckptsync.detect.formats import torch_legacy

Purpose = Literal["state", "model", "unclear", "data"]
"""`state` has an optimizer's too. `data` is tensors under no key that a model or a training loop would use."""

MAX_BYTES: Final = 4 << 20
_BLOCK: Final = 1 << 14
_FIRST_RECORD: Final = re.compile(rb"PK\x03\x04.{26}[^/]{1,255}/data\.pkl", re.DOTALL)
_END_OF_RECORD: Final = re.compile(rb"PK(?:\x07\x08|\x03\x04)")
_MODEL: Final = re.compile(rb"[.\0](?:weight|bias)(?![s_])|state_dict")
_TRAINING: Final = re.compile(rb"weight|state|model|optim|param|step|epoch|iter|net|lora|loss", re.IGNORECASE)


def purpose(file: BinaryIO, size: int) -> Purpose | None:
    """None if torch.save did not write it."""
    keys = file.read(min(size, _BLOCK))
    if torch_legacy.matches(keys):
        return _by_keys(keys, is_all=False)
    first = _FIRST_RECORD.match(keys)
    if first is None:
        return None
    keys = keys[first.end() :]
    while not (end := _END_OF_RECORD.search(keys)) and len(keys) < MAX_BYTES and (more := file.read(len(keys) + 1)):
        keys += more
    return _by_keys(keys[: end.start()] if end else keys, is_all=end is not None)


def _by_keys(keys: bytes, is_all: bool) -> Purpose:
    if b"param_groups" in keys:
        return "state"
    if _MODEL.search(keys):
        return "model"
    return "data" if is_all and not _TRAINING.search(keys) else "unclear"
