"""One module for each trainer's way of putting a checkpoint on disk.

A layout is a function that looks at a directory, or at files side by side, and returns a `Claim` if they are its own.
It must know its own from the first file that gives it away, or a save cut short would be taken for an unknown layout.
"""

from collections.abc import Callable, Sequence
from typing import Final

from ckptsync.detect.claim import Claim
from ckptsync.detect.layouts import (
    accelerate,
    composer,
    dcp,
    deepspeed,
    explicit,
    huggingface,
    keras,
    lightning,
    megatron,
    orbax,
    ray,
    tensorflow,
    torchsnapshot,
    torchtitan,
)
from ckptsync.detect.tree import Disk

DirectoryLayout = Callable[[Disk, str], Claim | None]
FilesLayout = Callable[[Disk, Sequence[str]], Claim | None]

# In each list the first to answer wins, so a trainer comes before the library that it saves with.
DIRECTORY_LAYOUTS: Final[Sequence[DirectoryLayout]] = (
    explicit.claim,
    ray.claim,
    accelerate.claim,
    huggingface.claim,
    megatron.claim,
    deepspeed.claim,
    composer.claim_sharded,
    torchtitan.claim,
    dcp.claim,
    orbax.claim,
    torchsnapshot.claim,
)
PART_LAYOUTS: Final[Sequence[DirectoryLayout]] = (dcp.claim, orbax.claim, torchsnapshot.claim_marked)
FILES_LAYOUTS: Final[Sequence[FilesLayout]] = (
    huggingface.claim_export,
    composer.claim,
    keras.claim,
    tensorflow.claim,
    lightning.claim,
)
