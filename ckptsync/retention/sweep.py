"""Deletes the objects of checkpoints that the pointer has dropped. It can be cut short, and run again by anyone.

The deletes need no condition: a retired name's next save has versioned keys, so no manifest relies on these keys.
"""

from contextlib import suppress

from ckptsync.base import paths
from ckptsync.base.tasks import each, each_despite
from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.format.labels import Label
from ckptsync.format.manifest import Manifest, Member
from ckptsync.format.pointer import Entry, Pruned, StoredTrainerPointer
from ckptsync.format.run import Run
from ckptsync.history.nested_runs import Neighbours
from ckptsync.history.pointer_store import History
from ckptsync.stores.base import StoreError
from ckptsync.transfer.client import GaveUp, chore


class Sweeper:
    def __init__(self, history: History, run: Run) -> None:
        self._history = history
        self._client = history.client
        self._run = run
        self._neighbours = Neighbours(history.client)
        self._in_use = {place for path in run.newest_by_name for place in (path, *paths.parents(path))}
        self._pointers = {ref.path for entry in run.entries for ref in entry.pointers}

    async def sweep(self, gone: Pruned) -> None:
        """What vouches for files goes before them, and the manifest, which says what they are, goes last."""
        with chore():
            await self._sweep(gone)

    async def _sweep(self, gone: Pruned) -> None:
        manifest = await self._manifest(gone)
        versioned_keys = [item.key for item in await self._client.list(keys.versioned_prefix(gone.id))]
        await each(
            (key for key in versioned_keys if key.startswith(keys.trainer_pointer(gone.id, ""))), self._withdraw_pointer
        )
        await self._sweep_mirrored_keys(gone, manifest)
        await each_despite(StoreError, [*versioned_keys, keys.PENDING_WORK + gone.id], self._client.delete, but=GaveUp)
        await self._client.delete(keys.manifest(gone.id))

    async def _manifest(self, save: Entry | Pruned) -> Manifest | None:
        with suppress(Damaged):
            return await self._history.manifest(save)
        return None

    async def _withdraw_pointer(self, versioned: str) -> None:
        """A trainer pointer that has no state left would name something absent for ever."""
        with suppress(Damaged):
            pointer = await self._client.load(StoredTrainerPointer, versioned)
            if pointer and pointer.path not in self._pointers:
                key = keys.mirrored(pointer.path, pointer.kind)
                found = None if await self._neighbours.owner_of(key) else await self._client.stat(key)
                if found and (label := Label.of(found.metadata)).kind == "published" and label.save is None:
                    await self._client.delete(key)

    async def _sweep_mirrored_keys(self, gone: Pruned, manifest: Manifest | None) -> None:
        members = _objects_of(manifest)
        if heir := self._run.newest_by_name.get(gone.path):
            # Publish may be replacing these at this moment, and a delete could land on the new object.
            shown = _objects_of(await self._manifest(heir)) or members
            members = {key: member for key, member in members.items() if key not in shown}
        within = await self._within(gone.path, manifest)

        async def delete_if_its_own(key: str) -> None:
            if (found := await self._client.stat(key)) is None:
                return
            label = Label.of(found.metadata)
            was_added = label.kind == "loose" and key in within
            # In a bucket that was copied without its metadata, only the manifest says whose an object is.
            was_copied = (
                label.kind == "foreign" and key in members and (members[key].took_mirrored_key or key in within)
            )
            if label.save == gone.id or ((was_added or was_copied) and not await self._neighbours.owner_of(key)):
                await self._client.delete(key)

        markers = [key for path in (manifest.markers if manifest else ()) if (key := keys.mirrored(path)) in members]
        await each(reversed(markers), delete_if_its_own, 1)
        await each_despite(StoreError, sorted({*members, *within} - {*markers}), delete_if_its_own, but=GaveUp)

    async def _within(self, path: str, manifest: Manifest | None) -> set[str]:
        """The keys at and below a name, unless a listed checkpoint is there too."""
        if path == "." or path in self._in_use:
            return set()
        if manifest and any(member.path == path and member.kind != "dir" for member in manifest.files):
            return {keys.mirrored(path)}
        below = f"{keys.mirrored(path)}/"
        prefixes = [keys.loose_of(rank) + below for rank in range(len(self._run.pointer.members))]
        listed = await each(prefixes, self._client.list)
        return {keys.mirrored(path), keys.mirrored(path, "dir"), *(item.key for items in listed for item in items)}


def _objects_of(manifest: Manifest | None) -> dict[str, Member]:
    """By mirrored key. Where nodes clash, the member that took it."""
    members = sorted(manifest.files if manifest else (), key=lambda member: member.took_mirrored_key)
    return {member.mirrored_key: member for member in members if member.kind != "dir"}
