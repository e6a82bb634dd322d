"""Keeps a finished save's bytes readable after the trainer has deleted or overwritten them."""

import itertools
import resource
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from ckptsync.disk.files import GONE, Disk
from ckptsync.disk.own_links import OwnLinks
from ckptsync.disk.scan import Node
from ckptsync.transfer.jobs import Source, SourceChanged, opened


@dataclass
class Pin:
    sources: dict[str, Source] = field(default_factory=dict)
    """Where to read each file of the save."""
    releases: list[Callable[[], None]] = field(default_factory=list)
    copied: int = 0
    """Bytes that take room of their own even while the trainer keeps its files."""

    def release(self) -> None:
        while self.releases:
            self.releases.pop()()


class Pins:
    def __init__(self, disk: Disk, root: str, directory: str, budget: int | None, own_links: OwnLinks) -> None:
        self._disk = disk
        self._own_links = own_links
        self._open: set[str] = set()
        self._root = root
        self._directory = directory
        self._budget = budget
        self._numbers = itertools.count()
        self._inodes: dict[str, int] = {}
        self._seen_overwritten: set[str] = set()

    def clear(self) -> None:
        self._disk.remove(self._directory)

    def budget(self, returning: int = 0) -> int:
        """Never over half of what is free or `returning`, so that the trainer has as much as we do."""
        half = (self._disk.free_bytes(self._root) + returning) // 2
        return half if self._budget is None else min(half, self._budget)

    def unpinned(self, files: Mapping[str, Node]) -> dict[str, Source]:
        regular = (path for path, node in files.items() if node.kind == "file")
        return {path: Source(f"{self._root}/{path}", files[path].stamp_on_disk) for path in regular}

    def saw_overwritten(self, name: str) -> None:
        self._seen_overwritten.add(name)

    def was_overwritten(self, name: str) -> bool:
        return name in self._seen_overwritten

    def take(self, name: str, files: Mapping[str, Node], *, is_reused: bool) -> Pin:
        """Blocks for as long as a copy takes. Raises `SourceChanged` unless all the files are as they were checked."""
        pin = Pin()
        directory = f"{self._directory}/{next(self._numbers)}"
        originals = self.unpinned(files)

        def remove_links() -> None:
            with self._own_links.moving(originals):
                self._disk.remove(directory)

        pin.releases.append(remove_links)
        try:
            # The instant pins come first, for all the files: rotation does not wait for a copy.
            with self._own_links.moving(originals):
                pin.sources = {
                    path: self._keep(source, f"{directory}/{number}", pin)
                    for number, (path, source) in enumerate(originals.items())
                }
            in_place = [path for path in originals if is_reused and self._may_change_in_place(name, path, pin)]
            for number, path in enumerate(in_place):
                kept = pin.sources[path]
                pin.sources[path] = self._duplicate(kept, f"{directory}/copy-{number}")
                if pin.sources[path] is not kept:
                    pin.copied += kept.stamp.size
                    if kept.path.startswith(f"{directory}/"):
                        with self._own_links.moving([path]):
                            self._disk.remove(kept.path)
            for source in pin.sources.values():
                with opened(self._disk, source):
                    pass
        except BaseException:
            pin.release()
            raise
        return pin

    def _keep(self, source: Source, place: str, pin: Pin) -> Source:
        try:
            with suppress(OSError):
                self._disk.link(source.path, place)
                return Source(place, source.stamp)
            # With no descriptor left for a connection or a scan, nothing would ever commit.
            if len(self._open) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
                return source
            held, release = self._disk.hold(source.path)
        except GONE as error:
            raise SourceChanged from error
        except OSError:
            return source
        self._open.add(held)
        pin.releases += [release, lambda: self._open.discard(held)]
        return Source(held, source.stamp)

    def _may_change_in_place(self, name: str, path: str, pin: Pin) -> bool:
        """A name that came with a new inode was renamed into place, and then a link is pin enough."""
        before = self._inodes.get(path)
        try:
            self._inodes[path] = self._disk.inode(pin.sources[path].path)
        except GONE as error:
            raise SourceChanged from error
        return name in self._seen_overwritten or before in (None, self._inodes[path])

    def _duplicate(self, source: Source, place: str) -> Source:
        """A link shares its bytes with the original, so only a reflink or a copy outlives a rewrite in place."""
        with opened(self._disk, source) as file:
            try:
                self._disk.clone(file, place)
            except OSError:
                if source.stamp.size > self._disk.free_bytes(self._directory) // 2:
                    return source
                try:
                    self._disk.copy(file, place)
                except OSError:
                    return source
        node = self._disk.node(place)
        if node is None or node.size != source.stamp.size:
            raise SourceChanged
        return Source(place, node.stamp)
