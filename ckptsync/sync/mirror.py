"""Keeps the loose files in step: which have changed, and when each is sent."""

import asyncio
import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Final, NoReturn

from pydantic import Field

from ckptsync.base.log import log
from ckptsync.base.tasks import Pulse, steady_now, together, wait_at_most
from ckptsync.disk.scan import Node, Scan
from ckptsync.errors import cause_of
from ckptsync.format.blocks import MAX_FILE_SIZE
from ckptsync.format.documents import Document
from ckptsync.history.repository import Repository
from ckptsync.settings import Settings
from ckptsync.stores.base import Conflict, KeyRefused, NotFound
from ckptsync.sync.deletions import Deletions, Witness
from ckptsync.sync.tail_sweeper import TailSweeper
from ckptsync.transfer.jobs import SourceChanged
from ckptsync.upload.loose_store import LooseStore
from ckptsync.workspace.workspace import Workspace

_QUIET_BEFORE_SENDING: Final = 0.5
_PAUSE_AFTER_TROUBLE: Final = 30.0
_SPOILED_TRIES: Final = 8
# GCS takes one write a second to a name.
_LEAST_BETWEEN_RECORDS: Final = 2.0
# A large file is read whole each time, so it waits this many times as long as the last sending took.
_REST_FACTOR: Final = 4

Version = tuple[int, int, int, str | None, int]
_NOT_WHOLE: Final[Version] = (-1, 0, 0, None, 0)


def _version(node: Node) -> Version:
    return (node.size, 0 if node.kind == "dir" else node.mtime_ns, node.mode, node.target, node.ctime_ns)


class _Sent(Document):
    """Spares a restart one request for every file, and shows it what was deleted meanwhile."""

    run: str
    epoch: int
    files: dict[str, Version] = Field(default_factory=dict)
    witnesses: dict[str, Witness] = Field(default_factory=dict)


@dataclass
class Change:
    node: Node
    since: float
    not_before: float = 0.0
    is_awaited: bool = False
    is_sending: bool = False
    spoiled_tries: int = 0
    trouble: str | None = None
    is_safe: bool = False
    """Its tail is stored, and all that is left to do is to rewrite its plain object."""
    due_at: float = 0.0

    @property
    def overdue_since(self) -> float:
        """It lies ahead for one that is only waiting its turn."""
        return self.since if self.trouble else max(self.since, self.due_at)


