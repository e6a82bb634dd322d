"""All that the code which decides may touch: a clock, chance, the disk, the store and the workers.

They wait only through asyncio, so a simulation needs no more than its own `Runtime` and its own event loop.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

from ckptsync.disk.files import Disk
from ckptsync.stores.base import Store
from ckptsync.stores.spec import Location

T = TypeVar("T")

Job = Callable[[Store, Disk], T]
"""Hashes or moves bytes. It is pickled to reach a worker, and may be run more than once."""


class Runtime(Protocol):
    @property
    def disk(self) -> Disk: ...

    @property
    def host(self) -> str: ...

    def now(self) -> float:
        """Seconds since 1970."""

    def token(self) -> str:
        """Hex digits that nobody has drawn before."""

    def store_at(self, location: Location) -> Store:
        """Another place, reached with the same settings."""

    async def probe(self) -> None:
        """Make one attempt at finding out that the store is fit to write to. It comes before the first job."""

    async def offload(self, call: Callable[[], T]) -> T:
        """Run work on the disk without stalling the loop."""

    async def request(self, call: Callable[[Store], T]) -> T:
        """Make one attempt at a small request."""

    async def work(self, job: Job[T]) -> T:
        """Make one attempt at a job. A worker's death is `Transient`."""

    async def outwait_cancelled(self) -> None:
        """Return once no job is still running whose caller was cancelled."""
