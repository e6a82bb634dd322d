"""Reads whose position and length come from the file itself, and so cannot be trusted."""

from typing import BinaryIO

from ckptsync.detect.formats.errors import CutShort


def read_at(file: BinaryIO, size: int, offset: int, length: int) -> bytes:
    """Exactly `length` bytes from `offset`, both within the file's first `size` bytes."""
    require(size, offset + length)
    file.seek(offset)
    data = file.read(length)
    while len(data) < length:  # An unbuffered file may answer in pieces.
        more = file.read(length - len(data))
        if not more:
            raise CutShort("the file shrank while it was read")
        data += more
    return data


def require(size: int, end: int) -> None:
    """Comes before any limit of ours: a length that the file cannot hold shows it torn, however large that is."""
    if end > size:
        raise CutShort(f"{size} bytes of at least {end}")


def number(data: bytes) -> int:
    return int.from_bytes(data, "little")
