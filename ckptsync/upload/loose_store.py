"""Stores one loose file under its own name, without losing what another epoch left there, or a log that began anew."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Final

from ckptsync.base import paths
from ckptsync.base.log import log
from ckptsync.detect.names import kind_of
from ckptsync.disk.scan import Node, Stamp
from ckptsync.format import keys
from ckptsync.format.blocks import block_size_for, cut, digest_of
from ckptsync.format.labels import Label
from ckptsync.history import pending_work, tails
from ckptsync.history.nested_runs import Neighbours
from ckptsync.history.repository import Repository
from ckptsync.history.tails import StoredFile
from ckptsync.settings import TransferSettings
from ckptsync.stores.base import MIN_PART_SIZE, Condition, Conflict, Expect, KeyRefused, NotFound
from ckptsync.transfer.jobs import Source, SourceChanged
from ckptsync.transfer.journal import Journal
from ckptsync.transfer.mover import Mover, Upload
from ckptsync.transfer.reuse import Basis
from ckptsync.upload.growing import Growing
from ckptsync.workspace.workspace import Workspace

_TRIES: Final = 5
# Where its name is probably free, so small a file goes in one request, with no look beforehand.
_LARGEST_SENT_UNASKED: Final = 256 << 10
_LARGEST_ALWAYS_WHOLE: Final = 256 << 10


class LooseStore:
    def __init__(self, repo: Repository, workspace: Workspace, settings: TransferSettings) -> None:
        self._repo = repo
        self._workspace = workspace
        self._settings = settings
        self._client = repo.client
        self._mover = Mover(repo.client, repo.link, "loose")
        self._neighbours = Neighbours(repo.client)
        self.growing: dict[str, Growing] = {}
        """By path, the files whose plain objects can take a tail."""

    @property
    def _epoch(self) -> int:
        return self._repo.history.run.pointer.epoch

    def _own_key(self, path: str, node: Node) -> str:
        return keys.loose_of(self._workspace.group.rank) + keys.mirrored(path, node.kind)

    def aside(self, path: str, node: Node) -> str:
        """The key for a file that must not have its mirrored key."""
        return keys.left_by(self._epoch, self._own_key(path, node))

    async def put_tail(self, path: str, node: Node) -> bool:
        """Store only what the file has gained. False if it has to be sent whole."""
        growing = self.growing.get(path)
        if growing is None or node.kind != "file" or not growing.takes_a_tail(node.size):
            return False
        source = Source(f"{self._workspace.root}/{path}", node.stamp, may_grow=True)
        with suppress(Conflict, KeyRefused):
            return await growing.send_tail(self._client, self._mover, source, self._label(node))
        return False

    async def put(self, path: str, node: Node, key: str | None = None, *, is_new: bool = False) -> None:
        """Store the first `node.size` bytes. Raises `SourceChanged` if the file shrank or was rewritten meanwhile.

        `is_new` says that the file was not there before, so that an object under its name is some other file's.
        """
        if key is None and (other := await self._neighbours.owner_of(self._own_key(path, node))):
            raise KeyRefused(f"its place belongs to another run, {other}; move the file, or give --exclude")
        key = key or self._own_key(path, node)
        if is_new and node.kind == "file" and node.size <= _LARGEST_SENT_UNASKED:
            source = Source(f"{self._workspace.root}/{path}", node.stamp)
            upload = Upload(source, key, Expect.ABSENT, self._label(node).metadata())
            with suppress(Conflict, SourceChanged):
                await self._mover.send(upload, Journal(self._repo.runtime.disk))
                return None
        for _ in range(_TRIES - 1):
            try:
                return await self._put(path, node, key, is_new)
            except (Conflict, NotFound):
                await self._repo.history.refresh()
        return await self._put(path, node, key, is_new)

    def _label(self, node: Node) -> Label:
        return Label("loose", self._epoch, mode=node.mode, mtime_ns=node.mtime_ns, ctime_ns=node.ctime_ns or None)

    async def _put(self, path: str, node: Node, key: str, is_new: bool) -> None:
        stored = await tails.look_up(self._client, key)
        seen, old = (stored.plain, stored.label) if stored else (None, Label())
        has_tail = bool(stored and stored.tail)
        if old.kind == "checkpoint" or (old.kind == "published" and old.save in self._repo.history.run.by_id):
            # A manifest may rely on it, or be about to; or this file became part of a save while it was being sent.
            return await self._put(path, node, self.aside(path, node), is_new)
        looks_the_same = seen and not has_tail and (seen.size, old.mtime_ns, old.mode) == (*node.stamp, node.mode)
        if looks_the_same and node.kind == "file" and node.ctime_ns in (0, old.ctime_ns):
            return None
        source = Source(f"{self._workspace.root}/{path}", node.stamp, may_grow=True)
        text = os.fsencode(node.target or "")
        # Hashed before it is sent, since a large object's metadata is fixed before its first part.
        hashes = await self._mover.hashes(source) if node.kind == "file" else [hashlib.sha256(text).hexdigest()]
        if (old.kind, old.sha256, old.mode) == ("loose", digest_of(hashes), node.mode) and not has_tail:
            return None
        is_anothers = old.epoch != self._epoch
        may_reuse = seen is not None and seen.size > MIN_PART_SIZE and not self._settings.no_reuse
        is_own, is_log = key == self._own_key(path, node), kind_of(paths.name(path)) == "log"
        has_history = is_own and (is_new or is_log)
        needs_prefix = is_anothers or may_reuse or has_history
        kept = await self._prefix(source, node, hashes, stored) if stored and needs_prefix else None
        # Or a file that is rewritten whole all the time would leave a copy each time.
        rewritten = None if stored and kept and 0 < stored.size < node.size else old.rewritten
        if seen and is_anothers:
            # The object may be our successor's.
            await self._repo.history.refresh()
            if old.kind != "published" and kept is None:
                await pending_work.keep_aside(self._client, key, seen)
                rewritten = True
        elif seen and seen.size and node.kind == "file" and has_history and kept is None and not rewritten:
            aside = await pending_work.keep_aside(self._client, key, seen)
            log.warning("a file has begun anew; what it held is kept", path=path, to=self._client.location.url(aside))
            rewritten = True
        condition: Condition = seen.version if seen else Expect.ABSENT
        # Not every file names a tail, since each reader then has to look for it.
        may_grow = is_own and node.kind == "file" and node.size > _LARGEST_ALWAYS_WHOLE
        may_grow = may_grow and (is_log or bool(seen and seen.size < node.size))
        token = self._repo.runtime.token() if may_grow else None
        label = replace(self._label(node), sha256=digest_of(hashes), rewritten=rewritten, tail=token)
        if node.kind == "file":
            if stored and has_tail and may_reuse:
                kept = await self._prefix(source, node, hashes, stored.with_tail(None))
            upload = Upload(source, key, condition, label.metadata(), hashes)
            if seen and kept and may_reuse and block_size_for(seen.size) == block_size_for(node.size):
                upload = replace(upload, basis=Basis(key, seen, kept))
            async with pending_work.covering(self._client, key, node.size):
                await self._mover.send(upload, Journal(self._repo.runtime.disk))
        else:
            await self._client.write(key, text, condition, label.metadata())
        before = self.growing.pop(path, None)
        if token:
            self.growing[path] = Growing(key, node.size, label, before)
        if stored and stored.tail and stored.tail_key:
            await self._client.tidy(stored.tail_key)
        return None

    async def _prefix(self, source: Source, node: Node, hashes: Sequence[str], stored: StoredFile) -> list[str] | None:
        """The hashes of the stored file's blocks, if the file here begins with its bytes."""
        size, sha256 = stored.size, stored.label.sha256
        if node.kind != "file" or sha256 is None or size > node.size:
            return None
        prefix, blocks = Source(source.path, Stamp(size, node.mtime_ns), may_grow=True), cut(size)
        known = len(blocks) - 1 if block_size_for(size) == block_size_for(node.size) else 0
        found = [*hashes[:known], *await self._mover.hashes(prefix, blocks[known:])]
        return found if digest_of(found) == sha256 else None
