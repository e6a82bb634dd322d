"""How nodes become the members of an epoch, agree that all have its base, and learn that one was replaced."""

import asyncio
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.tasks import each, steady_now, wait_at_most
from ckptsync.disk.full import is_full
from ckptsync.disk.scanner import STAGING_NAME
from ckptsync.errors import CkptsyncError, Damaged, GroupEnded, UsageError
from ckptsync.format import keys
from ckptsync.format.messages import Announcement, Offers
from ckptsync.format.run import Run
from ckptsync.history.heartbeat import last_of
from ckptsync.history.pointer_store import History
from ckptsync.history.repository import Repository
from ckptsync.settings import NodeSettings
from ckptsync.stores.base import Expect
from ckptsync.transfer.client import StoreClient
from ckptsync.workspace.group import Group, named
from ckptsync.workspace.workspace import Workspace

WIDTH: Final = 64
_BEATS_UNTIL_STALE: Final = 10
_SECONDS_BETWEEN_REMINDERS: Final = 30.0
_WAY_ON: Final = "when one node is replaced, all must be started again, with the same --nodes and --writers"


def _interval(group: Group, settings: NodeSettings) -> float:
    return group.pace(min(settings.heartbeat, 1.0), 500)


def _did_not_join(missing: list[int], timeout: float) -> CkptsyncError:
    return CkptsyncError(f"{named(missing)} did not join within {timeout:g} s: {_WAY_ON}")


@dataclass
class _Heard:
    said: Announcement
    changed_at: float
    is_refreshed: bool = False


class Roll:
    """Node 0's side."""

    def __init__(self, repo: Repository, workspace: Workspace, settings: NodeSettings, *, is_resuming: bool) -> None:
        self._repo = repo
        self._workspace = workspace
        self._settings = settings
        self._runtime = repo.runtime
        self._is_resuming = is_resuming
        self._interval = _interval(workspace.group, settings)
        self._heard: dict[int, _Heard] = {}

    async def call(self) -> tuple[str, ...]:
        """The ids of nodes 1 and up, once every one has been seen alive."""
        began = steady_now()
        ranks, reminded = range(1, self._workspace.group.nodes), float("-inf")
        while missing := [rank for rank in ranks if not self._is_alive(rank)]:
            self._repo.progress.missing_nodes = tuple(missing)
            if steady_now() - began > self._settings.join_timeout:
                raise _did_not_join(missing, self._settings.join_timeout)
            if steady_now() - reminded > _SECONDS_BETWEEN_REMINDERS:
                reminded = steady_now()
                log.info(f"waiting for {named(missing)} to join")
            await each(ranks, self._listen, WIDTH)
            if not all(map(self._is_alive, ranks)):
                await asyncio.sleep(self._interval / 2)
        self._repo.progress.missing_nodes = ()
        members = tuple(self._heard[rank].said.member for rank in ranks)
        place = _presence_place(self._workspace, is_resuming=self._is_resuming)

        def sharing() -> tuple[int, ...]:
            return tuple(rank for rank in ranks if self._runtime.disk.node(f"{place}/{members[rank - 1]}"))

        self._workspace.regroup(await self._runtime.offload(sharing) if members and place else ())
        return members

    async def hear_restored(self) -> None:
        """Raises `Damaged` if a node cannot get the base, so that all fall back together."""
        pointer = self._repo.history.run.pointer
        missing, began = list(range(1, len(pointer.members))), steady_now()
        while missing:
            await each(missing, self._listen, WIDTH)
            said = {rank: self._heard[rank].said for rank in missing}
            if failed := [rank for rank in missing if said[rank].damaged == pointer.epoch]:
                raise Damaged(f"{named(failed)} could not read it")
            heard_since = steady_now() - self._settings.node_timeout
            if lost := [
                rank
                for rank in missing
                if said[rank].member != pointer.members[rank] or max(began, self._heard[rank].changed_at) < heard_since
            ]:
                raise CkptsyncError(f"{named(lost)} stopped before it had restored the checkpoint: {_WAY_ON}")
            if missing := [rank for rank in missing if said[rank].restored != pointer.epoch]:
                await asyncio.sleep(self._interval / 2)

    async def let_start(self) -> None:
        _clear_presence(self._workspace)
        if self._workspace.group.nodes > 1:
            offers = Offers(beat=self._runtime.token()).encode()
            key = keys.offers(self._repo.history.run.pointer.epoch)
            await self._repo.client.write(key, offers, Expect.ANYTHING)

    def _is_alive(self, rank: int) -> bool:
        """Never by one reading: a dead pod's announcement stays in the bucket."""
        heard, group = self._heard.get(rank), self._workspace.group
        if heard is None or not heard.is_refreshed:
            return False
        if (heard.said.nodes, heard.said.all_write) != (group.nodes, group.all_write):
            raise UsageError(
                f"node {rank} was started with another --nodes or --writers than node 0; give all the same"
            )
        return steady_now() - heard.changed_at < _BEATS_UNTIL_STALE * self._interval

    async def _listen(self, rank: int) -> None:
        said = await self._repo.client.load_message(Announcement, keys.announcement(rank))
        # A replaced job's watcher may still be asking to be taken in, under the same key.
        if said is None or said.is_resuming != self._is_resuming:
            return
        before = self._heard.get(rank)
        if before is None or said.member != before.said.member:
            self._heard[rank] = _Heard(said, steady_now())
        elif said.beat > before.said.beat:
            self._heard[rank] = _Heard(said, steady_now(), is_refreshed=True)


