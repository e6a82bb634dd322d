"""Which files a save has, in a form that compares with another step's."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ckptsync.detect.names import base, is_dump_directory, kind_of
from ckptsync.detect.numbers import pattern


@dataclass(frozen=True)
class Shape:
    names: frozenset[str]
    counts: frozenset[tuple[str, int]]
    """How many files have each name, once its numbers are taken out."""

    @classmethod
    def of(cls, save: str, files: Iterable[str]) -> "Shape":
        names = frozenset(name for path in files if not is_by_product(name := name_within(save, path)))
        return cls(names, frozenset(Counter(map(_blank, names)).items()))

    def matches(self, other: "Shape") -> bool:
        return self.counts == other.counts

    def missing_from(self, other: "Shape") -> list[str]:
        """The names here that `other` has no counterpart to."""
        short = Counter(dict(self.counts)) - Counter(dict(other.counts))
        return [name for name in self.names - other.names if _blank(name) in short]


def name_within(save: str, path: str) -> str:
    if save == ".":
        return path
    return path[len(save) + 1 :] if path.startswith(save + "/") else base(path)


def is_by_product(name: str) -> bool:
    """Whether a name within a save is that of a result or a log, which one save may have and the next not."""
    *directories, last = name.split("/")
    kind = kind_of(last)
    return kind in ("dump", "log") or (kind != "weights" and any(map(is_dump_directory, directories)))


def _blank(name: str) -> str:
    return "/".join(map(pattern, name.split("/")))
