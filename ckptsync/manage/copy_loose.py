"""Copies a run's loose files and leftovers, which the source's writer may be replacing meanwhile."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Final

from ckptsync.base import paths
from ckptsync.base.log import log
from ckptsync.base.tasks import each
from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.format.blocks import MAX_FILE_SIZE, Block, cut
from ckptsync.format.labels import Label
from ckptsync.format.pointer import StoredTrainerPointer
from ckptsync.history import pending_work, tails
from ckptsync.history.nested_runs import without_other_runs
from ckptsync.history.tails import StoredFile
from ckptsync.manage.copy_plan import CopyPlan
from ckptsync.manage.relay import Cargo, Relay
from ckptsync.stores.base import Conflict, Expect, Garbled, KeyRefused, NotFound, Stat, Store
from ckptsync.transfer.client import StoreClient

_TRIES: Final = 4
_ORIGINAL: Final = "copy_of_version"


class LooseCopier:
    def __init__(self, source: StoreClient, target: StoreClient, relay: Relay, plan: CopyPlan) -> None:
        self._source = source
        self._target = target
        self._relay = relay
        self._plan = plan
        self.failures: list[str] = []

    async def copy(self, members: Collection[str]) -> None:
        """`members` are the mirrored keys of the checkpoints' own files."""
        plan = self._plan
        pointers = {ref.path for entry in plan.source.entries for ref in entry.pointers}
        # The source's objects of these names are those of its last save, and a fork needs them as they were.
        state = {keys.mirrored(file.path, file.kind): file for file in plan.company.state if plan.is_fork}
        names = {entry.path for entry in plan.entries}

        def is_wanted(key: str) -> bool:
            path = keys.path_of(key)[0]
            if key.startswith(keys.OWN):
                return key.startswith(keys.DELETED)
            if key in members or key in state or path in pointers or not paths.is_inside(key):
                return False
            return not (plan.leaves_out(path, names) or (plan.is_fork and key.startswith(keys.LEFTOVERS)))

        listed = without_other_runs(await self._source.list(""))
        wanted = (item.key for item in listed if item.size <= MAX_FILE_SIZE and is_wanted(item.key))
        await each(wanted, self._copy, self._target.link.slots)
        await each((file for file in state.values() if file.path not in pointers), self._write_state)

    async def _copy(self, key: str) -> None:
        cause = "it keeps being replaced"
        for _ in range(_TRIES):
            try:
                with suppress(Conflict, NotFound):
                    return await self._copy_once(key)
            except (Damaged, KeyRefused) as error:
                cause = str(error)
        log.error("a loose file was not copied", key=key, cause=cause)
        self.failures.append(key)
        return None

    async def _copy_once(self, key: str) -> None:
        """The copy is one object, with the tail in it."""
        if (stored := await tails.look_up(self._source, key)) is None:
            return
        stored = await tails.read_tail(self._source, stored)
        seen, label = stored.plain, stored.label
        if label.kind not in ("loose", "foreign") and not key.startswith(keys.LEFTOVERS):
            return
        if self._plan.is_fork and self._plan.company.is_later(keys.path_of(key)[0], (label.epoch, label.mtime_ns or 0)):
            return
        metadata = label.metadata() if label.kind != "foreign" else {}
        if label.sha256 is None:
            metadata = {**metadata, _ORIGINAL: hashlib.sha256(seen.version.encode()).hexdigest()}
        found = await self._target.stat(key)
        read = partial(self._read, stored, label.sha256 is None)
        condition = found.version if found else Expect.ABSENT
        original = None if stored.tail else (key, seen)
        cargo = Cargo(key, condition, metadata, cut(stored.size), read, digest=label.sha256, original=original)
        if not cargo.is_at(found) and _may_replace(found):
            async with pending_work.covering(self._target, key, stored.size):
                await self._relay.carry(cargo)

    async def _read(self, stored: StoredFile, has_no_hash: bool, block: Block) -> bytes:
        key, seen = stored.key, stored.plain
        block, ending = stored.split(block)
        if ending and not block.length:
            return ending

        def read(store: Store) -> bytes:
            data, found = store.get(key, block.offset, max(block.length, 1))
            # A log that has grown since still begins with the bytes that were seen, as their hash will show.
            if found.version != seen.version and (has_no_hash or len(data) < block.length):
                raise Conflict(f"{key!r} changed while it was being copied")
            return data[: block.length]

        def read_twice(store: Store) -> bytes:
            if (data := read(store)) != read(store):
                raise Garbled(f"two reads of {key!r} gave different bytes")
            return data

        return await self._source.request("get", read_twice if has_no_hash else read) + ending

    async def _write_state(self, file: StoredTrainerPointer) -> None:
        key, data = keys.mirrored(file.path, file.kind), file.text.encode(errors="surrogateescape")
        epoch = self._plan.entries[0].order[0]
        label = Label("loose", epoch, mode=file.mode, mtime_ns=file.mtime_ns, sha256=hashlib.sha256(data).hexdigest())
        if _may_replace(found := await self._target.stat(key)):
            await self._target.write(key, data, found.version if found else Expect.ABSENT, label.metadata())


def _may_replace(found: Stat | None) -> bool:
    """Not a checkpoint's file, which an earlier copy may have brought under that name."""
    return found is None or Label.of(found.metadata).save is None
