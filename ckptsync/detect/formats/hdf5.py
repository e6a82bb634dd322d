"""HDF5, superblock versions 0 to 3: the superblock says where the file ends, and whether a writer has it open."""

from typing import BinaryIO, Final

from ckptsync.detect.formats.errors import CutShort, Malformed
from ckptsync.detect.formats.reading import number, read_at
from ckptsync.detect.formats.verdict import Verdict, by_length

MAGIC: Final = b"\x89HDF\r\n\x1a\n"

_FIELDS_AT: Final = {0: (13, 20, 24), 1: (13, 20, 28), 2: (9, 11, 12), 3: (9, 11, 12)}
"""By version: where the width of an address, the status flags and the first address are."""
_OPEN_FOR_WRITING: Final = 1
_READABLE_WHILE_OPEN: Final = 4


def check(file: BinaryIO, size: int) -> Verdict:
    start = _find_superblock(file, size)

    def field(offset: int, width: int = 1) -> int:
        return number(read_at(file, size, start + offset, width))

    version = field(len(MAGIC))
    if version not in _FIELDS_AT:
        raise Malformed(f"superblock version {version}")
    width_at, flags_at, addresses_at = _FIELDS_AT[version]
    width, flags = field(width_at), field(flags_at)
    base, extension, end, driver = (field(addresses_at + index * width, width) for index in range(4))
    if (driver if version < 2 else extension) != 256**width - 1 and size < end:
        return Verdict("opaque", "HDF5 that may continue in other files")
    end += start - base  # A user block may have been put in front afterwards.
    if flags & _OPEN_FOR_WRITING and size >= end:
        # Before version 3 the library does not heed the flag, so files that other writers leave it set in still load.
        if flags & _READABLE_WHILE_OPEN or (version < 3 and size == end):
            return Verdict("opaque", "HDF5 marked as open")
        raise CutShort("its writer has not closed it")
    return by_length("HDF5", size, end)


def _find_superblock(file: BinaryIO, size: int) -> int:
    """It follows the user block, whose size is zero or a power of two from 512."""
    start = 0
    while start + len(MAGIC) <= size:
        if read_at(file, size, start, len(MAGIC)) == MAGIC:
            return start
        start = max(512, 2 * start)
    raise Malformed("no superblock")
