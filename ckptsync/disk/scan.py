"""What one scan of the run directory found."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

Kind = Literal["file", "symlink", "dir"]


class Stamp(NamedTuple):
    """Tells one state of a file from the next. No inode or ctime: a restore cannot set them, and a pin moves ctime."""

    size: int
    mtime_ns: int


@dataclass(slots=True, unsafe_hash=True)
class Node:
    """Never changed. It is not frozen only because that would add a quarter to the time of a scan."""

    kind: Kind
    size: int
    mtime_ns: int
    mode: int
    changed_at: float
    """When, by our clock, it was first seen in this state. A file server's clock may disagree with ours."""
    target: str | None = None
    """A symlink's text. An absolute link into the run directory is given as the relative link to the same place."""
    ctime_ns: int = field(default=0, compare=False)
    """Moves with every write, whatever the writer does to the mtime; and with a link or a chmod. 0 if it is unknown."""
    old_mtime_ns: int | None = None
    """The mtime on disk, of a file that got new bytes and kept it. `mtime_ns` is then when that happened."""

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.size, self.mtime_ns)

    @property
    def stamp_on_disk(self) -> Stamp:
        return Stamp(self.size, self.mtime_ns if self.old_mtime_ns is None else self.old_mtime_ns)


class Amendment(NamedTuple):
    before: Mapping[str, Node]
    after: Mapping[str, Node]
    paths: Collection[str]


@dataclass(frozen=True)
class Scan:
    """Paths are relative to the run directory, joined by `/`. The run directory itself is not among the nodes."""

    root: str
    at: float
    """When the walk began."""
    nodes: Mapping[str, Node]
    excluded: Mapping[str, Node] = field(default_factory=dict)
    """Never synced, but evidence: a temporary file shows a save under way. Such a directory is not entered."""
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """Directories that could not be listed in full, each with the cause."""
    amends: Amendment | None = field(default=None, compare=False, repr=False)

    def amended(self, files: Mapping[str, Node], at: float) -> "Scan":
        """The next scan, if only these files have changed, and no name has come or gone."""
        nodes = dict(self.nodes)
        nodes.update(files)
        return replace(self, at=at, nodes=nodes, amends=Amendment(self.nodes, nodes, tuple(files)))

    def changed_since(self, before: "Scan | None") -> Collection[str] | None:
        """The files that differ, if this amends `before`. If not, anything may."""
        amends = self.amends
        return (
            amends.paths if amends and before and amends.before is before.nodes and amends.after is self.nodes else None
        )


def has_moved(gone: Iterable[Node], found: Iterable[Node]) -> bool:
    """Whether one of the files that have gone is among those found, as a rename leaves it."""
    stamps = {node.stamp for node in gone if node.kind == "file" and node.size}
    return any(node.kind == "file" and node.stamp in stamps for node in found)
