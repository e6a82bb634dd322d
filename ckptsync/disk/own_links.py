"""Tells the ctimes that our own hard links have moved from those that a writer has."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress

from ckptsync.disk.files import Disk


class OwnLinks:
    """Without it, every checkpoint would be hashed a second time once its pin had gone."""

    def __init__(self, disk: Disk, root: str) -> None:
        self._disk = disk
        self._root = root
        self._moves: dict[str, dict[int, int]] = {}
        self._under_way: Counter[str] = Counter()

    @contextmanager
    def moving(self, paths: Iterable[str]) -> Iterator[None]:
        """Around the making or the removal of links to these files."""
        before = {path: self.ctime(path) for path in paths}
        self._under_way.update(before.keys())
        try:
            yield
        finally:
            for path, old in before.items():
                if (new := self.ctime(path)) > old:
                    self._moves.setdefault(path, {})[old] = new
            self._under_way.subtract(before.keys())

    def is_moving(self, path: str) -> bool:
        return self._under_way[path] > 0

    def follow(self, path: str, ctime_ns: int) -> int:
        """The ctime that a file has now, if it had `ctime_ns` and nobody else has touched it since."""
        moves = self._moves.get(path, {})
        while ctime_ns in moves:
            ctime_ns = moves[ctime_ns]
        return ctime_ns

    def ctime(self, path: str) -> int:
        with suppress(OSError):
            if node := self._disk.node(f"{self._root}/{path}"):
                return node.ctime_ns
        return 0

    def forget(self, keep: Container[str]) -> None:
        for path in list(self._under_way):
            if path not in keep and not self.is_moving(path):
                self._moves.pop(path, None)
                del self._under_way[path]
