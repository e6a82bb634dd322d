"""What a replayed trainer is made of: the file operations of its nth save, and its rule for loading."""

import fnmatch
import json
import posixpath
import random
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tests.invented.operations import MakeDir, Rename, Write
from tests.simulation.disk import RUN
from tests.support.files import dcp_metadata, safetensors, torch_zip

WEIGHTS = 3000
"""The size of a file of weights. The product's limit on a small file is scaled down to lie below it."""


class Hardlink(NamedTuple):
    path: str
    target: str
    """From the run directory."""

    def steps(self, volume):
        yield lambda: volume.attach(f"{RUN}/{self.path}", volume.get(f"{RUN}/{self.target}"))


class Crash(Exception):
    """The trainer would not start."""


@dataclass(frozen=True)
class Tree:
    """The run directory as a trainer finds it."""

    entries: Mapping[str, bytes | str | None]
    """A file's bytes, a link's target, or None for a directory."""
    resume_from: str | None = None

    @classmethod
    def of(cls, volume, resume_from=None):
        inodes = {path[len(RUN) + 1 :]: inode for path, inode in volume.inodes.items() if path.startswith(f"{RUN}/")}
        return cls(
            {path: each.data if each.kind == "file" else each.target for path, each in inodes.items()}, resume_from
        )

    def real(self, path: str) -> str:
        parts = path.split("/")
        for end in range(1, len(parts) + 1):
            if isinstance(target := self.entries.get("/".join(parts[:end])), str):
                return self.real(posixpath.normpath("/".join([*parts[: end - 1], target, *parts[end:]])))
        return path

    def has(self, path: str) -> bool:
        return self.real(path) in self.entries

    def read(self, path: str) -> bytes:
        if not isinstance(data := self.entries.get(self.real(path)), bytes):
            raise Crash(f"there is no file {path}")
        return data

    def text(self, path: str) -> str:
        return self.read(path).decode(errors="replace").strip()

    def glob(self, pattern: str) -> list[str]:
        depth = pattern.count("/")
        return sorted(path for path in self.entries if path.count("/") == depth and fnmatch.fnmatchcase(path, pattern))

    def highest(self, pattern: str, where: Callable[[str], object] = bool) -> str | None:
        """By the numbers in its path."""
        return max(filter(where, self.glob(pattern)), key=numbers, default=None)

    def under(self, directory: str | None) -> list[str]:
        if directory is None:
            return []
        prefix = f"{self.real(directory)}/"
        if not (files := [path for path, data in self.entries.items() if path.startswith(prefix) and data is not None]):
            raise Crash(f"there is nothing in {directory}")
        return sorted(files)

    def if_there(self, *paths: str) -> list[str]:
        return list(filter(self.has, paths))


@dataclass(frozen=True)
class Layout:
    save: Callable[..., Iterable]
    """Takes which save it is, from 1. With `starts`, also which launch."""
    load: Callable[[Tree], list[str]]
    """The files that it reads; none if it starts from step 0."""
    step: Callable[[int], int] | None = lambda n: 100 * n
    """What a user would give `resume --step` for that save; None if it states none."""
    told: Callable[..., str] | None = None
    """For a trainer that must be given a path: one that serves for that save."""
    starts: Callable[[int], Iterable] | None = None
    """For a trainer whose names differ at each launch: what it writes first."""


def numbers(path: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", path)]


def torch_save(path: str, n: int, *, key: str = "weight", step: int | None = None, size: int = WEIGHTS) -> Write:
    return Write(path, torch_zip((posixpath.basename(path), key, n), size, step, key=key))


def save_file(path: str, n: int):
    """The safetensors library fills a temporary file."""
    staged = posixpath.join(posixpath.dirname(path), f".tmp{noise(4, path, n)[1:].hex()}")
    yield Write(staged, safetensors((path, n), WEIGHTS))
    yield Rename(staged, path)


def dump(path: str, **document: object) -> Write:
    return Write(path, json.dumps(document).encode())


def text(path: str, words: object) -> Write:
    return Write(path, str(words).encode())


def by_rename(write: Write, temporary: str | None = None):
    yield Write(temporary or f"{write.path}.tmp", write.data)
    yield Rename(temporary or f"{write.path}.tmp", write.path)


def dcp_save(directory: str, n: int, ranks: int = 2):
    shards = {f"__{rank}_0.distcp": WEIGHTS + rank for rank in range(ranks)}
    yield MakeDir(directory)
    for name, size in shards.items():
        yield Write(f"{directory}/{name}", noise(size, posixpath.basename(directory), name, n))
    yield from by_rename(Write(f"{directory}/.metadata", dcp_metadata(shards)))


def noise(size: int, *seed: object) -> bytes:
    # The first byte is fixed so that no seed makes the start of a known format.
    return b"\x01" + random.Random(repr(seed)).randbytes(size - 1)