class Applicant:
    """The side of every other node."""

    def __init__(self, repo: Repository, workspace: Workspace, settings: NodeSettings, *, is_resuming: bool) -> None:
        self._repo = repo
        self._workspace = workspace
        self._settings = settings
        self._runtime = repo.runtime
        self._news = asyncio.Event()
        self._interval = _interval(workspace.group, settings)
        self.member = repo.runtime.token()
        group = workspace.group
        self._said = Announcement(
            member=self.member, nodes=group.nodes, all_write=group.all_write, is_resuming=is_resuming
        )

    async def keep_announcing(self) -> NoReturn:
        with self._present() as show_presence:
            while True:
                # Node 0 clears the place when it has restored all, and may yet start again and look for this node.
                with suppress(OSError):
                    show_presence()
                self._news.clear()
                self._said = self._said.but(beat=self._said.beat + 1)
                key = keys.announcement(self._workspace.group.rank)
                await self._repo.client.write(key, self._said.encode(), Expect.ANYTHING)
                await wait_at_most(self._interval, self._news.wait())

    def report(self, epoch: int, *, restored: bool) -> None:
        self._said = self._said.but(**{"restored" if restored else "damaged": epoch})
        self._news.set()

    async def listing(self) -> Run:
        """The run, once an epoch lists this node."""
        began = steady_now()
        log.info("waiting for node 0 to take this node in")
        asked_in_epoch = None
        while (run := await self._repo.history.refresh()) is None or self.member not in run.pointer.members:
            if run and self._said.is_resuming and asked_in_epoch != run.pointer.epoch:
                asked_in_epoch = await request_restart(self._repo.client, run)
            if steady_now() - began > self._settings.join_timeout:
                missing = await self._absent() or [0]
                raise _did_not_join(missing, self._settings.join_timeout)
            await asyncio.sleep(self._interval / 2)
        self._workspace.regroup(run.pointer.sharing)
        self._workspace.state.has_joined = True
        return run

    async def may_start(self, epoch: int) -> bool:
        """True once every node has the epoch's base; False if node 0 has opened another epoch in its place."""
        last, heard_at = None, steady_now()
        while (run := await self._repo.history.refresh()) is not None and run.pointer.epoch == epoch:
            if await self._repo.client.stat(keys.offers(epoch)):
                if self._workspace.group.rank not in self._workspace.group.sharing:
                    _clear_presence(self._workspace)
                return True
            if (beat := await last_of(self._repo.client, run.pointer)) != last:
                last, heard_at = beat, steady_now()
            if beat and beat.verdict and not beat.verdict.safe:
                raise CkptsyncError(f"node 0 could not resume: {' '.join(beat.verdict.lines)}")
            if steady_now() - heard_at > self._settings.node_timeout:
                raise CkptsyncError(f"node 0 stopped before every node had restored the checkpoint: {_WAY_ON}")
            await asyncio.sleep(self._interval / 2)
        return False

    async def _absent(self) -> list[int]:
        """The nodes, other than 0, that are not announcing themselves."""
        ranks = [rank for rank in range(1, self._workspace.group.nodes) if rank != self._workspace.group.rank]
        # A million requests would tell no more than node 0's own message does.
        if len(ranks) > WIDTH:
            return []

        async def is_silent(rank: int) -> bool:
            before = await self._repo.client.stat(keys.announcement(rank))
            await asyncio.sleep(3 * self._interval)
            return before == await self._repo.client.stat(keys.announcement(rank))

        return [rank for rank, silent in zip(ranks, await each(ranks, is_silent, WIDTH), strict=True) if silent]

    @contextmanager
    def _present(self) -> Iterator[Callable[[], None]]:
        disk, place = self._runtime.disk, _presence_place(self._workspace, is_resuming=self._said.is_resuming)

        def show() -> None:
            if place:
                disk.append(f"{place}/{self.member}", b"")

        try:
            show()
        except OSError as error:
            # Unnoticed, a shared directory is only stored twice. But two resumes of it would undo each other.
            if self._said.is_resuming or not is_full(error):
                raise
        try:
            yield show
        finally:
            if place:
                disk.remove(f"{place}/{self.member}")
                disk.remove_if_empty(place)


