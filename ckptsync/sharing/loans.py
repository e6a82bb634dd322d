"""A file that other nodes write a restore's blocks into.

A paused node may go on writing at any later time, through a descriptor that outlives a rename. So a lent file has a
name that is never used again, and becomes the staged file only once all nodes have let go. Otherwise it is copied.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress

from ckptsync.disk.files import Disk
from ckptsync.disk.scanner import STAGING_NAME


def place_of(root: str, loan: str) -> str:
    """In the run directory, which alone is known to be shared."""
    return f"{root}/{STAGING_NAME}/{loan}.lent"


def _mark_of(staged: str) -> str:
    return hashlib.sha256(os.fsencode(staged)).hexdigest()[:32]


def lend(disk: Disk, root: str, staged: str, token: str) -> str:
    """Gives the loan's name. Its file has what an earlier try left at `staged`."""
    loan = f"{_mark_of(staged)}-{token}"
    if disk.node(staged) is None:
        disk.write_at(staged, 0, b"")
    disk.rename(staged, place_of(root, loan))
    return loan


def give_back(disk: Disk, root: str, loan: str, staged: str) -> None:
    disk.rename(place_of(root, loan), staged)


def copy_back(disk: Disk, root: str, loan: str, staged: str) -> None:
    """The copy is unverified. With no room for one, the blocks are lost."""
    with suppress(OSError), disk.open(place_of(root, loan)) as file:
        try:
            disk.clone(file, staged)
        except OSError:
            disk.copy(file, staged)
    disk.remove(place_of(root, loan))


def call_in(disk: Disk, root: str, wanted: Iterable[str] = ()) -> None:
    """Ends the loans that a restore left when it was cut short. Those of the `wanted` staged files are copied back."""
    if (found := disk.node(f"{root}/{STAGING_NAME}")) is None or found.kind != "dir":
        return
    names = disk.names(f"{root}/{STAGING_NAME}")
    if loans := [name.removesuffix(".lent") for name in names if name.endswith(".lent")]:
        by_mark = {_mark_of(staged): staged for staged in wanted}
        for loan in loans:
            if (staged := by_mark.get(loan.partition("-")[0])) and disk.node(staged) is None:
                copy_back(disk, root, loan, staged)
            disk.remove(place_of(root, loan))
    disk.remove_if_empty(f"{root}/{STAGING_NAME}")
