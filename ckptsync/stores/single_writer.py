"""Conditional writes on a store that has none: a read, then a write. A second writer can slip in between."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakValueDictionary

from ckptsync.stores.base import (
    Body,
    ChecksumKind,
    Chunks,
    Condition,
    Conflict,
    Expect,
    Listed,
    Metadata,
    Span,
    Stat,
    Store,
    Version,
)
from ckptsync.stores.spec import Location


def holds(condition: Condition, found: Stat | None) -> bool:
    if condition is Expect.ANYTHING:
        return True
    return condition == (Expect.ABSENT if found is None else found.version)


class SingleWriter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._key_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._key_locks_lock = threading.Lock()

    @contextmanager
    def _checked(self, key: str, condition: Condition) -> Iterator[None]:
        with self._key_locks_lock:
            lock = self._key_locks.setdefault(key, threading.Lock())
        # The one writer has many threads, and two of them must not both find a key absent.
        with lock:
            if condition is not Expect.ANYTHING and not holds(condition, self._store.stat(key)):
                raise Conflict(f"{key} is not as it was expected to be")
            yield

    def put(self, key: str, body: Body, condition: Condition, metadata: Metadata) -> Version:
        with self._checked(key, condition):
            return self._store.put(key, body, Expect.ANYTHING, metadata)

    def copy(
        self,
        source: str,
        seen: Stat,
        target: str,
        condition: Condition,
        metadata: Metadata,
        origin: Location | None = None,
    ) -> Version:
        with self._checked(target, condition):
            return self._store.copy(source, seen, target, Expect.ANYTHING, metadata, origin)

    def complete(
        self, key: str, upload: str, receipts: Sequence[str], condition: Condition, metadata: Metadata
    ) -> Version:
        with self._checked(key, condition):
            return self._store.complete(key, upload, receipts, Expect.ANYTHING, metadata)

    @property
    def checksum_kind(self) -> ChecksumKind:
        return self._store.checksum_kind

    @property
    def copies_parts(self) -> bool:
        return self._store.copies_parts

    def stat(self, key: str) -> Stat | None:
        return self._store.stat(key)

    def get(self, key: str, offset: int, length: int) -> tuple[bytes, Stat]:
        return self._store.get(key, offset, length)

    def stream(self, key: str, offset: int, length: int) -> Chunks:
        return self._store.stream(key, offset, length)

    def delete(self, key: str) -> None:
        self._store.delete(key)

    def list(self, prefix: str) -> Sequence[Listed]:
        return self._store.list(prefix)

    def folders(self, prefix: str) -> Sequence[str]:
        return self._store.folders(prefix)

    def begin(self, key: str, metadata: Metadata, *, copying: bool = False) -> str:
        return self._store.begin(key, metadata, copying=copying)

    def put_part(self, key: str, upload: str, number: int, body: Body) -> str:
        return self._store.put_part(key, upload, number, body)

    def copy_part(self, key: str, upload: str, number: int, span: Span) -> str:
        return self._store.copy_part(key, upload, number, span)

    def unfinished_bytes(self, key: str) -> int:
        return self._store.unfinished_bytes(key)

    def discard(self, key: str) -> None:
        self._store.discard(key)
