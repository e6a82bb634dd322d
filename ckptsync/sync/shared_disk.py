"""A node with no part in the saves: its run directory is node 0's own, or only node 0 saves.

Only node 0 knows what is safe, so every verdict here is node 0's.
"""

import asyncio
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.paths import shown
from ckptsync.base.tasks import race, together
from ckptsync.format.verdict import Finding, Verdict, unsafe
from ckptsync.history.heartbeat import Heartbeat, last_of
from ckptsync.history.polling import idle_pause, rely_on_node_0
from ckptsync.history.repository import Repository
from ckptsync.nodes import relay
from ckptsync.settings import NodeSettings
from ckptsync.sharing.helper import Helper
from ckptsync.sync.loop import SyncLoop
from ckptsync.workspace.workspace import Workspace

HANDED_OVER: Final = Verdict(safe=True, lines=("resumed; no watcher has started since",))
"""The last word of a `resume`, which says nothing of any later save."""


class SharedDiskNode:
    def __init__(self, repo: Repository, workspace: Workspace, settings: NodeSettings, own: SyncLoop | None) -> None:
        """`own` stores the loose files of a node that has a disk of its own."""
        self._repo = repo
        self._workspace = workspace
        self._settings = settings
        self._runtime = repo.runtime
        self._own = own
        self._began = self._heard_at = repo.runtime.now()
        self._first: Heartbeat | None = None
        """The beat that was there before we were."""
        self._beat: Heartbeat | None = None
        self._has_listened = workspace.state.has_joined
        self._at_exit = Verdict.not_safe("node 0 has not said that the checkpoints are stored")

    async def work(self) -> None:
        if self._own:
            await together(self._own.work(), self._keep_listening())
        self._repo.progress.ready = True
        log.info("watching is left to node 0, which has the same run directory; this node helps to send")
        await together(self._keep_listening(), Helper(self._repo, self._workspace, "send").keep_helping())

    async def flush(self) -> Verdict:
        own = await self._own.flush() if self._own else None
        return _joined(await self._ask(is_leaving=False), own)

    async def sync(self) -> None:
        await together(self._ask_to_leave(), *([self._own.sync()] if self._own else []))

    async def drain(self) -> None:
        await together(self._ask_to_leave(), *([self._own.drain()] if self._own else []))

    async def close(self) -> None:
        """Nobody waits for this node."""

    def verdict(self, *, everything: bool) -> Verdict:
        return _joined(self._at_exit, self._own.verdict(everything=everything) if self._own else None)

    async def _ask_to_leave(self) -> None:
        self._at_exit = await self._ask(is_leaving=True)

    async def _ask(self, *, is_leaving: bool) -> Verdict:
        verdict: Verdict = await race(
            relay.ask(self._repo, self._workspace.group, self._settings), self._until_node_0_is_gone(is_leaving)
        )
        return verdict

    async def _until_node_0_is_gone(self, is_leaving: bool) -> Verdict:
        """Its last word stands for the end of a job, but not for a flush: nobody is storing the trainer's saves."""
        timeout = self._settings.node_timeout
        while True:
            await self._listen()
            is_silent = self._runtime.now() - self._heard_at > timeout
            beat = self._beat
            if beat and beat.verdict and beat.verdict != HANDED_OVER:
                # What an earlier process of node 0 said as it left is no news of the one that may be starting.
                is_news = beat != self._first or (is_silent and beat.at > self._began - timeout)
                if is_news and not is_leaving:
                    return Verdict.not_safe("node 0, which stores the checkpoints, has stopped; start it again")
                if is_news:
                    return _joined(beat.verdict, await self._saved_since())
            if is_silent:
                return Verdict.not_safe(
                    f"node 0, which stores the checkpoints, has been silent for {timeout:g} s; start it"
                )
            await asyncio.sleep(self._workspace.group.pace(min(self._settings.heartbeat, 0.5), 100))

    async def _saved_since(self) -> Verdict | None:
        """Node 0 has left, and the trainer may have saved again. The directory is checked as node 0 would."""
        if self._own:
            return None
        await self._repo.history.refresh()
        as_node_0, run = self._workspace.as_node_0(), self._repo.history.run
        scanned = await as_node_0.scan()
        newest_ns = max((entry.finished_ns for entry in run.entries), default=0)
        late = [
            unsafe("node 0 stopped without it; run `ckptsync sync` there", save.path, "checkpoint")
            for save in scanned.detected.saves
            if save.state in ("finished", "settling")
            and (save.finished_ns > newest_ns or run.is_fresh_name(save.path, save.series, save.step))
            and not as_node_0.index.entry_of(save, scanned.scan)
        ]
        return Verdict.of(late)

    async def _keep_listening(self) -> NoReturn:
        while True:
            await self._listen()
            await asyncio.sleep(max(self._settings.heartbeat, idle_pause(self._workspace.group.nodes, self._settings)))

    async def _listen(self) -> None:
        progress = self._repo.progress
        beat, now = await last_of(self._repo.client, self._repo.history.run.pointer), self._runtime.now()
        if not self._has_listened:
            self._has_listened, self._first = True, beat
        if beat and beat != self._beat:
            self._heard_at = now
            if beat != self._first:
                nodes = self._workspace.group.nodes
                rely_on_node_0(self._repo.history, nodes, self._settings, is_at_work=beat.verdict is None)
        self._beat = beat or self._beat
        is_silent = now - self._heard_at > self._settings.node_timeout
        progress.missing_nodes = (0,) if is_silent else ()
        if self._own:
            return
        if beat is None or beat.verdict or is_silent:
            progress.unsafe_since = progress.unsafe_since or self._heard_at
        else:
            progress.unsafe_since = self._heard_at - beat.lag_seconds if beat.lag_seconds else None
            progress.lag_bytes, progress.pending_files = beat.lag_bytes, beat.pending_files


def _joined(node_0: Verdict, own: Verdict | None) -> Verdict:
    findings = [each.but(cause=shown(each.cause)) for each in node_0.findings]
    if not findings:
        said = f"node 0 says: {shown(' '.join(node_0.lines))}"
        findings = [Finding(state="remark" if node_0.safe else "unsafe", cause=said)]
    return Verdict.of(
        [*findings, *(each for each in (own.findings if own else ()) if each.state in ("unsafe", "unfinished"))]
    )
