"""What a scan holds: the checkpoints, the trainer's pointers, and the loose files."""

from collections import defaultdict
from collections.abc import Collection, Container, Sequence
from dataclasses import replace

from ckptsync.detect import flags, rewrite
from ckptsync.detect.claim import Candidate, Claim
from ckptsync.detect.completeness import CompletenessCheck, Memory
from ckptsync.detect.describe import describe, role_of, with_pointers
from ckptsync.detect.draft import Draft
from ckptsync.detect.find import Finder
from ckptsync.detect.layouts.declared import Declared
from ckptsync.detect.links import linked
from ckptsync.detect.model import Context, Detected, Known, Opener, Rules, Save, TrainerPointer
from ckptsync.detect.names import base, is_payload
from ckptsync.detect.neighbours import among_others
from ckptsync.detect.numbers import guessed_step
from ckptsync.detect.pointers import Places, links_into_saves, read_pointer
from ckptsync.detect.tree import Disk, Readings
from ckptsync.detect.unchanged import Standstill
from ckptsync.disk.scan import Scan


class Detector:
    def __init__(self, rules: Rules, opener: Opener) -> None:
        flags.validate(rules)
        self._rules = rules
        self._globs = flags.Globs(rules.checkpoint_globs)
        self._declared = Declared(rules.layouts)
        self._opener = opener
        self._readings: Readings = {}
        self._memory = Memory()
        self._newest: dict[str, Known] = {}
        """The last finished save of each series, on disk or not."""
        self._pointer_paths: set[str] = set()
        self._standstill = Standstill(rules.settle)

    @property
    def logs(self) -> Collection[str]:
        """The loose files of the last scan whose bytes have no say in what is detected."""
        return self._standstill.logs

    def detect(self, scan: Scan, context: Context) -> Detected:
        if detected := self._standstill.answer(scan, context):
            return detected
        if self._memory.first_seen_at is None:
            self._memory.first_seen_at = max([scan.at, *(node.changed_at for node in scan.nodes.values())])
        disk = Disk(scan, self._opener, self._readings, context.share)
        detected = self._detect(disk, context)
        self._standstill.remember(scan, context, detected, is_sure=not disk.has_failed_reads)
        return detected

    def _detect(self, disk: Disk, context: Context) -> Detected:
        check = CompletenessCheck(disk, context, self._memory, self._rules.settle)
        candidates, leftovers = self._candidates(disk, context, check)

        by_series: dict[str, list[Draft]] = defaultdict(list)
        ranked = sorted(candidates, key=lambda candidate: guessed_step(base(candidate.path)) or 0)
        newest = {candidate.series: candidate for candidate in ranked}
        for candidate in candidates:
            by_series[candidate.series].append(check.draft(candidate, is_newest=newest[candidate.series] is candidate))
        for series, drafts in by_series.items():
            drafts.sort(key=_age)
            check.decide(series, drafts)
        resumable = (draft for drafts in by_series.values() for draft in drafts if _is_resumable(draft))
        resumable_ns = max((draft.finished_ns for draft in resumable), default=None)
        saves = [save for drafts in by_series.values() for save in self._saves(drafts, check, resumable_ns)]
        remains = [describe(draft) for draft in leftovers]
        self._forget_all_but({save.path for save in (*saves, *remains)})

        taken = {path for save in (*saves, *remains) for path in save.files}
        taken.update(path for candidate in candidates for claim in candidate.claims for path in claim.obsolete)
        saves = [_with_strays(disk, save, context.committed.get(save.path), taken) for save in saves]
        for name in sorted(context.committed.keys() - {save.path for save in (*saves, *remains)}):
            remains += _dissolved(disk, context.committed[name], taken)
        taken.update(path for known in context.committed.values() for path in known.files)
        names = {*context.committed, *(save.path for save in (*saves, *remains))}
        saves = [_with_links(disk, save, names) for save in saves]
        free = [path for path in disk.nodes if path not in taken]
        places = Places(_places(disk, saves), {*by_series, *context.series, *self._newest})
        self._pointer_paths |= context.pointers | self._declared.trackers
        pointers = self._pointers(disk, free, places)
        return Detected(
            saves=tuple(
                sorted(with_pointers(saves, pointers, places), key=lambda s: (s.finished_ns, s.step or 0, s.path))
            ),
            pointers=pointers,
            loose=tuple(sorted(path for path in free if path not in self._pointer_paths and _is_leaf(disk, path))),
            recheck_at=check.recheck_at,
            remains=tuple(remains),
        )

    def _candidates(
        self, disk: Disk, context: Context, check: CompletenessCheck
    ) -> tuple[list[Candidate], list[Draft]]:
        """What is to be checked, and what is left of finished saves that are being deleted."""
        known = [*self._newest.values(), *context.series.values()]
        finder = Finder(disk, self._rules.markers, self._globs, self._declared, known, context)
        candidates = among_others(list(finder.candidates()), known)
        found = {each.path: self._declared.amend(disk, each) if self._declared else each for each in candidates}
        newest_by_name = {path: candidate.path for candidate in found.values() for path in candidate.files}
        leftovers = []
        for path in sorted({*context.committed, *self._memory.names}):
            save = check.previous(path)
            if save is None:
                continue
            condition = rewrite.compare(disk, save)
            present = tuple(file for file in save.files if file in disk.nodes and disk.nodes[file].kind != "dir")
            directories = tuple(disk.tree("" if path == "." else path)) if _is_directory(disk, save) else ()
            heirs = {newest_by_name[file] for file in present if file in newest_by_name} | ({path} & found.keys())
            if not present and (not directories or path == "."):
                continue
            own = Candidate(path, save.series, present, Claim(save.layout, step=save.step, role=save.role), directories)
            if condition == "reduced":
                if not any(_has_new_data(disk, found[heir], save) for heir in heirs if heir in found):
                    for heir in heirs:
                        found.pop(heir, None)
                    leftovers.append(Draft(disk, own, present, "unfinished", "it is being deleted", save))
            elif path not in found and (path in context.committed or not heirs):
                # What a manifest names stays a checkpoint, though other flags or new neighbours now hide it.
                _adopt(own, found, heirs)
        return list(found.values()), leftovers

    def _saves(self, drafts: Sequence[Draft], check: CompletenessCheck, resumable_ns: int | None) -> list[Save]:
        """`resumable_ns` is when the run last saved something that is plainly for training to go on from."""
        saves = [describe(draft) for draft in drafts]
        highest = max((save.step or 0 for save in saves), default=0)
        for position, (draft, save) in enumerate(zip(drafts, saves, strict=True)):
            if save.state != "finished" or draft.known:
                continue
            previous = check.previous(save.path)
            if (save.step or 0) < highest and _is_stripped(draft, previous):
                save = saves[position] = replace(save, role="archive")
            elif _is_final_model(draft, previous, resumable_ns):
                save = saves[position] = replace(save, role="export")
            known = Known(save.path, save.series, save.step, save.layout, save.role, save.finished_ns, draft.stamps)
            memory = self._memory.names[save.path]
            memory.finished, memory.reason = known, save.reason
            self._newest[save.series] = known
        return saves

    def _forget_all_but(self, paths: set[str]) -> None:
        self._memory.names = {path: memory for path, memory in self._memory.names.items() if path in paths}

    def _pointers(self, disk: Disk, free: Sequence[str], places: Places) -> tuple[TrainerPointer, ...]:
        files = sorted(path for path in free if disk.nodes[path].kind != "dir")
        found = (read_pointer(disk, path, places, was_one=path in self._pointer_paths) for path in files)
        pointers = tuple(filter(None, found))
        pointers += links_into_saves(disk, files, places, pointers)
        self._pointer_paths = {pointer.path for pointer in pointers}
        return pointers


