"""safetensors: an 8-byte length, a JSON header that places each tensor, then the tensors.

A file that was extended to its full size and only partly filled passes. The library fills a temporary name.
"""

from typing import BinaryIO

from ckptsync.detect.formats import json_file
from ckptsync.detect.formats.errors import CutShort, Malformed
from ckptsync.detect.formats.reading import number, read_at
from ckptsync.detect.formats.verdict import Verdict, by_length


def matches(head: bytes) -> bool:
    return head[4:10] in (b'\0\0\0\0{"', b"\0\0\0\0{}")


def may_be_unstarted(head: bytes) -> bool:
    """For a file of this name only: too short to tell, or allocated with no header in it yet."""
    return b"\0\0\0\0{".startswith(head[4:]) or not any(head)


def may_have_a_huge_header(head: bytes) -> bool:
    """For a file of this name only: it begins with a length, or a header, as an encrypted file or a text does not."""
    return head[6:8] == b"\0\0" or head[8:10] == b'{"'


def check(file: BinaryIO, size: int) -> Verdict:
    header_bytes = number(read_at(file, size, 0, 8))
    if size < 8 + header_bytes:
        raise CutShort("it ends inside its header")
    header = json_file.load_at(file, size, 8, header_bytes)
    if not isinstance(header, dict):
        raise Malformed("its header is not an object")
    data_bytes = 0
    for name, tensor in header.items():
        match tensor:
            case {"data_offsets": [int(), int(end)]} if end < 1 << 64:
                data_bytes = max(data_bytes, end)
            case _ if name != "__metadata__":
                raise Malformed("a tensor has no place")
    return by_length("safetensors", size, 8 + header_bytes + data_bytes)
