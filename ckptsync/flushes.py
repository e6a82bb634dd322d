"""`flush`, between processes. Files in the state directory carry it, since those cross containers and hosts."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Final, NoReturn

from ckptsync.disk import Disk
from ckptsync.errors import CkptsyncError, NotSafe
from ckptsync.protocol.heartbeat import Verdict
from ckptsync.state import is_locked

_ANSWERING_TICK: Final = 0.2
_ASKING_TICK: Final = 0.05
# A script may start the watcher in the background and flush before that has got as far as its lock.
_TIME_TO_START: Final = 5.0


async def keep_answering(root: str, flush: Callable[[], Awaitable[Verdict]]) -> NoReturn:
    """A request that comes during a flush waits for the next, which sees all that was finished by then."""
    while True:
        if requests := pending(root):
            answer(requests, await flush())
        await asyncio.sleep(_ANSWERING_TICK)


def pending(root: str) -> list[Path]:
    return [Path(root, "flushes", name) for name in Disk().names(f"{root}/flushes") if name.endswith(".request")]


def answer(requests: list[Path], verdict: Verdict) -> None:
    for request in requests:
        with suppress(OSError):  # Whoever asked has given up, or the disk is full and the answer must wait.
            if request.exists():
                # Not pydantic's JSON, which refuses a file name that is not UTF-8.
                Disk().write(str(request.with_suffix(".answer")), json.dumps(verdict.model_dump()).encode())
                request.unlink()


def _watched(root: str) -> str | None:
    """The state of whichever node's watcher is on this disk; node 0's where they share it."""
    nodes = (f"{root}/{name}" for name in Disk().names(root) if name.startswith("node-"))
    return next(filter(is_locked, (root, *nodes)), None)


def ask(state_root: str, run_dir: Path, timeout: float | None) -> Verdict:
    began = time.monotonic()
    while (root := _watched(state_root)) is None:
        if time.monotonic() - began > _TIME_TO_START:
            raise CkptsyncError(f"no ckptsync is watching {run_dir}; run `ckptsync sync`, or give its --state-dir")
        time.sleep(_ASKING_TICK)
    request = Path(root, "flushes", f"{secrets.token_hex(8)}.request")
    reply = request.with_suffix(".answer")
    Disk().append(str(request), b"")
    try:
        while True:
            is_watched = is_locked(root)
            if reply.exists():
                return Verdict.model_validate(json.loads(reply.read_bytes()))
            if not is_watched:
                raise NotSafe(f"NOT safe: the watcher of {run_dir} stopped before it had flushed")
            if timeout is not None and time.monotonic() - began > timeout:
                raise NotSafe(f"NOT safe: {run_dir} was not flushed within {timeout:g} s")
            time.sleep(_ASKING_TICK)
    finally:
        request.unlink(missing_ok=True)
        reply.unlink(missing_ok=True)
