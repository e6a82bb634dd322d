"""Where things stand: what is safe and what is not, as numbers for the metrics and as lines for people."""

from collections.abc import Collection, Iterator

from ckptsync.base.log import log
from ckptsync.base.paths import shown
from ckptsync.base.tasks import steady_now
from ckptsync.format.verdict import Finding, Verdict, unsafe
from ckptsync.history.health import trouble
from ckptsync.history.ordering import Setback
from ckptsync.history.repository import Repository
from ckptsync.sync.mender import Mender
from ckptsync.sync.mirror import Mirror
from ckptsync.upload.admission import Admission, last_change
from ckptsync.upload.backlog import Waiting
from ckptsync.upload.losses import EXPLANATIONS
from ckptsync.upload.recorder import Recorder
from ckptsync.workspace.group import named
from ckptsync.workspace.workspace import ScanResult, Workspace

_STUCK_AFTER = 60.0


class SyncStatus:
    def __init__(
        self,
        repo: Repository,
        workspace: Workspace,
        admission: Admission,
        recorder: Recorder,
        mirror: Mirror,
        mender: Mender,
    ) -> None:
        self._repo = repo
        self._workspace = workspace
        self._admission = admission
        self._recorder = recorder
        self._mirror = mirror
        self._mender = mender
        self._unproven: dict[str, float] = {}
        self._unreadable: dict[str, tuple[float, str]] = {}
        self._stuck: set[str] = set()
        self._newest_step: int | None = None
        self.is_ending = False
        """No more scans are to come."""

    def saw(self, scanned: ScanResult) -> None:
        scan, unfinished = scanned.scan, self._admission.unfinished
        causes = {path: save.reason for path, save in unfinished.items() if save.state == "unreadable"}
        for path, cause in scan.unreadable.items():
            causes[path] = f"the directory cannot be listed: {cause}"
            if path not in self._unreadable:
                log.error("a directory is NOT safe", path=path, cause=cause)
        self._unreadable = {path: (self._unreadable.get(path, (scan.at,))[0], cause) for path, cause in causes.items()}
        patience = max(_STUCK_AFTER, 2 * self._workspace.settle)
        stuck = {path for path, save in unfinished.items() if scan.at - last_change(save, scan) > patience}
        for path in sorted(stuck - self._stuck - causes.keys()):
            log.warning("a checkpoint stays unfinished", checkpoint=path, cause=unfinished[path].reason)
        self._stuck = stuck
        for path, save in unfinished.items():
            # One that is being written does not count yet. One that lies there, or is rewritten for ever, does.
            is_at_rest = save.state == "settling" or scan.at - last_change(save, scan) > self._workspace.settle
            if is_at_rest and save.finished_ns > self._latest_ns() and any(scan.nodes[p].size for p in save.files):
                self._unproven.setdefault(path, last_change(save, scan))
        finished = [save for save in scanned.detected.saves if save.state == "finished"]
        for save in finished:
            self._unproven.pop(save.path, None)
        newest = max(self._admission.backlog, key=lambda each: (each.save.role == "resume", each.rank), default=None)
        latest = self._repo.history.run.latest
        if newest and (
            latest is None or (newest.save.role == "resume", newest.rank) > (latest.role == "resume", latest.rank)
        ):
            self._newest_step = newest.save.step
        elif latest and finished and self._admission.skipped_since() is None:
            self._newest_step = latest.step

    def _latest_ns(self) -> int:
        latest = self._repo.history.run.latest
        return latest.finished_ns if latest else 0

    def _setback(self) -> Setback | None:
        behind = (
            Setback(each.save.path, each.save.step or 0, each.behind) for each in self._admission.backlog if each.behind
        )
        return next(behind, None) or Setback.of(self._repo.history.run)

    def tally(self) -> None:
        progress, run = self._repo.progress, self._repo.history.run
        backlog, changes = list(self._admission.backlog), list(self._mirror.unsafe.values())
        since = [waiting.seen_at for waiting in backlog]
        since += [at for at, _ in self._unreadable.values()]
        self._unproven = {path: at for path, at in self._unproven.items() if at * 1e9 > self._latest_ns()}
        since += self._unproven.values()
        held = self._recorder.held()
        since += [self._repo.runtime.now() - (steady_now() - burst.end) for burst in held]
        since += filter(None, (self._admission.skipped_since(), self._mender.damage and self._mender.damage[0]))
        progress.unsafe_since = min((*since, *(change.since for change in changes)), default=None)
        overdue_since = min((*since, *(change.overdue_since for change in changes)), default=0.0)
        progress.lag_by_choice = overdue_since - (progress.unsafe_since or 0.0)
        progress.lag_bytes = sum(waiting.size for waiting in backlog) + sum(change.node.size for change in changes)
        progress.pending_files = len(changes) + len(self._unreadable)
        progress.pending_files += sum(node.kind != "dir" for waiting in backlog for node in waiting.nodes.values())
        progress.waiting_checkpoints = len(backlog)
        progress.settling_checkpoints = sum(save.state == "settling" for save in self._admission.unfinished.values())
        progress.unfinished = {path: save.reason for path, save in self._admission.unfinished.items()}
        progress.unfinished |= {burst.lead.path: burst.lacks for burst in held if burst.lead.is_whole}
        progress.local_step = self._newest_step
        progress.steps_behind = setback.steps if (setback := self._setback()) else 0
        if run.latest:
            progress.latest, progress.committed_step = run.latest.path, run.latest.step
            progress.last_commit_at = run.latest.committed_at
            progress.health = (run.unhealthy_part(run.latest) or run.latest).health_state

    def verdict(self, *, everything: bool, kept: Collection[str] = ()) -> Verdict:
        """Of all that is on disk, or only of what was awaited. `kept` are the unfinished saves that were stored."""
        return Verdict.of([*self._stored(kept), *self._unsafe(everything), *self._final_models(kept)])

    def unsettled(self) -> Iterator[Finding]:
        """For a flush. A drain and a sync store such files as they are."""
        for path in self._admission.awaited.never_finished():
            if path in self._admission.unfinished:
                quiet = f"it has not lain still for {self._workspace.settle:g} s"
                yield unsafe(f"{quiet}; if it is saved more often than that, lower --settle", path, "checkpoint")
            else:
                yield unsafe(EXPLANATIONS["never_finished"], path, "checkpoint")

    def _final_models(self, kept: Collection[str]) -> Iterator[Finding]:
        """A last save of weights alone looks like one that was cut short, unless we saw how the trainer ended."""
        saves = [(save.path, save.reason) for save in self._admission.unfinished.values() if save.lacks_only_state]
        saves = [(path, cause) for path, cause in saves if path in kept and self._recorder.is_newest(path)]
        saves += [
            (each.lead.path, each.lacks) for each in self._recorder.held() if each.lacks_only_state and self.is_ending
        ]
        for path, cause in () if self._recorder.knows_ending else saves:
            way_on = "if training has ended and this is the final model, run `ckptsync sync --finished`"
            yield unsafe(f"it {cause}, so no restore brings it; {way_on}", path, "checkpoint")

    def _stored(self, kept: Collection[str]) -> Iterator[Finding]:
        run, where = self._repo.history.run, self._repo.client.location
        if run.latest is None:
            yield Finding(state="remark", cause=f"no checkpoint yet in {where}")
        else:
            step = "" if run.latest.step is None else f"(step {run.latest.step}) "
            yield Finding(state="safe", path=run.latest.path, cause=f"{step}is the latest checkpoint in {where}")
        if setback := self._setback():
            yield Finding(state="remark", cause=str(setback))
        if unhealthy := trouble(run):
            yield Finding(state="remark", cause=unhealthy)
        for path, save in self._admission.unfinished.items():
            if save.state != "unreadable":
                fate = f"its files are kept under _epochs/{run.pointer.epoch}/" if path in kept else "not stored"
                yield Finding(state="unfinished", path=path, cause=f"({shown(save.reason)}); {fate}")
        for burst in self._recorder.held():
            for move in (move for move in burst.saves if move.is_whole):
                cause = f"({shown(burst.lacks)}); it is no point to resume from"
                yield Finding(state="unfinished", path=move.path, cause=cause)

    def _what_it_lacks(self, waiting: Waiting) -> str:
        if self._repo.progress.missing_nodes:
            return f"it waits for {named(self._repo.progress.missing_nodes)}"
        return "node 0 has not committed it" if self._workspace.group.rank else "not yet uploaded"

    def _unsafe(self, everything: bool) -> Iterator[Finding]:
        for waiting in sorted(self._admission.backlog, key=lambda each: each.rank, reverse=True):
            if everything or waiting.is_awaited:
                yield unsafe(waiting.trouble or self._what_it_lacks(waiting), waiting.save.path, "checkpoint")
        for lost, cause in self._admission.losses(everything=everything):
            yield unsafe(cause, lost.save.path, "checkpoint")
        yield from self._mender.damage[1] if self._mender.damage else ()
        if self._workspace.comparer.is_comparing:
            yield unsafe("files whose times have changed are not yet known to have the stored bytes")
        for path, (_, cause) in self._unreadable.items():
            yield unsafe(cause, path)
        for path, change in self._mirror.unsafe.items():
            if change.is_awaited or change.trouble:
                yield unsafe(change.trouble or "not yet uploaded", path, "file")