def _age(draft: Draft) -> tuple[int, int, int, str]:
    """A save that was restored from a machine whose clock was ahead is no newer than when it was first seen here."""
    latest_ns = min(draft.finished_ns, int(draft.changed_at * 1e9))
    return latest_ns, draft.finished_ns, guessed_step(base(draft.candidate.path)) or 0, draft.candidate.path


def _is_directory(disk: Disk, save: Known) -> bool:
    return save.path == "." or (save.path in disk.nodes and disk.nodes[save.path].kind == "dir")


def _has_new_data(disk: Disk, candidate: Candidate, save: Known) -> bool:
    return any(
        path not in save.files and is_payload(path) and disk.nodes[path].mtime_ns > save.finished_ns
        for path in candidate.files
    )


def _adopt(own: Candidate, found: dict[str, Candidate], heirs: set[str]) -> None:
    others = [found[heir] for heir in heirs if heir in found]
    # A directory around it, or a fuller set of files beside it, is the save that it has become part of.
    if all(set(other.files) <= set(own.files) or other.path.startswith(own.path + "/") for other in others):
        for other in others:
            del found[other.path]
        found[own.path] = own


def _is_stripped(draft: Draft, previous: Known | None) -> bool:
    if not draft.claim.strips_old or previous is None:
        return False
    return sum(stamp.size for stamp in draft.stamps.values()) < 0.9 * sum(s.size for s in previous.files.values())


def _is_resumable(draft: Draft) -> bool:
    is_checkpoint = role_of(draft) == "resume" and not draft.claim.is_part
    return draft.state in ("finished", "settling") and is_checkpoint and not draft.is_weights_only()


def _is_final_model(draft: Draft, previous: Known | None, resumable_ns: int | None) -> bool:
    """A `model.pt` beside checkpoints. One that is saved again with no checkpoint in between is the checkpoint."""
    if resumable_ns is None or (previous and previous.finished_ns > resumable_ns):
        return False
    return draft.is_weights_only() and not draft.claim.is_part and draft.claim.role is None


def _with_strays(disk: Disk, save: Save, committed: Known | None, taken: Container[str]) -> Save:
    """A path that a manifest names is never loose, so until its name commits again it has to be kept with that."""
    if committed is None or save.state != "unfinished":
        return save
    strays = [path for path in committed.files if path not in taken and path in disk.nodes]
    return replace(save, files=tuple(sorted((*save.files, *strays))))


def _with_links(disk: Disk, save: Save, names: Collection[str]) -> Save:
    links = [(path, text) for path in save.files if (text := disk.nodes[path].target)]
    return replace(save, links=linked(links, save.path, names)) if links else save


def _dissolved(disk: Disk, save: Known, taken: Container[str]) -> list[Save]:
    """The same for a name that is no longer a save's: what has changed of its files would be kept nowhere."""
    nodes = {path: disk.nodes[path] for path in save.files if path in disk.nodes and path not in taken}
    strays = tuple(path for path, node in nodes.items() if node.kind != "dir" and node.stamp != save.files[path])
    if not strays:
        return []
    own = Candidate(save.path, save.series, strays, Claim(save.layout, step=save.step, role=save.role))
    return [describe(Draft(disk, own, strays, "unfinished", "it is no longer one save", save))]


def _places(disk: Disk, saves: Sequence[Save]) -> dict[str, str]:
    places = {path: save.path for save in saves if disk.is_file(save.path) for path in save.files}
    return places | {save.path: save.path for save in saves}


def _is_leaf(disk: Disk, path: str) -> bool:
    if disk.nodes[path].kind != "dir":
        return True
    return not (disk.files(path) or disk.directories(path) or path in disk.scan.unreadable)
