"""Wires the parts to this machine: the lock, the workers, file events, the metrics port and flush requests."""

import asyncio
import os
import resource
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.progress import Progress
from ckptsync.base.tasks import race
from ckptsync.daemon import flush_requests, priority
from ckptsync.daemon.machine import MachineRuntime, connected
from ckptsync.disk.events import Events
from ckptsync.disk.files import Disk, Shield, hides_open_deletes
from ckptsync.errors import UsageError
from ckptsync.format.verdict import Verdict
from ckptsync.history.repository import Repository
from ckptsync.nodes.launcher import with_place
from ckptsync.resume.restart import keep_vouching
from ckptsync.settings import Settings
from ckptsync.sync.writer import Writer
from ckptsync.workspace.group import Group
from ckptsync.workspace.state import State, default_destination, locked, node_root, require_apart, state_root
from ckptsync.workspace.workspace import Workspace

_TICK: Final = 1.0


@asynccontextmanager
async def attached(
    run_dir: Path, settings: Settings, progress: Progress, *, for_ever: bool
) -> AsyncIterator[tuple[Repository, Workspace, Settings]]:
    """Holds the directory's lock. The settings that it gives have this node's rank. `for_ever` outlasts any outage."""
    location = default_destination(run_dir) if settings.dest is None else settings.location
    require_apart(run_dir, location)
    settings = with_place(settings, os.environ)
    root = node_root(state_root(run_dir, settings.state_dir), settings.node_rank or 0)
    if settings.dest is None and settings.nodes != 1:
        raise UsageError("several nodes need a destination that they all reach; give DEST")
    if settings.dest is None:
        log.warning(f"no destination was given, so it is {location}, which is on this machine only")
    disk = Disk(Shield(str(run_dir), f"{root}/pins/open") if hides_open_deletes(str(run_dir)) else None)
    if disk.shield and not disk.same_mount(root, str(run_dir)):
        log.warning(
            "on NFS and FUSE, give a --state-dir on the run directory's own mount; until then nothing is pinned, "
            "and the trainer's deletion of a checkpoint can fail while that is being read"
        )
    with ExitStack() as stack:
        lock_dir = stack.enter_context(locked(root, run_dir))
        client = stack.enter_context(connected(location, settings, progress, disk, for_ever=for_ever))
        repo, state = Repository(client, settings), State.of(disk, root, location, lock_dir)
        workspace = Workspace(repo, str(run_dir), state, settings, Group.of(settings))
        log.info("starting", run_dir=str(run_dir), destination=str(location))
        _allow_many_open_files()
        stack.enter_context(_observed(settings, progress))
        yield repo, workspace, settings


async def watch(writer: Writer) -> Verdict:
    """`Writer.watch`, prompted by file events, and answering `flush`."""
    root = writer.workspace.state.lock_dir
    verdict: Verdict = await race(
        writer.watch(),
        _relay_events(writer),
        flush_requests.keep_answering(root, writer.flush),
        _give_way_until_the_drain(writer),
        _vouch(writer),
    )
    flush_requests.answer(flush_requests.pending(root), verdict)
    return verdict


async def _vouch(writer: Writer) -> None:
    await writer.is_writer.wait()
    await keep_vouching(writer.repo, writer.workspace.group, writer.settings, writer.stopping)


async def _give_way_until_the_drain(writer: Writer) -> None:
    runtime = writer.repo.runtime
    assert isinstance(runtime, MachineRuntime)
    await writer.is_writer.wait()
    try:
        runtime.set_niceness(writer.settings.nice)
        await race(writer.stopping.wait(), priority.keep_dropping_from_cache(writer.repo, writer.workspace))
    finally:
        runtime.set_niceness(0)
    await asyncio.Future()


async def _relay_events(writer: Writer) -> NoReturn:
    loop = asyncio.get_running_loop()

    def wake() -> None:
        if not writer.rescan.is_set():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(writer.rescan.set)

    def takes_closed(path: str) -> bool:
        closed = writer.workspace.closed_logs
        is_log = path in closed.logs
        if is_log and path not in closed.paths:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(closed.add, path)
        return is_log

    with closing(Events(writer.workspace.root, wake, takes_closed)) as events:
        while True:
            await writer.repo.runtime.offload(events.keep_watching)
            await asyncio.sleep(_TICK if events.is_watching else _TICK / 5)


@contextmanager
def _observed(settings: Settings, progress: Progress) -> Iterator[None]:
    if settings.metrics is None:
        yield
        return
    from ckptsync.daemon.metrics import serving

    async def keep_alive() -> NoReturn:
        while True:
            progress.alive_at = time.monotonic()
            await asyncio.sleep(_TICK)

    progress.started_at, progress.alive_at = time.time(), time.monotonic()
    with serving(settings.metrics, progress):
        pulse = asyncio.create_task(keep_alive())
        try:
            yield
        finally:
            pulse.cancel()


def _allow_many_open_files() -> None:
    """Where a hard link cannot be made, each file of a waiting checkpoint is held open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 20)), hard))
