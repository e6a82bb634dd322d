"""The `.metadata` of a PyTorch distributed checkpoint: a pickle that places every tensor in a shard."""

from typing import BinaryIO, Final

from ckptsync.detect.formats.errors import Malformed, PastLimit
from ckptsync.detect.formats.opcodes import Opcodes
from ckptsync.detect.formats.pickle_facts import Entries, facts

MAX_SHARDS: Final = 500_000


def shard_sizes(file: BinaryIO, size: int) -> dict[str, int]:
    """Each shard's path, relative to the checkpoint, and the size at which its last tensor ends."""
    sizes: dict[str, int] = {}
    for fact in facts(Opcodes(file, 0, size)):
        match fact:
            case Entries({"relative_path": str(path), "offset": int(offset), "length": int(length)}):
                if offset < 0 or length < 0 or "\0" in path or {"", ".."} & set(path.split("/")):
                    raise Malformed(f"a tensor is placed outside the checkpoint: {path!r}")
                sizes[path] = max(sizes.get(path, 0), offset + length)
                if len(sizes) > MAX_SHARDS:
                    raise PastLimit(f"more than {MAX_SHARDS} shards")
    if not sizes:
        raise Malformed("it names no shard")
    return sizes
