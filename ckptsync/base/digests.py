"""The hash of a block. A digest names its algorithm, so whoever checks one needs no setting."""

import hashlib
from typing import Final, Literal

from blake3 import blake3

Algorithm = Literal["blake3", "sha256"]
Digest = str
"""`blake3:` and hex digits; or, for SHA-256, the digits alone."""

BLAKE3: Final = "blake3:"


class Hasher:
    def __init__(self, algorithm: Algorithm) -> None:
        self._prefix, state = (BLAKE3, blake3()) if algorithm == "blake3" else ("", hashlib.sha256())
        self.update, self._hexdigest = state.update, state.hexdigest

    def digest(self) -> Digest:
        return self._prefix + self._hexdigest()


def algorithm_of(digest: Digest) -> Algorithm:
    return "blake3" if digest.startswith(BLAKE3) else "sha256"


def digits_of(digest: Digest) -> str:
    return digest.removeprefix(BLAKE3)


def named(algorithm: Algorithm, digits: str) -> Digest:
    return BLAKE3 + digits if algorithm == "blake3" else digits


def has_digest(data: bytes, digest: Digest) -> bool:
    hasher = Hasher(algorithm_of(digest))
    hasher.update(data)
    return hasher.digest() == digest
