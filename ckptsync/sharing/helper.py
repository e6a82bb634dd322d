"""A node that shares node 0's filesystem moves the blocks that it is asked to. It decides nothing."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Final, Literal, NoReturn

from ckptsync.base import paths
from ckptsync.base.log import log
from ckptsync.base.tasks import Pulse, race, steady_now, together, wait_at_most
from ckptsync.disk.scan import Stamp
from ckptsync.disk.scanner import STAGING_NAME
from ckptsync.errors import CkptsyncError
from ckptsync.format.orders import Fetch, Order, Report, Send, Task, order_key, report_key
from ckptsync.history.repository import Repository
from ckptsync.sharing import loans
from ckptsync.sharing.bell import Bell, state_of_node_0
from ckptsync.sharing.line import WRITE_GAP, patience, poll_pause
from ckptsync.stores.base import Expect
from ckptsync.transfer.jobs import Source, SourceChanged
from ckptsync.workspace.workspace import Workspace

_SECONDS_EAGER: Final = 2.0
_IDLE_POLL_WITH_NO_BELL: Final = 3.0
_IDLE_REQUESTS_A_SECOND: Final = 3


class Helper:
    def __init__(self, repo: Repository, workspace: Workspace, kind: Literal["send", "fetch"]) -> None:
        """It does one `kind` of task, so that no order can make a watcher write into the run directory."""
        self._repo = repo
        self._workspace = workspace
        self._group = workspace.group
        self._runtime = repo.runtime
        self._kind = kind
        self._epoch = repo.history.run.pointer.epoch
        self._bell = Bell(repo, workspace)
        self._patience = patience(workspace.group)
        self._queue = asyncio.Lock()
        self._moving = 0
        self._changed = Pulse()
        self._order: Order | None = None
        self._is_first_reading = not workspace.state.has_joined
        self._last_read: tuple[str, int] | None = None
        self._heard_at = float("-inf")
        self._rung_at = steady_now()  # The bell may have rung just before this node began to listen.
        self._last_ring: bytes | None = None
        self._running: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._done: dict[tuple[str, int], str | None] = {}
        """Both by the order's writer and the task's number."""
        self._loans: set[str] = set()
        self._has_warned = self._is_leaving = False

    async def keep_helping(self) -> None:
        try:
            await together(self._keep_reading(), self._keep_reporting())
        finally:
            self._is_leaving = True
            await asyncio.gather(*[task for task in self._running.values() if task.cancel()], return_exceptions=True)

    async def clear_up(self) -> None:
        """Once node 0 has restored all. A write that came after the end of its loan has made the file anew."""
        await wait_at_most(self._patience, self._runtime.outwait_cancelled())
        for loan in sorted(self._loans):
            self._runtime.disk.remove(loans.place_of(self._workspace.root, loan))
        if self._loans:
            self._runtime.disk.remove_if_empty(f"{self._workspace.root}/{STAGING_NAME}")

    @property
    def _is_in_touch(self) -> bool:
        return steady_now() - self._heard_at < self._patience

    async def _keep_reading(self) -> NoReturn:
        key = order_key(self._epoch, self._group.rank)
        self._last_ring = await self._bell.last_ring()
        while True:
            with suppress(CkptsyncError):  # Node 0 does the work of a node that cannot reach the store.
                self._take(await self._repo.client.load_message(Order, key))
            await self._until_next_reading()

    async def _until_next_reading(self) -> None:
        is_needed = self._order and self._order.tasks and self._is_in_touch
        since_news = steady_now() - max(self._heard_at, self._rung_at)
        if is_needed or self._kind == "fetch" or since_news < self._patience / 2:
            is_hungry = len(self._running) < self._repo.link.slots and since_news < _SECONDS_EAGER
            await asyncio.sleep(poll_pause(self._group, is_urgent=is_hungry))
            return
        due = steady_now() + self._group.pace(_IDLE_POLL_WITH_NO_BELL, _IDLE_REQUESTS_A_SECOND)
        while (ring := await self._bell.last_ring()) == self._last_ring and (ring or steady_now() < due):
            await asyncio.sleep(self._group.pace(0.2, 100))
        if ring != self._last_ring:
            self._last_ring, self._rung_at = ring, steady_now()

    def _take(self, order: Order | None) -> None:
        last, is_first, self._is_first_reading = self._last_read, self._is_first_reading, False
        if order is None or (last and last[0] == order.writer and last[1] >= order.seq):
            return
        self._last_read = order.writer, order.seq
        # Never by one reading: the last order of a node 0 that was killed stays in the bucket.
        if is_first:
            self._rung_at = steady_now() if order.tasks else self._rung_at
            return
        self._order, self._heard_at = order, steady_now()
        tasks = {(order.writer, number): task for number, task in order.tasks.items()}
        self._done = {name: receipt for name, receipt in self._done.items() if name in tasks}
        for name, running in self._running.items():
            if name not in tasks and not running.cancelling():
                running.cancel()
        for name, task in tasks.items():
            if name not in self._running and name not in self._done:
                self._running[name] = asyncio.create_task(self._carry_out(name, task))
                self._running[name].add_done_callback(partial(self._on_end, name))
        self._changed.fire()

    def _on_end(self, name: tuple[str, int], task: "asyncio.Task[None]") -> None:
        del self._running[name]
        self._changed.fire()

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """A node that wakes from a pause first finds out what is still wanted, so no block waits inside the link."""
        async with self._queue:
            await self._changed.until(lambda: self._is_in_touch and self._moving < self._repo.link.slots)
            self._moving += 1
        try:
            yield
        finally:
            self._moving -= 1
            self._changed.fire()

    async def _carry_out(self, name: tuple[str, int], task: Task) -> None:
        try:
            if task.kind != self._kind:
                raise CkptsyncError(f"it was asked to {task.kind} a block at the wrong time")
            async with self._turn():
                receipt = await (self._send(task) if isinstance(task, Send) else self._fetch(task))
            if isinstance(task, Fetch):
                # Node 0's own `fsync` would not reach this host's cache.
                path = loans.place_of(self._workspace.root, task.loan)
                await self._runtime.offload(partial(self._runtime.disk.sync, path))
            self._done[name] = receipt
        except (CkptsyncError, SourceChanged, OSError) as error:
            self._done[name] = None
            self._warn(str(error) or "the file is not here as node 0 has it")
        except asyncio.CancelledError:
            # The worker goes on, and until it ends node 0 must not hear that this node has let go.
            if not self._is_leaving:
                await self._runtime.outwait_cancelled()
            raise

    async def _send(self, task: Send) -> str:
        # Hashes that are guessed a byte at a time would give away a file that was kept out of the bucket.
        if any(map(self._workspace.excludes, (task.path, *(f"{above}/" for above in paths.parents(task.path))))):
            raise CkptsyncError(f"this node excludes {task.path!r}; give every node the same --exclude")
        pins = f"{state_of_node_0(self._workspace)}/pins"
        for top, path in ((pins, task.pin), (self._workspace.root, task.path)):
            with suppress(SourceChanged, OSError):
                if path is not None and await self._runtime.offload(partial(self._is_plain_file, top, path)):
                    # The hash vouches for the bytes, so no stale size or mtime on this host need stand in the way.
                    source = Source(f"{top}/{path}", Stamp(task.offset + task.length, 0), may_grow=True)
                    return (await self._repo.mover.put_block(source, task.block, task.digest, task.key, task.upload))[1]
        raise SourceChanged

    def _is_plain_file(self, top: str, path: str) -> bool:
        """Not behind a link, which may lead anywhere."""
        disk = self._runtime.disk
        node = disk.node(f"{top}/{path}")
        return bool(node and node.kind == "file") and disk.real_path(f"{top}/{path}") == f"{disk.real_path(top)}/{path}"

    async def _fetch(self, task: Fetch) -> str:
        root = self._workspace.root
        path = loans.place_of(root, task.loan)
        if not await self._runtime.offload(partial(self._is_plain_file, root, path.removeprefix(f"{root}/"))):
            raise SourceChanged
        self._loans.add(task.loan)
        await self._repo.mover.fetch_block(list(task.keys), task.block, task.digest, path)
        return ""

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("this node could not move a block for node 0, so another will", cause=cause)

    def _report(self) -> Report | None:
        if (order := self._order) is None:
            return None
        busy = tuple(number for writer, number in self._running if writer == order.writer)
        done = {number: receipt for (writer, number), receipt in self._done.items() if writer == order.writer}
        return Report(writer=order.writer, seq=order.seq, busy=busy, done=done)

    async def _keep_reporting(self) -> NoReturn:
        key, said = report_key(self._epoch, self._group.rank), None
        while True:
            while (report := self._report()) is None or report == said:
                await self._changed.wait()
            said = report
            with suppress(CkptsyncError):
                await self._repo.client.write(key, report.encode(), Expect.ANYTHING)
            await wait_at_most(WRITE_GAP, self._changed.until(lambda: not self._running))


async def helping_until(repo: Repository, workspace: Workspace, restored: Awaitable[bool]) -> bool:
    """In a resume. `restored` gives True once node 0 has all, and False if it has begun again."""
    if workspace.group.rank not in workspace.group.sharing:
        return await restored
    helper = Helper(repo, workspace, "fetch")
    is_restored: bool = await race(restored, helper.keep_helping())
    if is_restored:
        await helper.clear_up()
    return is_restored
