"""Reads and swaps the pointer, and keeps its history in pages so that a swap stays small."""

import asyncio
import hashlib
from collections.abc import Callable
from typing import Final

from ckptsync.errors import Damaged, NotOurs
from ckptsync.protocol import keys
from ckptsync.protocol.manifest import Manifest
from ckptsync.protocol.pointer import Entry, Page, PageRef, Pointer, Pruned
from ckptsync.protocol.run import Run
from ckptsync.stores.base import Conflict, Expect, StoreError, Version
from ckptsync.stores.remote import Remote
from ckptsync.world import each

PAGE_ENTRIES: Final = 100
_UNEXPLAINED_CONFLICTS: Final = 8
_CACHED_MANIFESTS: Final = 8


class Ledger:
    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self.found: Run | None = None
        """The run as last read or written; None for a destination that has none."""
        self.nonce: str | None = None
        """Ours, once we are the writer."""
        self.member: str | None = None
        """Ours, once an epoch lists us as a node other than 0."""
        self._version: Version | None = None
        self._pages: dict[str, tuple[Entry, ...]] = {}
        self._manifests: dict[str, Manifest] = {}
        self._turn = asyncio.Lock()

    @property
    def run(self) -> Run:
        if self.found is None:
            raise NotOurs(f"the pointer of {self.remote.location} was deleted")
        return self.found

    async def refresh(self) -> Run | None:
        """Read the pointer again. Raises `NotOurs` if we were the writer and no longer are."""
        async with self._turn:
            # The version alone settles the usual case, in which nothing has changed.
            seen = await self.remote.stat(keys.POINTER) if self._version else None
            if seen is None or seen.version != self._version:
                await self._read()
            self._check_tenure()
            return self.found

    async def swap(self, change: Callable[[Run], Run]) -> Run:
        """Apply `change` atomically. It may be called again on top of its own result, and must then change nothing."""
        async with self._turn:
            while True:
                self._check_tenure()
                changed = change(self.run)
                if changed is self.run or await self._try(changed):
                    self._check_tenure()
                    return self.run

    async def open(self, opened: Run) -> bool:
        """Become the writer, with `opened`'s nonce. False if the pointer has moved since it was read."""
        async with self._turn:
            await self._try(opened)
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
        manifest = await Manifest.load(self.remote, key, entry.manifest_sha256)
        if manifest is None:
            raise Damaged(f"{self.remote.location.url(key)} is missing")
        if (manifest.id, manifest.path) != (entry.id, entry.path):
            raise Damaged(f"{self.remote.location.url(key)} describes another checkpoint")
        self.remember(manifest)
        return manifest

    def remember(self, manifest: Manifest) -> None:
        self._manifests[manifest.id] = manifest
        if len(self._manifests) > _CACHED_MANIFESTS:
            del self._manifests[next(iter(self._manifests))]

    def _check_tenure(self) -> None:
        if self.nonce is None and self.member is None:
            return
        if self.found is None:
            raise NotOurs(f"the pointer of {self.remote.location} was deleted; start again to sync this directory anew")
        pointer = self.found.pointer
        if pointer.nonce != self.nonce and self.member not in pointer.members:
            raise NotOurs(
                f"another writer has taken {self.remote.location} over, in epoch {pointer.epoch}; "
                "this one stops so as not to bury its work"
            )

    async def _read(self) -> None:
        missed: Version | None = None
        while True:
            fetched = await self.remote.read(keys.POINTER, Pointer.size_limit)
            if fetched is None:
                self.found, self._version = None, None
                return
            pointer = Pointer.decode(fetched.data, self.remote.location.url(keys.POINTER))
            if all(await each(pointer.pages, self._load_page)):
                self._adopt(pointer, fetched.stat.version)
                return
            # A page goes once a swap has replaced it, so a missing one is damage only if the pointer stands still.
            if fetched.stat.version == missed:
                raise Damaged(f"a page of the history of {self.remote.location} is missing")
            missed = fetched.stat.version

    async def _load_page(self, ref: PageRef) -> bool:
        if ref.id not in self._pages and (page := await Page.load(self.remote, keys.page(ref.id), ref.sha256)):
            self._pages[ref.id] = page.history
        return ref.id in self._pages

    def _adopt(self, pointer: Pointer, version: Version) -> None:
        self._pages = {ref.id: self._pages[ref.id] for ref in pointer.pages}
        run = Run(pointer, (*(entry for page in self._pages.values() for entry in page), *pointer.history))
        if (run.entries or run.latest) and (run.latest is None or run.latest.id not in run.by_id):
            raise Damaged(
                f"{self.remote.location.url(keys.POINTER)} does not have its newest checkpoint in its history"
            )
        self.found, self._version = run, version

    async def _try(self, changed: Run) -> bool:
        """One compare-and-swap. If it lost, `found` is the winner's."""
        before = self._version
        replaced = set(self._pages)
        pointer = (await self._paged(changed)).but(seq=changed.pointer.seq + 1, swap=self.remote.world.token())
        for tries in range(_UNEXPLAINED_CONFLICTS):
            try:
                # The retry layer resends this very body until the store answers. Giving up sooner, and tidying up,
                # would be wrong: a swap that timed out can still land.
                version = await self.remote.write(keys.POINTER, pointer.encode(), before or Expect.ABSENT)
                self._adopt(pointer, version)
            except Conflict:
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
        raise StoreError(f"{self.remote.location} refuses a correct swap of its pointer; run `ckptsync doctor` on it")

    async def _drop_page(self, page_id: str) -> None:
        await self.remote.tidy(keys.page(page_id))

    async def _paged(self, run: Run) -> Pointer:
        unpaged = dict(run.by_id)
        pages = []
        for ref in run.pointer.pages:
            entries = tuple(unpaged.pop(entry.id) for entry in self._pages[ref.id] if entry.id in unpaged)
            if entries == self._pages[ref.id]:
                pages.append(ref)
            elif entries:
                pages.append(await self._write_page(entries))
        recent = tuple(unpaged.values())
        while len(recent) >= 2 * PAGE_ENTRIES:
            pages.append(await self._write_page(recent[:PAGE_ENTRIES]))
            recent = recent[PAGE_ENTRIES:]
        return run.pointer.but(history=recent, pages=tuple(pages))

    async def _write_page(self, entries: tuple[Entry, ...]) -> PageRef:
        data = Page(history=entries).encode()
        ref = PageRef(id=self.remote.world.token(), sha256=hashlib.sha256(data).hexdigest())
        await self.remote.write(keys.page(ref.id), data, Expect.ANYTHING)
        self._pages[ref.id] = entries
        return ref
