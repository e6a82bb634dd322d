"""Deletes the objects of checkpoints that the pointer has dropped. It can be cut short, and run again by anyone.

The deletes need no condition: a retired name's next save is stored at its home, so no manifest relies on these keys.
"""

from contextlib import suppress

from ckptsync.base import paths
from ckptsync.base.tasks import each
from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.format.labels import Label
from ckptsync.format.manifest import Manifest, Member
from ckptsync.format.pointer import Entry, Pruned, StoredTrainerPointer
from ckptsync.format.run import Run
from ckptsync.history.nested_runs import Neighbours
from ckptsync.history.pointer_store import Ledger


class Sweeper:
    def __init__(self, ledger: Ledger, run: Run) -> None:
        self._ledger = ledger
        self._remote = ledger.remote
        self._run = run
        self._neighbours = Neighbours(ledger.remote)
        self._in_use = {place for path in run.owners for place in (path, *paths.parents(path))}
        self._pointers = {ref.path for entry in run.entries for ref in entry.pointers}

    async def sweep(self, gone: Pruned) -> None:
        """What vouches for files goes before them, and the manifest, which says what they are, goes last."""
        manifest = await self._manifest(gone)
        homes = [item.key for item in await self._remote.list(keys.homes(gone.id))]
        await each((key for key in homes if key.startswith(keys.trainer_pointer(gone.id, ""))), self._withdraw_pointer)
        await self._sweep_plain_names(gone, manifest)
        await each([*homes, keys.NOTES + gone.id], self._remote.delete)
        await self._remote.delete(keys.manifest(gone.id))

    async def _manifest(self, save: Entry | Pruned) -> Manifest | None:
        with suppress(Damaged):
            return await self._ledger.manifest(save)
        return None

    async def _withdraw_pointer(self, home: str) -> None:
        """A trainer pointer that has no state left would name something absent for ever."""
        with suppress(Damaged):
            pointer = await self._remote.load(StoredTrainerPointer, home)
            if pointer and pointer.path not in self._pointers:
                key = keys.plain(pointer.path, pointer.kind)
                found = None if await self._neighbours.owner_of(key) else await self._remote.stat(key)
                if found and (label := Label.of(found.metadata)).kind == "published" and label.save is None:
                    await self._remote.delete(key)

    async def _sweep_plain_names(self, gone: Pruned, manifest: Manifest | None) -> None:
        members = _objects_of(manifest)
        if heir := self._run.owners.get(gone.path):
            # Publish may be replacing these at this moment, and a delete could land on the new object.
            shown = _objects_of(await self._manifest(heir)) or members
            members = {key: member for key, member in members.items() if key not in shown}
        within = await self._within(gone.path, manifest)

        async def delete_if_its_own(key: str) -> None:
            if (found := await self._remote.stat(key)) is None:
                return
            label = Label.of(found.metadata)
            was_added = label.kind == "loose" and key in within
            # In a bucket that was copied without its metadata, only the manifest says whose an object is.
            was_copied = label.kind == "foreign" and key in members and (members[key].took_plain_name or key in within)
            if label.save == gone.id or ((was_added or was_copied) and not await self._neighbours.owner_of(key)):
                await self._remote.delete(key)

        markers = [key for path in (manifest.markers if manifest else ()) if (key := keys.plain(path)) in members]
        await each(reversed(markers), delete_if_its_own, 1)
        await each(sorted({*members, *within} - {*markers}), delete_if_its_own)

    async def _within(self, path: str, manifest: Manifest | None) -> set[str]:
        """The keys at and below a name, unless a listed checkpoint is there too."""
        if path == "." or path in self._in_use:
            return set()
        if manifest and any(member.path == path and member.kind != "dir" for member in manifest.files):
            return {keys.plain(path)}
        below = f"{keys.plain(path)}/"
        prefixes = [keys.loose_of(rank) + below for rank in range(len(self._run.pointer.members))]
        listed = await each(prefixes, self._remote.list)
        return {keys.plain(path), keys.plain(path, "dir"), *(item.key for items in listed for item in items)}


def _objects_of(manifest: Manifest | None) -> dict[str, Member]:
    """By plain key. Where nodes clash, the member that took it."""
    members = sorted(manifest.files if manifest else (), key=lambda member: member.took_plain_name)
    return {member.plain_key: member for member in members if member.kind != "dir"}
