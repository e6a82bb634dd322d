"""Keeps the loose files in step: which have changed, and when each is sent."""

import asyncio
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
from ckptsync.transfer.jobs import SourceChanged
from ckptsync.upload.loose_store import LooseStore
from ckptsync.workspace.workspace import Workspace

_QUIET_BEFORE_SENDING: Final = 0.5
_PAUSE_AFTER_TROUBLE: Final = 30.0
_SPOILED_TRIES: Final = 8
# GCS takes one write a second to a name.
_LEAST_BETWEEN_RECORDS: Final = 2.0
# A large log is sent whole each time, so it waits this many times as long as the last sending took.
_REST_FACTOR: Final = 4

Version = tuple[int, int, int, str | None, int]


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
        self._awaited = 0
        self._is_remembered = True

    @property
    def is_caught_up(self) -> bool:
        return self._awaited == 0 and not (self._deletions_awaited.is_set() or self._is_recording_awaited)

    def update(self, scan: Scan, loose: Collection[str]) -> None:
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
        for path, node in self._seen.items():
            if node is before.get(path):  # A scan keeps the very node of a file that has not changed.
                continue
            if change := self.changes.get(path):
                if _version(change.node) != _version(node):
                    change.node, change.not_before = node, 0.0
            elif self._sent.get(path) != _version(node):
                self.changes[path] = Change(node, scan.at)
        self._reschedule.set()

    def doubt(self) -> None:
        """Somebody has deleted objects, so each file is looked for again."""
        self._sent, self._seen = {}, {}

    def hurry(self) -> None:
        """Send every change seen so far at once. Later ones are not waited for, or a busy log would never let go."""
        for change in self.changes.values():
            self._awaited += not change.is_awaited
            change.is_awaited, change.not_before = True, 0.0
        if not self._deletions.is_recorded:
            self._deletions_awaited.set()
        self._reschedule.set()

    def remember(self) -> None:
        if not self._is_remembered:
            self._workspace.state.cache(
                "loose", self._tenure.but(files=self._sent, witnesses=self._deletions.witnesses)
            )
        self._is_remembered = True

    async def keep_mirroring(self) -> None:
        senders = (self._send_due() for _ in range(self._repo.link.slots))
        await together(self._schedule(), self._keep_recording_deletions(), *senders)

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
            soonest = None
            for path, change in self.changes.items():
                if change.is_sending:
                    continue
                wait = self._seconds_until_due(path, change)
                if wait <= 0:
                    change.is_sending = True
                    self._due.put_nowait(path)
                else:
                    soonest = min(wait, soonest or wait)
            await wait_at_most(soonest, self._reschedule.wait())

    def overdue_since(self) -> list[float]:
        """For each change. It lies ahead for one that is only waiting its turn."""
        now = self._repo.runtime.now()
        return [
            change.since if change.trouble else max(change.since, now + self._seconds_until_due(path, change))
            for path, change in self.changes.items()
        ]

    def _seconds_until_due(self, path: str, change: Change) -> float:
        if change.is_awaited:
            return change.not_before - steady_now()
        settings, now = self._settings, self._runtime.now()
        change.since = min(change.since, now)
        # A directory is empty for a moment before most saves.
        quiet = settings.settle if change.node.kind == "dir" else _QUIET_BEFORE_SENDING
        due = min(change.node.changed_at + quiet, change.since + max(quiet, settings.loose_interval))
        return max(due - now, max(change.not_before, self._rests_until.get(path, 0.0)) - steady_now())

    async def _send_due(self) -> NoReturn:
        while True:
            path = await self._due.get()
            change = self.changes[path]
            await self._send(path, change)
            change.is_sending = False
            if path in self.changes:
                self._reschedule.set()
            if self._due.empty() or self.is_caught_up:
                self._changed.fire()

    async def _send(self, path: str, change: Change) -> None:
        node, began, was_awaited = change.node, self._runtime.now(), change.is_awaited
        started = steady_now()
        try:
            if node.size > MAX_FILE_SIZE:
                raise KeyRefused("a file may have at most 5 TiB")
            await self._deletions.take_back(path)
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
        self._sent[path], self._is_remembered = _version(node), False
        self._rests_until[path] = now + max(self._settings.loose_interval, min(_REST_FACTOR * (now - started), 300))
        change.trouble, change.since, change.spoiled_tries = None, began, 0
        if node.target is not None:
            await self._runtime.offload(lambda: self._warn_if_it_leads_out(path))
        if _version(change.node) == _version(node):
            self._release(self.changes.pop(path))
        elif was_awaited:
            self._release(change)

    def _warn_if_it_leads_out(self, link: str) -> None:
        """`checkpoints -> /scratch/me` is common, and its owner may think that what is there is safe."""
        root, disk = self._workspace.root, self._runtime.disk
        place = disk.real_path(f"{root}/{link}")
        with suppress(OSError):
            if not f"{place}/".startswith(f"{root}/") and (found := disk.node(place)) and found.kind == "dir":
                log.warning("a link leads out of the run directory; what is there is NOT synced", path=link, to=place)

    def _give_up_for_now(self, path: str, change: Change, trouble: str) -> None:
        if trouble != change.trouble:
            log.error("a file is NOT safe", path=path, cause=trouble)
        change.trouble, change.not_before = trouble, steady_now() + _PAUSE_AFTER_TROUBLE
        self._release(change)

    def _release(self, change: Change) -> None:
        self._awaited -= change.is_awaited
        change.is_awaited = False
