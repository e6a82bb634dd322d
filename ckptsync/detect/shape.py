"""Which files a save has, in a form that compares with another step's."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from ckptsync.detect.names import base, is_dump_directory, kind_of
from ckptsync.detect.numbers import pattern
from ckptsync.disk.scan import Stamp

_PAGE: Final = 4096
_LEAST_COMPARED: Final = 512
_USUAL_VARIATION: Final = 0.05
# OLMo and verl keep their data loaders' positions under these names.
_NOT_DUMPS: Final = ("train.pt", "data.pt")


@dataclass(frozen=True)
class Shape:
    names: frozenset[str]
    sizes: Mapping[str, list[tuple[int, str]]]
    """By name, once its numbers are taken out: the size and path of each such file, smallest first."""

    @classmethod
    def of(cls, save: str, files: Mapping[str, Stamp]) -> "Shape":
        names = {path: name for path in files if not is_by_product(name := name_within(save, path))}
        sizes = defaultdict(list)
        for path, name in names.items():
            sizes[_blank(name)].append((files[path].size, path))
        return cls(frozenset(names.values()), {blank: sorted(found) for blank, found in sizes.items()})

    def matches(self, other: "Shape") -> bool:
        return self.sizes.keys() == other.sizes.keys() and not (self.missing_from(other) or other.missing_from(self))

    def missing_from(self, other: "Shape") -> list[str]:
        """The names here that `other` has no counterpart to."""
        short = {blank for blank, found in self.sizes.items() if len(found) > len(other.sizes.get(blank, ()))}
        return [name for name in self.names - other.names if _blank(name) in short] if short else []

    def smaller_than(self, other: "Shape") -> Iterator[str]:
        return (path for path, size, usual in self._beside(other) if size < usual)

    def shorter_than(self, other: "Shape") -> Iterator[str]:
        """The paths here of files that look cut short beside their counterparts."""
        for path, size, usual in self._beside(other):
            # A write that is killed ends with a whole page.
            is_short = size < (usual if size % _PAGE == 0 else usual * (1 - _USUAL_VARIATION))
            if is_short and (usual >= _LEAST_COMPARED or not size):
                yield path

    def _beside(self, other: "Shape") -> Iterator[tuple[str, int, int]]:
        """Each path here, with its size and its counterpart's."""
        for blank, found in self.sizes.items():
            theirs = other.sizes.get(blank, ())
            for (size, path), (usual, _) in zip(found, theirs, strict=True) if len(found) == len(theirs) else ():
                yield path, size, usual


def name_within(save: str, path: str) -> str:
    if save == ".":
        return path
    return path[len(save) + 1 :] if path.startswith(save + "/") else base(path)


def is_by_product(name: str) -> bool:
    """Whether a name within a save is that of a result or a log, which one save may have and the next not."""
    *directories, last = name.split("/")
    kind = "weights" if name in _NOT_DUMPS else kind_of(last)
    return kind in ("dump", "log") or (kind != "weights" and any(map(is_dump_directory, directories)))


def _blank(name: str) -> str:
    return "/".join(map(pattern, name.split("/")))
