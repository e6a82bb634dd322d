"""What a clause is tried with: a store at an empty prefix, which notes what it writes so that all can be removed."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Final, cast

from ckptsync.stores import open_store
from ckptsync.stores.base import (
    MIN_PART_SIZE,
    Body,
    Condition,
    Denied,
    Expect,
    Metadata,
    Stat,
    Store,
    StoreError,
    Transient,
    Version,
)
from ckptsync.stores.probe import WRITE_INTERVAL
from ckptsync.stores.s3.keys import FindKeys
from ckptsync.stores.spec import StoreSpec

SMALL: Final = b"a few bytes"
METADATA: Final = {"kind": "loose", "mtime_ns": "1700000000123456789", "note": 'a b=c;"d"%2F'}
OLD_METADATA: Final = {"old": "1"}
_RESENDS: Final = 2
_LONGEST_QUOTE: Final = 200
# Which argument of a call is the key that it writes.
_WRITES: Final = {"put": 0, "begin": 0, "copy": 2}


@cache
def large() -> bytes:
    """Too much for one part."""
    return random.Random(0).randbytes(MIN_PART_SIZE + 12345)


class Breach(StoreError):
    """The store did not keep a promise that ckptsync relies on."""


class Lacking(Breach):
    """The store lacks something that ckptsync can do without. The message says at what price."""


def require_equal(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise Breach(f"{what} was {_quote(found)}, not {_quote(expected)}")


def _quote(value: object) -> str:
    if isinstance(value, bytes) and len(value) > _LONGEST_QUOTE:
        return f"{len(value)} bytes that begin {value[:8].hex()}"
    return repr(value)[:_LONGEST_QUOTE]


def _as_we_wrote_it(found: Stat) -> Stat:
    """A store may add metadata of its own."""
    ours = {name: value for name, value in found.metadata.items() if name in METADATA | OLD_METADATA}
    return Stat(found.size, found.version, ours)


@contextmanager
def refused(what: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds:
        return
    raise Breach(f"{what} was not refused")


class _Noting:
    """A `Store` that tells its trial each key before writing it, and sends a call again after a passing failure."""

    def __init__(self, store: Store, trial: "Trial") -> None:
        self._store, self._trial = store, trial

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._store, name)

        def call(*arguments: Any, **options: Any) -> Any:
            if self._trial.is_over and name not in ("delete", "discard"):
                raise StoreError("the trial was stopped")
            if name in _WRITES:
                key = arguments[_WRITES[name]]
                self._trial.written[key] = name != "put" or self._trial.written.get(key, False)
            for _ in range(_RESENDS):
                try:
                    return method(*arguments, **options)
                except Transient as error:
                    if type(error) is not Transient:
                        raise
                    self._trial.resent += 1
                    time.sleep(WRITE_INTERVAL)
            return method(*arguments, **options)

        return call if callable(method) else method


class Trial:
    def __init__(self, spec: StoreSpec, find_keys: FindKeys | None = None) -> None:
        """Nothing may lie at `spec`'s location."""
        self.spec = spec
        self.written: dict[str, bool] = {}
        """For each key, whether it may have an unfinished upload."""
        self.resent = 0
        """If not 0, a `Conflict` may have been with an earlier sending, and a breach proves nothing."""
        self.is_over = False
        """Set it to end a clause at its next request."""
        self._find_keys = find_keys
        self.store = self.another_client()

    def another_client(self, **settings: Any) -> Store:
        return cast(Store, _Noting(open_store(replace(self.spec, **settings), self._find_keys), self))

    def body(self, data: bytes) -> Body:
        return Body.of(data, self.store.checksum_kind)

    def put(
        self, key: str, data: bytes, condition: Condition = Expect.ANYTHING, metadata: Metadata | None = None
    ) -> Stat:
        return Stat(len(data), self.store.put(key, self.body(data), condition, metadata or {}), metadata or {})

    def send_parts(self, key: str, data: bytes) -> tuple[str, Sequence[str]]:
        """An upload that only needs completing: its id and its receipts."""
        upload = self.store.begin(key, {})
        parts = (self.body(data[at : at + MIN_PART_SIZE]) for at in range(0, len(data), MIN_PART_SIZE))
        return upload, [self.store.put_part(key, upload, number, part) for number, part in enumerate(parts, 1)]

    def upload(self, key: str, data: bytes, condition: Condition) -> Version:
        return self.store.complete(key, *self.send_parts(key, data), condition, {})

    def stat(self, key: str) -> Stat | None:
        found = self.store.stat(key)
        return found and _as_we_wrote_it(found)

    def get(self, key: str, offset: int, length: int) -> tuple[bytes, Stat]:
        data, found = self.store.get(key, offset, length)
        return data, _as_we_wrote_it(found)

    def require_holds(self, key: str, data: bytes, stat: Stat | None = None) -> None:
        found = self.get(key, 0, len(data) + 1)
        require_equal(f"the content of {key!r}", found[0], data)
        if stat:
            require_equal(f"what a read says of {key!r}", found[1], stat)

    def require_listed(self, prefix: str, keys: Sequence[str]) -> None:
        require_equal(f"the listing of {prefix!r}", [each.key for each in self.store.list(prefix)], list(keys))

    def clear(self) -> None:
        """Raises if an object stays. The clause on `discard` reports a store that keeps unfinished uploads."""

        def remove(key: str) -> None:
            try:
                self.store.delete(key)
            finally:
                if self.written[key]:
                    with suppress(StoreError):
                        self.store.discard(key)

        with ThreadPoolExecutor(self.spec.connections) as pool:
            removals = [pool.submit(remove, key) for key in tuple(self.written)]
        for removal in removals:
            removal.result()


@dataclass(frozen=True)
class Clause:
    check: Callable[[Trial], None]
    if_refused: str | None = None
    """What ckptsync does on a store that refuses these requests, if it can work there."""

    @property
    def promise(self) -> str:
        return self.check.__name__.replace("_", " ")

    def __call__(self, trial: Trial) -> None:
        try:
            self.check(trial)
        except StoreError as error:
            if self.if_refused and (type(error) is StoreError or isinstance(error, Denied)):
                raise Lacking(f"{self.if_refused}: {error}") from error
            raise


def optional(if_refused: str) -> Callable[[Callable[[Trial], None]], Clause]:
    return lambda check: Clause(check, if_refused)
