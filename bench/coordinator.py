"""How many blocks a second the one coordinating process can drive, through real workers that do nothing."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from bench.report import OURS, Row, at_least
from ckptsync.base.digests import named
from ckptsync.base.progress import Progress
from ckptsync.daemon.machine import MachineRuntime
from ckptsync.disk.files import Disk
from ckptsync.disk.scan import Stamp
from ckptsync.format.blocks import cut
from ckptsync.health.file_scan import FileScan
from ckptsync.health.tensors import Contents, Span, Tally, Tensor
from ckptsync.stores.base import MIN_PART_SIZE, Expect
from ckptsync.stores.spec import Location, StoreSpec
from ckptsync.transfer import jobs
from ckptsync.transfer.client import StoreClient
from ckptsync.transfer.journal import Journal
from ckptsync.transfer.link import Link
from ckptsync.transfer.mover import Mover, Upload

_WORKERS, _CONNECTIONS = 24, 192
_DIGEST = named("blake3", "0" * 64)


def _pretend(job: partial, store: object, disk: object) -> object:
    """The job has made the whole journey, and gets an answer of its usual size."""
    if job.func is jobs.scanning:
        return (_DIGEST, "r" * 43), [Tally() for _ in job.args[-1]]
    if job.func is jobs.put_part:
        return _DIGEST, "r" * 43
    return [_DIGEST] * len(job.args[1]) if job.func is jobs.fetch_blocks else _DIGEST


class _Idle(MachineRuntime):
    async def work(self, job: Any) -> Any:
        return await super().work(partial(_pretend, job))


async def _rates(scratch: Path, count: int) -> list[float]:
    location, size = Location.parse(str(scratch / "nowhere")), count * MIN_PART_SIZE
    blocks, tensor = cut(size), 3 * MIN_PART_SIZE // 2
    tensors = [Tensor("w", "bfloat16", (), Span(at, tensor, "bfloat16")) for at in range(0, size - tensor, tensor)]

    def send() -> Any:
        source = jobs.Source("weights", Stamp(size, 0), scan=FileScan(Contents(tensors), size))
        journal = Journal(Disk(), str(scratch / "journal"))
        return mover._send_parts(Upload(source, "weights", Expect.ABSENT, {}), "upload", blocks, journal)

    with closing(_Idle(StoreSpec(location), _WORKERS, Disk())) as runtime:
        mover = Mover(StoreClient(runtime, location, Progress(), None), Link(_CONNECTIONS), "checkpoint")
        while sum(worker.is_ready for worker in runtime._pool._workers) < _WORKERS:
            await asyncio.gather(*(runtime.work(partial(print)) for _ in range(_CONNECTIONS)))
        rates = []
        for move in (send, partial(mover.fetch, ["weights"], blocks, [_DIGEST] * count, None)):
            began = time.monotonic()
            await move()
            rates.append(count / (time.monotonic() - began))
        return rates


def coordinator(bench: Any) -> Iterator[Row]:
    with bench.rig.directory() as scratch:
        up, down = asyncio.run(_rates(scratch, max(2, bench.sized(10_000))))
    yield Row("Coordinator, sending", "blocks/s", {OURS: up}, at_least(3000))
    yield Row("Coordinator, restoring", "blocks/s", {OURS: down}, at_least(3000))
