"""One candidate on its own: which files are its own, and what is wrong with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Final

from ckptsync.detect.claim import Candidate, Claim, some
from ckptsync.detect.disk import Disk
from ckptsync.detect.formats.verdict import Verdict
from ckptsync.detect.model import Known, State
from ckptsync.detect.names import base, is_essential, is_payload, join, kind_of, parent
from ckptsync.detect.shape import Shape, is_by_product, name_within
from ckptsync.watch.excludes import final_name
from ckptsync.watch.scan import Stamp

# State that follows a save by longer than this was added by someone else.
_AFTERTHOUGHT_NS: Final = 600 * 10**9


@dataclass
class Draft:
    disk: Disk
    candidate: Candidate
    files: Sequence[str]
    state: State = "unfinished"
    reason: str = ""
    known: Known | None = None
    """The finished save that it still is."""

    @property
    def claim(self) -> Claim:
        return self.candidate.claim

    @cached_property
    def claims(self) -> tuple[Claim, ...]:
        return (*self.candidate.parts, self.candidate.claim)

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
        return Shape.of(self.candidate.path, self.files)

    @cached_property
    def model_shape(self) -> Shape:
        """What to expect of the next save: also the state that came too late for this one."""
        return Shape.of(self.candidate.path, [*self.files, *self.stragglers()])

    def stragglers(self) -> list[str]:
        return [
            path
            for path in self.candidate.files
            if path not in self.stamps
            and is_essential(base(path))
            and not is_by_product(self.name(path))
            and self.disk.is_file(path)
            and self.disk.nodes[path].mtime_ns - self.finished_ns < _AFTERTHOUGHT_NS
        ]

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
            scope = parent(claim.markers[0]) + "/" if claim is not self.claim and claim.markers else ""
            newer = [
                self.name(path)
                for path in self.files
                if self.disk.nodes[path].mtime_ns > signal.mtime_ns
                and self.disk.is_file(path)
                and path.startswith(scope.lstrip("/"))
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
        verdicts = {}
        for path in sorted(filter(self.disk.is_file, self.files), key=lambda path: self.stamps[path].size):
            is_raw = any(path in claim.sized for claim in self.claims)
            is_flag = not self.stamps[path].size and self.claim.layout == "marker" and path in self.claim.markers
            if is_raw or is_flag:
                verdict = Verdict("whole") if self.disk.opens(path) else Verdict("torn", "it changed while it was read")
            else:
                verdict = self.disk.verdict(path)
            if verdict.state == "opaque" and not self.stamps[path].size and kind_of(base(path)) == "weights":
                verdict = Verdict("torn", "it is empty")
            verdicts[path] = verdict
            if verdict.state == "torn":
                break
        return verdicts

    def torn(self) -> str:
        torn = (f"{self.name(p)} is not whole: {v.detail}" for p, v in self.verdicts.items() if v.state == "torn")
        return next(torn, "")

    def is_self_checked(self) -> bool:
        """Whether all its data shows by its own structure that it was written to the end."""
        return not self.torn() and all(v.state == "whole" for path, v in self.verdicts.items() if is_payload(path))

    def unreadable(self) -> str:
        scan = self.disk.scan
        denied = [path for path in self.files if path in self.disk.denied]
        denied += [path for path in self.candidate.directories if path in scan.unreadable]
        return f"no permission to read {some(denied)}" if denied else ""


def own_files(disk: Disk, candidate: Candidate, previous: Known | None, settle_ns: int, is_copied: bool) -> list[str]:
    """Its files without logs, links that leave the run, and what was added after the save."""
    claims = (*candidate.parts, candidate.claim)
    certain, doubtful = [], []
    for path in candidate.files:
        if disk.nodes[path].kind == "symlink" and disk.link_target(path) is None:
            continue
        was_its_own = previous and path in previous.files and not is_by_product(name_within(candidate.path, path))
        if was_its_own or any(path in claim.listed or path in claim.markers for claim in claims):
            certain.append(path)
        elif kind_of(base(path)) != "log":
            doubtful.append(path)
    signal = candidate.claim.signal
    state = {
        path
        for path in doubtful
        if (kind_of(base(path)) != "text" or is_essential(base(path)))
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
