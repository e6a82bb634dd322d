"""A file that grows: sends what it has gained as a tail, and says when its plain object is to be rewritten."""

import hashlib
from dataclasses import replace
from functools import partial
from typing import Final

from ckptsync.base.tasks import steady_now
from ckptsync.disk.files import Disk
from ckptsync.format import keys
from ckptsync.format.blocks import Block, block_size_for, cut, digest_of
from ckptsync.format.labels import Label
from ckptsync.history import tails
from ckptsync.stores.base import Condition, Conflict, Expect
from ckptsync.transfer import jobs
from ckptsync.transfer.client import StoreClient
from ckptsync.transfer.jobs import Source, SourceChanged
from ckptsync.transfer.mover import Mover

# Rewrites may send so many bytes a second, unless the plain object would then trail by more than so many seconds.
_PACES: Final = ((15_000, 360.0), (100_000, 1200.0))
_SECONDS_TO_HAVE_STOPPED: Final = 60.0
_PAUSES_TO_HAVE_STOPPED: Final = 3
_CHUNK: Final = 1 << 20


def seconds_between_rewrites(size: int) -> float:
    return max(min(size / rate, longest) for rate, longest in _PACES)


class Growing:
    """One writing of a plain object, by this process. Nobody else writes its tail."""

    def __init__(self, key: str, size: int, label: Label, before: "Growing | None") -> None:
        assert label.tail is not None
        self._key, self._size, self._label = key, size, label
        self._tail_key = keys.tail(label.tail, key)
        self._written_at = self._grew_at = steady_now()
        self._longest_pause = 0.0 if before is None else before._pause_until(self._written_at, size)
        self._condition: Condition = Expect.ABSENT
        self._tail_size, self._tail_sha256 = 0, hashlib.sha256().hexdigest()
        self._spent = 0

    @property
    def rewrite_at(self) -> float | None:
        """By the steady clock. None while the plain object lacks nothing."""
        # Or a log that gets a line every few minutes would seem to have stopped after each.
        stopped_at = self._grew_at + max(_SECONDS_TO_HAVE_STOPPED, _PAUSES_TO_HAVE_STOPPED * self._longest_pause)
        return min(stopped_at, self._written_at + seconds_between_rewrites(self._size)) if self._tail_size else None

    def _pause_until(self, now: float, size: int) -> float:
        has_grown = size > self._size + self._tail_size
        return max(self._longest_pause, now - self._grew_at if has_grown else 0.0)

    def takes_a_tail(self, size: int) -> bool:
        gained = size - self._size
        # Each tail repeats the last, so they stop once they have cost as much as a rewrite.
        is_cheap = gained <= tails.LONGEST_TAIL and self._spent + gained < self._size
        is_early = steady_now() < self._written_at + seconds_between_rewrites(self._size)
        return gained > self._tail_size and is_cheap and is_early and block_size_for(size) == block_size_for(self._size)

    async def send_tail(self, client: StoreClient, mover: Mover, source: Source, label: Label) -> bool:
        """False if the file, or the object, no longer has the bytes that were stored. Raises `Conflict`."""
        *front, last = cut(self._size)
        data, last_hash, new_hashes = await client.runtime.offload(
            partial(_read_end, client.runtime.disk, source, last)
        )
        # All of it, each time. A file may have been changed anywhere, and must not come back as a mix of two states.
        hashes = await mover.hashes(source, front) if front else []
        if digest_of([*hashes, last_hash]) != self._label.sha256:
            return False
        if hashlib.sha256(data[: self._tail_size]).hexdigest() != self._tail_sha256:
            return False
        plain = await client.stat(self._key)
        if plain is None or Label.of(plain.metadata) != self._label:
            return False
        label = replace(label, kind="tail", extends=self._label.sha256, whole=digest_of([*hashes, *new_hashes]))
        await self._write(client, data, label)
        client.progress.uploaded_bytes += len(data)
        self._longest_pause, self._grew_at = self._pause_until(now := steady_now(), source.stamp.size), now
        self._tail_size, self._tail_sha256 = len(data), hashlib.sha256(data).hexdigest()
        self._spent += len(data)
        return True

    async def _write(self, client: StoreClient, data: bytes, label: Label) -> None:
        try:
            async with client.link.slot("loose", len(data)):
                # On a condition, or an earlier tail that arrives late would take the place of this one.
                self._condition = await client.write(self._tail_key, data, self._condition, label.metadata())
        except Conflict:
            found = await client.stat(self._tail_key)
            if found is None or Label.of(found.metadata).whole != label.whole:
                raise
            self._condition = found.version  # The rival was an earlier sending of the same request.


def _read_end(disk: Disk, source: Source, last: Block) -> tuple[bytes, str, list[str]]:
    """What follows the stored object's `last` block; that block's hash; and the file's hashes from that block on."""
    stored = last.offset + last.length
    gained, sha256 = source.stamp.size - stored, hashlib.sha256()
    with jobs.opened(disk, source) as file:
        file.seek(stored)
        data = file.read(gained)
        file.seek(last.offset)
        for offset in range(0, last.length, _CHUNK):
            sha256.update(file.read(min(_CHUNK, last.length - offset)))
        # Twice, in case the file began anew between the reading of its end and of its last block.
        if len(data) < gained or file.read(gained) != data:
            raise SourceChanged
    last_hash, hashes = sha256.hexdigest(), []
    for block in cut(source.stamp.size)[last.number - 1 :]:
        sha256.update(data[max(0, block.offset - stored) : block.offset + block.length - stored])
        hashes.append(sha256.hexdigest())
        sha256 = hashlib.sha256()
    return data, last_hash, hashes
