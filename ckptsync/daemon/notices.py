"""`--notify`: tells a person when a run's state changes for the worse, or back, and when its job ends."""

import asyncio
import html
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from typing import Final, NoReturn, TypeVar

import humanize

from ckptsync.base.paths import shown
from ckptsync.base.tasks import race, steady_now
from ckptsync.errors import CkptsyncError
from ckptsync.format.run import Run
from ckptsync.format.verdict import Verdict
from ckptsync.history.health import way_on
from ckptsync.history.ordering import Setback
from ckptsync.history.repository import Repository
from ckptsync.settings import Settings

T = TypeVar("T")
Notice = tuple[str, str]
"""The event, and what to say."""
End = tuple[int, str]
"""The exit code, and what to say."""

_TICK: Final = 1.0
_TIME_FOR_THE_LAST: Final = 2.0
_LONGEST_STANDSTILL: Final = 60.0
_LONGEST_TEXT: Final = 2000


async def telling(repo: Repository, settings: Settings, work: Awaitable[T], end: Callable[[T], End | None]) -> T:
    """Awaits `work`. Only node 0 tells, or one outage would be a thousand messages."""
    if settings.notify is None or settings.node_rank:
        return await work
    from ckptsync.daemon.webhook import Webhook

    webhook, lookout = Webhook(settings.notify), Lookout(repo, settings.notify_after)

    def tell_news() -> None:
        for notice in lookout.news():
            webhook.post(_message(repo, *notice))

    async def keep_looking() -> NoReturn:
        while True:
            tell_news()
            await asyncio.sleep(min(_TICK, settings.notify_after / 4))

    ending: End | None = None
    try:
        result: T = await race(work, keep_looking())
        ending = end(result)
        return result
    except (CkptsyncError, OSError) as error:
        ending = error.exit_code if isinstance(error, CkptsyncError) else 1, f"ckptsync has failed: {error}"
        raise
    finally:
        tell_news()
        if ending:
            webhook.post(_message(repo, "ended", ending[1]) | {"exit_code": ending[0]})
        webhook.close(_TIME_FOR_THE_LAST)


def end_of_syncing(verdict: Verdict) -> End:
    return 0 if verdict.safe else 5, f"syncing has ended. {summary(verdict)}"


def summary(verdict: Verdict) -> str:
    return "; ".join((verdict.unsafe_lines or verdict.lines)[:3])


def _message(repo: Repository, event: str, text: str) -> dict[str, object]:
    latest, where = repo.history.found.latest if repo.history.found else None, repo.client.location
    return {
        # Slack reads `<!channel>` in a file's name as a mention, unless it is escaped so.
        "text": html.escape(shown(f"ckptsync {where}: {text}"[:_LONGEST_TEXT]), quote=False),
        "event": event,
        "id": repo.runtime.token(),
        "time": datetime.fromtimestamp(repo.runtime.now(), UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "destination": str(where),
        "host": repo.runtime.host,
        "latest": latest and latest.path,
        "step": latest and latest.step,
        "lag_seconds": repo.progress.lag(repo.runtime.now()),
    }


class Lookout:
    """Gives a notice when a spell of trouble begins, however many retries or saves it lasts for."""

    def __init__(self, repo: Repository, patience: float) -> None:
        self._repo = repo
        self._patience = patience
        self._is_stuck = self._is_fenced = self._is_unhealthy = self._is_behind = False
        self._answered_at = self._moved_at = steady_now()
        self._sent: tuple[str, int] | None = None
        self._run: Run | None = None

    def news(self) -> Iterator[Notice]:
        yield from self._of_syncing()
        if (run := self._repo.history.found) and run is not self._run:
            yield from self._of_health(run)
            yield from self._of_steps(run)
            self._run = run

    def _of_syncing(self) -> Iterator[Notice]:
        progress, now = self._repo.progress, steady_now()
        if progress.transfer and (sent := (progress.transfer.path, progress.transfer.done)) != self._sent:
            self._sent, self._moved_at = sent, now
        if progress.store_trouble is None:
            self._answered_at = now
        lag, outage = progress.lag(self._repo.runtime.now()) - progress.lag_by_choice, now - self._answered_at
        # A large checkpoint that is still going up is slow, not stuck.
        is_moving = now - self._moved_at < min(self._patience, _LONGEST_STANDSTILL)
        # On two looks, since the pointer has our own next nonce a moment before we do.
        was_fenced, self._is_fenced = self._is_fenced, self._has_lost_the_run()
        if not self._is_stuck and was_fenced and self._is_fenced:
            self._is_stuck = True
            yield "stuck", "another writer has taken the run over, so NOTHING that this job saves is stored"
        elif not self._is_stuck and (outage >= self._patience or (lag >= self._patience and not is_moving)):
            self._is_stuck = True
            yield "stuck", f"syncing has been STUCK for {humanize.naturaldelta(max(lag, outage))}: {self._cause()}"
        elif self._is_stuck and not (outage or self._is_fenced) and lag < self._patience and progress.ready:
            self._is_stuck = False
            yield "recovered", "syncing has recovered"

    def _has_lost_the_run(self) -> bool:
        history = self._repo.history
        return bool(history.nonce and history.found and history.found.pointer.nonce != history.nonce)

    def _cause(self) -> str:
        progress = self._repo.progress
        if progress.missing_nodes and not progress.store_trouble:
            return f"a commit waits for the nodes {', '.join(map(str, progress.missing_nodes[:10]))}"
        unfinished = (f"{path} is unfinished ({why})" for path, why in reversed(progress.unfinished.items()))
        return progress.store_trouble or next(unfinished, "the log says why")

    def _of_health(self, run: Run) -> Iterator[Notice]:
        """Also at the start, if the job resumes from an unhealthy save."""
        before = self._run or run
        known = {entry.id for entry in before.entries if entry.health_state == "unhealthy"}
        new = (entry for entry in run.live if entry.health_state == "unhealthy" and entry.id not in known)
        at_head = run.unhealthy_part(run.latest) if run.latest else None
        if not self._is_unhealthy and (bad := next(new, at_head)):
            advice = f"; {way_on(run)}" if at_head else ""
            yield "unhealthy", f"{bad.path} is UNHEALTHY: {bad.health_reason}{advice}"
        self._is_unhealthy = at_head is not None

    def _of_steps(self, run: Run) -> Iterator[Notice]:
        if (setback := Setback.of(run)) and not self._is_behind:
            yield "step_went_back", str(setback)
        self._is_behind = setback is not None
