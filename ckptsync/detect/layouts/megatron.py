"""Megatron-LM: `iter_NNNNNNN`, then its number in the tracker beside it."""

import re
from dataclasses import replace
from typing import Final

from ckptsync.detect.claim import Claim, pointer_file
from ckptsync.detect.layouts import dcp
from ckptsync.detect.layouts.tracker import tracked
from ckptsync.detect.names import base, is_payload, join, parent
from ckptsync.detect.tree import Disk

TRACKER: Final = "latest_checkpointed_iteration.txt"
_NAME: Final = re.compile(r"iter_([0-9]{7,18})|release")


def claim(disk: Disk, directory: str) -> Claim | None:
    match = _NAME.fullmatch(base(directory))
    if not match:
        return None
    tracker = join(parent(directory), TRACKER)
    has_ranks = any(name.startswith("mp_rank_") for name in disk.directories(directory))
    sharded = dcp.claim(disk, directory)
    if not (has_ranks or tracker in disk.nodes or "common.pt" in disk.files(directory) or (sharded and match[1])):
        return None
    text = str(int(match[1])) if match[1] else "release"
    found = replace(sharded or Claim(""), layout="megatron", pointers=(pointer_file(tracker, text),))
    if not any(map(is_payload, disk.below(directory))):
        return replace(found, lacks="has no weights yet")
    return tracked(
        disk,
        found,
        directory,
        tracker=tracker,
        named=directory_named(disk.text(tracker) or ""),
        covers=lambda path: is_payload(path) and "tokenizer" not in path[len(directory) :],
        conclusive=True,
    )


def directory_named(text: str) -> str | None:
    text = text.strip()
    return f"iter_{int(text):07d}" if re.fullmatch("[0-9]{1,18}", text) else text if text == "release" else None
