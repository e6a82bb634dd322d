"""One candidate on its own: which files are its own, and what is wrong with them."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Final

from ckptsync.base.paths import link_stays_inside, why_unrestorable
from ckptsync.detect.claim import Candidate, Claim, some
from ckptsync.detect.formats import Verdict, purpose
from ckptsync.detect.model import Known, State
from ckptsync.detect.names import (
    CHECKPOINT_WORDS,
    LATEST_WORDS,
    base,
    is_essential,
    is_export,
    is_helper,
    is_payload,
    is_table,
    join,
    kind_of,
    parent,
    words,
)
from ckptsync.detect.numbers import numbers_in
from ckptsync.detect.shape import Shape, is_by_product, name_within
from ckptsync.detect.tree import Disk
from ckptsync.disk.excludes import final_name
from ckptsync.disk.scan import Stamp

# State that follows a save by longer than this was added by someone else.
_AFTERTHOUGHT_NS: Final = 600 * 10**9
_STRUCTURED: Final = (".json", ".yaml", ".yml", ".toml")
GUESSED_LAYOUTS: Final = ("directory", "files", "file", "accelerate", "lightning")
"""Those with no marker."""


@dataclass
class Draft:
    disk: Disk
    candidate: Candidate
    files: Sequence[str]
    state: State = "unfinished"
    reason: str = ""
    known: Known | None = None
    """The finished save that it still is."""
    held: str = ""
    """Why it cannot be checked yet."""
    is_guess: bool = False
    mends: bool = False
    lacks_only_state: bool = False

    @property
    def claim(self) -> Claim:
        return self.candidate.claim

    @property
    def claims(self) -> tuple[Claim, ...]:
        return self.candidate.claims

    @cached_property
    def stamps(self) -> dict[str, Stamp]:
        return {path: self.disk.nodes[path].stamp for path in self.files}

    @cached_property
    def _mtimes(self) -> list[int]:
        # A restore cannot always set a link's time, and a directory's moves when anything is added.
        paths = [path for path in self.files if self.disk.is_file(path)] or self.files or self.candidate.directories
        return [self.disk.nodes[path].mtime_ns for path in paths if path] or [0]

    @property
    def started_ns(self) -> int:
        return min(self._mtimes)

    @cached_property
    def finished_ns(self) -> int:
        return self.known.finished_ns if self.known else max(self._mtimes)

    @cached_property
    def changed_at(self) -> float:
        return max((self.disk.nodes[path].changed_at for path in self.files), default=self.disk.scan.at)

    @cached_property
    def shape(self) -> Shape:
        return Shape.of(self.candidate.path, self.stamps)

    @cached_property
    def model_shape(self) -> Shape:
        """What to expect of the next save: also the state that came too late for this one."""
        late = {path: self.disk.nodes[path].stamp for path in self.stragglers()}
        return Shape.of(self.candidate.path, self.stamps | late)

    def stragglers(self) -> list[str]:
        return [
            path
            for path in self.candidate.files
            if path not in self.stamps
            and (is_essential(base(path)) or (self._was_guessed and _is_data(base(path))))
            and not is_by_product(self.name(path))
            and self.disk.is_file(path)
            and self.disk.nodes[path].mtime_ns - self.finished_ns < _AFTERTHOUGHT_NS
        ]

    @property
    def _was_guessed(self) -> bool:
        return (self.known or self.claim).layout in GUESSED_LAYOUTS

    def name(self, path: str) -> str:
        return name_within(self.candidate.path, path)

    def unvouched(self) -> list[str]:
        """Its files that are newer than its signal."""
        signal = self.claim.signal
        return [path for path in self.files if not signal or self.disk.nodes[path].mtime_ns > signal.mtime_ns]

    def stale_signal(self) -> str:
        for claim in self.claims:
            if (signal := claim.signal) is None:
                continue
            is_part = claim is not self.claim and claim.markers
            newer = [
                self.name(path)
                for path in (self.disk.below(parent(claim.markers[0])) if is_part else self.files)
                if self.disk.nodes[path].mtime_ns > signal.mtime_ns
                and path in self.stamps
                and self.disk.is_file(path)
                and signal.covers(path)
            ]
            if newer:
                return f"{signal.name} is older than {some(newer)}"
        return ""

    def under_way(self) -> str:
        busy = [self.name(path) for path in self.candidate.temporaries if self._is_live(path)]
        return f"{some(busy)} is still being written" if busy else ""

    def _is_live(self, temporary: str) -> bool:
        mtime_ns = self.disk.scan.excluded[temporary].mtime_ns
        if self.claim.signal:
            return mtime_ns > self.claim.signal.mtime_ns
        final = final_name(base(temporary))
        if not final:
            return mtime_ns >= min((s.mtime_ns for p, s in self.stamps.items() if is_payload(p)), default=0)
        old = self.stamps.get(join(parent(temporary), final))
        if old is None:
            return not is_by_product(final) and not self.claim.alone
        # It will replace a file. If it follows the newest file more closely than that one does, they are two saves.
        return mtime_ns > old.mtime_ns and mtime_ns - self.finished_ns < self.finished_ns - old.mtime_ns

    @cached_property
    def verdicts(self) -> dict[str, Verdict]:
        """Smallest first, and none after a torn one, which spares the large files of a save under way."""
        verdicts, raw = {}, {path for claim in self.claims for path in claim.sized}
        for path in sorted(filter(self.disk.is_file, self.files), key=lambda path: self.stamps[path].size):
            is_flag = (
                not self.stamps[path].size
                and self.claim.layout in ("marker", "declared")
                and path in self.claim.markers
            )
            if path in raw or is_flag:
                verdict = Verdict("whole") if self.disk.opens(path) else Verdict("torn", "it changed while it was read")
            else:
                verdict = self.disk.verdict(path)
            is_weights = path == self.candidate.path or kind_of(base(path)) == "weights"
            if verdict.state == "opaque" and not self.stamps[path].size and is_weights:
                verdict = Verdict("torn", "it is empty")
            verdicts[path] = verdict
            if verdict.state == "torn":
                break
        return verdicts

    def torn(self) -> str:
        torn = (f"{self.name(p)} is not whole: {v.detail}" for p, v in self.verdicts.items() if v.state == "torn")
        return next(torn, "")

    def shrunk(self, model: Shape) -> list[str]:
        """Its data that only a comparison of sizes can show to be cut short."""
        if any(claim.signal or claim.vouches for claim in self.claims):
            return []
        files = filter(self.disk.is_file, self.shape.shorter_than(model))
        shorter = (path for path in files if is_payload(path) or not self.stamps[path].size)
        return [self.name(path) for path in shorter if self.disk.verdict(path).state == "opaque"]

    def is_self_checked(self) -> bool:
        """Whether all its data shows by its own structure that it was written to the end."""
        return not self.torn() and all(v.state == "whole" for path, v in self.verdicts.items() if is_payload(path))

    def is_weights_only(self) -> bool:
        """Whether it is a model under a fixed name, with no sign that training could go on from it."""
        name = base(self.candidate.path)
        if self.candidate.directories or numbers_in(name).counters or words(name) & (LATEST_WORDS | CHECKPOINT_WORDS):
            return False
        return not any(is_helper(path) or self.disk.read(path, purpose) == "state" for path in self.files)

    def unreadable(self) -> str:
        """Why it cannot be stored so that it comes back."""
        scan, directories = self.disk.scan, self.candidate.directories
        if denied := [path for path in self.files if path in self.disk.denied]:
            return f"no permission to read {some(denied)}"
        causes = chain(
            (
                f"{path[:200]} could not be restored: {why}"
                for path in (*self.files, *directories)
                if (why := why_unrestorable(path))
            ),
            (f"cannot read {path[:200]}: {scan.unreadable[path]}" for path in directories if path in scan.unreadable),
        )
        return next(causes, "")


def own_files(
    disk: Disk, candidate: Candidate, previous: Known | None, settle_ns: int, is_copied: bool, logs: Container[str]
) -> list[str]:
    """Its files without logs, links that leave the run, and what was added after the save.

    `logs` are the tables that have shown themselves to be logs.
    """
    signal = candidate.claim.signal
    listed = {path for claim in candidate.claims for path in (*claim.listed, *claim.markers)}
    certain, doubtful = [], []
    for path in candidate.files:
        if disk.nodes[path].kind == "symlink" and not link_stays_inside(path, disk.nodes[path].target or ""):
            continue
        was_its_own = previous and path in previous.files and not is_by_product(name_within(candidate.path, path))
        if was_its_own or path in listed:
            certain.append(path)
        elif kind_of(base(path)) != "log":
            doubtful.append(path)
        elif is_table(base(path)) and path not in logs and _precedes_a_signal(disk, candidate, path):
            certain.append(path)
    state = {
        path
        for path in doubtful
        if (kind_of(base(path)) != "text" or is_essential(base(path)) or (not signal and _is_data(base(path))))
        and not is_by_product(name_within(candidate.path, path))
    }
    ended_ns = signal.mtime_ns if signal else disk.newest([*certain, *state] or doubtful)

    def belongs(path: str) -> bool:
        delay = disk.nodes[path].mtime_ns - ended_ns
        if delay <= 0 or (signal and signal.covers(path)):
            return True
        if path in state:
            return is_copied or delay < _AFTERTHOUGHT_NS
        return not is_by_product(name_within(candidate.path, path)) and (
            is_copied or (not signal and delay <= settle_ns)
        )

    return certain + [path for path in doubtful if belongs(path)]


def _precedes_a_signal(disk: Disk, candidate: Candidate, path: str) -> bool:
    return any(claim.signal and disk.nodes[path].mtime_ns <= claim.signal.mtime_ns for claim in candidate.claims)


def _is_data(name: str) -> bool:
    return (is_payload(name) or name.endswith(_STRUCTURED)) and not is_export(name)