class Mirror:
    def __init__(
        self, repo: Repository, workspace: Workspace, settings: Settings, changed: Pulse, rescan: asyncio.Event
    ) -> None:
        self._repo = repo
        self._workspace = workspace
        self._settings = settings
        self._runtime = repo.runtime
        self._changed = changed
        self._rescan = rescan
        self._due: asyncio.Queue[str] = asyncio.Queue()
        self._reschedule = asyncio.Event()
        self._rests_until: dict[str, float] = {}
        self.store = LooseStore(repo, workspace, settings)
        self.changes: dict[str, Change] = {}
        pointer = repo.history.run.pointer
        self._tenure = _Sent(run=pointer.run, epoch=pointer.epoch)
        cached = workspace.state.load("loose", _Sent)
        if cached is None or (cached.run, cached.epoch) != (pointer.run, pointer.epoch):
            cached = self._tenure
        self._sent = dict(cached.files)
        self._deletions = Deletions(repo.history, workspace.group, cached.witnesses)
        self._deletions_awaited = asyncio.Event()
        self._is_recording_awaited = False
        self._seen: dict[str, Node] = {}
        self._last: tuple[Scan, Collection[str]] | None = None
        self._awaited = 0
        self._is_remembered = True
        self._trailing: dict[str, float] = {}
        """The files whose plain objects lack a tail, and when each is to be rewritten, by the steady clock."""
        self._sweeper = TailSweeper(
            repo.history, workspace, lambda path: path in self.changes or path in self._trailing
        )
        self._sends_tails = True

    @property
    def unsafe(self) -> dict[str, Change]:
        return {path: change for path, change in self.changes.items() if not change.is_safe}

    @property
    def is_caught_up(self) -> bool:
        return self._awaited == 0 and not (self._deletions_awaited.is_set() or self._is_recording_awaited)

    def update(self, scan: Scan, loose: Collection[str]) -> None:
        last_scan, last_loose = self._last or (None, None)
        self._last, changed = (scan, loose), scan.changed_since(last_scan)
        if changed is None or loose is not last_loose:
            changed = self._take_stock(scan, loose)
        for path in (path for path in changed if path in self._seen):
            self._seen[path] = node = scan.nodes[path]
            if change := self.changes.get(path):
                if _version(change.node) != _version(node):
                    change.since = scan.at if change.is_safe else change.since
                    change.node, change.not_before, change.is_safe = node, 0.0, False
            elif self._sent.get(path) != _version(node):
                self.changes[path] = change = Change(node, scan.at)
                self._plan(path, change)
        self._reschedule.set()

    def _take_stock(self, scan: Scan, loose: Collection[str]) -> list[str]:
        """Forget the files that have gone. Gives those that are new, or have changed."""
        before, self._seen = self._seen, {path: scan.nodes[path] for path in loose}
        present, witnesses = self._seen.keys(), self._deletions.witnesses
        self._deletions.saw(scan, present, (self._sent.keys() | before.keys()) - present)
        self._is_remembered &= witnesses == self._deletions.witnesses
        for path in [path for path, change in self.changes.items() if path not in present and not change.is_sending]:
            self._release(self.changes.pop(path))
        for path in self._sent.keys() - present:
            del self._sent[path]
            self._is_remembered = False
            self._rests_until.pop(path, None)
            self.store.growing.pop(path, None)
        for path in self._trailing.keys() - present:
            del self._trailing[path]
        self._sweeper.saw_files(present)
        # A scan keeps the very node of a file that has not changed.
        return [path for path, node in self._seen.items() if node is not before.get(path)]

    def doubt(self) -> None:
        """Somebody has deleted objects, so each file is looked for again."""
        self._sent, self._seen, self._last = {}, {}, None
        self.store.growing.clear()

    def hurry(self) -> None:
        """Send every change seen so far at once. Later ones are not waited for, or a busy log would never let go."""
        for change in (self.unsafe if self._sends_tails else self.changes).values():
            self._awaited += not change.is_awaited
            change.is_awaited, change.not_before = True, 0.0
        if not self._deletions.is_recorded:
            self._deletions_awaited.set()
        self._reschedule.set()

    async def make_whole(self) -> None:
        """Leave no tail. It comes late in a drain, since the tails have made the same bytes safe far sooner."""
        self._sends_tails = False
        for _ in range(2):  # A tail may be on its way even now.
            self._begin_rewrites(math.inf)
            self.hurry()
            await self._changed.until(lambda: self.is_caught_up)
            if not self._trailing:
                break
        await self._sweeper.finish()

    def remember(self) -> None:
        if not self._is_remembered:
            files = self._sent | dict.fromkeys(self._trailing, _NOT_WHOLE)
            self._workspace.state.cache("loose", self._tenure.but(files=files, witnesses=self._deletions.witnesses))
        self._is_remembered = True

    async def keep_mirroring(self) -> None:
        senders = (self._send_due() for _ in range(self._repo.link.slots))
        await together(self._schedule(), self._keep_recording_deletions(), self._sweeper.keep_sweeping(), *senders)

    async def _keep_recording_deletions(self) -> NoReturn:
        while True:
            pause = max(_LEAST_BETWEEN_RECORDS, self._settings.loose_interval)
            await wait_at_most(pause, self._deletions_awaited.wait())
            self._is_recording_awaited = self._deletions_awaited.is_set()
            self._deletions_awaited.clear()
            if not self._deletions.is_recorded:
                await self._deletions.record()
            if self._is_recording_awaited:
                self._is_recording_awaited = False
                self._changed.fire()

    async def _schedule(self) -> NoReturn:
        while True:
            self._reschedule.clear()
            soonest = self._begin_rewrites(steady_now())
            for path, change in self.changes.items():
                if change.is_sending:
                    continue
                wait = self._plan(path, change)
                if wait <= 0:
                    change.is_sending = True
                    self._due.put_nowait(path)
                else:
                    soonest = min(wait, soonest or wait)
            await wait_at_most(soonest, self._reschedule.wait())

    def _begin_rewrites(self, now: float) -> float | None:
        """Gives the seconds until the next is due."""
        waiting = {path: at for path, at in self._trailing.items() if path in self._seen and path not in self.changes}
        for path in (path for path, at in waiting.items() if at <= now):
            self.changes[path] = Change(self._seen[path], self._runtime.now(), is_safe=True)
        return min((at - now for at in waiting.values() if at > now), default=None)

    def _plan(self, path: str, change: Change) -> float:
        """Gives the seconds until it is due."""
        wait = self._seconds_until_due(path, change)
        change.due_at = self._runtime.now() + wait
        return wait

    def _seconds_until_due(self, path: str, change: Change) -> float:
        if change.is_awaited:
            return change.not_before - steady_now()
        settings, now = self._settings, self._runtime.now()
        change.since = min(change.since, now)
        # A directory is empty for a moment before most saves.
        quiet = settings.settle if change.node.kind == "dir" else _QUIET_BEFORE_SENDING
        due = min(change.node.changed_at + quiet, change.since + max(quiet, settings.loose_interval / 2))
        return max(due - now, max(change.not_before, self._rests_until.get(path, 0.0)) - steady_now())

    async def _send_due(self) -> NoReturn:
        while True:
            path = await self._due.get()
            change = self.changes[path]
            await self._send(path, change)
            change.is_sending = False
            if path in self.changes or path in self._trailing:
                self._reschedule.set()
            if self._due.empty() or self.is_caught_up:
                self._changed.fire()

    async def _send(self, path: str, change: Change) -> None:
        node, began, was_awaited = change.node, self._runtime.now(), change.is_awaited
        started, scanned = steady_now(), node
        try:
            node = await self._as_it_is_now(path, node)
            if self._sent.get(path) == _version(node) and not change.is_safe:  # The scan was older than our last look.
                self._conclude(path, change, (node, scanned), was_awaited)
                return
            if node.size > MAX_FILE_SIZE:
                raise KeyRefused("a file may have at most 5 TiB")
            await self._deletions.take_back(path)
            is_tail = self._sends_tails and await self.store.put_tail(path, node)
            if not is_tail:
                await self.store.put(path, node, is_new=path not in self._sent)
        except (SourceChanged, Conflict, NotFound):
            change.not_before = steady_now() + _QUIET_BEFORE_SENDING
            change.spoiled_tries += 1
            self._rescan.set()
            if change.spoiled_tries >= _SPOILED_TRIES:
                self._give_up_for_now(path, change, "it is rewritten faster than it can be read")
            return
        except (OSError, KeyRefused) as error:
            self._give_up_for_now(path, change, cause_of(error))
            return
        now = steady_now()
        # What follows a rewrite is a tail, however long the rewrite took.
        rest = 0 if path in self._trailing and not is_tail else min(_REST_FACTOR * (now - started), 300)
        self._rests_until[path] = now + max(self._settings.loose_interval, rest)
        self._sent[path], self._is_remembered = _version(node), False
        self._trailing.pop(path, None)
        if is_tail:
            growing = self.store.growing.get(path)
            self._trailing[path] = (growing and growing.rewrite_at) or now
            self._sweeper.saw_a_tail(path)
        change.since = began
        if node.target is not None:
            await self._runtime.offload(lambda: self._warn_if_it_leads_out(path))
        self._conclude(path, change, (node, scanned), was_awaited)

    def _conclude(self, path: str, change: Change, stored: Collection[Node], was_awaited: bool) -> None:
        change.trouble, change.spoiled_tries = None, 0
        if _version(change.node) in map(_version, stored):
            self._release(self.changes.pop(path))
        elif was_awaited:
            self._release(change)

    async def _as_it_is_now(self, path: str, node: Node) -> Node:
        """A log that is held open was last seen up to a poll ago, and a kill would lose that much more of it."""
        if node.kind != "file" or path not in self._rests_until:
            return node
        found = await self._runtime.offload(lambda: self._runtime.disk.node(f"{self._workspace.root}/{path}"))
        return found if found and found.kind == "file" and found.size > node.size else node

    def _warn_if_it_leads_out(self, link: str) -> None:
        """`checkpoints -> /scratch/me` is common, and its owner may think that what is there is safe."""
        root, disk = self._workspace.root, self._runtime.disk
        place = disk.real_path(f"{root}/{link}")
        with suppress(OSError):
            if not f"{place}/".startswith(f"{root}/") and (found := disk.node(place)) and found.kind == "dir":
                log.warning("a link leads out of the run directory; what is there is NOT synced", path=link, to=place)

    def _give_up_for_now(self, path: str, change: Change, trouble: str) -> None:
        if trouble != change.trouble:
            said = "a log is safe, but its plain object lacks its end" if change.is_safe else "a file is NOT safe"
            log.error(said, path=path, cause=trouble)
        change.trouble, change.not_before = trouble, steady_now() + _PAUSE_AFTER_TROUBLE
        self._release(change)

    def _release(self, change: Change) -> None:
        self._awaited -= change.is_awaited
        change.is_awaited = False
