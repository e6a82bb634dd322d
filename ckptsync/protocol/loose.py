"""Stores one loose file under its own name, without losing what another epoch left there."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Final

from ckptsync.protocol import keys, notes
from ckptsync.protocol.labels import Label
from ckptsync.session import Session
from ckptsync.stores.base import MIN_PART_SIZE, Condition, Conflict, Expect, NotFound, Stat
from ckptsync.transfer.blocks import block_size_for, cut, digest_of
from ckptsync.transfer.jobs import Source, SourceChanged
from ckptsync.transfer.journal import Journal
from ckptsync.transfer.mover import Mover, Upload
from ckptsync.transfer.reuse import Basis
from ckptsync.watch.scan import Node, Stamp

_TRIES: Final = 5
# Where its name is probably free, so small a file goes in one request, with no look beforehand.
_LARGEST_SENT_UNASKED: Final = 256 << 10


class LooseStore:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._remote = session.remote
        self._mover = Mover(session.remote, session.link, "loose")

    @property
    def _epoch(self) -> int:
        return self._session.ledger.run.pointer.epoch

    def _own_key(self, path: str, node: Node) -> str:
        return keys.loose_of(self._session.group.rank) + keys.plain(path, node.kind)

    def aside(self, path: str, node: Node) -> str:
        """The key for a file that must not have its plain name."""
        return keys.left_by(self._epoch, self._own_key(path, node))

    async def put(self, path: str, node: Node, key: str | None = None, *, is_new: bool = False) -> None:
        """Store the first `node.size` bytes. Raises `SourceChanged` if the file shrank or was rewritten meanwhile."""
        key = key or self._own_key(path, node)
        if is_new and node.kind == "file" and node.size <= _LARGEST_SENT_UNASKED:
            label = Label("loose", self._epoch, mode=node.mode, mtime_ns=node.mtime_ns)
            upload = Upload(Source(f"{self._session.root}/{path}", node.stamp), key, Expect.ABSENT, label.metadata())
            with suppress(Conflict, SourceChanged):
                await self._mover.send(upload, Journal(self._session.world.disk))
                return None
        for _ in range(_TRIES - 1):
            try:
                return await self._put(path, node, key)
            except (Conflict, NotFound):
                await self._session.ledger.refresh()
        return await self._put(path, node, key)

    async def _put(self, path: str, node: Node, key: str) -> None:
        seen = await self._remote.stat(key)
        old = Label.of(seen.metadata if seen else {})
        if old.kind == "checkpoint" or (old.kind == "published" and old.save in self._session.ledger.run.by_id):
            # A manifest may rely on it, or be about to; or this file became part of a save while it was being sent.
            return await self._put(path, node, self.aside(path, node))
        if seen and node.kind == "file" and (seen.size, old.mtime_ns, old.mode) == (*node.stamp, node.mode):
            return None
        source = Source(f"{self._session.root}/{path}", node.stamp, may_grow=True)
        text = os.fsencode(node.target or "")
        # Hashed before it is sent, since a large object's metadata is fixed before its first part.
        hashes = await self._mover.hashes(source) if node.kind == "file" else [hashlib.sha256(text).hexdigest()]
        if (old.kind, old.sha256, old.mode) == ("loose", digest_of(hashes), node.mode):
            return None
        is_anothers = old.epoch != self._epoch
        may_reuse = seen is not None and seen.size > MIN_PART_SIZE and not self._session.settings.no_reuse
        kept = await self._prefix(source, node, hashes, seen, old) if seen and (is_anothers or may_reuse) else None
        if seen and is_anothers:
            # The object may be our successor's.
            await self._session.ledger.refresh()
            if old.kind != "published" and kept is None:
                await notes.keep_aside(self._remote, key, seen)
        condition: Condition = seen.version if seen else Expect.ABSENT
        metadata = Label(
            "loose", self._epoch, mode=node.mode, mtime_ns=node.mtime_ns, sha256=digest_of(hashes)
        ).metadata()
        if node.kind != "file":
            await self._remote.write(key, text, condition, metadata)
            return None
        upload = Upload(source, key, condition, metadata, hashes)
        if seen and kept and may_reuse and block_size_for(seen.size) == block_size_for(node.size):
            upload = replace(upload, basis=Basis(key, seen, kept))
        async with notes.covering(self._remote, key, node.size):
            await self._mover.send(upload, Journal(self._session.world.disk))
        return None

    async def _prefix(
        self, source: Source, node: Node, hashes: Sequence[str], seen: Stat, old: Label
    ) -> list[str] | None:
        """The hashes of the stored object's blocks, if the file begins with its bytes."""
        if node.kind != "file" or old.sha256 is None or seen.size > node.size:
            return None
        prefix, blocks = Source(source.path, Stamp(seen.size, node.mtime_ns), may_grow=True), cut(seen.size)
        known = len(blocks) - 1 if block_size_for(seen.size) == block_size_for(node.size) else 0
        found = [*hashes[:known], *await self._mover.hashes(prefix, blocks[known:])]
        return found if digest_of(found) == old.sha256 else None
