"""Whole objects into and out of a `Store`, in one line."""

from ckptsync.stores.base import MIN_PART_SIZE, Body, Condition, Expect, Metadata, Store, Version


def put(
    store: Store, key: str, data: bytes, condition: Condition = Expect.ANYTHING, metadata: Metadata | None = None
) -> Version:
    return store.put(key, Body.of(data, store.checksum_kind), condition, metadata or {})


def read(store: Store, key: str) -> bytes:
    return store.get(key, 0, 1 << 30)[0]


def send_parts(store: Store, key: str, data: bytes, part_size: int = MIN_PART_SIZE) -> tuple[str, list[str]]:
    """An upload that only needs completing: its id and its receipts."""
    upload = store.begin(key, {})
    bodies = [Body.of(data[start : start + part_size], store.checksum_kind) for start in range(0, len(data), part_size)]
    return upload, [store.put_part(key, upload, number, body) for number, body in enumerate(bodies, 1)]
