"""Resume, run, drain; and then decide whether the run has ended, starts again, or goes back in the queue."""

import asyncio
import itertools
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Final

from ckptsync.base import signals
from ckptsync.base.log import log
from ckptsync.base.tasks import Pulse, race, steady_now, wait_at_most
from ckptsync.detect.model import Ending
from ckptsync.errors import CkptsyncError, NotOurs, NotSafe
from ckptsync.format.run import Run
from ckptsync.format.verdict import Verdict
from ckptsync.history.choose import Ask, newest_sound
from ckptsync.history.health import trouble
from ckptsync.history.heartbeat import last_of
from ckptsync.history.repository import Repository
from ckptsync.job.command import Command
from ckptsync.job.schedulers import requeue
from ckptsync.job.stall import until_stalled
from ckptsync.job.watcher import Watcher
from ckptsync.nodes.joining import is_restart_requested, request_restart
from ckptsync.resume.takeover import ResumePoint
from ckptsync.settings import Settings
from ckptsync.settings.loading import handed_on
from ckptsync.sync.writer import Writer
from ckptsync.workspace.workspace import Workspace

STALLED: Final = 124
"""The exit code, as `timeout` has it."""
UNHEALTHY: Final = 7
_FRUITLESS_STARTS: Final = 3
_TIME_TO_BE_REQUEUED: Final = 60.0
_TIME_FOR_A_REQUEST: Final = 10.0
# The trainer may hear of a warning, and save, before we do.
_HEAD_START: Final = 5.0
_TICK: Final = 0.2
_KILLED_OUTRIGHT: Final = tuple(128 + each for each in (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT))


@dataclass(frozen=True)
class Job:
    argv: list[str]
    open_files: int
    """The soft limit that we were started with."""
    requeue: list[str] | None
    """The scheduler's command."""


@dataclass(frozen=True)
class _Outcome:
    code: int
    succeeded: bool
    """It exited 0 by itself. After a signal, 0 may mean no more than that it has saved."""
    verdict: Verdict
    is_fenced: bool
    joined: Run
    """As the command started. By now the history may have read a successor's epoch."""


