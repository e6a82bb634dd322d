"""The store as the rest of ckptsync sees it: asynchronous, counted, and inside the one retry layer."""

import asyncio
import hashlib
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Final, TypeVar

from ckptsync.base.log import log
from ckptsync.base.progress import Progress
from ckptsync.base.tasks import Pulse, race, steady_now, wait_at_most
from ckptsync.errors import Damaged
from ckptsync.format.documents import Document
from ckptsync.stores.base import (
    DIGEST,
    Body,
    CannotCopy,
    Condition,
    Conflict,
    Denied,
    Garbled,
    KeyRefused,
    Listed,
    Metadata,
    NotFound,
    Stat,
    Store,
    StoreError,
    Transient,
    UploadGone,
    Version,
)
from ckptsync.stores.spec import Location
from ckptsync.transfer.link import Link
from ckptsync.transfer.runtime import Job, Runtime

T = TypeVar("T")
Stored = TypeVar("Stored", bound=Document)

# The store's answers, as against its failures.
_ANSWERS: Final = {
    Conflict: "conflict",
    NotFound: "not_found",
    UploadGone: "not_found",
    KeyRefused: "refused",
    CannotCopy: "refused",
}
_FIRST_PAUSE: Final = 0.1
_LONGEST_PAUSE: Final = 5.0
_SECONDS_BETWEEN_WARNINGS: Final = 15.0
READS_BEFORE_DAMAGED: Final = 4
# A chore is stuck once it has failed for this long, and this often with other requests answered in between.
_SECONDS_BEFORE_STUCK: Final = 10.0
_TIMES_OVERTAKEN: Final = 3
_WAIT_FOR_THE_STUCK: Final = 2.0

_is_chore: Final = ContextVar("is_chore", default=False)


class GaveUp(StoreError):
    """The store has answered nothing for `--retry-for`."""


class Stuck(StoreError):
    """A chore's request keeps failing while the store answers others, so waiting would only hold those up."""


@contextmanager
def chore() -> Iterator[None]:
    """Around work that can be cut short and done later. Its requests outlast an outage, but may raise `Stuck`.

    Never around an update of the pointer, which must be resent until it is answered.
    """
    token = _is_chore.set(True)
    try:
        yield
    finally:
        _is_chore.reset(token)


@dataclass(frozen=True)
class Fetched:
    data: bytes
    stat: Stat


