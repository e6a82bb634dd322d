"""Brings the loose files back. What is already there stays."""

import errno
import itertools
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

from ckptsync.base import paths
from ckptsync.base.log import log
from ckptsync.base.tasks import each
from ckptsync.detect import belongs_to_series
from ckptsync.detect.names import is_essential, kind_of
from ckptsync.detect.numbers import guessed_step, series_of
from ckptsync.disk.scan import Kind, Node
from ckptsync.errors import CkptsyncError, Damaged, cause_of
from ckptsync.format import keys
from ckptsync.format.blocks import MAX_FILE_SIZE, cut, digest_of
from ckptsync.format.labels import Label
from ckptsync.format.pointer import Entry, Order
from ckptsync.format.run import Run
from ckptsync.history import deleted_files, tails
from ckptsync.history.company import Company
from ckptsync.history.nested_runs import refuse_parent_of_runs, without_other_runs
from ckptsync.history.tails import StoredFile
from ckptsync.restore.checkpoints import Filter
from ckptsync.restore.target import Obstructed, Target
from ckptsync.stores.base import NotFound, StoreError
from ckptsync.transfer.client import READS_BEFORE_DAMAGED, StoreClient
from ckptsync.transfer.jobs import Source
from ckptsync.transfer.mover import Mover

_LEFT_ALONE: Final = "another file of this name is here already, and is left as it is"
_NO_ROOM: Final = "there is no room for some loose files, so they are left out; `ckptsync restore` brings them"
# For what a resume writes after the loose files: trainer pointers, and its own record.
_SPARE_BYTES: Final = 1 << 20
_DAY_NS: Final = 86_400 * 10**9


@dataclass(frozen=True)
class _Stored:
    key: str
    path: str
    kind: Kind
    file: StoredFile
    label: Label

    @property
    def written(self) -> Order:
        return self.label.epoch, self.label.mtime_ns or 0


