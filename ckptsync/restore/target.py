"""The directory that a restore writes into. Nothing in it is overwritten, and nothing is written through a link."""

import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ckptsync.base import paths
from ckptsync.base.log import log
from ckptsync.disk.files import Disk
from ckptsync.disk.scan import Node
from ckptsync.disk.scanner import STAGING_NAME
from ckptsync.errors import CkptsyncError, Damaged
from ckptsync.format.pointer import StoredTrainerPointer
from ckptsync.workspace.state import State


class Obstructed(CkptsyncError):
    """A file or a link stands where a directory is needed, or this disk cannot hold the name."""


class Target:
    def __init__(self, root: str, state: State, occasion: str) -> None:
        """`occasion` names the folder for what is moved aside."""
        self.root = root
        self.disk: Disk = state.disk
        self._aside = f"{state.aside}/{occasion}"
        self._moved: dict[str, str] = {}
        # A rename cannot cross mounts, and a pod's run directory is often one of its own.
        self.staging = state.staging if self.disk.same_mount(state.root, root) else f"{root}/{STAGING_NAME}"

    def node(self, path: str) -> Node | None:
        self.check_way_to(path)
        return self.disk.node(f"{self.root}/{path}")

    def check_way_to(self, path: str) -> None:
        if why := paths.why_refused(path):
            raise Obstructed(f"cannot restore {path[:200]!r}: {why}")
        if path.partition("/")[0] == STAGING_NAME:
            raise Obstructed(f"cannot restore {path!r}: ckptsync keeps that name for itself")
        for parent in reversed(list(paths.parents(path))):
            node = self.disk.node(f"{self.root}/{parent}")
            if node is None:
                return
            if node.kind != "dir":
                raise Obstructed(
                    f"cannot restore {path!r}: {self.root}/{paths.shown(parent)} is a {node.kind}, and ckptsync "
                    "writes only into real directories; move it away, or restore to another place"
                )

    def place(self, staged: str, path: str) -> None:
        if self.node(path) is not None:
            self.move_aside(path, "something else is restored under its name")
        self.disk.rename(staged, f"{self.root}/{path}")

    def move_aside(self, path: str, why: str) -> None:
        if self.node(path) is None:
            return
        place, number = f"{self._aside}/{path}", 1
        while self._is_taken(place):
            number += 1
            place = f"{self._aside}-{number}/{path}"
        self.disk.move(f"{self.root}/{path}", place)
        self._moved[path] = place
        log.warning("moved aside", path=path, to=place, cause=why)

    def found(self, path: str) -> Iterator[tuple[str, Node]]:
        """What has been moved aside from that path, and what is there now."""
        with suppress(OSError):
            for top in (top for top in (path, *paths.parents(path)) if top in self._moved):
                if node := self.disk.node(place := self._moved[top] + path.removeprefix(top)):
                    yield place, node
        with suppress(Obstructed, OSError):
            if node := self.node(path):
                yield f"{self.root}/{path}", node

    def names_found(self, directory: str) -> set[str]:
        """Those that have been moved aside too."""
        names = {posixpath.basename(path) for path in self._moved if posixpath.dirname(path) == directory}
        places = [place for place, node in self.found(directory) if node.kind == "dir"] if directory else [self.root]
        for place in places:
            with suppress(OSError):
                names.update(self.disk.names(place))
        return names

    def _is_taken(self, place: str) -> bool:
        above = (self.disk.node(parent) for parent in paths.parents(place) if parent.startswith(self._aside))
        return self.disk.node(place) is not None or any(node and node.kind != "dir" for node in above)

    def write_pointer(self, pointer: StoredTrainerPointer) -> None:
        try:
            data = pointer.text.encode(errors="surrogateescape")
        except UnicodeError as error:
            raise Damaged(f"the stored text of {pointer.path!r} is not that of any file") from error
        node = self.node(pointer.path)
        if node and node.kind == pointer.kind:
            same = node.target == pointer.text if node.target else self.disk.read(f"{self.root}/{pointer.path}") == data
            if same:
                return
        staged = self.scratch("pointer")
        if pointer.kind == "symlink":
            self.disk.symlink(pointer.text, staged)
        else:
            self.disk.write(staged, data)
        self.disk.set_attributes(staged, pointer.kind, pointer.mode, pointer.mtime_ns)
        self.place(staged, pointer.path)

    def scratch(self, name: str) -> str:
        """A free path in the staging directory."""
        self.disk.make_dirs(self.staging)
        self.disk.remove(f"{self.staging}/{name}")
        return f"{self.staging}/{name}"

    def make_durable(self, placed: Iterable[str]) -> None:
        """Or a power cut could undo a rename that the epoch record already vouches for."""
        for directory in {posixpath.dirname(path) for path in placed} | {""}:
            self.disk.sync(posixpath.join(self.root, directory))

    def needs_room_for(self, size: int, what: str) -> None:
        free = self.disk.free_bytes(self.root)
        if size > free:
            raise CkptsyncError(
                f"{what} needs {size} more bytes in {self.root}, and the disk has {free} free; "
                "make room and run this again: it carries on where it stopped"
            )
