"""What a writer does once it holds an epoch: scan, commit, mirror, tidy, and at the end drain."""

import asyncio
from collections.abc import Callable
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.tasks import Pulse, steady_now, together
from ckptsync.detect.model import Ending
from ckptsync.format.verdict import Verdict, unsafe
from ckptsync.history.heartbeat import Heart
from ckptsync.history.repository import Repository
from ckptsync.nodes.follower import Follower
from ckptsync.nodes.node_0 import Node0
from ckptsync.nodes.role import NodeRole
from ckptsync.retention.policy import Policy
from ckptsync.settings import Settings
from ckptsync.sync.committer import Committer
from ckptsync.sync.mender import Mender
from ckptsync.sync.mirror import Mirror
from ckptsync.sync.scan_pace import ScanPace
from ckptsync.sync.status import SyncStatus
from ckptsync.upload.admission import Admission
from ckptsync.upload.early.sender import EarlySender
from ckptsync.upload.pinner import Pinner
from ckptsync.upload.recorder import Recorder
from ckptsync.upload.reuse import Bases
from ckptsync.upload.unfinished import Unfinished
from ckptsync.workspace.index import signature
from ckptsync.workspace.state import EpochRecord
from ckptsync.workspace.workspace import ScanResult, Workspace

# However busy the trainer, scanning takes at most a fifth of a core.
_REST_FACTOR: Final = 4
_SHORTEST_REST: Final = 0.01
_LONGEST_REST: Final = 1.0
_POLL_WHILE_AWAITED: Final = 0.5
_SECONDS_BETWEEN_CACHE_WRITES: Final = 60.0