class StoreClient:
    def __init__(self, runtime: Runtime, location: Location, progress: Progress, patience: float | None) -> None:
        """`patience` is how many seconds a request may keep failing; None is for ever."""
        self.runtime = runtime
        self.location = location
        self.progress = progress
        self.patience = patience
        self.outlasts_refusals = False
        """Set once a watcher is running: credentials get renewed, and a full disk gets emptied."""
        self.resent = 0
        self.link = Link(1)
        """Until a `Repository` gives it one by the settings."""
        self._warned_at: dict[str, float] = {}
        self._said: set[str] = set()
        self._answers = 0
        self._answered = Pulse()
        self._stuck: set[str | None] = set()
        """The kinds of request that were stuck when last tried. A thousand more must not each take as long."""

    async def stat(self, key: str) -> Stat | None:
        return await self.request("stat", lambda store: store.stat(key))

    async def read(self, key: str, limit: int, sha256: str | None = None) -> Fetched | None:
        """A small object, checked against `sha256` or else against the hash that `write` gave it."""

        def fetch(store: Store) -> Fetched:
            data, stat = store.get(key, 0, limit + 1)
            if stat.size > limit:
                raise Damaged(f"{self.location.url(key)} has {stat.size} bytes, and the limit for it is {limit}")
            expected = sha256 or stat.metadata.get(DIGEST)
            if expected and hashlib.sha256(data).hexdigest() != expected:
                raise Garbled(f"{self.location.url(key)} does not match its hash")
            return Fetched(data, stat)

        try:
            return await self.request("get", fetch)
        except NotFound:
            return None

    async def load(self, kind: type[Stored], key: str, sha256: str | None = None) -> Stored | None:
        fetched = await self.read(key, kind.size_limit, sha256)
        return None if fetched is None else kind.decode(fetched.data, self.location.url(key))

    async def load_message(self, kind: type[Stored], key: str) -> Stored | None:
        """For a document that its writer keeps rewriting, so that damage is as good as silence."""
        with suppress(Damaged):
            return await self.load(kind, key)
        return None

    async def write(self, key: str, data: bytes, condition: Condition, metadata: Metadata | None = None) -> Version:
        tagged = {**(metadata or {}), DIGEST: hashlib.sha256(data).hexdigest()}
        return await self.request(
            "put", lambda store: store.put(key, Body.of(data, store.checksum_kind), condition, tagged)
        )

    async def copy(self, source: str, seen: Stat, target: str, condition: Condition, metadata: Metadata) -> None:
        """On the server, which may refuse. `copying.copy` then sends the bytes."""
        await self.request("copy", lambda store: store.copy(source, seen, target, condition, metadata), essential=False)

    def could_not_copy(self, error: StoreError) -> None:
        self._say_once("the store did not copy bytes that it holds, so they are sent", error)

    async def delete(self, key: str) -> None:
        await self.request("delete", lambda store: store.delete(key), essential=False)

    async def tidy(self, key: str) -> None:
        """Delete an object that does no harm if it stays."""
        await self._tidy("delete", lambda store: store.delete(key), "may not delete, so needless objects stay")

    async def list(self, prefix: str) -> Sequence[Listed]:
        return await self.request("list", lambda store: store.list(prefix))

    async def discard(self, key: str) -> None:
        harm = "cannot clear unfinished uploads, so some may stay billed; add a lifecycle rule for them"
        await self._tidy("discard", lambda store: store.discard(key), harm)

    async def _tidy(self, op: str, call: Callable[[Store], None], harm: str) -> None:
        """A commit may be waiting, so neither a refusal nor a hang is waited out."""

        async def left_behind() -> None:
            for _ in range(2):  # After an outage, our own next sending may be a whole pause away.
                await self._answered.wait()
                await asyncio.sleep(_LONGEST_PAUSE)
            self._stuck.add(op)
            raise Stuck(f"{self.location} answers other requests, but has not carried out this {op}")

        try:
            if op in self._stuck:
                await wait_at_most(_WAIT_FOR_THE_STUCK, self.once(op, call))
            else:
                await race(self.request(op, call, essential=False), left_behind())
        except GaveUp:
            raise
        except StoreError as error:
            self._say_once(harm, error)

    async def request(self, op: str, call: Callable[[Store], T], *, essential: bool = True) -> T:
        return await self.retrying(op, lambda: self.runtime.request(call), essential=essential)

    async def once(self, op: str, call: Callable[[Store], T]) -> T:
        """A single attempt, for a short cut that the caller can do without."""
        return await self._counted(op, lambda: self.runtime.request(call))

    async def work(self, op: str | None, job: Job[T]) -> T:
        """`op` is None for a job that does not touch the store."""
        return await self.retrying(op, lambda: self.runtime.work(job))

    async def work_once(self, op: str, job: Job[T]) -> T:
        return await self._counted(op, lambda: self.runtime.work(job))

    async def retrying(self, op: str | None, attempt: Callable[[], Awaitable[T]], *, essential: bool = True) -> T:
        """A request that is not `essential` is a chore, and does not outlast a refusal either."""
        is_chore = not essential or _is_chore.get()
        first_failure: float | None = None
        garbled = denied = overtaken = answers = 0
        longest_pause = _FIRST_PAUSE
        while True:
            try:
                return await (self._counted(op, attempt) if op else attempt())
            except StoreError as error:
                now = steady_now()
                overtaken += first_failure is not None and self._answers != answers
                first_failure, answers = now if first_failure is None else first_failure, self._answers
                if type(error) in _ANSWERS:
                    raise
                if isinstance(error, Garbled):
                    garbled += 1
                    if garbled >= READS_BEFORE_DAMAGED:
                        raise Damaged(str(error)) from error
                elif not isinstance(error, Transient) and not (essential and self.outlasts_refusals):
                    # One more try, because the store reads its credentials afresh after a refusal.
                    denied += 1
                    if denied > 1 or not isinstance(error, Denied):
                        raise
                else:
                    self._bear(op, error, now - first_failure, overtaken if is_chore else None)
            await asyncio.sleep(random.uniform(0, longest_pause))
            longest_pause = min(2 * longest_pause, _LONGEST_PAUSE)

    def _bear(self, op: str | None, error: StoreError, seconds: float, overtaken: int | None) -> None:
        """`overtaken` counts the failures before which another request was answered. None if this is no chore."""
        is_out_of_time = self.patience is not None and seconds >= self.patience
        has_lasted = (overtaken or 0) >= _TIMES_OVERTAKEN and seconds >= _SECONDS_BEFORE_STUCK
        is_hopeless = overtaken and (is_out_of_time or not isinstance(error, Transient))
        if overtaken is not None and (has_lasted or is_hopeless or op in self._stuck):
            self._stuck.add(op)
            raise Stuck(f"{error}; it keeps failing, though the store answers other requests") from error
        if is_out_of_time:
            raise GaveUp(f"gave up on {self.location} after {self.patience:g} s of retries: {error}") from error
        self.resent += 1
        self.progress.store_trouble = str(error)
        self._warn("a request to the store failed; trying again", op, error)

    async def _counted(self, op: str, attempt: Callable[[], Awaitable[T]]) -> T:
        try:
            result = await attempt()
        except StoreError as error:
            self.progress.requests[op, _ANSWERS.get(type(error), "error")] += 1
            raise
        self.progress.requests[op, "ok"] += 1
        self.progress.store_trouble = None
        self._stuck.discard(op)
        self._answers += 1
        self._answered.fire()
        return result

    def _say_once(self, message: str, error: StoreError) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message, cause=str(error))

    def _warn(self, message: str, op: str | None, error: BaseException | None) -> None:
        if steady_now() - self._warned_at.get(message, float("-inf")) >= _SECONDS_BETWEEN_WARNINGS:
            self._warned_at[message] = steady_now()
            log.warning(message, op=op, cause=str(error))
