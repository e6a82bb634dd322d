"""Stores one loose file under its own name, without losing what another epoch left there."""

import hashlib
import os
from typing import Final

from ckptsync.protocol import keys, notes
from ckptsync.protocol.labels import Label
from ckptsync.session import Session
from ckptsync.stores.base import Condition, Conflict, Expect, NotFound, Stat
from ckptsync.transfer.blocks import digest_of
from ckptsync.transfer.jobs import Source
from ckptsync.transfer.journal import Journal
from ckptsync.transfer.mover import Mover, Upload
from ckptsync.watch.scan import Node, Stamp

_TRIES: Final = 5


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

    async def put(self, path: str, node: Node, key: str | None = None) -> None:
        """Store the first `node.size` bytes. Raises `SourceChanged` if the file shrank or was rewritten meanwhile."""
        key = key or self._own_key(path, node)
        for _ in range(_TRIES - 1):
            try:
                return await self._put(path, node, key)
            except (Conflict, NotFound):
                await self._session.ledger.refresh()
        return await self._put(path, node, key)

    async def _put(self, path: str, node: Node, key: str) -> None:
        seen = await self._remote.stat(key)
        old = Label.of(seen.metadata if seen else {})
        if old.kind == "checkpoint":
            # A manifest may rely on it, or be about to.
            return await self._put(path, node, self.aside(path, node))
        if seen and node.kind == "file" and (seen.size, old.mtime_ns, old.mode) == (*node.stamp, node.mode):
            return None
        source = Source(f"{self._session.root}/{path}", node.stamp, may_grow=True)
        text = os.fsencode(node.target or "")
        # Hashed before it is sent, since a large object's metadata is fixed before its first part.
        hashes = await self._mover.hashes(source) if node.kind == "file" else [hashlib.sha256(text).hexdigest()]
        if (old.kind, old.sha256, old.mode) == ("loose", digest_of(hashes), node.mode):
            return None
        if seen and old.epoch != self._epoch:
            # The object may be our successor's.
            await self._session.ledger.refresh()
            if old.kind != "published" and not await self._extends(source, node, seen, old):
                await notes.copy(self._remote, key, seen, keys.left_by(old.epoch, key), Expect.ANYTHING, seen.metadata)
        condition: Condition = seen.version if seen else Expect.ABSENT
        metadata = Label(
            "loose", self._epoch, mode=node.mode, mtime_ns=node.mtime_ns, sha256=digest_of(hashes)
        ).metadata()
        if node.kind != "file":
            await self._remote.write(key, text, condition, metadata)
            return None
        async with notes.covering(self._remote, key, node.size):
            await self._mover.send(Upload(source, key, condition, metadata, hashes), Journal(self._session.world.disk))
        return None

    async def _extends(self, source: Source, node: Node, seen: Stat, old: Label) -> bool:
        if node.kind != "file" or old.sha256 is None or seen.size > node.size:
            return False
        prefix = Source(source.path, Stamp(seen.size, node.mtime_ns), may_grow=True)
        return digest_of(await self._mover.hashes(prefix)) == old.sha256
