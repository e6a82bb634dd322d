"""The worker processes. They are started when first needed, and again when one dies."""

import asyncio
import itertools
import os
import pickle
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Final, TypeVar

from ckptsync.base.limits import USUAL_WORKERS, most_workers
from ckptsync.base.log import log
from ckptsync.disk.files import Disk
from ckptsync.stores.base import Transient
from ckptsync.stores.s3.keys import FindKeys
from ckptsync.stores.spec import StoreSpec
from ckptsync.transfer import processes, worker
from ckptsync.transfer.runtime import Job

T = TypeVar("T")

_SECONDS_BEFORE_A_SPARE_GOES: Final = 20.0
_JOBS_THAT_FILL_A_CORE: Final = 8


def lower_priority(leader: processes.Process, niceness: int) -> None:
    """Of every thread of a process that leads a session. Its I/O priority follows."""
    if leader.returncode is not None:
        return
    with suppress(OSError):
        os.setpriority(os.PRIO_PGRP, leader.pid, max(niceness, os.getpriority(os.PRIO_PROCESS, leader.pid)))
    # Outside a container, Linux may share the CPU between sessions first, whatever their threads' niceness.
    with suppress(OSError):
        try:
            Path(f"/proc/{leader.pid}/autogroup").write_text(str(niceness))
        except BlockingIOError:  # It takes ten such changes a second, from all but root.
            asyncio.get_running_loop().call_later(0.1, lower_priority, leader, niceness)


class _Worker:
    def __init__(self, spec: StoreSpec, disk: Disk, find_keys: FindKeys) -> None:
        self.jobs: dict[int, asyncio.Future[Any]] = {}
        self.alive = True
        self.is_ready = False
        self.was_used = False
        self.niceness = 0
        self._loop = asyncio.get_running_loop()
        started = processes.start()
        self._process, self._connection = started.process, started.jobs
        self._send((spec, disk))
        self._loop.add_reader(self._connection.fileno(), self._listen)
        threading.Thread(target=_lend_keys, args=(started.asks, find_keys), daemon=True).start()

    def give_way(self, niceness: int) -> None:
        if niceness > self.niceness:
            self.niceness = niceness
            lower_priority(self._process, niceness)

    def submit(self, number: int, job: Job[T]) -> "asyncio.Future[T]":
        future = self.jobs[number] = self._loop.create_future()
        self._send((number, job))
        self.was_used = True
        return future

    def _send(self, message: object) -> None:
        with suppress(OSError):  # It has died, and `_listen` is about to say so.
            self._connection.send_bytes(pickle.dumps(message))

    def _listen(self) -> None:
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            self._died()
            return
        if self.is_ready:
            self._answered(*message)
        self.is_ready = True

    def _answered(self, number: int, result: object, error: BaseException | None) -> None:
        future = self.jobs.pop(number)
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
            future.exception()  # Nobody looks at it if the caller was cancelled, and asyncio would complain of that.

    def _died(self) -> None:
        was_killed_by_us = not self.alive
        self.kill()
        if not was_killed_by_us:
            log.warning("a worker died; its jobs are done again", pid=self._process.pid, exit=self._process.returncode)
        self._loop.remove_reader(self._connection.fileno())
        self._connection.close()
        for number in list(self.jobs):
            self._answered(number, None, Transient(f"a worker process died (exit code {self._process.returncode})"))

    def kill(self) -> None:
        self.alive = False
        self._process.kill()
        self._process.wait()


def _wait_at(worker: _Worker) -> int:
    """One that is still starting would hold a small save up for half a second, so it gets only the overflow."""
    return len(worker.jobs) + (0 if worker.is_ready else _JOBS_THAT_FILL_A_CORE)


def _lend_keys(asks: Connection, find_keys: FindKeys) -> None:
    with asks, suppress(EOFError, OSError):
        while True:
            asks.send_bytes(worker.reply_to(0, partial(find_keys, asks.recv())))


class Pool:
    def __init__(self, size: int | None, disk: Disk, find_keys: FindKeys) -> None:
        """With no `size` it has as many workers as its jobs call for, and the container has room for."""
        self._find_keys = find_keys
        self._size = size or most_workers()
        self._usual = size or USUAL_WORKERS
        self._disk = disk
        self._workers: list[_Worker] = []
        self._niceness = 0
        self._numbers = itertools.count()
        self._cancelled: set[asyncio.Future[Any]] = set()

    def warm(self, spec: StoreSpec) -> None:
        """Start one worker ahead of its first job."""
        if not self._fit_workers():
            self._start(spec)

    def set_niceness(self, niceness: int) -> None:
        self._niceness = niceness
        for each in self._fit_workers():
            each.give_way(niceness)

    def _fit_workers(self) -> list[_Worker]:
        """Only a privileged process can raise a priority, so one whose priority is too low is replaced."""
        for each in self._workers:
            if each.niceness > self._niceness and not each.jobs:
                each.kill()
        self._workers = [each for each in self._workers if each.alive]
        return [each for each in self._workers if each.niceness <= self._niceness]

    def _start(self, spec: StoreSpec) -> _Worker:
        self._workers.append(started := _Worker(spec, self._disk, self._find_keys))
        started.give_way(self._niceness)
        self._end_if_spare(started, is_new=True)
        return started

    def _end_if_spare(self, watched: _Worker, is_new: bool = False) -> None:
        """Each holds some 50 MiB, and between two saves one is enough."""
        if not watched.alive:
            return
        if is_new or watched.was_used or watched.jobs or watched in self._fit_workers()[:1]:
            watched.was_used = False
            asyncio.get_running_loop().call_later(_SECONDS_BEFORE_A_SPARE_GOES, self._end_if_spare, watched)
        else:
            watched.kill()

    async def run(self, spec: StoreSpec, job: Job[T]) -> T:
        fit = self._fit_workers()
        if len(fit) < self._size and all(len(each.jobs) > self._jobs_for_one(len(fit)) for each in fit):
            fit.append(self._start(spec))
        future = min(fit, key=_wait_at).submit(next(self._numbers), job)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            self._cancelled.add(future)
            future.add_done_callback(self._cancelled.discard)
            raise

    def _jobs_for_one(self, workers: int) -> int:
        return 1 if workers < self._usual else _JOBS_THAT_FILL_A_CORE

    async def outwait_cancelled(self) -> None:
        if self._cancelled:
            await asyncio.wait(self._cancelled)

    def close(self) -> None:
        for each in self._workers:
            each.kill()
