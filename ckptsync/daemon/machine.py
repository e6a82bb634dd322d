"""The real runtime: this machine's clock and disk, threads for small requests, and processes for bytes."""

import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

from ckptsync.base.limits import USUAL_WORKERS, most_workers
from ckptsync.base.progress import Progress
from ckptsync.base.threads import Threads
from ckptsync.disk.files import Disk
from ckptsync.errors import CkptsyncError
from ckptsync.settings import Settings
from ckptsync.stores import key_finder, open_store, preload
from ckptsync.stores.base import Store
from ckptsync.stores.probe import probe
from ckptsync.stores.spec import Location, StoreSpec
from ckptsync.transfer import processes
from ckptsync.transfer.client import StoreClient
from ckptsync.transfer.pool import Pool
from ckptsync.transfer.runtime import Job

T = TypeVar("T")


class MachineRuntime:
    def __init__(self, spec: StoreSpec, workers: int | None, disk: Disk) -> None:
        self.spec = spec
        self.disk = disk
        self.host = socket.gethostname()
        self._find_keys = key_finder(spec)
        self._store = open_store(spec, self._find_keys)
        self._threads = Threads()
        self._pool = Pool(workers, disk, self._find_keys)
        self._is_probed = False

    async def probe(self) -> None:
        if self._is_probed:
            return
        self.warm()
        spec = await self.offload(lambda: probe(self.spec, self._find_keys))
        self._is_probed = True
        if spec != self.spec:
            self.spec = spec
            self._store = open_store(spec, self._find_keys)
            self._pool.close()
        self.warm()

    def store_at(self, location: Location) -> Store:
        return open_store(replace(self.spec, location=location))

    def warm(self) -> None:
        """Have a worker start while the first requests are made."""
        self._pool.warm(self.spec)

    def set_niceness(self, niceness: int) -> None:
        self._pool.set_niceness(niceness)

    def now(self) -> float:
        return time.time()

    def token(self) -> str:
        return secrets.token_hex(8)

    async def offload(self, call: Callable[[], T]) -> T:
        return await self._threads.run(call)

    async def request(self, call: Callable[[Store], T]) -> T:
        return await self._threads.run(lambda: call(self._store))

    async def work(self, job: Job[T]) -> T:
        return await self._pool.run(self.spec, job)

    async def outwait_cancelled(self) -> None:
        await self._pool.outwait_cancelled()

    def close(self) -> None:
        self._pool.close()
        self._threads.close()


@contextmanager
def workers_forked(settings: Settings) -> Iterator[None]:
    """Around a command that is about to move bytes. Its first workers then share its imports."""
    with suppress(CkptsyncError):  # The command will say what is wrong with its destination.
        preload(settings.location.scheme)
    processes.fork_ahead(settings.workers or min(most_workers(), USUAL_WORKERS))
    try:
        yield
    finally:
        processes.end_unused()


@contextmanager
def connected(
    location: Location, settings: Settings, progress: Progress, disk: Disk, *, for_ever: bool = False
) -> Iterator[StoreClient]:
    """With `for_ever`, an outage of any length is waited out."""
    with closing(MachineRuntime(settings.store_spec(location), settings.workers, disk)) as runtime:
        yield StoreClient(runtime, location, progress, None if for_ever else settings.retry_for)
