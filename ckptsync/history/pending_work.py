"""A note is written before work that a crash could leave half done, and deleted after it.

The next writer, on any machine, finds what to finish or clear by listing the notes and nothing else.
"""

import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ckptsync.base.log import log
from ckptsync.base.tasks import each
from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.format.documents import CheckpointPath, Count, Document, Id, Model, RelativePath
from ckptsync.format.labels import Label
from ckptsync.format.manifest import Manifest
from ckptsync.stores.base import MIN_PART_SIZE, Condition, Expect, Metadata, Stat
from ckptsync.transfer.client import Remote


class NotedSave(Model):
    """A save on its way in or out. If the pointer lists it, it is to be published; if not, to be deleted."""

    path: CheckpointPath
    series: str
    step: Count | None
    plain_keys: tuple[RelativePath, ...]
    """The plain names that may be its own, markers first."""


class Note(Document):
    size_limit = Manifest.size_limit

    id: Id
    """The save's, if it has one."""
    save: NotedSave | None = None
    uploads: tuple[RelativePath, ...] = ()
    """Keys that may have an unfinished upload. Stores do not list those reliably, except by the exact key."""
    publish: tuple[CheckpointPath, ...] = ()


async def write(remote: Remote, note: Note) -> None:
    await remote.write(keys.NOTES + note.id, note.encode(), Expect.ANYTHING)


async def close(remote: Remote, note: Note) -> None:
    await remote.tidy(keys.NOTES + note.id)


async def read_all(remote: Remote) -> list[Note]:
    async def read(key: str) -> Note | None:
        try:
            return await remote.load(Note, key)
        except Damaged as error:
            log.warning("passing over a damaged note", cause=str(error))
            return None

    listed = await remote.list(keys.NOTES)
    return [note for note in await each((item.key for item in listed), read) if note]


@asynccontextmanager
async def covering(remote: Remote, key: str, size: int) -> AsyncIterator[None]:
    """Around one write of `size` bytes to `key`, so that no abandoned part of it is billed for ever."""
    if size <= MIN_PART_SIZE:
        yield
        return
    note = Note(id=remote.world.token(), uploads=(key,))
    await write(remote, note)
    try:
        yield
    except Exception:
        await remote.world.outwait_cancelled()
        await remote.discard(key)
        await close(remote, note)
        raise
    await remote.discard(key)
    await close(remote, note)


async def copy(remote: Remote, source: str, seen: Stat, target: str, condition: Condition, metadata: Metadata) -> None:
    async with covering(remote, target, seen.size):
        await remote.copy(source, seen, target, condition, metadata)


async def keep_aside(remote: Remote, key: str, seen: Stat) -> str:
    """Before an object is replaced whose bytes would be lost. Gives the copy's key."""
    label = Label.of(seen.metadata)
    aside = keys.left_by(label.epoch, key)
    if (found := await remote.stat(aside)) and (found.size, found.metadata) != (seen.size, seen.metadata):
        # An earlier copy stays. The name comes from the object, so that a second try makes no third copy.
        aside += f".{hashlib.sha256(seen.version.encode()).hexdigest()[:8]}"
    await copy(remote, key, seen, aside, Expect.ANYTHING, seen.metadata)
    if label.kind == "foreign":
        log.warning("moved aside an object that is not this run's", key=key, to=aside)
    return aside
