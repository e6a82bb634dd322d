"""NeMo: Lightning's files or distributed checkpoints, each with a `<name>-unfinished` beside it during the save."""

import re
from dataclasses import replace
from typing import Final

from ckptsync.detect.claim import Claim
from ckptsync.detect.names import base
from ckptsync.detect.tree import Disk

_NAME: Final = re.compile(r".+--.+=[-0-9.a-z]+-(?:epoch|step)=[0-9]+.*")


def flag_of(path: str) -> str:
    """One flag covers a checkpoint and its `-EMA` twin."""
    return path.removesuffix(".nemo").removesuffix(".ckpt").removesuffix("-EMA") + "-unfinished"


def amend(disk: Disk, path: str, claim: Claim) -> Claim:
    flag = flag_of(path)
    if flag in disk.nodes or flag in disk.scan.excluded:
        return replace(claim, layout="nemo", lacks=f"{base(flag)} is still there")
    return replace(claim, layout="nemo", strips_old=True) if _NAME.fullmatch(base(path)) else claim
