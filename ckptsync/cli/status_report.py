"""What `status` prints."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final, Self

import humanize

from ckptsync.base.paths import shown
from ckptsync.base.units import counted, shown_size
from ckptsync.cli import listing
from ckptsync.format.pointer import Timing
from ckptsync.format.run import Run
from ckptsync.history.ending import WriterState, writer_state
from ckptsync.history.health import trouble
from ckptsync.history.heartbeat import Heartbeat, last_of
from ckptsync.history.ordering import Setback
from ckptsync.history.pointer_store import History
from ckptsync.manage.finding import require_run
from ckptsync.stores.spec import Location

_OUTCOMES: Final = ("done", "skipped", "failed", "pending")
_MOST_RANKS: Final = 32
_NOT_SHOWN: Final = dict.fromkeys(("format", "nonce", "member", "interval", "rest", "at"), True) | {
    "verdict": {"findings"}
}


@dataclass(frozen=True)
class Report:
    location: Location
    run: Run
    beat: Heartbeat | None
    now: float

    @classmethod
    async def of(cls, history: History) -> Self:
        client, run = history.client, await require_run(history)
        return cls(client.location, run, await last_of(client, run.pointer), client.runtime.now())

    @property
    def state(self) -> WriterState:
        return writer_state(self.beat, self.now)

    @property
    def consumers(self) -> dict[str, Counter[str]]:
        """For each evaluator that is waited for or has been heard from, the outcomes of the live checkpoints."""
        names = {*self.run.pointer.wait_for, *(name for entry in self.run.live for name in entry.acks)}
        return {name: Counter(entry.acks.get(name, "pending") for entry in self.run.live) for name in sorted(names)}

    def as_json(self) -> dict[str, object]:
        latest, beat = self.run.latest, self.beat
        said = beat.model_dump(exclude=_NOT_SHOWN) if beat else {}
        said |= {"lag_seconds": beat.lag_at_most(self.now)} if beat else {}
        setback = Setback.of(self.run)
        return {
            "destination": str(self.location),
            "latest": latest and listing.as_json(latest, self.location),
            "age_seconds": latest and max(0.0, self.now - latest.committed_at),
            "checkpoints": len(self.run.entries),
            "size": sum(entry.size for entry in self.run.entries),
            "tags": {tag: entry.id for tag, entry in sorted(self.run.tagged.items())},
            "epoch": self.run.pointer.epoch,
            "ended": self.run.has_ended,
            "nodes": len(self.run.pointer.members),
            "missing_nodes": list(beat.missing_nodes) if beat else [],
            "commits": _timing_as_json(self.run.pointer.commits),
            "restores": _timing_as_json(self.run.pointer.restores),
            "consumers": {name: {each: counts[each] for each in _OUTCOMES} for name, counts in self.consumers.items()},
            "writer": {"state": self.state, "seen_at": beat and listing.iso(beat.at), **said},
            "lag_is_known": self.state != "silent",
            "step_went_back": setback
            and {"step": setback.step, "from": listing.as_json(setback.higher, self.location)},
        }

    def lines(self) -> Iterator[str]:
        for label, text in self._rows():
            yield f"{label:<12} {shown(text)}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        run, beat = self.run, self.beat
        yield "destination", str(self.location)
        if latest := run.latest:
            step = "" if latest.step is None else f"step {latest.step}, "
            yield (
                "latest",
                f"{latest.path} ({step}{shown_size(latest.size)}), committed {self._ago(latest.committed_at)}",
            )
            size = sum(entry.size for entry in run.entries)
            yield "stored", f"{counted(len(run.entries), 'checkpoint')}, {shown_size(size)}"
        else:
            yield "latest", "no checkpoint yet"
        if run.half_done:
            yield "WARNING", run.half_done
        yield from (("tag", f"{tag}: {run.tagged[tag].path}") for tag in sorted(run.tagged))
        if setback := Setback.of(run):
            yield "WARNING", str(setback)
        if unhealthy := trouble(run):
            yield "WARNING", unhealthy
        if run.has_ended:
            yield "training", "has ended"
        for label, timing in (("commits", run.pointer.commits), ("restores", run.pointer.restores)):
            if timing.count:
                figures = f"mean {timing.mean:.2f} s, min {timing.minimum:.2f} s, max {timing.maximum:.2f} s"
                yield label, f"{timing.count}: {figures}, total {timing.total:.2f} s"
        for name, counts in self.consumers.items():
            outcomes = ", ".join(f"{counts[each]} {each}" for each in _OUTCOMES if counts[each]) or "nothing to do"
            yield "evaluator", f"{name}: {outcomes}{' (waited for)' if name in run.pointer.wait_for else ''}"
        tenure = f"writer epoch {run.pointer.epoch}"
        if beat is None:
            yield "writer", f"never heard from ({tenure})"
            return
        state = "SILENT: killed or cut off" if self.state == "silent" else self.state
        yield "writer", f"{state}; last heard from {self._ago(beat.at)} ({beat.host}, pid {beat.pid}, {tenure})"
        if (nodes := len(run.pointer.members)) > 1:
            more = " and more" if beat.missing_nodes[_MOST_RANKS:] else ""
            ranks = ", ".join(map(str, beat.missing_nodes[:_MOST_RANKS])) + more
            yield "nodes", f"{nodes}; BEHIND: {ranks}" if ranks else f"{nodes}; no commit waits for any"
        if beat.verdict:
            yield from (("verdict", line) for line in beat.verdict.lines)
            return
        if self.state == "silent":
            yield "lag", "unknown: whatever was saved since the latest checkpoint may be lost"
            return
        files = counted(beat.pending_files, "file")
        waiting = f"{beat.lag_seconds:.0f} s; {files}, {shown_size(beat.lag_bytes)} not yet safe"
        yield "lag", waiting if beat.pending_files or beat.lag_seconds else "none"
        if beat.local_step is not None:
            yield "on disk", f"step {beat.local_step}"
        yield from (("unfinished", f"{path} ({reason})") for path, reason in beat.unfinished.items())

    def _ago(self, then: float) -> str:
        return humanize.naturaltime(max(0.0, self.now - then))


def _timing_as_json(timing: Timing) -> dict[str, float | None]:
    return {
        "count": timing.count,
        "mean_seconds": timing.mean,
        "min_seconds": timing.minimum,
        "max_seconds": timing.maximum,
        "total_seconds": timing.total,
    }
