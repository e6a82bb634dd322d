"""Makes the mirrored keys match the pointer. It can be cut short, and run again, at any point.

Every change reads the object's version, then the pointer, and then writes on condition of that version. So a fenced
writer cannot overwrite what its successor has stored.
"""

import hashlib
import os
import posixpath
from collections.abc import Collection, Sequence
from contextlib import suppress

from ckptsync.base.log import log
from ckptsync.base.tasks import each, each_despite
from ckptsync.errors import CkptsyncError, Damaged
from ckptsync.format import keys
from ckptsync.format.labels import Label
from ckptsync.format.manifest import Manifest, Member
from ckptsync.format.pointer import Entry, StoredTrainerPointer
from ckptsync.format.run import Run
from ckptsync.history import pending_work
from ckptsync.history.nested_runs import Neighbours
from ckptsync.history.pointer_store import History
from ckptsync.history.trainer_pointers import TrainerPointers
from ckptsync.stores.base import Condition, Conflict, Expect, KeyRefused, Stat


def _condition(seen: Stat | None) -> Condition:
    return seen.version if seen else Expect.ABSENT


class Publisher:
    """Its methods raise `Conflict` or `NotFound` when an object moved under them, and are then to be run again."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._client = history.client
        self._trainer_pointers = TrainerPointers(history.client)
        self._neighbours = Neighbours(history.client)
        self._shown: dict[str, StoredTrainerPointer] = {}

    async def checkpoint(self, run: Run, entry: Entry, *, every_file: bool = False) -> None:
        """With `every_file`, also those that took their mirrored keys from the start, and may have been deleted."""
        manifest = await self._history.manifest(entry)
        earlier = await self._other_saves(run, entry)
        # Where nodes have one path, the mirrored key stays with the one that took it, or else goes to the lowest.
        ranked = sorted(manifest.files, key=lambda member: (member.took_mirrored_key, -member.node))
        shown = {member.mirrored_key: member for member in ranked if member.kind != "dir"}
        members = {
            key: member
            for key, member in sorted(shown.items())
            if every_file or earlier or not member.took_mirrored_key
        }
        members = {key: members[key] for key in await self._neighbours.ours(members)}
        markers = [keys.mirrored(path) for path in manifest.markers if keys.mirrored(path) in members]
        stale = sorted(
            {member.mirrored_key for other in earlier for member in other.files if member.kind != "dir"}
            - members.keys()
        )
        stale = await self._neighbours.ours(stale)
        seen = dict(zip([*members, *stale], await each([*members, *stale], self._client.stat), strict=True))
        outdated = [key for key, member in members.items() if not await self._shows(seen[key], member, entry)]
        stale = [key for key in stale if (found := seen[key]) and Label.of(found.metadata).kind != "loose"]
        if not outdated and not stale:
            return
        await self._history.refresh()

        body = [key for key in outdated if key not in markers]
        # What vouches for the old files goes before the first of them is replaced. One lone file changes atomically.
        withdrawn = [key for key in reversed(markers) if seen[key]] + stale if body or stale else []
        for key in dict.fromkeys([*withdrawn, *outdated]):
            await self._preserve(key, seen[key], earlier)
        if len(members) + len(stale) > 1 and any(seen.values()):
            await self._withdraw_pointers_to(run, entry.path)
        for key in withdrawn:
            await self._client.delete(key)
            seen[key] = None
        # Raised at once, a failure would cancel the other copies, whose parts and records would stay until a restart.
        if all(await each_despite(CkptsyncError, body, lambda key: self._show(members[key], entry, seen[key]))):
            for key in markers:
                if key in outdated or key in withdrawn:
                    await self._show(members[key], entry, seen[key])

    async def trainer_pointers(self, run: Run, unpublished: Collection[str] = ()) -> None:
        """To be called once every checkpoint of `run` is published, but for those of the names `unpublished`."""
        present = {entry.path for entry in run.live}.difference(unpublished)
        for pointer in await self._trainer_pointers.choose(run.live, present):
            key = keys.mirrored(pointer.path, pointer.kind)
            if self._shown.get(key) == pointer or await self._neighbours.owner_of(key):
                continue
            data = self._content(pointer)
            seen = await self._client.stat(key)
            if seen is None or Label.of(seen.metadata).sha256 != hashlib.sha256(data).hexdigest():
                await self._history.refresh()
                await self._preserve(key, seen, ())
                with suppress(KeyRefused):
                    await self._client.write(key, data, _condition(seen), Label("published").metadata())
            self._shown[key] = pointer

    def _content(self, pointer: StoredTrainerPointer) -> bytes:
        if pointer.kind == "file":
            return pointer.text.encode(errors="surrogateescape")
        # The name within the bucket, prefix and all, is what Composer reads from a `.symlink` object.
        target = posixpath.normpath(posixpath.join(posixpath.dirname(pointer.path), pointer.text))
        return (self._client.location.prefix + keys.mirrored(target)).encode()

    async def _other_saves(self, run: Run, entry: Entry) -> list[Manifest]:
        manifests = []
        for other in run.saves_of[entry.path]:
            if other.id != entry.id:
                with suppress(Damaged):
                    manifests.append(await self._history.manifest(other))
        return manifests

    async def _shows(self, seen: Stat | None, member: Member, entry: Entry) -> bool:
        if seen is None:
            return False
        label = Label.of(seen.metadata)
        if label.kind == "foreign" and member.took_mirrored_key:
            # In a bucket that was copied without its metadata, this is the file itself unless it has a versioned copy.
            return await self._client.stat(keys.versioned(entry.id, member.node, member.mirrored_key)) is None
        # A node that answers one call twice can leave other bytes under the same id.
        return label.save == entry.id and (member.took_mirrored_key or label.kind == "published")

    async def _withdraw_pointers_to(self, run: Run, path: str) -> None:
        """By what the bucket holds, not by `_shown`: an earlier process may have published them."""
        for pointer in await self._trainer_pointers.choose(run.saves_of[path], run.newest_by_name):
            key = keys.mirrored(pointer.path, pointer.kind)
            seen = None if await self._neighbours.owner_of(key) else await self._client.stat(key)
            if seen and Label.of(seen.metadata).sha256 == hashlib.sha256(self._content(pointer)).hexdigest():
                await self._history.refresh()
                await self._client.delete(key)
                self._shown.pop(key, None)

    async def _preserve(self, key: str, seen: Stat | None, earlier: Collection[Manifest]) -> None:
        """Copy an object out of the way, if it is the only copy of something."""
        if seen is None:
            return
        label = Label.of(seen.metadata)
        versioned_keys: Sequence[str] = []
        relying = [
            keys.versioned(each.id, member.node, key) for each in earlier for member in each.files if member.key == key
        ]
        if label.kind == "checkpoint" and label.save and label.save not in self._history.run.pruned:
            versioned_keys = [keys.versioned(label.save, label.node or 0, key)]
        elif label.kind == "foreign":
            versioned_keys = relying
        for versioned in versioned_keys:
            found = await self._client.stat(versioned)
            # A node that answered the call again may have put a later save's file there.
            if found is None or (versioned in relying and label.save and Label.of(found.metadata) != label):
                await pending_work.copy(self._client, key, seen, versioned, _condition(found), seen.metadata)
        if not versioned_keys and label.kind in ("loose", "foreign") and label.epoch != self._history.run.pointer.epoch:
            await pending_work.keep_aside(self._client, key, seen)

    async def _show(self, member: Member, entry: Entry, seen: Stat | None) -> bool:
        key = member.mirrored_key
        metadata = Label("published", save=entry.id, mode=member.mode, mtime_ns=member.mtime_ns).metadata()
        versioned = keys.versioned(entry.id, member.node, key)
        try:
            if member.target is not None:
                await self._client.write(key, os.fsencode(member.target), _condition(seen), metadata)
            elif source := await self._client.stat(versioned):
                await pending_work.copy(self._client, versioned, source, key, _condition(seen), metadata)
            elif entry.id in (await self._history.refresh() or self._history.run).by_id:
                raise Damaged(f"{self._client.location.url(versioned)} is missing")
            else:
                raise Conflict(f"{entry.path!r} was pruned")
        except KeyRefused as error:
            log.warning("a file is safe, but cannot have its mirrored key", path=member.path, cause=str(error))
            return False
        return True
