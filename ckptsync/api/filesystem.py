"""A read-only fsspec filesystem: `ckptsync://s3/bucket/run@latest/model.safetensors`."""

import errno
import io
import posixpath
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final, NoReturn

from fsspec import AbstractFileSystem

from ckptsync.api.checkpoint import Checkpoint
from ckptsync.api.destination import Destination
from ckptsync.base import paths
from ckptsync.errors import NoCheckpoint, UsageError
from ckptsync.format.manifest import Member
from ckptsync.history.choose import with_linked

# The `@` of Azure's `container@account.blob...` is part of the run's address.
_ADDRESS: Final = re.compile(
    r"(?P<root>(?P<store>s3|gs|az|file)/(?P<run>(?:[^/@]+@[a-z0-9]+\.(?:blob|dfs)\.core\.[a-z.]+)?[^@]*)@(?P<ref>[^/@]+))"
    r"(?:/(?P<name>.*))?",
    re.DOTALL,
)
_FORM: Final = "ckptsync://s3/bucket/run@latest/FILE, with gs, az or file for s3, and a step, a tag or an id for latest"
_MOST_LINKS: Final = 40


@dataclass(frozen=True)
class _Save:
    lead: Checkpoint
    files: dict[str, tuple[Checkpoint, Member]]
    """By name, with links followed."""
    folders: dict[str, set[str]]
    """What each holds. The top one has the empty name."""
    lone_file: str | None
    """The name of a checkpoint that is a file."""


class _Pins:
    """What one instance has looked up."""

    def __init__(self) -> None:
        self.saves: dict[str, _Save] = {}
        self.destinations: dict[str, Destination] = {}
        self.lock = threading.Lock()


class CheckpointFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Its options are `Destination`'s settings, such as `endpoint_url`.

    An instance looks `@latest`, a step or a tag up once, so that a reader of several files never mixes two saves.
    `invalidate_cache` makes it look again.
    """

    protocol = "ckptsync"
    cachable = False  # A shared instance would give the first `@latest` for as long as the process lives.

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = settings
        self._pins = _Pins()

    def invalidate_cache(self, path: str | None = None) -> None:
        self._pins.saves.clear()

    def checkpoint(self, path: str) -> Checkpoint:
        """The one that this instance reads for `path`."""
        return self._locate(path)[0].lead

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        save, root, name = self._locate(path)
        return _described(save, root, name)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        save, root, name = self._locate(path)
        found = [_described(save, root, each) for each in sorted(save.folders.get(name, [name]))]
        return found if detail else [each["name"] for each in found]

    # fsspec's own take any error for absence, and a trainer would answer an outage by starting from step 0.
    def exists(self, path: str, **_: Any) -> bool:
        return self._type_of(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type_of(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._type_of(path) == "directory"

    def modified(self, path: str) -> datetime:
        self.info(path)
        return self.checkpoint(path).committed_at

    created = modified

    def _open(self, path: str, mode: str = "rb", **_: Any) -> io.BufferedReader:
        if mode != "rb":
            self._refuse(path)
        save, root, name = self._locate(path)
        name = name or save.lone_file or ""
        if _described(save, root, name)["type"] != "file":
            some = ", ".join(sorted(save.folders[name])[:10])
            raise IsADirectoryError(errno.EISDIR, f"it is a directory, which holds {some}", path)
        checkpoint, member = save.files[name]
        return checkpoint._open(member)

    def _refuse(self, path: object = None, *_: Any, **__: Any) -> NoReturn:
        raise OSError(errno.EROFS, "ckptsync:// is read-only; save into the run directory", path)

    mkdir = makedirs = rmdir = rm = rm_file = _rm = mv = cp_file = touch = pipe_file = put_file = _refuse

    def _type_of(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None

    def _locate(self, path: str) -> tuple[_Save, str, str]:
        """The save, the part of `path` that names it, and the name within it."""
        if (address := _ADDRESS.fullmatch(self._strip_protocol(path))) is None:
            raise UsageError(f"the address is not like {_FORM}; write an @ in the run's own name as %40")
        root, name, pins = address["root"], posixpath.normpath(f"/{address['name'] or ''}").lstrip("/"), self._pins
        with pins.lock, _absence_as_fsspec_has_it(path):
            if root not in pins.saves:
                place = address["run"].replace("%40", "@")
                url = f"/{place}" if address["store"] == "file" else f"{address['store']}://{place}"
                if url not in pins.destinations:
                    pins.destinations[url] = Destination(url, **self._settings)
                pins.saves[root] = _save_of(pins.destinations[url], address["ref"])
            return pins.saves[root], root, name


@contextmanager
def _absence_as_fsspec_has_it(path: str) -> Iterator[None]:
    try:
        yield
    except NoCheckpoint as error:
        raise FileNotFoundError(errno.ENOENT, str(error), path) from None


def _described(save: _Save, root: str, name: str) -> dict[str, Any]:
    path = f"{root}/{name}".rstrip("/")
    if name in save.folders:
        return {"name": path, "type": "directory", "size": 0}
    if name not in save.files:
        raise FileNotFoundError(errno.ENOENT, f"the checkpoint {save.lead.path!r} has no such file", path)
    checkpoint, member = save.files[name]
    # The id makes the key of fsspec's caches differ between two saves of one address.
    return {"name": path, "type": "file", "size": member.size, "mtime": member.mtime_ns / 1e9, "id": checkpoint.id}


def _save_of(destination: Destination, ref: str) -> _Save:
    if ref == "latest":
        lead = destination.latest()
    elif ref.isascii() and ref.isdecimal():
        lead = destination.get(int(ref))
    else:
        lead = destination.get(name=ref) if ref[0].isdecimal() else destination.get(tag=ref)
    run = destination._engine.last_read
    assert run is not None
    parts = [lead._entry, *(entry for entry in run.whole_save(lead._entry) if entry.id != lead.id)]
    entries = destination._engine.run(lambda source: with_linked(source.client, run, parts))
    owners = [(each, each._members()) for each in map(destination._wrap, entries)]
    members = {path: (owner, member) for owner, own in reversed(owners) for path, member in own.items()}
    directory = lead._directory(owners[0][1])
    files: dict[str, tuple[Checkpoint, Member]] = {}
    # The lead's last, so that its names win. A part that lies outside its directory keeps its path in the run.
    for _, own in reversed(owners[: len(parts)]):
        for path in own:
            files |= {name.removeprefix(f"{directory}/"): found for name, found in _files_at(path, members).items()}
    folders: dict[str, set[str]] = {"": set()}
    for name in files:
        for below in (name, *paths.parents(name)):
            folders.setdefault(posixpath.dirname(below), set()).add(below)
    return _Save(lead, files, folders, None if directory == lead.path else paths.name(lead.path))


def _files_at(path: str, members: dict[str, tuple[Checkpoint, Member]]) -> dict[str, tuple[Checkpoint, Member]]:
    """The file itself; or for a link, the file or the directory's files that it leads to, under the link's name."""
    place = path
    for _ in range(_MOST_LINKS):
        if place not in members or (target := members[place][1].target) is None:
            break
        place = posixpath.normpath(posixpath.join(posixpath.dirname(place), target))
    if place in members and members[place][1].kind == "file":
        return {path: members[place]}
    below = (other for other in (members if place != path else ()) if other.startswith(f"{place}/"))
    return {path + other.removeprefix(place): members[other] for other in below if members[other][1].kind == "file"}
