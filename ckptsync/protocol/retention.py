"""Which checkpoints go, and how. First the swap drops them and retires their names; only then do objects go."""

from collections.abc import Collection
from contextlib import suppress
from typing import Final

from ckptsync.errors import Damaged
from ckptsync.protocol import keys, notes
from ckptsync.protocol.labels import Label
from ckptsync.protocol.ledger import Ledger
from ckptsync.protocol.notes import Note, NotedSave
from ckptsync.protocol.pointer import Entry
from ckptsync.protocol.run import Run
from ckptsync.stores.remote import Remote
from ckptsync.world import each

SAVES_KEPT_OF_A_NAME: Final = 3


def expired(run: Run) -> list[Entry]:
    """A checkpoint with a name of its own is kept for ever; of a name that is overwritten, the newest few."""
    protected = {run.pointer.base, run.latest.id if run.latest else None}
    return [
        entry
        for saves in run.saves_of.values()
        for entry in [save for save in saves if not save.abandoned][:-SAVES_KEPT_OF_A_NAME]
        if entry.id not in protected
    ]


async def drop(ledger: Ledger, entries: Collection[Entry]) -> None:
    async def note_of(entry: Entry) -> Note:
        plain_keys: list[str] = []
        with suppress(Damaged):
            manifest = await ledger.manifest(entry)
            members = sorted(manifest.files, key=lambda member: member.path not in manifest.markers)
            plain_keys = [member.plain_key for member in members if member.kind != "dir"]
        save = NotedSave(path=entry.path, series=entry.series, step=entry.step, plain_keys=tuple(plain_keys))
        note = Note(id=entry.id, save=save)
        await notes.write(ledger.remote, note)
        return note

    written = await each(entries, note_of)
    await ledger.swap(lambda run: run.without(entries) if any(entry.id in run.by_id for entry in entries) else run)
    for note in written:
        await purge(ledger.remote, note)


async def retire(ledger: Ledger, doomed: Collection[Note]) -> None:
    """Must come before `purge` of an upload that never committed. It fails if we are fenced."""

    def change(run: Run) -> Run:
        for save in (note.save for note in doomed if note.save):
            run = run.retiring(save.series, save.step)
        return run

    if doomed:
        await ledger.swap(change)


async def purge(remote: Remote, note: Note) -> None:
    """Delete all that a note covers. The pointer must not list its save, and must have retired its name."""

    async def delete_if_its_own(key: str) -> None:
        found = await remote.stat(key)
        if found and Label.of(found.metadata).save == note.id:
            await remote.tidy(key)

    await each(note.uploads, remote.discard)
    if note.save:
        await each(note.save.plain_keys[:1], delete_if_its_own)
        await each(note.save.plain_keys[1:], delete_if_its_own)
        await each((item.key for item in await remote.list(keys.homes(note.id))), remote.tidy)
        await remote.tidy(keys.manifest(note.id))
    await notes.close(remote, note)
