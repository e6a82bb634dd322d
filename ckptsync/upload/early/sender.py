"""Keeps an idle link busy with the files of the save under way, and gives the commit what has gone up already."""

import os
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Final, NoReturn

from ckptsync.base.tasks import Pulse, steady_now, together, wait_at_most
from ckptsync.disk.scan import Scan
from ckptsync.format import keys
from ckptsync.format.blocks import block_size_for
from ckptsync.format.messages import Coming
from ckptsync.history.repository import Repository
from ckptsync.stores.base import MIN_PART_SIZE
from ckptsync.transfer.jobs import Source
from ckptsync.transfer.journal import Journal
from ckptsync.upload.admission import Admission
from ckptsync.upload.backlog import Waiting
from ckptsync.upload.early.guess import Growing, growing
from ckptsync.upload.early.ids import ComingSaves
from ckptsync.upload.early.stream import Stream
from ckptsync.upload.reuse import Bases
from ckptsync.workspace.workspace import Workspace

_BUSY_POLL: Final = 0.05
_IDLE_POLL: Final = 0.5
_MOST_REUSED_NAMES: Final = 4
_A_NEW_STEP: Final = 2**63
"""Assumed of a save whose name does not tell its step."""
_PATIENCE: Final = 60.0
# A node's files lie finished for as long as the slowest node takes over its own.
_PATIENCE_IN_A_GROUP: Final = 600.0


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
        self.coming = ComingSaves(repo)
        self.is_call_open = False
        """Whether this node, if it is not node 0, has heard of a commit that is under way."""
        self._rank = workspace.group.rank
        self._chores: list[Callable[[], Awaitable[None]]] = []
        self._guessed: tuple[Scan | None, list[Growing]] = (None, [])
        self._written: dict[str, int] = {}
        self._lacked_an_id_at = float("-inf")
        self._is_stopped = False

    @property
    def is_idle(self) -> bool:
        return not self._chores and not (self._is_stopped and self._streams)

    @property
    def awaits_an_id(self) -> bool:
        """Whether a file has just grown that would be going up, had node 0 named its save."""
        return steady_now() - self._lacked_an_id_at < self._workspace.settle

    def stop(self) -> None:
        self._is_stopped = True
        self._changed.fire()

    def id_for(self, waiting: Waiting) -> str | None:
        """The id under which most of this save has gone up. No other save can have it after this."""
        # A stream outlives an attempt that was cut short before its hand-over, and the id stays that attempt's.
        own = (each for path, each in self._streams.items() if path in waiting.nodes and self.coming.has(each.save_id))
        if fullest := max(own, key=lambda stream: len(stream.sent), default=None):
            save_id = fullest.save_id
        elif coming := self.coming.of(waiting.save.path):
            save_id = coming.id  # Other nodes may have sent under it.
        else:
            return None
        self.coming.claim(save_id)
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
        elif self._rank:
            self._chores.append(stream.discard)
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
            # A discard ends every upload at its key, and in the middle of a commit that may be node 0's too.
            await self._changed.until(lambda: self._chores and not (self.is_call_open))
            await self._chores[0]()
            self._chores.pop(0)
            self._changed.fire()

    async def _keep_feeding(self) -> NoReturn:
        while True:
            files = self._growing()
            self._drop_all_but(files)
            self._draw_ids(files)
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
        """On a node other than 0 a finished save needs it only once it is called for."""
        backlog = self._admission.backlog
        is_due = backlog.in_flight is not None if self._rank else any(not waiting.trouble for waiting in backlog)
        return self._is_stopped or is_due

    def _growing(self) -> list[Growing]:
        scan = self._admission.scan
        if scan is None or self._is_stopped:
            return []
        if self._guessed[0] is not scan:
            patience = max(
                _PATIENCE_IN_A_GROUP if self._workspace.group.others else _PATIENCE, 2 * self._workspace.settle
            )
            # What this node has finished goes on up while node 0 waits for the slower ones.
            waiting = (each for each in (self._admission.backlog if self._rank else ()) if each.is_unchanged_in(scan))
            begun = {each.save.path: each.save for each in waiting if not self._streams.keys().isdisjoint(each.nodes)}
            files = growing(scan, begun | self._admission.unfinished, self._workspace.index.newest(), patience)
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
        file = file._replace(block_size=max(file.block_size, block_size_for(written)))
        save, stream = self.coming.of(file.save), self._streams.get(file.final)
        if save and not self._rank and written >= MIN_PART_SIZE and self.coming.take(save, file.final):
            self._changed.fire()
        # Node 0 draws new ids when it starts again. And a file may outgrow the most parts that an upload can have.
        if stream and ((save and not self.coming.has(stream.save_id)) or stream.block_size < file.block_size):
            self._drop(file.final)
        # Two blocks, as the first holds a header, and says little of whether the rest can be copied.
        elif stream is None and written >= 2 * file.block_size and not self._chores:
            if save:
                key = self._key_for(file, save)
                self._streams[file.final] = Stream(
                    self._repo, self._workspace, self._bases, save.id, key, file, written
                )
            elif written != self._written.get(file.path):
                self._lacked_an_id_at = steady_now()
                self._changed.fire()
        if written and (stream := self._streams.get(file.final)):
            in_flight = sum(each.in_flight for each in self._streams.values())
            stream.feed(file.path, written, self._repo.link.share_for_guesses(stream.block_size) - in_flight)

    def _key_for(self, file: Growing, save: Coming) -> str:
        key, is_node_0s = keys.mirrored(file.final), self._rank and file.final in save.taken
        # As the commit will judge it, or the save that follows a preemption would be sent twice.
        is_free = not is_node_0s and self._repo.history.run.is_fresh_name(save.path, file.series, _A_NEW_STEP)
        return key if is_free else keys.versioned(save.id, self._rank, key)

    def _drop_all_but(self, files: list[Growing]) -> None:
        if self._streams:
            wanted = {file.final for file in files}
            wanted.update(path for save in self._admission.unfinished.values() for path in save.files if files)
            wanted.update(path for waiting in self._admission.backlog if not waiting.trouble for path in waiting.nodes)
            for path in sorted(self._streams.keys() - wanted):
                self._drop(path)

    def _draw_ids(self, files: list[Growing]) -> None:
        if self._rank:
            return
        before, in_use = self.coming.all, {stream.save_id for stream in self._streams.values()}
        lasting = {each.path for each in before if each.id in in_use or self._admission.is_waiting(each.path)}
        # Node 0 may write nothing but the marker, into a directory that lies empty until then.
        self.coming.draw(chain((file.save for file in files), reversed(self._admission.unfinished)), lasting)
        if self.coming.all != before:
            self._changed.fire()

    def _drop(self, path: str) -> None:
        self._chores.append(self._streams.pop(path).discard)
        self._changed.fire()
