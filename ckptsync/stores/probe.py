"""Finds out by trying, before any checkpoint depends on it, whether a store enforces conditions and checksums."""

import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace

from ckptsync.base.log import log
from ckptsync.stores import open_store
from ckptsync.stores.base import (
    SCRATCH,
    BadChecksum,
    Body,
    ChecksumKind,
    Condition,
    Conflict,
    Expect,
    Store,
    StoreError,
    Transient,
    Version,
)
from ckptsync.stores.s3.keys import FindKeys
from ckptsync.stores.spec import StoreSpec

# GCS takes one write a second to a name.
WRITE_INTERVAL = 1.1
UNVERIFIED = "the store does not verify checksums, so damage on the way up will show only when it is read back"


@dataclass(frozen=True)
class _Trial:
    """A way of talking to the store, and the scratch object that was written in that way."""

    spec: StoreSpec
    store: Store
    key: str
    version: Version
    verifies_checksums: bool


def probe(spec: StoreSpec, find_keys: FindKeys | None = None) -> StoreSpec:
    """Returns `spec` with the store's quirks. After `Transient` the whole call may be made again."""
    found, verifies_checksums = examine(spec, find_keys)
    if not verifies_checksums:
        log.warning(UNVERIFIED, destination=str(spec.location))
    return found


def examine(spec: StoreSpec, find_keys: FindKeys | None = None) -> tuple[StoreSpec, bool]:
    """`spec` with the store's quirks, and whether the store verifies checksums."""
    used: dict[str, Store] = {}
    try:
        trial = _find_checksum(spec, used, find_keys)
        found = trial.spec if spec.single_writer else _require_conditions(trial, find_keys)
    finally:
        for key, store in used.items():
            with suppress(StoreError):  # Only pruning needs the right to delete.
                store.delete(key)
    return found, trial.verifies_checksums


def _find_checksum(spec: StoreSpec, used: dict[str, Store], find_keys: FindKeys | None) -> _Trial:
    kinds: list[ChecksumKind] = ["crc32c", "md5"] if spec.location.scheme == "s3" else [spec.quirks.checksum_kind]
    accepted, refusals = [], []
    for kind in kinds:
        candidate = replace(spec, quirks=replace(spec.quirks, checksum_kind=kind))
        key = f"{SCRATCH}probe-{uuid.uuid4().hex}"
        used[key] = open_store(candidate, find_keys)
        try:
            accepted.append(_try_checksum(candidate, used[key], key))
        except StoreError as error:
            if type(error) not in (StoreError, BadChecksum):
                raise
            refusals.append(error)
        else:
            if accepted[-1].verifies_checksums:
                break
    if not accepted:
        raise refusals[-1]
    return accepted[-1]


def _try_checksum(spec: StoreSpec, store: Store, key: str) -> _Trial:
    body = Body.of(b"first", store.checksum_kind)
    wrong = replace(body, checksum=Body.of(b"other", store.checksum_kind).checksum)
    try:
        return _Trial(spec, store, key, store.put(key, wrong, Expect.ANYTHING, {}), verifies_checksums=False)
    except StoreError as error:
        # Whatever a store calls the mismatch, it has verified the checksum if it then takes the right one.
        if type(error) not in (StoreError, BadChecksum):
            raise
    return _Trial(spec, store, key, _put_patiently(store, key, body, Expect.ANYTHING), verifies_checksums=True)


def _require_conditions(trial: _Trial, find_keys: FindKeys | None) -> StoreSpec:
    spec, store = trial.spec, trial.store
    if _is_stored(trial, store, b"second create", Expect.ABSENT):
        raise _unsafe(spec, "it let an object be created twice")
    swapped = _is_stored(trial, store, b"swap", trial.version)
    if not swapped and spec.location.scheme == "s3":
        spec = replace(spec, quirks=replace(spec.quirks, unquoted_etags=not spec.quirks.unquoted_etags))
        store = open_store(spec, find_keys)
        swapped = _is_stored(trial, store, b"swap", trial.version)
    if not swapped:
        raise _unsafe(spec, "it refused a write whose condition held")
    if _is_stored(trial, store, b"stale swap", trial.version):
        raise _unsafe(spec, "it took a write whose condition did not hold")
    return spec


def _is_stored(trial: _Trial, store: Store, content: bytes, condition: Condition) -> bool:
    try:
        _put_patiently(store, trial.key, Body.of(content, store.checksum_kind), condition)
    except Conflict:
        return store.get(trial.key, 0, 64)[0] == content  # The rival may be a sending whose reply was lost.
    except StoreError as error:
        if type(error) is not StoreError:
            raise
        raise _unsafe(trial.spec, str(error)) from error
    return True


def _put_patiently(store: Store, key: str, body: Body, condition: Condition) -> Version:
    """Beginning the whole probe again would write twice in a second again, and meet the same 429 for ever."""
    for _ in range(2):
        try:
            return store.put(key, body, condition, {})
        except Transient as error:
            if type(error) is not Transient:
                raise
            time.sleep(WRITE_INTERVAL)
    return store.put(key, body, condition, {})


def _unsafe(spec: StoreSpec, evidence: str) -> StoreError:
    return StoreError(
        f"{spec.location} does not honour conditional writes ({evidence}), so two writers could spoil each other's "
        "checkpoints: use another store, or pass --single-writer if only one ckptsync will ever write there at a time"
    )
