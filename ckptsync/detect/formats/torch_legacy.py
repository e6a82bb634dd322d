"""torch.save's format before the zip: five pickles, then each storage as an 8-byte count and its elements."""

from typing import BinaryIO, Final

from ckptsync.detect.formats import torch_pickle
from ckptsync.detect.formats.opcodes import Opcodes
from ckptsync.detect.formats.verdict import Verdict, by_length

_MAGIC_NUMBER: Final = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_ELEMENT_BYTES: Final = {
    f"{kind}Storage": width
    for width, kinds in {
        1: "Untyped Byte Char Bool QInt8 QUInt8",
        2: "Half BFloat16 Short",
        4: "Float Int QInt32",
        8: "Double Long ComplexFloat",
        16: "ComplexDouble",
    }.items()
    for kind in kinds.split()
}


def matches(head: bytes) -> bool:
    return head.startswith(b"\x80") and _MAGIC_NUMBER in head[:24]


def check(file: BinaryIO, size: int) -> Verdict:
    opcodes = Opcodes(file, 0, size)
    _skip_pickles(opcodes, 3)  # The magic number, the format's version, the machine's type sizes.
    contents = torch_pickle.read(opcodes)
    _skip_pickles(opcodes, 1)  # The order of the storages.
    stated = opcodes.position
    for storage in contents.storages.values():
        width = _ELEMENT_BYTES.get(storage.type_name.rpartition(".")[2])
        if width is None:
            return Verdict("opaque", "legacy torch file: a storage of unknown type")
        stated += 8 + storage.elements * width
    return by_length("legacy torch file", size, stated, contents.step)


def _skip_pickles(opcodes: Opcodes, count: int) -> None:
    for _ in range(count):
        for _ in opcodes:
            pass
