"""A plain pickle, protocol 2 or later."""

from typing import BinaryIO, Final

from ckptsync.detect.formats.opcodes import Opcodes
from ckptsync.detect.formats.verdict import Verdict, by_length

MAGICS: Final = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


def check(file: BinaryIO, size: int) -> Verdict:
    opcodes = Opcodes(file, 0, size)
    for _, argument in opcodes:
        # joblib puts raw arrays between the opcodes. Read as opcodes, they could make a whole file look cut short.
        if isinstance(argument, str) and "joblib.numpy_pickle" in argument:
            return Verdict("opaque", "joblib pickle")
    return by_length("pickle", size, opcodes.position)
