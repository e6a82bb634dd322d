"""`flush`, between processes. Files in the state directory carry it, since those cross containers and hosts."""

import asyncio
import json
import os
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.tasks import race
from ckptsync.disk.files import Disk
from ckptsync.disk.full import is_full
from ckptsync.errors import CkptsyncError, NotSafe
from ckptsync.format.verdict import Verdict
from ckptsync.workspace.state import is_locked, spare_root

_ANSWERING_TICK: Final = 0.2
_ASKING_TICK: Final = 0.05
# A script may start the watcher in the background and flush before that has got as far as its lock.
_TIME_TO_START: Final = 5.0
# A full disk still allows a rename. So an empty file is kept to make a request of, and an answer may be just a name.
_BLANK: Final = "blank"
_BARE_ANSWERS: Final = {
    ".safe": Verdict(safe=True, lines=("safe: all that is finished is stored, though the disk is full",)),
    ".unsafe": Verdict.not_safe("the disk is too full to say why here; see the watcher's log"),
}


async def keep_answering(root: str, flush: Callable[[], Awaitable[Verdict]]) -> NoReturn:
    """A request that comes during a flush waits for the next, which sees all that was finished by then."""
    while True:
        with suppress(OSError):
            if not Path(root, "flushes", _BLANK).exists() and Path(root).exists():
                Disk().append(f"{root}/flushes/{_BLANK}", b"")
        if requests := pending(root):
            await race(_serve(requests, flush), _until_withdrawn(requests))
        await asyncio.sleep(_ANSWERING_TICK)


async def _serve(requests: list[Path], flush: Callable[[], Awaitable[Verdict]]) -> None:
    answer(requests, await flush())


async def _until_withdrawn(requests: list[Path]) -> None:
    """A flush that has timed out would keep the link for old saves, and the next flush waiting."""
    while any(map(os.path.exists, requests)):
        await asyncio.sleep(_ANSWERING_TICK)


async def keep_refusing(root: str, cause: str) -> NoReturn:
    """While nothing is being synced. A trainer that calls `flush` would otherwise wait for ever."""
    await keep_answering(root, lambda: asyncio.sleep(0, Verdict.not_safe(cause)))


def pending(root: str) -> list[Path]:
    return [Path(root, "flushes", name) for name in Disk().names(f"{root}/flushes") if name.endswith(".request")]


def answer(requests: list[Path], verdict: Verdict) -> None:
    for request in requests:
        with suppress(OSError):  # Whoever asked has given up.
            if not request.exists():
                continue
            try:
                # Not pydantic's JSON, which refuses a file name that is not UTF-8.
                Disk().write(str(request.with_suffix(".answer")), json.dumps(verdict.model_dump()).encode())
            except OSError:
                log.warning("cannot write the answer to a flush", place=str(request.parent), answer=verdict.lines)
                request.rename(request.with_suffix(".safe" if verdict.safe else ".unsafe"))
            else:
                request.unlink()


def _watched(state_root: str) -> str | None:
    """The state of whichever node's watcher is on this disk; node 0's where they share it."""
    roots = list(filter(None, (state_root, spare_root(state_root))))
    nodes = (f"{root}/{name}" for root in roots for name in Disk().names(root) if name.startswith("node-"))
    return next(filter(is_locked, (*roots, *nodes)), None)


def _place(request: Path) -> bool:
    """False if the disk is full and another flush has the blank."""
    try:
        Disk().append(str(request), b"")
    except OSError as error:
        if not is_full(error):
            raise
        try:
            request.with_name(_BLANK).rename(request)
        except OSError:
            return False
    return True


def _answer_to(request: Path) -> Verdict | None:
    if (reply := request.with_suffix(".answer")).exists():
        return Verdict.model_validate(json.loads(reply.read_bytes()))
    return next((said for suffix, said in _BARE_ANSWERS.items() if request.with_suffix(suffix).exists()), None)


def ask(state_root: str, run_dir: Path, timeout: float | None) -> Verdict:
    began = time.monotonic()
    while (root := _watched(state_root)) is None:
        if time.monotonic() - began > _TIME_TO_START:
            raise CkptsyncError(f"no ckptsync is watching {run_dir}; run `ckptsync sync`, or give its --state-dir")
        time.sleep(_ASKING_TICK)
    request, is_placed = Path(root, "flushes", f"{secrets.token_hex(8)}.request"), False
    try:
        while True:
            is_placed = is_placed or _place(request)
            is_watched = is_locked(root)
            if verdict := _answer_to(request):
                return verdict
            if not is_watched:
                raise NotSafe(f"NOT safe: the watcher of {run_dir} stopped before it had flushed")
            if not is_placed and time.monotonic() - began > _TIME_TO_START and not pending(root):
                raise CkptsyncError(
                    f"there is no room in {root} to ask the watcher; make room, or see `ckptsync status`"
                )
            if timeout is not None and time.monotonic() - began > timeout:
                raise NotSafe(f"NOT safe: {run_dir} was not flushed within {timeout:g} s")
            time.sleep(_ASKING_TICK)
    finally:
        for suffix in (".request", *_BARE_ANSWERS):
            with suppress(OSError):  # Deleted, its inode could go to the trainer.
                request.with_suffix(suffix).rename(request.with_name(_BLANK))
        for suffix in (".answer", ".answer.draft"):
            request.with_suffix(suffix).unlink(missing_ok=True)
