"""Whether each save of a series is finished."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Final, NamedTuple

from ckptsync.detect import rewrite
from ckptsync.detect.claim import Candidate, Claim, some
from ckptsync.detect.draft import GUESSED_LAYOUTS, Draft, own_files
from ckptsync.detect.model import Context, Known
from ckptsync.detect.names import base, is_essential, is_helper, is_payload, is_table, is_training_state, join, parent
from ckptsync.detect.numbers import guessed_step, numbers_in
from ckptsync.detect.rewrite import Stamps
from ckptsync.detect.shape import Shape
from ckptsync.detect.tree import Disk

# How many saves must be seen with the same files before a trainer that is never quiet is believed.
_SIGHTINGS: Final = 3
_COPYING_NS_PER_BYTE: Final = 10
_LONGEST_GAP_IN_A_BURST_NS: Final = 50_000_000


class Sighting(NamedTuple):
    shape: Shape
    finished_ns: int
    times: int = 1


@dataclass
class SeriesMemory:
    last: Sighting | None = None
    """The newest finished save."""
    held: Sighting | None = None
    """The newest that came to rest with fewer files than that, or with nothing to compare it with."""
    fullest: Sighting | None = None
    """The fullest that passed its checks, and how many saves were seen like it."""


@dataclass
class NameMemory:
    finished: Known | None = None
    reason: str = ""
    sound: Stamps | None = None
    """Its files when they last passed their checks, though they may not have settled."""
    mixed: Stamps | None = None
    """Its files when they first looked like two saves."""
    outrun_at: float | None = None
    """When a table of its last save was first seen to be newer than its marker."""
    logs: set[str] = field(default_factory=set)
    """The tables that stayed so."""


@dataclass
class Memory:
    """What earlier scans saw. It makes answers sooner and surer; the manifests alone keep them right."""

    series: dict[str, SeriesMemory] = field(default_factory=dict)
    names: dict[str, NameMemory] = field(default_factory=dict)
    first_seen_at: float | None = None


class CompletenessCheck:
    def __init__(self, disk: Disk, context: Context, memory: Memory, settle: float) -> None:
        self._disk = disk
        self._context = context
        self._memory = memory
        self._settle = settle
        self._settle_ns = int(min(settle, 1e9) * 1e9)
        self.recheck_at: float | None = None

    def previous(self, path: str) -> Known | None:
        """The last finished save of this name."""
        committed = self._context.committed.get(path)
        seen = self._memory.names[path].finished if path in self._memory.names else None
        return seen if seen and (not committed or seen.finished_ns > committed.finished_ns) else committed

    def draft(self, candidate: Candidate, *, is_newest: bool) -> Draft:
        memory = self._memory.names.setdefault(candidate.path, NameMemory())
        committed = self._context.committed.get(candidate.path)
        mends = False
        for known, reason in ((committed, "committed"), (memory.finished, memory.reason)):
            if known and rewrite.compare(self._disk, known) == "intact":
                files = [path for path in known.files if path in self._disk.nodes]
                draft = Draft(self._disk, candidate, files, "finished", reason, known, mends=mends)
                may_grow = known is not committed or (is_newest and known.layout in GUESSED_LAYOUTS)
                if not (may_grow and draft.stragglers()):
                    return draft
                mends |= known is committed
        previous = self.previous(candidate.path)
        held = self._tables_in_doubt(candidate, previous, memory) if previous else ""
        is_copied = self._may_be_copied(candidate)
        files = own_files(self._disk, candidate, previous, self._settle_ns, is_copied, memory.logs)
        return Draft(self._disk, candidate, files, held=held, mends=mends)

    def _tables_in_doubt(self, candidate: Candidate, previous: Known, memory: NameMemory) -> str:
        """A table of the last save that changes after the marker is a log, or the first file of the next save."""
        nodes = self._disk.nodes
        marked_ns = max((claim.signal.mtime_ns for claim in candidate.claims if claim.signal), default=None)
        tables = (path for path in previous.files if is_table(base(path)) and self._disk.is_file(path))
        late = [path for path in tables if marked_ns is not None and nodes[path].mtime_ns > marked_ns]
        late = [path for path in late if path not in memory.logs and nodes[path].stamp != previous.files[path]]
        if not late:
            memory.outrun_at = None
            return ""
        memory.outrun_at = since = memory.outrun_at or self._disk.scan.at
        is_same_save = (marked_ns or 0) <= previous.finished_ns
        is_rewritten = is_same_save and any(nodes[path].size <= previous.files[path].size for path in late)
        if is_rewritten or (self._context.trainer == "unknown" and self._disk.scan.at < since + self._settle):
            self._wake_at(since + self._settle)
            return f"{some([base(path) for path in late])} has changed since the save was finished"
        memory.logs.update(late)
        return ""

    def decide(self, series: str, drafts: Sequence[Draft]) -> None:
        """Sets the state of each, given oldest first."""
        memory = self._memory.series.setdefault(series, SeriesMemory())
        last = self._last(series)
        before: Draft | None = None
        for position, draft in enumerate(drafts):
            if draft.state != "finished":
                model = Sighting(before.model_shape, before.finished_ns) if before else None
                is_newest = position == len(drafts) - 1
                if last and (is_newest or last.finished_ns <= draft.finished_ns):
                    model = model if model and model.finished_ns >= last.finished_ns else last
                self._decide(draft, model and model.shape, drafts[position + 1 : position + 3], memory)
                if reason := draft.unreadable():
                    draft.state, draft.reason = "unreadable", reason
            if draft.state == "finished":
                before = draft
        if before and (not memory.last or before.finished_ns >= memory.last.finished_ns):
            memory.last = Sighting(before.model_shape, before.finished_ns)
            if memory.held and memory.held.finished_ns <= before.finished_ns:
                memory.held = None

    def _last(self, series: str) -> Sighting | None:
        seen, committed = self._memory.series[series].last, self._context.series.get(series)
        if committed and (not seen or committed.finished_ns > seen.finished_ns):
            return Sighting(Shape.of(committed.path, committed.files), committed.finished_ns)
        return seen

    def _decide(self, draft: Draft, model: Shape | None, later: Sequence[Draft], memory: SeriesMemory) -> None:
        draft.reason = self._flaw(draft)
        if draft.reason:
            return
        doubt = self._doubt(draft, model, later)
        if doubt and not self._is_at_rest(draft, later):
            draft.reason = doubt
            if self._is_explained(draft, later, memory):
                self._wake_at(draft.changed_at + self._settle)
            return
        draft.reason = draft.torn() or self._mix(draft)
        if draft.reason:
            return
        if doubt and not self._is_explained(draft, later, memory):
            # A trainer that ends its saves with a marker ends its last one so too.
            last = self._context.series.get(draft.candidate.series)
            is_unmarked = last is None or last.layout in GUESSED_LAYOUTS
            draft.reason, draft.lacks_only_state = (
                doubt,
                bool(model and is_unmarked and _lacks_only_state(draft, model)),
            )
            if not memory.held or memory.held.finished_ns <= draft.finished_ns:
                memory.held = Sighting(draft.shape, draft.finished_ns)
            if later and _is_like(draft, later[0].shape):
                self._wake_at(later[0].changed_at + self._settle)
            return
        evidence = self._evidence(draft, draft.shape if doubt else model, later, memory)
        if evidence:
            draft.state, draft.reason = "finished", evidence
            draft.is_guess = not (draft.claim.signal or draft.claim.alone or (model and _measures_up(draft, model)))
        else:
            draft.state, draft.reason = "settling", f"waiting for {self._settle:g} s of quiet"
            self._wake_at(draft.changed_at + self._settle)

    def _flaw(self, draft: Draft) -> str:
        """What is wrong that shows without opening its data."""
        lacks = next((claim.lacks for claim in reversed(draft.claims) if claim.lacks), "")
        if lacks or not draft.files:
            return lacks or "has no files yet"
        return draft.held or draft.under_way() or ("" if self._may_be_copied(draft.candidate) else draft.stale_signal())

    def _doubt(self, draft: Draft, model: Shape | None, later: Sequence[Draft]) -> str:
        """What it lacks by comparison with its neighbours."""
        if model is None:
            # A first save that was killed between two files shows beside the next.
            ahead = later[0].shape.missing_from(draft.shape) if later and not draft.claim.signal else []
            missing = [name for name in ahead if is_helper(name) or numbers_in(base(name)).ranked]
            return draft.claim.unproven or self._lacking(draft, missing, "the next save has")
        if draft.claim.strips_old and self.previous(draft.candidate.path):
            return ""
        if lacking := self._lacking(draft, model.missing_from(draft.shape), "the last save had"):
            return lacking
        shrunk = draft.shrunk(model)
        return f"{some(shrunk)} is shorter than in the last save" if shrunk else ""

    def _lacking(self, draft: Draft, names: list[str], source: str) -> str:
        directory = draft.candidate.directories[0] if draft.candidate.directories else None
        parts = {parent(draft.name(part.markers[0])): part for part in draft.candidate.parts if part.markers}
        missing = [
            name
            for name in names
            if not draft.claim.accounts_for(name)
            and not _a_part_accounts_for(parts, name)
            and (
                directory is None
                or join(directory, name) in self._disk.nodes
                or not self._disk.is_present(join(directory, name))
            )
        ]
        return f"lacks {some(missing)}, which {source}" if missing else ""

    def _is_explained(self, draft: Draft, later: Sequence[Draft], memory: SeriesMemory) -> bool:
        """Whether the trainer has shown that it now saves just these files."""
        if not later and self._context.trainer == "succeeded":
            return True
        held = memory.held
        # A file that has grown since it was held may be the same one, after a pause.
        if (
            held
            and held.finished_ns < draft.started_ns
            and _is_like(draft, held.shape)
            and not _grew(draft, held.shape)
        ):
            return True
        if not later or not _is_like(draft, later[0].shape):
            return False
        following = later[0]
        if following.state == "finished":
            return True
        return not self._flaw(following) and self._is_at_rest(following, later[1:]) and not following.torn()

    def _mix(self, draft: Draft) -> str:
        memory, previous = self._memory.names[draft.candidate.path], self.previous(draft.candidate.path)
        is_marked = draft.claim.signal is not None
        if previous:
            old = rewrite.left_over(draft, previous.files)
            old = old or ([] if is_marked else rewrite.out_of_turn(draft, previous.files))
        elif memory.sound and memory.sound != draft.stamps:
            # What was seen before may itself have been two saves. The files of one lie closer together.
            is_wider = is_marked or rewrite.span_ns(draft.stamps) > rewrite.span_ns(memory.sound)
            before = rewrite.without_the_half_written(draft, memory.sound)
            old = rewrite.left_over(draft, before) if is_wider else []
            old = old or (rewrite.out_of_turn(draft, before) if is_wider and not is_marked else [])
        else:
            old = [] if is_marked else rewrite.far_behind(draft, self._settle_ns)
            # Had the weights been written twice while we watched, we would have an earlier save to compare.
            old = [path for path in old if self._disk.nodes[path].changed_at <= (self._memory.first_seen_at or 0)]
        if old and not is_marked and (self._context.trainer == "succeeded" or _is_written_once(draft, old, memory)):
            old = []
        if not old:
            memory.sound, memory.mixed = draft.stamps, None
        elif memory.mixed is None and (self._is_quiet(draft) or draft.is_self_checked()):
            memory.mixed = draft.stamps
        return rewrite.describe(draft, old)

    def _evidence(self, draft: Draft, model: Shape | None, later: Sequence[Draft], memory: SeriesMemory) -> str:
        """Why a save with nothing wrong is finished; empty if only time can tell."""
        signal = draft.claim.signal
        is_usual = model is not None and model.matches(draft.shape)
        if signal and not draft.stale_signal():
            late = [path for path in draft.unvouched() if path not in draft.claim.listed or not signal.conclusive]
            is_checked = all(draft.verdicts[path].state == "whole" for path in late if path in draft.verdicts)
            if (signal.conclusive and not late) or (is_usual and is_checked):
                return f"{signal.name} vouches for it"
        if self._disk.share == "follower" and draft.claim.vouches:
            return "node 0's marker vouches for it"
        if not signal and len(draft.files) == 1 and draft.verdicts and not draft.candidate.directories:
            verdict = draft.verdicts[draft.files[0]]
            if verdict.state == "whole" and (draft.claim.alone or is_usual):
                return f"whole by its own structure ({verdict.detail})"
        if self._context.trainer != "unknown":
            return "the trainer has stopped"
        if self._is_quiet(draft):
            return f"quiet for {self._settle:g} s"
        if signal and draft.stale_signal():
            return ""
        usual = model or (memory.fullest and memory.fullest.finished_ns < draft.finished_ns and memory.fullest.shape)
        if (draft.candidate.path, draft.finished_ns) in self._context.passed and usual and _measures_up(draft, usual):
            return "what always follows it has been written"
        if _has_moved_on(draft, later) and (is_usual or (model is None and later[0].shape.matches(draft.shape))):
            return "the trainer has moved on to the next save"
        return self._repetition(draft, is_usual, later, memory)

    def _repetition(self, draft: Draft, is_usual: bool, later: Sequence[Draft], memory: SeriesMemory) -> str:
        """For a trainer that replaces each save before it can settle."""
        seen = memory.fullest
        if seen is None or draft.shape.missing_from(seen.shape):
            memory.fullest = Sighting(draft.shape, draft.finished_ns)
            return ""
        if not seen.shape.matches(draft.shape):
            return ""
        newest_ns = min(
            (s.mtime_ns for p, s in draft.stamps.items() if is_essential(base(p))), default=draft.finished_ns
        )
        if newest_ns > seen.finished_ns:
            is_hurried = draft.finished_ns - seen.finished_ns < 2 * self._settle_ns
            seen = memory.fullest = Sighting(draft.shape, draft.finished_ns, seen.times + 1 if is_hurried else 1)
        if seen.times < _SIGHTINGS or not draft.is_self_checked():
            return ""
        # Between two saves a trainer pauses for longer than between two files.
        pause = 0.0 if is_usual else rewrite.span_ns(draft.stamps) / 1e9
        if self._disk.scan.at < draft.changed_at + pause:
            self._wake_at(draft.changed_at + pause)
            return ""
        return "whole, and like the saves before it, which were replaced before they could settle"

    def _is_at_rest(self, draft: Draft, later: Sequence[Draft]) -> bool:
        signal = draft.claim.signal
        return self._is_quiet(draft) or _has_moved_on(draft, later) or bool(signal and signal.conclusive)

    def _is_quiet(self, draft: Draft) -> bool:
        return self._context.trainer != "unknown" or self._disk.scan.at >= draft.changed_at + self._settle

    def _may_be_copied(self, candidate: Candidate) -> bool:
        first = self._memory.first_seen_at
        if first is None or candidate.path in self._context.committed:
            return False
        return self._is_one_burst(candidate) or (self._context.first_sync and self._was_there(candidate, first))

    def _is_one_burst(self, candidate: Candidate) -> bool:
        """To write a step a second time a trainer must start again, which leaves a gap. A copy leaves none."""
        nodes = [self._disk.nodes[path] for path in candidate.files if self._disk.is_file(path)]
        stamps = sorted((node.mtime_ns, node.size) for node in nodes)
        gaps = (end - start - size * _COPYING_NS_PER_BYTE for (start, _), (end, size) in pairwise(stamps))
        is_numbered = guessed_step(base(candidate.path)) is not None
        return is_numbered and self._is_stale(candidate) and all(gap < _LONGEST_GAP_IN_A_BURST_NS for gap in gaps)

    def _is_stale(self, candidate: Candidate) -> bool:
        signal, nodes = candidate.claim.signal, self._disk.nodes
        return any(
            signal and nodes[path].mtime_ns > signal.mtime_ns and signal.covers(path) for path in candidate.files
        )

    def _was_there(self, candidate: Candidate, first: float) -> bool:
        signal, found_ns = candidate.claim.signal, self._context.first_found_ns
        nodes = (
            self._disk.nodes[path]
            for path in candidate.files
            if is_essential(base(path)) or path == candidate.path or (signal and signal.covers(path))
        )
        return all(node.changed_at <= first and (found_ns is None or node.mtime_ns <= found_ns) for node in nodes)

    def _wake_at(self, time: float) -> None:
        if time > self._disk.scan.at:
            self.recheck_at = min(time, self.recheck_at or time)


def _has_moved_on(draft: Draft, later: Sequence[Draft]) -> bool:
    if not later or later[0].started_ns < draft.finished_ns:
        return False
    # The mtimes of a restored save are by another machine's clock, which may have been ahead.
    known, step = later[0].known, guessed_step(base(draft.candidate.path))
    return known is None or step is None or step < (guessed_step(base(known.path)) or 0)


def _is_written_once(draft: Draft, old: list[str], memory: NameMemory) -> bool:
    """Whether the trainer has now saved twice without touching these files."""
    if memory.mixed is None or any(is_essential(base(path)) for path in old):
        return False
    rest = [path for path in draft.files if path not in old and is_essential(base(path))] or [draft.candidate.path]
    return all(draft.stamps.get(path) != memory.mixed.get(path) for path in rest)


def _is_like(draft: Draft, other: Shape) -> bool:
    return other.matches(draft.shape) and not draft.shrunk(other)


def _measures_up(draft: Draft, model: Shape) -> bool:
    """Whether it has every file of the last save, and none that could have been cut short unnoticed."""
    smaller = (path for path in draft.shape.smaller_than(model) if is_payload(path) and path in draft.verdicts)
    return model.matches(draft.shape) and all(draft.verdicts[path].state == "whole" for path in smaller)


def _lacks_only_state(draft: Draft, model: Shape) -> bool:
    missing = model.missing_from(draft.shape)
    has_state = any(map(is_training_state, draft.files))
    is_rest_whole = not (draft.claim.unproven or draft.shrunk(model))
    data = [name for name in missing if is_payload(name)]
    return is_rest_whole and not has_state and bool(data) and all(map(is_training_state, data))


def _grew(draft: Draft, before: Shape) -> bool:
    grown = (path for path in before.shorter_than(draft.shape) if path in draft.stamps and is_payload(path))
    return any(draft.disk.verdict(path).state == "opaque" for path in grown)


def _a_part_accounts_for(parts: Mapping[str, Claim], name: str) -> bool:
    directory = parent(name)
    while directory and directory not in parts:
        directory = parent(directory)
    return directory in parts and parts[directory].accounts_for(name.removeprefix(f"{directory}/"))
