"""Chooses, for a restore and for the mirror alike, which recorded state each trainer pointer should have."""

import hashlib
from collections.abc import Container, Iterable
from typing import Final

from ckptsync.base.log import log
from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.format.pointer import Entry, PointerRef, StoredTrainerPointer
from ckptsync.history.pointer_store import History
from ckptsync.stores.base import Expect
from ckptsync.transfer.client import StoreClient

_STATES_TRIED: Final = 100


class TrainerPointers:
    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._history = History(client)
        """Its own, so that asking whether a save was pruned does not move the run under the caller."""
        self._loaded: dict[str, StoredTrainerPointer | None] = {}

    async def choose(self, entries: Iterable[Entry], present: Container[str]) -> list[StoredTrainerPointer]:
        """Of each pointer recorded with `entries`, the newest state that names only what is `present`."""
        states: dict[str, list[tuple[Entry, PointerRef]]] = {}
        for entry in entries:
            for ref in entry.pointers:
                states.setdefault(ref.path, []).append((entry, ref))
        earlier, self._loaded = self._loaded, {}
        chosen = []
        for recorded in states.values():
            recorded.sort(key=lambda state: (state[0].order[0], state[1].mtime_ns, state[0].rank), reverse=True)
            for entry, ref in recorded[:_STATES_TRIED]:
                pointer = earlier[ref.sha256] if ref.sha256 in earlier else await self.load(entry, ref)
                self._loaded[ref.sha256] = pointer
                if pointer and all(name in present for name in pointer.names):
                    chosen.append(pointer)
                    break
        return chosen

    async def load(self, entry: Entry, ref: PointerRef) -> StoredTrainerPointer | None:
        key = keys.trainer_pointer(entry.id, ref.sha256)
        try:
            pointer = await self._client.load(StoredTrainerPointer, key, ref.sha256)
            if pointer is None or pointer.path != ref.path:
                raise Damaged(f"{self._client.location.url(key)} is missing")
        except Damaged as error:
            if await self._history.still_lists(entry):
                log.error(
                    "a stored trainer pointer or state file is damaged; another state serves",
                    path=ref.path,
                    cause=str(error),
                )
            return None
        return pointer


async def store_pointer(history: History, save_id: str, found: StoredTrainerPointer) -> PointerRef:
    data = found.encode_within_limit(found.path)
    ref = PointerRef(path=found.path, mtime_ns=found.mtime_ns, sha256=hashlib.sha256(data).hexdigest())
    await history.client.write(keys.trainer_pointer(save_id, ref.sha256), data, Expect.ANYTHING)
    return ref
