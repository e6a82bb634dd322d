"""Whether somebody should look at a run, for cron. No I/O."""

from collections.abc import Iterator

import humanize

from ckptsync.base.paths import shown
from ckptsync.format.run import Run
from ckptsync.history.ending import writer_state
from ckptsync.history.heartbeat import Heartbeat


def problems(run: Run, beat: Heartbeat | None, now: float, max_age: float | None) -> Iterator[str]:
    """A run whose training has ended has no writer to miss, and its last checkpoint may grow old."""
    if run.half_done:
        yield run.half_done
    if beat and beat.verdict and not beat.verdict.safe:
        yield f"the writer has stopped with something not safe: {'; '.join(map(shown, beat.verdict.unsafe_lines[:3]))}"
    if run.has_ended:
        return
    if writer_state(beat, now) == "silent":
        heard = f"last heard from {_span(now - beat.at)} ago, on {shown(beat.host)}" if beat else "never heard from"
        yield f"the writer is silent, so it was killed or cut off; it was {heard}"
    if max_age is None:
        return
    if run.latest is None:
        yield "there is no checkpoint yet"
    # By the save, not its commit: an upload that is days behind commits often, and is no less behind.
    elif (age := now - min(run.latest.committed_at, run.latest.finished_ns / 1e9)) > max_age:
        yield f"the latest checkpoint, {shown(run.latest.path)}, is {_span(age)} old, and the limit is {_span(max_age)}"


def _span(seconds: float) -> str:
    return humanize.precisedelta(
        max(0.0, seconds), minimum_unit="minutes" if seconds >= 600 else "seconds", format="%d"
    )