class LooseRestorer:
    def __init__(
        self,
        client: StoreClient,
        mover: Mover,
        target: Target,
        *,
        extends: bool,
        rank: int = 0,
        everything: bool = False,
    ) -> None:
        """With `extends`, a file here is replaced by a stored one that begins with all of its bytes.

        Without it this is a resume, which leaves out what the trainer had deleted and what does not fit.
        `everything` adds what could mislead a trainer, and the other nodes' files, below `_nodes/`.
        """
        self._client = client
        self._mover = mover
        self._target = target
        self._disk = target.disk
        self._extends = extends
        self._everything = everything
        self._rank = rank
        self._prefix = keys.loose_of(rank)
        self.found = 0
        self.damaged: list[str] = []

    async def restore(
        self,
        run: Run | None,
        present: Collection[str],
        taken: Collection[str],
        only: Filter | None,
        company: Company | None,
    ) -> None:
        """`present` are the checkpoints that are here, and `taken` their files. `company` says what is too late."""
        listed = await self._client.list(self._prefix)
        if run is None:
            refuse_parent_of_runs(self._client, listed)
        series = {entry.series for entry in run.entries} if run else set()
        pointers = {ref.path for entry in run.entries for ref in entry.pointers} if run else set()
        gone = set() if self._extends else set(await deleted_files.read(self._client, self._rank))
        wanted, strays, left_out = [], set(), 0
        for item in without_other_runs(listed):
            key = item.key.removeprefix(self._prefix)
            path, kind = keys.path_of(key)
            is_reserved = key.startswith(keys.RESERVED) and not (self._everything and key.startswith(keys.NODES))
            if is_reserved or key.endswith("/") or path in taken:
                continue
            if not paths.is_inside(path) or item.size > MAX_FILE_SIZE:
                log.warning("passing over an object that no run directory could have held", key=item.key)
                continue
            if (only and not self._is_chosen(only, path, kind)) or (run and _is_of_absent_save(run, present, path)):
                continue
            # Deleted with its checkpoint, a file comes back with that.
            is_in_a_save = any(parent in present for parent in paths.parents(path))
            if path in gone and not is_in_a_save:
                left_out += 1
                continue
            if path in pointers or (not is_in_a_save and belongs_to_series(path, series)):
                if not self._everything and not (run and _later_save(run, present, path)):
                    continue
                strays.add(path)
            wanted.append(item.key)
        if left_out:
            log.info("leaving out files that the trainer had deleted; `ckptsync restore` brings them", files=left_out)
        found = [stored for stored in await each(wanted, self._look_up) if stored and not _is_outdated(run, stored)]
        found = [each for each in found if not (company and company.is_later(each.path, each.written))]
        # With no label, it is probably the trainer pointer itself, and names a save that may be absent.
        found = [stored for stored in found if stored.label.kind == "loose" or stored.path not in pointers]
        # A name that was a file and then a link has an object for each.
        newest = {each.path: each for each in sorted(found, key=lambda each: each.written)}
        self.found = len(newest)
        coming = list(newest.values()) if self._extends else self._fitting(run, newest.values())
        # Links last, and one at a time, so that nothing is on its way below one.
        for kind in ("file", "dir", "symlink"):
            width = self._mover.width if kind == "file" else 1
            await each((each for each in coming if each.kind == kind), self._bring_back, width)
        if run:
            await self._client.runtime.offload(partial(self._backdate, run, present, strays))

    def _is_chosen(self, only: Filter, path: str, kind: Kind) -> bool:
        """A resume's filter is `--exclude`, and a scan never enters a directory that is excluded."""
        above = () if self._extends else paths.parents(path)
        return only(path + "/" * (kind == "dir")) and all(only(f"{parent}/") for parent in above)

    def _fitting(self, run: Run | None, files: Collection[_Stored]) -> list[_Stored]:
        """All, if they fit. If not, the smallest, with room left for the trainer's next save."""
        absent = sorted((each for each in files if not self._is_here(each.path)), key=lambda each: each.file.size)
        room = self._disk.free_bytes(self._target.root)
        room -= min(_SPARE_BYTES, room // 2)
        if sum(each.file.size for each in absent) <= room:
            return absent
        room -= min(run.latest.size if run and run.latest else 0, room // 2)
        count = sum(size <= room for size in itertools.accumulate(each.file.size for each in absent))
        left_out = absent[count:]
        size = sum(each.file.size for each in left_out)
        log.warning(_NO_ROOM, files=len(left_out), bytes=size, largest=left_out[-1].path)
        return absent[:count]

    def _is_here(self, path: str) -> bool:
        with suppress(Obstructed):
            return self._target.node(path) is not None
        return False

    def _backdate(self, run: Run, present: Collection[str], strays: Collection[str]) -> None:
        """Some trainers resume from the directory with the newest mtime, and a restore has just made these."""
        for place, save in dict(filter(None, (_later_save(run, present, path) for path in strays))).items():
            with suppress(Obstructed):
                if (node := self._target.node(place)) and node.kind == "dir" and node.mtime_ns >= save.finished_ns:
                    self._disk.set_attributes(
                        f"{self._target.root}/{place}", "dir", node.mode, save.finished_ns - _DAY_NS
                    )

    async def _look_up(self, key: str) -> _Stored | None:
        file = await tails.look_up(self._client, key)
        if file is None or (label := file.label).kind not in ("loose", "foreign"):
            return None
        return _Stored(key, *keys.path_of(key.removeprefix(self._prefix)), file, label)

    async def _bring_back(self, stored: _Stored) -> None:
        name = f"loose-{self._client.runtime.token()}"
        staged = f"{self._target.staging}/{name}"
        try:
            here = self._target.node(stored.path)
            if here and not (self._extends and here.kind == stored.kind == "file" and here.size < stored.file.size):
                if self._extends and here.kind == "file" and here.size != stored.file.size:
                    log.warning(_LEFT_ALONE, path=stored.path)
                return
            self._target.scratch(name)
            if stored.kind == "dir":
                self._disk.make_dirs(staged)
            elif stored.kind == "symlink":
                await self._stage_link(stored, staged)
            else:
                stored = await self._stage_file(stored, staged)
            if here is None or await self._begins_with(staged, stored.path, here):
                await self._client.runtime.offload(partial(self._place, stored, staged))
            else:
                log.warning(_LEFT_ALONE, path=stored.path)
        except (Obstructed, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
            log.warning("a file was not restored", path=stored.path, cause=str(error))
        except Damaged as error:
            log.error("a stored file is damaged", path=stored.path, cause=str(error))
            self.damaged.append(stored.path)
        except (CkptsyncError, OSError) as error:
            if self._extends or not _is_full_disk(error):
                raise
            await self._client.runtime.outwait_cancelled()
            self._disk.remove(staged)
            log.warning(_NO_ROOM, path=stored.path, cause=cause_of(error))

    async def _stage_link(self, stored: _Stored, staged: str) -> None:
        fetched = await self._client.read(stored.key, paths.MAX_PATH_BYTES - 1)
        if fetched is None or not fetched.data or b"\0" in fetched.data:
            raise Damaged(f"{self._client.location.url(stored.key)} does not hold a link's target")
        text = os.fsdecode(fetched.data)
        if not paths.link_stays_inside(stored.path, text):
            log.warning("restoring a link that leads out of the run directory", path=stored.path, target=text)
        self._disk.symlink(text, staged)

    async def _stage_file(self, stored: _Stored, staged: str) -> _Stored:
        if self._extends:
            self._target.needs_room_for(stored.file.size, repr(stored.path))
        for _ in range(READS_BEFORE_DAMAGED):
            with suppress(NotFound):
                file = await self._with_tail(stored)
                hashes = await self._mover.fetch([stored.key], cut(file.plain.size), None, staged)
                if Label.of(file.plain.metadata).sha256 in (None, digest_of(hashes)):
                    if file.ending:
                        await self._client.runtime.offload(
                            partial(self._disk.write_at, staged, file.plain.size, file.ending)
                        )
                    return replace(stored, file=file, label=file.label)
            # A live writer may have replaced it between two of our reads.
            stored = await self._look_up(stored.key) or stored
            self._disk.remove(staged)
        raise Damaged(f"{self._client.location.url(stored.key)} does not match its hash")

    async def _with_tail(self, stored: _Stored) -> StoredFile:
        try:
            return await tails.read_tail(self._client, stored.file)
        except Damaged as error:
            log.error(
                "the end of a stored file is damaged, so it comes back shorter", path=stored.path, cause=str(error)
            )
            self.damaged.append(stored.path)
            return stored.file.with_tail(None)

    async def _begins_with(self, staged: str, path: str, here: Node) -> bool:
        ours, theirs = (Source(name, here.stamp, may_grow=True) for name in (f"{self._target.root}/{path}", staged))
        return await self._mover.hashes(ours) == await self._mover.hashes(theirs)

    def _place(self, stored: _Stored, staged: str) -> None:
        mode = stored.label.mode if stored.label.mode is not None else 0o755 if stored.kind == "dir" else 0o644
        mtime_ns = stored.label.mtime_ns if stored.label.mtime_ns is not None else int(self._client.runtime.now() * 1e9)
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
    newest_by_name = (
        run.newest_by_name[parent] for parent in paths.parents(stored.path) if parent in run.newest_by_name
    )
    return any(stored.written < newest_of_name.order for newest_of_name in newest_by_name)


def _is_of_absent_save(run: Run, present: Collection[str], path: str) -> bool:
    """A stray file must not bring back the directory of a checkpoint that is absent: a trainer would resume from it."""
    nearest = next(
        (place for place in (path, *paths.parents(path)) if place in present or place in run.newest_by_name), None
    )
    return path in run.newest_by_name or (nearest is not None and nearest not in present)


def _later_save(run: Run, present: Collection[str], path: str) -> tuple[str, Entry] | None:
    """For a sample or a log in a directory that is only named like a checkpoint: that directory, and a checkpoint
    here that a trainer would prefer to it."""
    if kind_of(paths.name(path)) not in ("dump", "log"):
        return None
    for place in reversed(list(paths.parents(path))):
        if head := run.newest_by_series.get(series_of(place)):
            step, newest_step = guessed_step(paths.name(place)), guessed_step(paths.name(head.path))
            is_earlier = step is not None and newest_step is not None and step < newest_step
            return (place, head) if is_earlier and head.path in present and place not in run.pruned_names else None
    return None


def _is_full_disk(error: Exception) -> bool:
    cause = error.__cause__ if isinstance(error, CkptsyncError) and not isinstance(error, StoreError) else error
    return isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)
