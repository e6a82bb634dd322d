"""A zip that torch did not write: `.npz` and `.keras`."""

from collections.abc import Callable, Mapping
from typing import BinaryIO, Final

from ckptsync.detect.formats import PastLimit, zip_archive
from ckptsync.detect.formats.reading import read_at
from ckptsync.detect.formats.zip_archive import Member
from ckptsync.health.formats.placing import moved, part, require_few
from ckptsync.health.tensors import Contents, Tensor

MAX_INFLATED_BYTES: Final = 16 << 20
"""Inflating costs some twenty times as much as scanning."""
_TOO_LARGE: Final = f"it is compressed, and holds more than {MAX_INFLATED_BYTES >> 20} MiB"


def contents(
    file: BinaryIO, size: int, members: Mapping[bytes, Member], read: Callable[[str, BinaryIO, int], Contents]
) -> Contents:
    """`read` gives a member's contents."""
    require_few(len(members))
    if sum(member.packed_size for member in members.values() if member.method) > MAX_INFLATED_BYTES:
        raise PastLimit(_TOO_LARGE)
    tensors: list[Tensor] = []
    unread, inflated = "", 0
    for name, member in members.items():
        holder, start, end = zip_archive.locate(file, size, member)
        if member.method and (inflated := inflated + end) > MAX_INFLATED_BYTES:
            raise PastLimit(_TOO_LARGE)
        found = read(name.decode(errors="replace"), part(holder, start), end - start)
        unread = unread or found.unread
        tensors += (_scanned(tensor, holder) if member.method else moved(tensor, start) for tensor in found.tensors)
        require_few(len(tensors))
    return Contents(tensors, unread=unread)


def _scanned(tensor: Tensor, inflated: BinaryIO) -> Tensor:
    """Here and now, because these bytes are not the file's."""
    from ckptsync.health.scan import Scanner

    if (span := tensor.span) is None:
        return tensor
    scanner = Scanner([span], span.offset)
    scanner.update(read_at(inflated, span.offset + span.length, span.offset, span.length))
    return tensor._replace(span=None, tally=scanner.tallies[0])
