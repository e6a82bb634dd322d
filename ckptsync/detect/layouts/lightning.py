"""Lightning: one `.ckpt` file holds everything."""

from collections.abc import Sequence

from ckptsync.detect.claim import Claim
from ckptsync.detect.names import base, is_helper
from ckptsync.detect.numbers import numbers_in
from ckptsync.detect.tree import Disk


def claim(disk: Disk, files: Sequence[str]) -> Claim | None:
    name = base(files[0])
    if len(files) > 1 or not name.endswith(".ckpt") or is_helper(name) or numbers_in(name).ranked:
        return None
    return Claim("lightning", alone=True)
