"""Reads and updates the pointer, and keeps its history in pages so that an update stays small."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from ckptsync.base.log import log
from ckptsync.base.tasks import each, steady_now
from ckptsync.errors import Damaged, NotOurs
from ckptsync.format import keys
from ckptsync.format.documents import FORMAT
from ckptsync.format.manifest import Manifest
from ckptsync.format.pointer import Entry, Page, PageRef, Pointer, Pruned
from ckptsync.format.run import Run
from ckptsync.stores.base import Conflict, Denied, Expect, NotFound, StoreError, Version
from ckptsync.transfer.client import StoreClient

PAGE_ENTRIES: Final = 100
_UNEXPLAINED_CONFLICTS: Final = 8
_CACHED_MANIFESTS: Final = 8
_LARGEST_PAGE: Final = 4 << 20
_MANIFESTS: Final = keys.manifest("").removesuffix(".json")
_HEARTBEATS: Final = keys.heartbeat(0).removesuffix("0")


class PointerLost(Damaged):
    """The pointer, or a page of it, is gone or unreadable, and the checkpoints may well be whole."""


class History:
    def __init__(self, client: StoreClient) -> None:
        self.client = client
        self.found: Run | None = None
        """The run as last read or written; None for a destination that has none."""
        self.nonce: str | None = None
        """Ours, once we are the writer."""
        self.last_beat: asyncio.Future[Version] | None = None
        self.member: str | None = None
        """Ours, once an epoch lists us as a node other than 0."""
        self.times_put_back = 0
        self.refreshed_at = float("-inf")
        self.covered_until = float("-inf")
        """Until then node 0 polls on this node's behalf. See `polling.rely_on_node_0`."""
        self._version: Version | None = None
        self._pages: dict[str, tuple[Entry, ...]] = {}
        self._manifests: dict[str, Manifest] = {}
        self._turn = asyncio.Lock()

    @property
    def run(self) -> Run:
        if self.found is None:
            raise NotOurs(f"the pointer of {self.client.location} was deleted")
        return self.found

    async def refresh(self) -> Run | None:
        """Read the pointer again. Raises `NotOurs` if we were the writer and no longer are."""
        async with self._turn:
            # The version alone settles the usual case, in which nothing has changed.
            seen = await self.client.stat(keys.POINTER) if self._version else None
            if seen is None or seen.version != self._version:
                await self._read()
            self._check_tenure()
            self.refreshed_at = steady_now()
            return self.found

    async def update(self, change: Callable[[Run], Run]) -> Run:
        """Apply `change` atomically. It may be called again on top of its own result, and must then change nothing."""
        async with self._turn:
            while True:
                self._check_tenure()
                changed = change(self.run)
                if changed is self.run or await self._try(changed):
                    self._check_tenure()
                    return self.run

    async def open(self, opened: Run) -> bool:
        """`take`, for a trainer's writer. From now on the run is no mere copy."""
        if self.found and self.found.half_done:
            raise NotOurs(f"{self.client.location} cannot be used: {self.found.half_done}")
        return await self.take(opened.but(copy_of=None))

    async def take(self, opened: Run) -> bool:
        """Become the writer, with `opened`'s nonce. False if the pointer has moved since it was read."""
        async with self._turn:
            # Only a writer raises the format: an `ack` or a `prune` must not stop an older release's watcher.
            await self._try(opened.but(format=FORMAT))
            if self.found is None or self.found.pointer.nonce != opened.pointer.nonce:
                return False
            self.nonce = opened.pointer.nonce
            return True

    async def still_lists(self, entry: Entry) -> bool:
        """To be asked when its objects are missing: that is no damage if it has been pruned since we looked."""
        run = await self.refresh()
        return run is not None and entry.id in run.by_id

    async def manifest(self, entry: Entry | Pruned) -> Manifest:
        if entry.id in self._manifests:
            return self._manifests[entry.id]
        key = keys.manifest(entry.id)
        manifest = await self.client.load(Manifest, key, entry.manifest_sha256)
        if manifest is None:
            raise Damaged(f"{self.client.location.url(key)} is missing")
        if (manifest.id, manifest.path) != (entry.id, entry.path):
            raise Damaged(f"{self.client.location.url(key)} describes another checkpoint")
        self.remember(manifest)
        return manifest

    def remember(self, manifest: Manifest) -> None:
        self._manifests[manifest.id] = manifest
        if len(self._manifests) > _CACHED_MANIFESTS:
            del self._manifests[next(iter(self._manifests))]

    def _check_tenure(self) -> None:
        if self.nonce is None and self.member is None:
            return
        pointer = self.run.pointer
        if pointer.nonce != self.nonce and self.member not in pointer.members:
            raise NotOurs(
                f"another writer has taken {self.client.location} over, in epoch {pointer.epoch}; "
                "this one stops so as not to bury its work"
            )

    async def replace_lost(self, run: Run) -> bool:
        """Write a pointer where there is none that can be read. False if somebody else has written one meanwhile."""
        async with self._turn:
            seen = await self.client.stat(keys.POINTER)
            with suppress(PointerLost):
                await self._read()
                return False
            if seen:
                kept = keys.left_by(run.pointer.epoch, "damaged-pointer.json")
                await self.client.copy(keys.POINTER, seen, kept, Expect.ANYTHING, {})
            self._version = seen.version if seen else None
            return await self._try(run)

    def _lost(self, cause: object) -> PointerLost:
        return PointerLost(f"{cause}; `ckptsync repair {self.client.location}` builds it again from the manifests")

    async def _read(self) -> None:
        missed: Version | None = None
        has_manifests = False
        while True:
            try:
                fetched = await self.client.read(keys.POINTER, Pointer.size_limit)
                pointer = fetched and Pointer.decode(fetched.data, self.client.location.url(keys.POINTER))
                if fetched and pointer and all(await each(pointer.pages, self._load_page)):
                    return self._adopt(pointer, fetched.stat.version)
            except Damaged as error:
                raise self._lost(error) from error
            if fetched:
                # A page goes once it has been replaced, so a missing one is damage only if the pointer stands still.
                if fetched.stat.version == missed:
                    raise self._lost(f"a page of the history of {self.client.location} is missing")
                missed = fetched.stat.version
            elif self.found and self.nonce:
                await self._put_back(self.found)
            elif self.found and self.member:
                return None  # Node 0 puts it back.
            elif has_manifests:
                raise self._lost(f"{self.client.location} holds checkpoints, but its pointer was deleted")
            # The pointer is read once more, since a first writer may have begun between the two requests.
            elif not (has_manifests := bool(await self.stored_ids())):
                self.found, self._version = None, None
                return None

    async def stored_ids(self) -> set[str]:
        """Those of the manifests."""
        with suppress(Denied):  # A reader that may not list could always wait for a run to begin.
            listed = await self.client.list(_MANIFESTS)
            return {item.key.removeprefix(_MANIFESTS).removesuffix(".json") for item in listed}
        return set()

    async def last_epoch(self) -> int:
        """By the heartbeats."""
        names = (item.key.removeprefix(_HEARTBEATS) for item in await self.client.list(_HEARTBEATS))
        return max((int(name) for name in names if name.isdecimal() and len(name) < 18), default=0)

    async def _put_back(self, run: Run) -> None:
        """A writer that stopped here would leave its trainer to train on with nothing stored."""
        if await self.last_epoch() > run.pointer.epoch:
            raise NotOurs(f"another writer has taken {self.client.location} over, and its pointer was deleted since")
        self.times_put_back += 1
        ids = await self.stored_ids()
        lost = [entry for entry in run.entries if entry.id not in ids]
        log.error("the pointer was deleted from the destination; putting it back", checkpoints_lost=len(lost))
        pointer = await self._paged(run.losing(lost).but(pages=()))
        with suppress(Conflict):
            data = pointer.but(seq=pointer.seq + 1, swap=self.client.runtime.token()).encode()
            await self.client.write(keys.POINTER, data, Expect.ABSENT)

    async def _load_page(self, ref: PageRef) -> bool:
        if ref.id not in self._pages and (page := await self.client.load(Page, keys.page(ref.id), ref.sha256)):
            self._pages[ref.id] = page.history
        return ref.id in self._pages

    def _adopt(self, pointer: Pointer, version: Version) -> None:
        self._pages = {ref.id: self._pages[ref.id] for ref in pointer.pages}
        run = Run(pointer, (*(entry for page in self._pages.values() for entry in page), *pointer.history))
        if run.latest.id not in run.by_id if run.latest else any(not entry.held for entry in run.entries):
            raise Damaged(
                f"{self.client.location.url(keys.POINTER)} does not have its newest checkpoint in its history"
            )
        self.found, self._version = run, version

    async def _try(self, changed: Run) -> bool:
        """One conditional write. If it lost, `found` is the winner's."""
        before = self._version
        replaced = set(self._pages)
        pointer = (await self._paged(changed)).but(seq=changed.pointer.seq + 1, swap=self.client.runtime.token())
        data = pointer.encode_within_limit(f"the pointer of {self.client.location}")
        for tries in range(_UNEXPLAINED_CONFLICTS):
            try:
                # The retry layer resends this very body until the store answers. Giving up sooner, and tidying up,
                # would be wrong: an update that timed out can still land.
                version = await self.client.write(keys.POINTER, data, before or Expect.ABSENT)
                self._adopt(pointer, version)
            except (Conflict, NotFound):  # S3 answers the second if the pointer has been deleted.
                unsent = {ref.id: self._pages[ref.id] for ref in pointer.pages}
                await self._read()
                if self._version == before:
                    self._pages |= unsent
                    await asyncio.sleep(0.05 * 2**tries)
                    continue
            if self.found is None or self.found.pointer.swap != pointer.swap:
                return False
            await each(sorted(replaced - set(self._pages)), self._drop_page)
            return True
        raise StoreError(f"{self.client.location} refuses a correct update of its pointer; run `ckptsync doctor` on it")

    async def _drop_page(self, page_id: str) -> None:
        await self.client.tidy(keys.page(page_id))

    async def _paged(self, run: Run) -> Pointer:
        unpaged = dict(run.by_id)
        pages = []
        for ref in run.pointer.pages:
            entries = tuple(unpaged.pop(entry.id) for entry in self._pages[ref.id] if entry.id in unpaged)
            if entries == self._pages[ref.id]:
                pages.append(ref)
            elif entries:
                pages += await self._write_pages(entries, run.pointer.format)
        recent = tuple(unpaged.values())
        while len(recent) >= 2 * PAGE_ENTRIES or (len(recent) > 1 and _size_of(recent) > _LARGEST_PAGE):
            count = min(PAGE_ENTRIES, len(recent) // 2)
            pages += await self._write_pages(recent[:count], run.pointer.format)
            recent = recent[count:]
        return run.pointer.but(history=recent, pages=tuple(pages))

    async def _write_pages(self, entries: tuple[Entry, ...], its_format: int) -> list[PageRef]:
        if len(entries) > 1 and _size_of(entries) > _LARGEST_PAGE:
            halves = entries[: len(entries) // 2], entries[len(entries) // 2 :]
            return [ref for half in halves for ref in await self._write_pages(half, its_format)]
        data = Page(format=its_format, history=entries).encode_within_limit("a page of the history")
        ref = PageRef(id=self.client.runtime.token(), sha256=hashlib.sha256(data).hexdigest())
        await self.client.write(keys.page(ref.id), data, Expect.ANYTHING)
        self._pages[ref.id] = entries
        return [ref]


def _size_of(entries: tuple[Entry, ...]) -> int:
    """Roughly, in bytes of JSON."""
    names = ((*entry.metrics, *entry.needs, *(entry.links or ()), *entry.acks) for entry in entries)
    refs = sum(
        len(each.pointers) + (len(each.point.files) + len(each.point.kept) if each.point else 0) for each in entries
    )
    return sum(len(name) + 24 for each in names for name in each) + 200 * refs