class SyncLoop:
    def __init__(
        self,
        repo: Repository,
        workspace: Workspace,
        settings: Settings,
        record: EpochRecord,
        rescan: asyncio.Event,
        ending: Callable[[], Ending | None],
    ) -> None:
        """Anyone may set `rescan` to say that the disk has probably changed."""
        self._repo = repo
        self._workspace = workspace
        self._settings = settings
        self._runtime = repo.runtime
        self._rescan = rescan
        self._ending = ending
        self._changed = changed = Pulse()
        self._admission = Admission(repo, workspace, settings, record, changed, rescan)
        self._awaited = self._admission.awaited
        self._pinner = Pinner(workspace, self._admission, changed)
        self._recorder = Recorder(repo.history, workspace, self._admission.backlog, record.inherited, changed, rescan)
        self._mirror = Mirror(repo, workspace, settings, changed, rescan)
        self._unfinished = Unfinished(repo, workspace, settings)
        bases = Bases(repo.history, repo.mover, workspace.group.rank, is_on=not settings.no_reuse)
        self._early = early = EarlySender(repo, workspace, bases, self._admission, changed)
        self._node_0 = (
            Node0(repo, workspace, settings, self._admission, early.coming, changed)
            if workspace.group.share == "node_0"
            else None
        )
        self._committer: Committer | None = None
        self._role: NodeRole
        if workspace.group.rank:
            self._role = Follower(repo, workspace, settings, bases, early, self._admission, self._unfinished, changed)
        else:
            policy = Policy.of(settings)
            self._role = self._committer = Committer(
                repo,
                workspace,
                bases,
                early,
                policy,
                self._admission,
                self._recorder,
                self._unfinished,
                self._node_0,
                changed,
            )
        self._mender = Mender(
            repo,
            workspace,
            self._admission,
            self._recorder,
            self._mirror,
            self._committer.republish if self._committer else None,
        )
        self._status = SyncStatus(repo, workspace, self._admission, self._recorder, self._mirror, self._mender)
        self._scanned: ScanResult | None = None
        self._catching_up = 0
        self._scans_before_drain: int | None = None
        self._is_drained = False

    async def work(self) -> None:
        """Runs until it is cancelled, or fails."""
        await self._runtime.offload(self._admission.pins.clear)
        try:
            await together(
                self._keep_scanning(),
                self._keep_tallying(),
                self._pinner.keep_pinning(),
                self._workspace.comparer.keep_comparing(self._rescan.set),
                self._keep_writing(),
                self._keep_beating(),
            )
        finally:
            self._pinner.release_all()
            self._mirror.remember()
            self._workspace.comparer.write()

    async def flush(self) -> Verdict:
        """Make safe all that is finished now, or that is being saved now and ends soon."""
        patience = self._settings.drain_timeout + self._workspace.settle
        doubt = await self._role.hear_of_saves(patience)
        with self._awaited.asking():
            await self._catch_up(patience)
            await self._check_stored()
            verdict = self.verdict(everything=False)
            doubts = [*self._status.unsettled(), *([unsafe(doubt)] if doubt else [])]
        return Verdict.of([*verdict.findings, *doubts]) if doubts else verdict

    async def sync(self) -> None:
        self._role.expect_no_more()
        self._awaited.keep_asking()
        await self._catch_up(self._settings.drain_timeout + self._workspace.settle)
        await self._keep_unfinished()
        await self._check_stored()
        await self._mirror.make_whole()

    async def drain(self) -> None:
        """The caller bounds the time, so the steps come in the order of what it would cost to lose them."""
        self._scans_before_drain = self._admission.scans_begun
        self._role.drain()
        self._awaited.keep_asking()
        await self._catch_up(self._settings.drain_timeout / 2)
        await self._keep_unfinished()
        if any(save.state == "settling" for save in self._admission.unfinished.values()):
            await self._catch_up(self._settings.drain_timeout)
        await self._check_stored()
        await self._mirror.make_whole()
        while True:
            await self._admission.fresh_scan()
            if all(waiting.trouble for waiting in self._admission.backlog):
                self._is_drained = True
                return
            await self._catch_up(0)
            await self._tidy_up()

    async def close(self) -> None:
        """Tell the other nodes that nothing more will be committed."""
        if self._node_0:
            await self._node_0.close()

    def verdict(self, *, everything: bool) -> Verdict:
        if self._scanned is None:
            return Verdict.not_safe(f"stopped before {self._workspace.root} had been scanned")
        if everything and not self._is_drained:
            self._mirror.hurry()  # The drain may have been cut short before it had asked for them.
        self._status.tally()
        verdict = self._status.verdict(everything=everything, kept=self._unfinished.kept)
        if everything and (self._scans_before_drain is None or self._admission.scans_done <= self._scans_before_drain):
            unseen = f"stopped before a last scan of {self._workspace.root}, which may hold a newer checkpoint"
            return Verdict.of([*verdict.findings, unsafe(unseen)])
        return verdict

    async def _keep_beating(self) -> None:
        group, heart = self._workspace.group, Heart(self._repo.history, self._settings.heartbeat)
        if group.rank == 0:
            # To the nodes that are offered no saves, the heartbeat is node 0's only sign of life.
            await (heart.keep_beating() if len(group.others) < group.nodes - 1 else heart.keep_beating_or_resting())

    async def _keep_writing(self) -> None:
        await self._changed.until(lambda: self._scanned)
        assert self._scanned is not None
        await self._role.take_stock(
            {signature(save, self._scanned.scan.nodes) for save in self._scanned.detected.saves}
        )
        await together(self._role.keep_committing(), self._mirror.keep_mirroring(), self._mender.keep_checking())

    async def _keep_scanning(self) -> NoReturn:
        remembered_at, pace = self._runtime.now(), ScanPace(self._workspace, self._settings, self._rescan)
        logs: list[str] | None = None
        while True:
            self._rescan.clear()
            self._admission.scans_begun += 1
            began, ending = steady_now(), self._ending()
            scanned = await self._workspace.scan(
                trainer="unknown" if ending is None else "succeeded" if ending.is_success else "stopped", only=logs
            )
            if self._committer:
                await self._recorder.saw(scanned, began, ending)
            await self._admission.update(scanned)
            self._recorder.place()
            self._mirror.update(scanned.scan, scanned.detected.loose)
            self._status.saw(scanned)
            self._scanned, self._admission.scans_done = scanned, self._admission.scans_begun
            if not self._repo.progress.ready:
                self._repo.progress.ready = True
                log.info("watching", writer_epoch=self._repo.history.run.pointer.epoch)
            self._changed.fire()
            now = self._runtime.now()
            if now - remembered_at > _SECONDS_BETWEEN_CACHE_WRITES:
                remembered_at = now
                self._mirror.remember()
                self._workspace.comparer.write()
            await asyncio.sleep(min(_LONGEST_REST, max(_SHORTEST_REST, _REST_FACTOR * (now - scanned.scan.at))))
            # Scans do nothing for loose files that are already on their way, and would slow thousands of them down.
            is_saving = self._admission.unfinished or self._recorder.is_expecting
            awaits_a_save = self._catching_up and (is_saving or not self._awaited.is_caught_up)
            poll = min(self._settings.poll, _POLL_WHILE_AWAITED if awaits_a_save else float("inf"))
            due = min(now + poll, scanned.detected.recheck_at or float("inf"))
            if undecided_until := self._recorder.undecided_until:
                poll = min(poll, undecided_until - steady_now())
            # Never past the poll, or no scan would come until a clock that was set back had caught up.
            logs = await pace.next_scan(scanned, min(poll, due - self._runtime.now()), self._is_idle)

    def _is_idle(self) -> bool:
        """Whether no verdict waits on time, and nobody on a scan."""
        assert self._scanned is not None
        is_busy = self._catching_up or self._admission.unfinished or self._admission.backlog
        return not (is_busy or self._recorder.undecided_until or self._scanned.detected.recheck_at is not None)

    async def _keep_tallying(self) -> NoReturn:
        while True:
            await self._changed.wait()
            if self._scanned:
                self._status.tally()

    async def _catch_up(self, patience: float) -> None:
        """Wait for all that is finished now; and, for `patience` seconds at most, for the saves under way."""
        deadline = self._runtime.now() + patience

        def is_done() -> bool:
            if self._runtime.now() >= deadline:
                self._awaited.stop_expecting()
            elif self._recorder.is_expecting:
                return False
            return self._awaited.is_caught_up and self._mirror.is_caught_up and not self._admission.is_expecting()

        self._catching_up += 1
        try:
            self._workspace.comparer.doubt()
            await self._admission.fresh_scan()
            while self._workspace.comparer.is_comparing:
                await self._changed.until(lambda: not self._workspace.comparer.is_comparing)
                await self._admission.fresh_scan()
            self._admission.await_all(and_under_way=patience > 0)
            self._mirror.hurry()
            self._changed.fire()
            await self._changed.until(is_done)
            # What was written while we waited goes too, once: the end of a log, and files that turned out loose.
            await self._admission.fresh_scan()
            self._mirror.hurry()
            await self._changed.until(lambda: self._mirror.is_caught_up and self._awaited.is_caught_up)
        finally:
            self._catching_up -= 1

    async def _check_stored(self) -> None:
        """Every way out comes through here: what was committed long ago may have been deleted since."""
        await self._tidy_up()
        if await self._mender.check_now():
            await self._catch_up(self._settings.drain_timeout)
        self._changed.fire()
        await self._tidy_up()

    async def _tidy_up(self) -> None:
        await self._changed.until(lambda: self._role.is_idle)

    async def _keep_unfinished(self) -> None:
        assert self._scanned is not None
        self._status.is_ending = True
        self._early.stop()
        await self._unfinished.keep(self._scanned)