def _presence_place(workspace: Workspace, *, is_resuming: bool) -> str | None:
    """Where a file that one node leaves is seen by another only if the two have one run directory."""
    if is_resuming:
        return f"{workspace.root}/{STAGING_NAME}"
    # `watch` may not write into the run directory, and state that is kept elsewhere may be shared though that is not.
    state = posixpath.dirname(workspace.state.root) if workspace.group.rank else workspace.state.root
    is_beside = posixpath.dirname(state) == posixpath.dirname(workspace.root)
    return f"{state}/presence" if is_beside and workspace.runtime.disk.same_mount(state, workspace.root) else None


def _clear_presence(workspace: Workspace) -> None:
    """After a resume. A killed node's file would stay for good, and some trainers refuse a directory that has any."""
    workspace.runtime.disk.remove(f"{workspace.root}/{STAGING_NAME}")


async def request_restart(client: StoreClient, run: Run) -> int:
    """Tell a group that still runs that it cannot go on: this node is new, and its trainer is not theirs."""
    if len(run.pointer.members) > 1:
        await client.write(keys.restart_request(run.pointer.epoch), b"", Expect.ANYTHING)
    return run.pointer.epoch


def group_ended(client: StoreClient) -> GroupEnded:
    return GroupEnded(
        f"another node of {client.location} has failed or begun to resume, so this group has ended: {_WAY_ON}"
    )


async def hear_restart_request(history: History, group: Group, settings: NodeSettings) -> None:
    """Returns once a node has been replaced. Meanwhile it is how nodes other than 0 learn that they are fenced."""
    while not await is_restart_requested(history, group):
        await asyncio.sleep(group.pace(settings.heartbeat, 40))
        if group.rank:
            while (left := history.covered_until - steady_now()) > 0:
                await asyncio.sleep(min(left, settings.heartbeat / 3))
            await history.refresh()


async def is_restart_requested(history: History, group: Group) -> bool:
    return group.nodes > 1 and bool(await history.client.stat(keys.restart_request(history.run.pointer.epoch)))
