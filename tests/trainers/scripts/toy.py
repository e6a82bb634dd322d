"""What the trainer scripts share. Each is run as `script.py RUN_DIR [OPTION...]`."""

import hashlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy

STEPS = int(os.environ.get("TRAINER_STEPS", "12"))
SAVE_EVERY = 3
KEEP = 2
WIDTH = 64


def arguments() -> tuple[Path, list[str]]:
    return Path(sys.argv[1]), sys.argv[2:]


def batch(step: int, rank: int = 0) -> tuple[numpy.ndarray, numpy.ndarray]:
    inputs = numpy.random.default_rng([step, rank]).standard_normal((4, WIDTH), dtype=numpy.float32)
    return inputs, numpy.sin(inputs)


def numbered(directory: Path, pattern: str) -> list[Path]:
    """The matches in the order of the number in their names."""
    return sorted(directory.glob(pattern), key=lambda path: int("".join(filter(str.isdigit, path.name))))


def digest(arrays: Iterable[object]) -> str:
    return hashlib.sha256(b"".join(numpy.asarray(array).tobytes() for array in arrays)).hexdigest()


def report(resumed_from: int, weights: str) -> None:
    print(f"\nresumed from step {resumed_from}\nweights {weights}", flush=True)
