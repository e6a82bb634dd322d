"""Brings the loose files back. What is already there stays."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Final

from ckptsync import paths
from ckptsync.detect import belongs_to_series
from ckptsync.detect.names import is_essential
from ckptsync.errors import Damaged
from ckptsync.logger import log
from ckptsync.protocol import keys
from ckptsync.protocol.labels import Label
from ckptsync.protocol.restore import Filter
from ckptsync.protocol.run import Run
from ckptsync.protocol.target import Obstructed, Target
from ckptsync.stores.base import Stat
from ckptsync.stores.remote import READS_BEFORE_DAMAGED, Remote
from ckptsync.transfer.blocks import MAX_FILE_SIZE, cut, digest_of
from ckptsync.transfer.jobs import Source
from ckptsync.transfer.mover import Mover
from ckptsync.watch.scan import Kind, Node
from ckptsync.world import each

_LEFT_ALONE: Final = "another file of this name is here already, and is left as it is"


@dataclass(frozen=True)
class _Stored:
    key: str
    path: str
    kind: Kind
    stat: Stat
    label: Label


class LooseRestorer:
    def __init__(self, remote: Remote, mover: Mover, target: Target, *, extends: bool, rank: int = 0) -> None:
        """With `extends`, a file here is replaced by a stored one that begins with all of its bytes."""
        self._remote = remote
        self._mover = mover
        self._target = target
        self._disk = target.disk
        self._extends = extends
        self._prefix = keys.loose_of(rank)
        self.found = 0
        self.damaged: list[str] = []

    async def restore(
        self, run: Run | None, present: Collection[str], taken: Collection[str], only: Filter | None
    ) -> None:
        """`present` are the checkpoints that are here, and `taken` their files."""
        is_loose = partial(_is_loose, run, {entry.series for entry in run.entries} if run else set(), present)
        pointers = {ref.path for entry in run.entries for ref in entry.pointers} if run else set()
        wanted = []
        for item in await self._remote.list(self._prefix):
            key = item.key.removeprefix(self._prefix)
            path, _ = keys.path_of(key)
            if key.startswith(keys.RESERVED) or key.endswith("/") or path in taken or path in pointers:
                continue
            if not paths.is_inside(path) or item.size > MAX_FILE_SIZE:
                log.warning("passing over an object that no run directory could have held", key=item.key)
            elif is_loose(path) and (only is None or only(path)):
                wanted.append(item.key)
        found = [stored for stored in await each(wanted, self._look_up) if stored and not _is_outdated(run, stored)]
        # A name that was a file and then a link has an object for each.
        newest = {
            each.path: each for each in sorted(found, key=lambda each: (each.label.epoch, each.label.mtime_ns or 0))
        }
        self.found = len(newest)
        # Links last, and one at a time, so that nothing is on its way below one.
        for kind in ("file", "dir", "symlink"):
            width = self._mover.width if kind == "file" else 1
            await each((each for each in newest.values() if each.kind == kind), self._bring_back, width)

    async def _look_up(self, key: str) -> _Stored | None:
        stat = await self._remote.stat(key)
        if stat is None or (label := Label.of(stat.metadata)).kind not in ("loose", "foreign"):
            return None
        return _Stored(key, *keys.path_of(key.removeprefix(self._prefix)), stat, label)

    async def _bring_back(self, stored: _Stored) -> None:
        try:
            here = self._target.node(stored.path)
            if here and not (self._extends and here.kind == stored.kind == "file" and here.size < stored.stat.size):
                if self._extends and here.kind == "file" and here.size != stored.stat.size:
                    log.warning(_LEFT_ALONE, path=stored.path)
                return
            staged = self._target.scratch(f"loose-{self._remote.world.token()}")
            if stored.kind == "dir":
                self._disk.make_dirs(staged)
            elif stored.kind == "symlink":
                await self._stage_link(stored, staged)
            else:
                stored = await self._stage_file(stored, staged)
            if here is None or await self._begins_with(staged, stored.path, here):
                await self._remote.world.offload(partial(self._place, stored, staged))
            else:
                log.warning(_LEFT_ALONE, path=stored.path)
        except (Obstructed, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
            log.warning("a file was not restored", path=stored.path, cause=str(error))
        except Damaged as error:
            log.error("a stored file is damaged", path=stored.path, cause=str(error))
            self.damaged.append(stored.path)

    async def _stage_link(self, stored: _Stored, staged: str) -> None:
        fetched = await self._remote.read(stored.key, paths.MAX_PATH_BYTES - 1)
        if fetched is None or not fetched.data or b"\0" in fetched.data:
            raise Damaged(f"{self._remote.location.url(stored.key)} does not hold a link's target")
        text = os.fsdecode(fetched.data)
        if not paths.link_stays_inside(stored.path, text):
            log.warning("restoring a link that leads out of the run directory", path=stored.path, target=text)
        self._disk.symlink(text, staged)

    async def _stage_file(self, stored: _Stored, staged: str) -> _Stored:
        self._target.needs_room_for(stored.stat.size, repr(stored.path))
        for _ in range(READS_BEFORE_DAMAGED):
            hashes = await self._mover.fetch([stored.key], cut(stored.stat.size), None, staged)
            if stored.label.sha256 in (None, digest_of(hashes)):
                return stored
            # A live writer may have replaced it between two of our reads.
            stored = await self._look_up(stored.key) or stored
            self._disk.remove(staged)
        raise Damaged(f"{self._remote.location.url(stored.key)} does not match its hash")

    async def _begins_with(self, staged: str, path: str, here: Node) -> bool:
        ours, theirs = (Source(name, here.stamp, may_grow=True) for name in (f"{self._target.root}/{path}", staged))
        return await self._mover.hashes(ours) == await self._mover.hashes(theirs)

    def _place(self, stored: _Stored, staged: str) -> None:
        mode = stored.label.mode if stored.label.mode is not None else 0o755 if stored.kind == "dir" else 0o644
        mtime_ns = stored.label.mtime_ns if stored.label.mtime_ns is not None else int(self._remote.world.now() * 1e9)
        if stored.kind == "file":
            self._disk.sync(staged)
        self._target.check_way_to(stored.path)
        # A directory that is no longer writable could not be renamed, nor take what comes after it.
        self._disk.set_attributes(staged, stored.kind, mode | (0o700 if stored.kind == "dir" else 0), mtime_ns)
        self._disk.rename(staged, f"{self._target.root}/{stored.path}")


def _is_outdated(run: Run | None, stored: _Stored) -> bool:
    """A shard that was mirrored before its directory was known for a checkpoint is no part of a later save there."""
    if run is None or stored.label.kind != "loose" or not is_essential(paths.name(stored.path)):
        return False
    owners = (run.owners[parent] for parent in paths.parents(stored.path) if parent in run.owners)
    return any((stored.label.epoch, stored.label.mtime_ns or 0) < owner.order for owner in owners)


def _is_loose(run: Run | None, series: Collection[str], present: Collection[str], path: str) -> bool:
    """A stray file must not bring back the directory of a checkpoint that is absent: a trainer would resume from it."""
    if run is None:
        return True
    if path in run.owners:
        return False
    for parent in paths.parents(path):
        if parent in present:
            return True
        if parent in run.owners:
            return False
    return not belongs_to_series(path, series)
