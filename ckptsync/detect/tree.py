"""One scan as a tree, and what its files hold. No file is read twice in one state."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO, Final, NamedTuple, TypeVar, cast

from ckptsync.detect import formats
from ckptsync.detect.formats.verdict import Verdict
from ckptsync.detect.model import Opener, Share
from ckptsync.detect.names import base, join, parent
from ckptsync.disk.scan import Scan, Stamp

T = TypeVar("T")
Parser = Callable[[BinaryIO, int], T]

MTIME_TICK: Final = 2.0
_CHANGING: Final = Verdict("torn", "it changed while it was read")


class _Reading(NamedTuple):
    stamp: Stamp
    changed_at: float
    value: object


Readings = dict[str, dict[object, _Reading]]


class Disk:
    """The run directory is the empty path."""

    def __init__(self, scan: Scan, opener: Opener, readings: Readings, share: Share) -> None:
        self.share = share
        self.scan = scan
        self.nodes = scan.nodes
        self.denied: set[str] = set()
        self.has_failed_reads = False
        self._opener = opener
        self._readings = readings
        self._files: dict[str, list[str]] = defaultdict(list)
        self._directories: dict[str, list[str]] = defaultdict(list)
        self._excluded: dict[str, list[str]] = defaultdict(list)
        self._below: dict[str, list[str]] = {}
        for path, node in scan.nodes.items():
            directory, _, name = path.rpartition("/")
            (self._directories if node.kind == "dir" else self._files)[directory].append(name)
        for path in scan.excluded:
            self._excluded[parent(path)].append(base(path))
        for path in [path for path in readings if path not in scan.nodes]:
            del readings[path]

    def files(self, directory: str) -> Sequence[str]:
        """The names of its files and symlinks."""
        return self._files.get(directory, ())

    def directories(self, directory: str) -> Sequence[str]:
        return self._directories.get(directory, ())

    def excluded(self, directory: str) -> Sequence[str]:
        return self._excluded.get(directory, ())

    def tree(self, directory: str) -> list[str]:
        """The directory and all those in it, outer ones first."""
        found = [directory]
        for path in found:
            found.extend(join(path, name) for name in self.directories(path))
        return found

    def below(self, directory: str) -> list[str]:
        """The paths of the files and symlinks in it, at any depth."""
        if directory not in self._below:
            self._below[directory] = [join(path, name) for path in self.tree(directory) for name in self.files(path)]
        return self._below[directory]

    def is_file(self, path: str) -> bool:
        return path in self.nodes and self.nodes[path].kind == "file"

    def is_present(self, path: str) -> bool:
        """What the user excluded is not missing."""
        if path in self.nodes:
            return True
        while path and path not in self.scan.excluded:
            path = parent(path)
        return bool(path)

    def lacks(self, path: str) -> bool:
        """For a file of any rank, which may be on another node's disk."""
        return self.share == "whole" and not self.is_present(path)

    def newest(self, paths: Iterable[str]) -> int:
        return max((self.nodes[path].mtime_ns for path in paths), default=0)

    def link_target(self, path: str) -> str | None:
        """Where a symlink leads, or None if that is outside the run directory."""
        target = posixpath.normpath(posixpath.join(parent(path), self.nodes[path].target or "/"))
        return None if target.partition("/")[0] in ("", "..") else target

    def read(self, path: str, parser: Parser[T | None]) -> T | None:
        """What `parser` makes of a file; None if that is absent, malformed, changing or forbidden."""
        return self._read(path, parser, parser)

    def text(self, path: str) -> str | None:
        return self.read(path, _small_text)

    def verdict(self, path: str) -> Verdict:
        return self._read(path, formats.check, lambda file, size: formats.check(base(path), file, size)) or _CHANGING

    def opens(self, path: str) -> bool:
        return bool(self.read(path, _nothing))

    def _read(self, path: str, key: object, parser: Parser[T]) -> T | None:
        node = self.nodes.get(path)
        if node is None or node.kind != "file":
            return None
        known = self._readings.get(path, {}).get(key)
        if known and known.stamp == node.stamp and known.changed_at == node.changed_at:
            return cast("T | None", known.value)
        value: T | None
        try:
            with self._opener(path) as file:
                if file.seek(0, os.SEEK_END) != node.size:
                    self.has_failed_reads = True
                    return None
                file.seek(0)
                value = parser(file, node.size)
        except formats.Malformed:
            value = None
        except OSError as error:
            self.has_failed_reads = True
            if isinstance(error, PermissionError):
                self.denied.add(path)
            return None
        # A writer that seeks back can mend a file within one tick of mtime, and leave its stamp as it was.
        is_bad = value is None or (isinstance(value, Verdict) and value.state == "torn")
        if not is_bad or self.scan.at - node.changed_at >= MTIME_TICK:
            self._readings.setdefault(path, {})[key] = _Reading(node.stamp, node.changed_at, value)
        return value


def _nothing(file: BinaryIO, size: int) -> bool:
    return True


def _small_text(file: BinaryIO, size: int) -> str | None:
    if size > 1 << 22:
        return None
    data = file.read(size)
    if len(data) < size:  # Or a file that is being written again would be remembered as empty.
        raise OSError("it was cut short while it was read")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None
