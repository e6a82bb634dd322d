"""What a scripted trainer does on disk. Paths are relative to the run directory."""

from functools import partial
from typing import NamedTuple

from tests.simulation.disk import RUN


class Write(NamedTuple):
    """Opens with truncation and writes in two pieces, so a death can leave the file empty or cut short."""

    path: str
    data: bytes
    is_one_piece: bool = False

    def steps(self, volume):
        path, half = f"{RUN}/{self.path}", 0 if self.is_one_piece or len(self.data) < 128 else len(self.data) // 2
        yield partial(_open, volume, path)
        yield from (partial(volume.append, path, piece) for piece in (self.data[:half], self.data[half:]) if piece)


class Append(NamedTuple):
    path: str
    data: bytes

    def steps(self, volume):
        yield lambda: (
            volume.make_dirs(f"{RUN}/{self.path}".rpartition("/")[0]),
            volume.append(f"{RUN}/{self.path}", self.data),
        )


class MakeDir(NamedTuple):
    path: str

    def steps(self, volume):
        yield partial(volume.make_dirs, f"{RUN}/{self.path}")


class Rename(NamedTuple):
    source: str
    path: str

    def steps(self, volume):
        yield partial(volume.rename, f"{RUN}/{self.source}", f"{RUN}/{self.path}")


class Link(NamedTuple):
    """Unlinks, and then makes a symlink."""

    path: str
    target: str

    def steps(self, volume):
        yield partial(volume.remove, f"{RUN}/{self.path}")
        yield partial(volume.create, f"{RUN}/{self.path}", "symlink", self.target)


class Delete(NamedTuple):
    """A file, or a directory file by file. What is absent is passed over."""

    path: str

    def steps(self, volume):
        path = f"{RUN}/{self.path}"
        inside = [f"{path}/{name}" for name in volume.files(path) if name]
        yield from (partial(volume.remove, each) for each in (*inside, path) if each in volume.inodes)


class Pause(NamedTuple):
    seconds: float


def _open(volume, path):
    volume.make_dirs(path.rpartition("/")[0])
    volume.store(path, b"")
