"""Whether a `watch --resume` is only a watcher that was started again, beside a job that still runs.

A resume would end that job's group, and move aside the save that it is writing. It takes proof to skip one.
"""

import asyncio
import os
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from glob import iglob
from typing import Final

from ckptsync.base.tasks import each, steady_now, wait_at_most
from ckptsync.disk.scan import Node
from ckptsync.format import keys
from ckptsync.format.documents import Document, Id
from ckptsync.history.repository import Repository
from ckptsync.nodes.joining import is_restart_requested
from ckptsync.resume.ownership import was_wiped
from ckptsync.settings import NodeSettings
from ckptsync.stores.base import Expect
from ckptsync.workspace.group import Group
from ckptsync.workspace.workspace import ScanResult, Workspace

# Two, so that each can vouch for the group while the other is restarted.
_WITNESSES: Final = (0, 1)
_MISSED_BEATS: Final = 3
_SLOW_REQUEST: Final = 2.0
_TICK: Final = 0.25


class _Sign(Document):
    member: Id
    beat: Id | None
    """None once the node has been told to stop."""


async def keep_vouching(repo: Repository, group: Group, settings: NodeSettings, stopping: asyncio.Event) -> None:
    """Beside a watcher: shows a restarted node that the group is live."""
    rank, members = group.rank, repo.history.run.pointer.members
    is_vouching = group.nodes > 1 and rank in _WITNESSES
    while is_vouching:
        is_vouching = not stopping.is_set()
        sign = _Sign(member=members[rank], beat=repo.runtime.token() if is_vouching else None)
        await repo.client.write(keys.sign_of_life(rank), sign.encode(), Expect.ANYTHING)
        await wait_at_most(settings.heartbeat, stopping.wait())
    await asyncio.Future()


async def is_job_running(repo: Repository, workspace: Workspace, settings: NodeSettings) -> bool:
    run, record, group = await repo.history.refresh(), workspace.state.record(), workspace.group
    if run is None or record is None or record.resuming or len(run.pointer.members) != group.nodes:
        return False
    if run.pointer.members[group.rank] != record.member or await is_restart_requested(repo.history, workspace.group):
        return False
    workspace.regroup(run.pointer.sharing)
    workspace.borrow(record.borrowed)
    scanned = await workspace.scan(recognise=True)
    if group.rank == 0 and was_wiped(workspace, run, scanned):
        return False
    if group.rank in workspace.group.others and run.latest and not scanned.whole.nodes:
        return False
    is_running = (
        await _is_group_live(repo, workspace.group, settings)
        if group.nodes > 1
        else await _is_saving(workspace, scanned)
    )
    return is_running and not await is_restart_requested(repo.history, workspace.group)


async def _is_group_live(repo: Repository, group: Group, settings: NodeSettings) -> bool:
    """Never by one reading: a killed node's sign stays in the bucket."""
    members, interval = repo.history.run.pointer.members, settings.heartbeat
    deadline = steady_now() + _MISSED_BEATS * interval + _SLOW_REQUEST
    first: dict[int, _Sign | None] = {}

    async def is_alive(rank: int) -> bool | None:
        sign = await repo.client.load_message(_Sign, keys.sign_of_life(rank))
        has_changed = first.setdefault(rank, sign) != sign
        if sign is None or sign.member != members[rank]:
            return None
        return False if sign.beat is None else has_changed or None

    while steady_now() < deadline and not await is_restart_requested(repo.history, group):
        heard = await each((rank for rank in _WITNESSES if rank != group.rank), is_alive)
        if any(heard) or None not in heard:
            return any(heard)
        await asyncio.sleep(group.pace(interval / 2, 200))
    return False


async def _is_saving(workspace: Workspace, scanned: ScanResult) -> bool:
    """Loose files prove nothing: the new job's own shell may be writing a log."""

    def under_way(scanned: ScanResult) -> dict[str, Node]:
        saves = (save for save in scanned.detected.saves if save.state != "finished")
        return {path: scanned.scan.nodes[path] for save in saves for path in save.files}

    before = under_way(scanned)
    if not before:
        return False
    inside = tuple(f"{path}/" for path in before)
    files = {
        f"{workspace.root}/{path}" for path in (*before, *(p for p in scanned.scan.excluded if p.startswith(inside)))
    }
    if await workspace.runtime.offload(partial(_is_any_open_for_writing, files)):
        return True
    last_change = min(workspace.runtime.now(), max(node.changed_at for node in before.values()))
    while workspace.runtime.now() < last_change + workspace.settle:
        await asyncio.sleep(_TICK)
        scanned = await workspace.scan()
        nodes = scanned.scan.nodes
        has_grown = any(path not in nodes or nodes[path].stamp != node.stamp for path, node in before.items())
        if has_grown or under_way(scanned).keys() - before.keys():
            return True
    return False


def _is_any_open_for_writing(files: Collection[str]) -> bool:
    """By a process that we can see: not one of another user, or in another container."""
    for descriptor in iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            # The link's own mode says how the file was opened.
            if os.readlink(descriptor) in files and os.lstat(descriptor).st_mode & 0o200:
                return True
    return False
