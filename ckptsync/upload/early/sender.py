"""Keeps an idle link busy with the files of the save under way, and gives the commit what has gone up already."""

import os
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Final, NoReturn

from ckptsync.base.tasks import Pulse, together, wait_at_most
from ckptsync.disk.scan import Scan
from ckptsync.format import keys
from ckptsync.history.repository import Repository
from ckptsync.stores.base import MIN_PART_SIZE
from ckptsync.transfer.jobs import Source
from ckptsync.transfer.journal import Journal
from ckptsync.upload.admission import Admission
from ckptsync.upload.backlog import Waiting
from ckptsync.upload.early.guess import Growing, growing
from ckptsync.upload.early.stream import Stream
from ckptsync.upload.reuse import Bases
from ckptsync.workspace.workspace import Workspace

_BUSY_POLL: Final = 0.05
_IDLE_POLL: Final = 0.5
_MOST_REUSED_NAMES: Final = 4


class EarlySender:
    def __init__(
        self, repo: Repository, workspace: Workspace, bases: Bases, admission: Admission, changed: Pulse
    ) -> None:
        self._repo = repo
        self._workspace = workspace
        self._bases = bases
        self._admission = admission
        self._changed = changed
        self._streams: dict[str, Stream] = {}
        """By the path that each file will have."""
        self._ids: dict[str, str] = {}
        """By the path that each save will have."""
        self._chores: list[Callable[[], Awaitable[None]]] = []
        self._guessed: tuple[Scan | None, list[Growing]] = (None, [])
        self._written: dict[str, int] = {}
        self._is_stopped = False

    @property
    def is_idle(self) -> bool:
        return not self._chores and not (self._is_stopped and self._streams)

    def stop(self) -> None:
        self._is_stopped = True
        self._changed.fire()

    def id_for(self, waiting: Waiting) -> str | None:
        """The id under which most of this save has gone up. No other save can have it after this."""
        # A stream outlives an attempt that was cut short before its hand-over, and the id stays that attempt's.
        unclaimed = set(self._ids.values())
        streams = [each for path, each in self._streams.items() if path in waiting.nodes and each.save_id in unclaimed]
        if not streams:
            return None
        save_id = max(streams, key=lambda stream: len(stream.sent)).save_id
        self._ids = {path: other for path, other in self._ids.items() if other != save_id}
        for path, stream in list(self._streams.items()):
            if stream.save_id == save_id and path not in waiting.nodes:
                self._drop(path)
        return save_id

    async def hand_over(
        self, path: str, source: Source, save_id: str, allowed: Collection[str], journal: Journal
    ) -> None:
        """Put into `journal` what was sent of one finished file, if that was to one of the `allowed` keys."""
        if (stream := self._streams.get(path)) is None:
            return
        if stream.save_id == save_id and stream.key in allowed and await stream.hand_over(source, journal):
            self._chores.append(stream.close)
        else:
            await stream.discard()  # Now, because the commit is about to open an upload of its own at that key.
        self._streams.pop(path, None)
        self._changed.fire()

    async def keep_sending(self) -> None:
        try:
            await together(self._keep_feeding(), self._keep_tidy())
        finally:
            for stream in self._streams.values():
                stream.cancel()

    async def _keep_tidy(self) -> NoReturn:
        while True:
            await self._changed.until(lambda: self._chores)
            await self._chores[0]()
            self._chores.pop(0)
            self._changed.fire()

    async def _keep_feeding(self) -> NoReturn:
        while True:
            files = self._growing()
            self._drop_all_but(files)
            reused = self._reused_files()
            if self._is_link_needed() or not (files or reused):
                await self._changed.wait()
                continue
            written = await self._repo.runtime.offload(partial(self._measure, files))
            if not files and await self._repo.runtime.offload(partial(self._has_changed, reused)):
                await self._admission.fresh_scan()
            if not self._is_link_needed():
                for file in files:
                    self._feed(file, written.get(file.path, 0))
            is_busy = written != self._written or any(stream.in_flight for stream in self._streams.values())
            self._written = written
            await wait_at_most(
                _BUSY_POLL if is_busy else _IDLE_POLL, self._changed.until(partial(self._is_news, files))
            )

    def _is_news(self, files: list[Growing]) -> bool:
        return self._growing() != files

    def _is_link_needed(self) -> bool:
        return self._is_stopped or any(not waiting.trouble for waiting in self._admission.backlog)

    def _growing(self) -> list[Growing]:
        scan = self._admission.scan
        if scan is None or self._is_stopped:
            return []
        if self._guessed[0] is not scan:
            files = growing(scan, self._admission.unfinished, self._workspace.index.newest(), self._workspace.settle)
            self._guessed = (scan, [file for file in files if not self._workspace.excludes(file.final)])
        return self._guessed[1]

    def _reused_files(self) -> list[str]:
        """A file that is written again in place sends no event until it is closed, so the largest few are polled."""
        scan = self._admission.scan
        reused = (known for known in self._workspace.index.newest() if self._admission.is_reused_name(known.path))
        sizes = {path: stamp.size for known in reused for path, stamp in known.files.items()}
        large = [path for path, size in sizes.items() if size > MIN_PART_SIZE and scan and path in scan.nodes]
        return sorted(large, key=sizes.__getitem__)[-_MOST_REUSED_NAMES:]

    def _has_changed(self, files: list[str]) -> bool:
        scan = self._admission.scan
        assert scan is not None
        with suppress(OSError):
            found = ((self._repo.runtime.disk.node(f"{scan.root}/{path}"), scan.nodes.get(path)) for path in files)
            return any(now and before and now.stamp != before.stamp_on_disk for now, before in found)
        return False

    def _measure(self, files: list[Growing]) -> dict[str, int]:
        """Up to the first hole, since some writers give a file its full size before its bytes."""
        written = {}
        for file in files:
            with suppress(OSError), self._repo.runtime.disk.open(f"{self._workspace.root}/{file.path}") as opened:
                written[file.path] = opened.seek(0, os.SEEK_HOLE)
        return written

    def _feed(self, file: Growing, written: int) -> None:
        run = self._repo.history.run
        # Two blocks, as the first holds a header, and says little of whether the rest can be copied.
        if file.final not in self._streams and written >= 2 * MIN_PART_SIZE and not self._chores:
            if file.save not in self._ids:
                self._ids[file.save] = f"{run.pointer.epoch}-{self._repo.runtime.token()}"
            save_id, key = self._ids[file.save], keys.mirrored(file.final)
            is_fresh = file.save not in run.newest_by_name and file.save not in run.pruned_names
            key = key if is_fresh else keys.versioned(save_id, 0, key)
            self._streams[file.final] = Stream(
                self._repo, self._workspace.root, self._bases, save_id, key, file, written
            )
        if written and (stream := self._streams.get(file.final)):
            in_flight = sum(each.in_flight for each in self._streams.values())
            stream.feed(file.path, written, self._repo.link.share_for_guesses(MIN_PART_SIZE) - in_flight)

    def _drop_all_but(self, files: list[Growing]) -> None:
        if self._streams:
            wanted = {file.final for file in files}
            wanted.update(path for save in self._admission.unfinished.values() for path in save.files if files)
            wanted.update(path for waiting in self._admission.backlog if not waiting.trouble for path in waiting.nodes)
            for path in sorted(self._streams.keys() - wanted):
                self._drop(path)
        in_use = {stream.save_id for stream in self._streams.values()}
        self._ids = {path: save_id for path, save_id in self._ids.items() if save_id in in_use}

    def _drop(self, path: str) -> None:
        self._chores.append(self._streams.pop(path).discard)
        self._changed.fire()
