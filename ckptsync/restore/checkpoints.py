"""Brings checkpoints back: verified, staged out of the trainer's sight, and only then renamed into place."""

import posixpath
from collections.abc import Callable, Collection, Iterable
from functools import partial

from ckptsync.base.log import log
from ckptsync.base.progress import Transfer
from ckptsync.base.tasks import each
from ckptsync.errors import Damaged
from ckptsync.format.manifest import Manifest, Member
from ckptsync.format.pointer import Entry, StoredTrainerPointer
from ckptsync.format.run import Run
from ckptsync.history.pointer_store import History
from ckptsync.restore.earlier import EarlierSaves
from ckptsync.restore.target import Target
from ckptsync.sharing import loans
from ckptsync.transfer.jobs import Source
from ckptsync.transfer.mover import Mover

Filter = Callable[[str], bool]
View = Callable[[Manifest], list[Member]]
"""Which members a node gets, one for each path."""


class Restorer:
    def __init__(
        self, history: History, mover: Mover, target: Target, only: Filter | None = None, view: View = Manifest.view
    ) -> None:
        self._view = view
        self._history = history
        self._mover = mover
        self._target = target
        self._only = only
        self._runtime = history.client.runtime
        self._disk = target.disk
        self._directories: list[Member] = []
        self.restored: dict[str, Entry] = {}
        self.files: set[str] = set()
        self.damaged: list[str] = []

    async def checkpoint(self, entry: Entry) -> None:
        """Raises `Damaged` before anything in the target has changed."""
        manifest = await self._history.manifest(entry)
        members = [member for member in self._view(manifest) if self._is_wanted(member, entry)]
        in_place = await each(members, self._is_in_place, self._mover.width)
        missing = [member for member, is_there in zip(members, in_place, strict=True) if not is_there]
        # By the manifest's hash, so that what an earlier try left here was laid out by this very manifest.
        staging = f"{self._target.staging}/{entry.manifest_sha256[:32]}"
        size = sum(member.size for member in missing)
        if missing:
            staged = (f"{staging}/{member.path}" for member in missing)
            await self._runtime.offload(partial(loans.call_in, self._disk, self._target.root, staged))
            await self._runtime.offload(partial(self._check_room, missing, staging, entry.path))
            log.info("restoring", checkpoint=entry.path, step=entry.step, bytes=size)
            self._history.client.progress.transfer = Transfer("restoring", entry.path, size)
            try:
                earlier = EarlierSaves(self._runtime, self._mover, self._target, entry.path, missing)
                await each(missing, partial(self._stage, manifest, staging, earlier), lambda: self._mover.files_at_once)
            except Damaged:
                # The one before it may need the room.
                await self._runtime.outwait_cancelled()
                await self._runtime.offload(partial(self._disk.remove, staging))
                await self._runtime.offload(partial(loans.call_in, self._disk, self._target.root))
                raise
            finally:
                self._history.client.progress.transfer = None
            await self._runtime.offload(partial(self._place, manifest, missing, staging))
        self._directories += [member for member in members if member.kind == "dir"]
        self.files.update(member.path for member in members)
        self.restored[entry.path] = entry

    async def companions(self, run: Run, entries: Iterable[Entry]) -> None:
        """One that is damaged does not stop the rest; if it was its series' newest, the one before it serves."""
        for entry in entries:
            older = [other for other in reversed(run.live) if other.series == entry.series and other.rank < entry.rank]
            for candidate in (entry, *(older if run.newest_by_series.get(entry.series) == entry else ())):
                if candidate.path in self.restored:
                    break
                try:
                    await self.checkpoint(candidate)
                    break
                except Damaged as error:
                    log.error("a stored checkpoint is damaged", checkpoint=candidate.path, cause=str(error))
                    self.damaged.append(candidate.path)

    async def finish(self, pointers: Collection[StoredTrainerPointer]) -> None:
        """Trainer pointers go last, so that none ever names something absent."""

        def write() -> None:
            for pointer in (pointer for pointer in pointers if pointer.path not in self.files):
                self._target.write_pointer(pointer)
            # Only now, since whatever is put into a directory moves its mtime, and some trainers rotate by that.
            for member in sorted(self._directories, key=lambda member: member.path, reverse=True):
                if (node := self._target.node(member.path)) and node.kind == "dir":
                    self._disk.set_attributes(f"{self._target.root}/{member.path}", "dir", member.mode, member.mtime_ns)
            self._disk.remove(self._target.staging)
            loans.call_in(self._disk, self._target.root)
            self._target.make_durable([*self.restored, *(pointer.path for pointer in pointers)])

        await self._runtime.offload(write)

    def _is_wanted(self, member: Member, entry: Entry) -> bool:
        if self._only is None:
            return True
        return member.kind != "dir" and (
            self._only(member.path) or self._only(member.path.removeprefix(f"{entry.path}/"))
        )

    async def _is_in_place(self, member: Member) -> bool:
        """By its bytes: after a power cut a file can have the right size and mtime and hold only zeros."""
        path = f"{self._target.root}/{member.path}"
        node = self._target.node(member.path)
        if node is None or (node.kind, node.size, node.target) != (member.kind, member.size, member.target):
            return False
        if member.kind == "file":
            if not await self._mover.matches(Source(path, node.stamp), member.block_size, member.hashes):
                return False
            if (node.mode, node.mtime_ns) != (member.mode, member.mtime_ns):
                self._disk.set_attributes(path, "file", member.mode, member.mtime_ns)
        return True

    def _check_room(self, missing: Collection[Member], staging: str, name: str) -> None:
        staged = (self._disk.node(f"{staging}/{member.path}") for member in missing)
        already = sum(node.size for node in staged if node)
        self._target.needs_room_for(sum(member.size for member in missing) - already, repr(name))

    async def _stage(self, manifest: Manifest, staging: str, earlier: EarlierSaves, member: Member) -> None:
        path = f"{staging}/{member.path}"

        def prepare() -> None:
            self._disk.make_dirs(path if member.kind == "dir" else posixpath.dirname(path))
            left = self._disk.node(path)
            if member.kind == "symlink" and left is None:
                self._disk.symlink(member.target or "", path)
            elif member.kind == "file" and left is not None:
                self._disk.set_attributes(path, "file", 0o600, left.mtime_ns)

        def seal() -> None:
            if member.kind == "file":
                self._disk.sync(path)
            self._disk.set_attributes(path, member.kind, member.mode, member.mtime_ns)

        await self._runtime.offload(prepare)
        if member.kind == "file":
            await earlier.copy_blocks(member, path)
            await self._mover.fetch(member.places(manifest.id), member.blocks, member.hashes, path)
        if member.kind != "dir":
            await self._runtime.offload(seal)

    def _place(self, manifest: Manifest, missing: Collection[Member], staging: str) -> None:
        """A new directory appears whole, by one rename. Into one that exists, the markers go last."""
        is_new = manifest.path != "." and self._target.node(manifest.path) is None
        whole = [manifest.path] if is_new and self._disk.node(f"{staging}/{manifest.path}") else []
        rest = [member for member in missing if not any(f"{member.path}/".startswith(f"{top}/") for top in whole)]
        for member in rest:
            if member.path in manifest.markers:
                self._target.move_aside(member.path, "something else is restored under its name")
        for top in whole:
            self._target.place(f"{staging}/{top}", top)
        for member in sorted(rest, key=lambda member: (member.path in manifest.markers, member.path)):
            if member.kind == "dir":
                self._target.move_aside(member.path, "a directory is restored under its name")
                self._disk.make_dirs(f"{self._target.root}/{member.path}")
            else:
                self._target.place(f"{staging}/{member.path}", member.path)
        self._disk.remove(staging)
