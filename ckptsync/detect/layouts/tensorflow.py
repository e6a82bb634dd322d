"""TensorFlow: `<prefix>.data-K-of-N` shards, then `<prefix>.index`; a file `checkpoint` names the newest prefix."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import BinaryIO, Final

from ckptsync.detect.claim import Claim, Signal, some
from ckptsync.detect.names import base, join
from ckptsync.detect.tree import Disk

TRACKER: Final = "checkpoint"
_SHARD: Final = re.compile(r"(.+)\.data-[0-9]{5}-of-([0-9]{5})", re.DOTALL)
_NEWEST: Final = re.compile(r'model_checkpoint_path: "(.*)"')
_TABLE_MAGIC: Final = (0xDB4775248B80FB57).to_bytes(8, "little")


def bundles(disk: Disk, directory: str) -> list[list[str]]:
    """The names of each save's files, the index first."""
    shards = defaultdict(list)
    for name in disk.files(directory):
        if ".data-" in name and (match := _SHARD.fullmatch(name)):
            shards[match[1]].append(name)
    return [
        [name for name in (f"{prefix}.index", *sorted(names), f"{prefix}.meta") if join(directory, name) in disk.nodes]
        for prefix, names in shards.items()
    ]


def claim(disk: Disk, files: Sequence[str]) -> Claim | None:
    match = next((match for path in files if (match := _SHARD.fullmatch(path))), None)
    if match is None:
        return None
    index, count = f"{match[1]}.index", int(match[2])
    shards = {f"{match[1]}.data-{shard:05d}-of-{count:05d}" for shard in range(count)}
    if missing := [base(path) for path in (index, *shards) if not disk.is_present(path)]:
        return Claim("tensorflow", f"lacks {some(missing)}")
    if not disk.read(index, _ends_with_magic):
        return Claim("tensorflow", f"{base(index)} is not whole")
    signal = Signal(base(index), disk.nodes[index].mtime_ns, shards.__contains__)
    return Claim("tensorflow", signal=signal, markers=(index,), listed=files, sized=shards)


def index_named(text: str) -> str | None:
    return f"{match[1]}.index" if (match := _NEWEST.match(text)) else None


def _ends_with_magic(file: BinaryIO, size: int) -> bool:
    file.seek(max(size - len(_TABLE_MAGIC), 0))
    return file.read(len(_TABLE_MAGIC)) == _TABLE_MAGIC
