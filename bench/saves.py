"""What the bench's trainer writes."""

import json
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path

import numpy

from bench.rig import MIB
from bench.tools import MARKER

_HEADER = 128


def weights(size: int, dtype: str = "U8") -> bytearray:
    """A safetensors file of noise, which nothing can compress."""
    length = size - _HEADER
    header = json.dumps(
        {"weight": {"dtype": dtype, "shape": [length if dtype == "U8" else length // 2], "data_offsets": [0, length]}}
    )
    data = bytearray(struct.pack("<Q", _HEADER - 8) + header.encode().ljust(_HEADER - 8))
    while len(data) < size:
        data += os.urandom(min(MIB, size - len(data)))
    return data


def floats(size: int) -> bytearray:
    """Like `weights`, but finite bfloat16 values, which the health scan has to read."""
    data = weights(size, "BF16")
    numpy.frombuffer(data, numpy.uint16, offset=_HEADER)[:] &= 0xBFFF
    return data


def write_slowly(path: Path, data: bytearray, rate: int) -> None:
    began = time.monotonic()
    with path.open("wb", buffering=0) as file:
        for offset in range(0, len(data), MIB):
            time.sleep(max(0.0, began + offset / rate - time.monotonic()))
            file.write(data[offset : offset + MIB])


def save(run: Path, step: int, shards: Iterator[bytearray] | list[bytearray]) -> str:
    """A directory, its marker last."""
    directory = run / f"checkpoint-{step}"
    directory.mkdir()
    for number, shard in enumerate(shards):
        (directory / f"shard-{number}.safetensors").write_bytes(shard)
    (directory / MARKER).write_text("done")
    return directory.name


def scatter(run: Path, count: int, size: int) -> None:
    """Loose files, a hundred to a directory."""
    for number in range(count):
        directory = run / "samples" / "".join(chr(ord("a") + int(digit)) for digit in str(number // 100))
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"sample-{number}.png").write_bytes(os.urandom(size))