class Supervisor:
    def __init__(
        self, repo: Repository, workspace: Workspace, settings: Settings, job: Job, report: Callable[[Verdict], None]
    ) -> None:
        self._repo = repo
        self._workspace = workspace
        self._settings = settings
        self._job = job
        self._report = report
        self._command: Command | None = None
        self._received: list[int] = []
        self._signalled = Pulse()
        self._signalled_at: float | None = None
        """When the command was first warned or told to stop, by the steady clock."""

    def on_signal(self, number: int) -> None:
        self._received.append(number)
        self._signalled_at = self._signalled_at or steady_now()
        self._signalled.fire()
        if self._command:
            self._command.relay(number)
        log.info("got a signal", signal=signal.Signals(number).name)

    async def run(self) -> int:
        """The exit code."""
        outcome: _Outcome | None = None
        for restarts in itertools.count():
            point = await race(
                Writer(self._repo, self._workspace, self._settings).resume(Ask()),
                self._signalled.until(lambda: self._received),
            )
            if self._received:
                log.warning("stopped before the command had started")
                break
            if point and point.is_stored and (cause := self._trouble()):
                log.error("not starting the command", cause=cause)
                await Writer(self._repo, self._workspace, self._settings).hand_over()
                return UNHEALTHY
            outcome = await self._attempt(point, restarts)
            # It would only start again from NaN.
            if self._trouble() and not (self._settings.healthy and newest_sound(self._repo.history.run)):
                break
            if outcome.succeeded or outcome.is_fenced or self._received or restarts == self._settings.restarts:
                break
            log.warning("restarting the command", restart=restarts + 1, of=self._settings.restarts)
        return await self._conclude(outcome) if outcome else 128 + self._received[0]

    def _trouble(self) -> str | None:
        """What `--stop-if-unhealthy` stops for."""
        run = self._repo.history.found
        return trouble(run) if run and self._settings.stop_if_unhealthy else None

    @property
    def _is_warned(self) -> bool:
        return any(number in signals.WARNING for number in self._received)

    @property
    def _is_cancelled(self) -> bool:
        return any(number in signals.STOPPING for number in self._received)

    async def _attempt(self, point: ResumePoint | None, restarts: int) -> _Outcome:
        env, grace = self._environment(point, restarts), self._settings.grace
        self._command = command = Command(self._job.argv, env, self._job.open_files)
        joined, watcher, succeeded = self._repo.history.run, Watcher(self._repo, self._workspace, self._settings), False
        log.info("started the command")
        ending, self._signalled_at = None, None
        try:
            with closing(command):
                instead = await self._attend(command, watcher)
                code = await command.exited()
                succeeded = code == 0 and instead is None and not self._received
                (log.info if code == 0 else log.warning)("the command exited", code=code)
                await command.clear_up(grace)
                signalled_at = None if code in _KILLED_OUTRIGHT else self._signalled_at
                ending = Ending(succeeded, None if code == 0 else steady_now(), signalled_at)
        finally:
            self._command = None
            # Only now does the drain's clock start: the time that the trainer took to save is not ours.
            verdict = await watcher.drain(ending)
            self._report(verdict)
        # Whatever the command's own code, 4 tells a restart policy that this node is not where the trouble is.
        if watcher.is_fenced or watcher.group_ended.is_set():
            return _Outcome(NotOurs.exit_code, False, verdict, watcher.is_fenced, joined)
        # Its last save is judged only in the drain, and a job that ends on NaN has not succeeded.
        if succeeded and self._trouble():
            return _Outcome(UNHEALTHY, False, verdict, False, joined)
        return _Outcome(instead or code, succeeded, verdict, False, joined)

    def _environment(self, point: ResumePoint | None, restarts: int) -> dict[str, str]:
        ours = {
            "CKPTSYNC_RESUME_FROM": point and os.path.normpath(f"{self._workspace.root}/{point.path}"),
            "CKPTSYNC_RESUME_STEP": point and point.step,
            "CKPTSYNC_RESTART_COUNT": restarts,
            "CKPTSYNC_NODES": self._workspace.group.nodes,
            "CKPTSYNC_NODE_RANK": self._workspace.group.rank,
            # So that `flush` and the Python API find this watcher and its destination without being told.
            "CKPTSYNC_DEST": self._repo.client.location,
        }
        return {name: str(value) for name, value in {**handed_on(self._settings), **ours}.items() if value is not None}

    async def _attend(self, command: Command, watcher: Watcher) -> int | None:
        """Until the command exits. If we had to stop it: the exit code that stands in for its own, or 0 for none."""

        async def exited() -> None:
            await command.exited()

        reasons: list[Awaitable[int | None]] = [exited(), self._until_group_ends(watcher)]
        if self._job.requeue:
            reasons.append(self._until_time_to_requeue())
        # The other nodes of a healthy group may write nothing at all.
        if self._settings.stall_timeout and self._workspace.group.rank == 0:
            reasons.append(self._until_stalled(self._settings.stall_timeout))
        if self._settings.stop_if_unhealthy and self._workspace.group.rank == 0:
            reasons.append(self._until_unhealthy(watcher))
        instead: int | None = await race(*reasons)
        if instead is not None:
            self._signalled_at = self._signalled_at or steady_now()
            await command.stop(self._settings.grace)
        return instead

    async def _until_group_ends(self, watcher: Watcher) -> int:
        await watcher.group_ended.wait()
        log.warning("stopping the command, since another node of its group has failed or been replaced")
        return NotOurs.exit_code

    async def _until_stalled(self, timeout: float) -> int:
        await until_stalled(self._repo.client, self._workspace.root, timeout)
        log.error("stopping the command, which has stalled", wrote_nothing_for=timeout)
        return STALLED

    async def _until_unhealthy(self, watcher: Watcher) -> int:
        # Once fenced, the latest checkpoint is another trainer's.
        while watcher.is_fenced or not (cause := self._trouble()):
            await asyncio.sleep(_TICK)
        log.error("stopping the command, whose latest checkpoint is unhealthy", cause=cause)
        return UNHEALTHY

    async def _until_time_to_requeue(self) -> int:
        """For a trainer that saves on the warning and trains on, or that takes no notice of it."""
        await self._signalled.until(lambda: self._is_warned)
        history, since_ns = self._repo.history, (self._repo.runtime.now() - _HEAD_START) * 1e9
        before = history.run.latest

        async def saved() -> None:
            while not ((latest := history.run.latest) and latest != before and latest.finished_ns > since_ns):
                await asyncio.sleep(_TICK)
            await asyncio.sleep(self._workspace.settle)  # It may be on its way out, and must not get a second signal.

        await wait_at_most(self._settings.grace, saved())
        if self._is_cancelled:
            await asyncio.Future()  # It has been told to stop already.
        log.info("stopping the command, so that the job can be requeued")
        return 0

    async def _conclude(self, outcome: _Outcome) -> int:
        code = outcome.code or (0 if outcome.verdict.safe else NotSafe.exit_code)
        is_node_0 = self._workspace.group.rank == 0
        if outcome.is_fenced:
            return code
        if outcome.succeeded:
            if is_node_0 and outcome.verdict.safe:
                marking = self._repo.history.update(Run.ended)
                await _briefly(marking, "the run is not marked as ended; `ckptsync finish` does that")
        elif not self._received:
            await self._end_the_group(outcome.joined)
        elif self._job.requeue and self._is_warned and self._is_cancelled:
            log.warning("not asking for a requeue: SIGTERM, SIGINT or SIGHUP came too, which may be a cancellation")
        elif self._job.requeue and self._is_warned and is_node_0:
            is_requeued = await self._requeue(self._job.requeue, outcome.verdict)
            return code or (0 if is_requeued else CkptsyncError.exit_code)
        return code

    async def _end_the_group(self, joined: Run) -> None:
        """Or the other nodes' trainers would wait for ours until the time limit."""

        async def node_0_stops() -> None:
            while not await is_restart_requested(self._repo.history, self._workspace.group) and (
                run := await self._repo.history.refresh()
            ):
                if (beat := await last_of(self._repo.client, run.pointer)) and beat.verdict:
                    return
                await asyncio.sleep(self._workspace.group.pace(self._settings.heartbeat, 40))

        if self._workspace.group.rank:
            # A rank can crash on its way out, while node 0 is still writing the final model.
            with suppress(CkptsyncError):
                await wait_at_most(self._settings.grace, race(node_0_stops(), self._signalled.wait()))
        if not self._received:
            await _briefly(request_restart(self._repo.client, joined), "the other nodes were not told to stop")

    async def _requeue(self, argv: list[str], verdict: Verdict) -> bool:
        try:
            self._require_worth_requeuing(verdict)
            log.info("requeuing the job", command=" ".join(argv))
            await self._repo.runtime.offload(lambda: requeue(argv))
        except CkptsyncError as error:
            log.error("the job is NOT requeued", cause=str(error))
            return False
        # LSF acts a moment later, and a job that has exited by then may count as done.
        await wait_at_most(_TIME_TO_BE_REQUEUED, self._signalled.until(lambda: self._is_cancelled))
        return True

    def _require_worth_requeuing(self, verdict: Verdict) -> None:
        run = self._repo.history.run
        if not verdict.safe:
            raise CkptsyncError("its last save is not safe; send the warning earlier, and raise --drain-timeout")
        if run.pointer.epoch - (run.latest.order[0] if run.latest else 0) >= _FRUITLESS_STARTS:
            raise CkptsyncError(
                f"its last {_FRUITLESS_STARTS} starts have stored no checkpoint, so it would go round for ever; "
                "have the trainer save on the warning, or give it more time"
            )


async def _briefly(request: Awaitable[object], otherwise: str) -> None:
    """For what comes after the verdict, and must neither hold up the exit nor change its code."""
    try:
        await asyncio.wait_for(request, _TIME_FOR_A_REQUEST)
    except (CkptsyncError, TimeoutError) as error:
        log.warning(otherwise, cause=str(error) or "the store does not answer")
