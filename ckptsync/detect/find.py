"""Which directories and files of a scan are checkpoints, finished or not."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Final

from ckptsync.base.paths import parents
from ckptsync.detect import follower, formats, layouts, names, side_by_side
from ckptsync.detect.claim import Candidate, Claim
from ckptsync.detect.flags import Globs
from ckptsync.detect.layouts import accelerate, explicit, huggingface, keras, marked, nemo, tensorflow
from ckptsync.detect.layouts.declared import Declared
from ckptsync.detect.model import Context, Known
from ckptsync.detect.names import base, is_counted, is_helper, is_payload, join, kind_of, parent, words
from ckptsync.detect.numbers import numbers_in, pattern, serial_number, series_now, series_of, split_suffix
from ckptsync.detect.shape import is_by_product
from ckptsync.detect.tree import Disk
from ckptsync.disk.excludes import final_name

# Experiment trackers keep copies of checkpoints, and links to them. Packages ship weights.
NOT_SEARCHED: Final = ("wandb", "mlruns", "site-packages")
_SHORTER_THAN_A_HEADER: Final = 512


class Finder:
    def __init__(
        self,
        disk: Disk,
        markers: Sequence[str],
        globs: Globs,
        declared: Declared,
        known: Iterable[Known],
        context: Context,
    ) -> None:
        self._disk = disk
        self._markers = markers
        self._globs = globs
        self._offered = offered = context.offered
        self._companions = set(context.companions)
        self._certain = {"" if path == "." else path for path in offered}
        """Checkpoints whatever their names and the flags say: node 0 has offered them, or the API saved them."""
        self._certain.update(parent(path) for path in disk.nodes if path.endswith(explicit.MARKER))
        self._certain.update(filter(declared.has, disk.nodes if declared else ()))
        self._declared = declared
        self._above_certain = {above for path in self._certain if path for above in ("", *parents(path))}
        self._directory_series: set[str] = set()
        self._file_series: dict[str, str] = {}
        """By the pattern of any file of a save: `optim_*.pt` belongs to `model_*.pt`."""
        for save in known:
            if save.layout == "companion":
                self._companions.update(map(series_of, save.files))
            if save.path in save.files:
                self._file_series |= {series_of(path): save.series for path in save.files}
            else:
                self._directory_series.add(save.series)

    def candidates(self) -> Iterator[Candidate]:
        if whole_run := self._as_checkpoint("", among_dumps=False):
            yield whole_run
            return
        pending = [("", False)]
        for directory, among_dumps in pending:
            yield from self._files_in(directory, among_dumps)
            rest = []
            for name in self._disk.directories(directory):
                path = join(directory, name)
                if name in NOT_SEARCHED and not self._globs:
                    continue
                if found := self._as_checkpoint(path, among_dumps):
                    self._directory_series.add(found.series)
                    yield found
                else:
                    rest.append(path)
            for path in rest:
                name = base(path)
                # Half filled or half deleted under a temporary name, its files must not pass for loose ones.
                kinds = {series_of(path), series_of(join(directory, names.without_temporary_word(name) or name))}
                if not self._globs and kinds & self._directory_series and self._may_be_next(path):
                    yield self._directory(path, None)
                else:
                    is_dump = names.is_dump_directory(name) or (among_dumps and not names.is_container(name))
                    pending.append((path, is_dump))

    def _as_checkpoint(self, directory: str, among_dumps: bool) -> Candidate | None:
        is_chosen = self._globs.match(directory) or directory in self._certain
        if not is_chosen and (self._globs or directory in self._above_certain):
            return None
        claim = next((found for layout in layouts.DIRECTORY_LAYOUTS if (found := layout(self._disk, directory))), None)
        if is_chosen:
            return self._directory(directory, claim)
        if claim or marked.claim(self._disk, directory, self._markers):
            # A run may end by writing a marker, or one more save, into its own directory.
            is_run = not is_counted(base(directory)) and any(map(is_counted, self._subdirectories(directory, claim)))
            return None if is_run else self._directory(directory, claim)
        return self._directory(directory, None) if directory and self._looks_like_one(directory, among_dumps) else None

    def _subdirectories(self, directory: str, claim: Claim | None) -> Iterable[str]:
        return self._disk.directories(directory) if claim else map(base, self._disk.tree(directory)[1:])

    def _looks_like_one(self, directory: str, among_dumps: bool) -> bool:
        """For a directory of no known layout."""
        name, disk = base(directory), self._disk
        said = words(name)
        if names.is_dump_directory(name):
            return False
        if names.is_state_directory(name) and self._is_one_state(directory):
            return True
        in_container = names.is_container(base(parent(directory)))
        is_plain = is_counted(name) and not said & (names.RUN_WORDS - {"run"})
        is_likely = is_plain or (in_container and names.is_serial(name))
        is_slot = bool(said & names.SLOT_WORDS) or name.endswith(".ckpt")
        if not (is_likely or is_slot or names.is_serial(name) or self._markers or self._has_only_parts(directory)):
            return False
        files = disk.below(directory)
        has_logs = ".hydra" in disk.directories(directory) or any(kind_of(base(path)) == "log" for path in files)
        if (has_logs and not is_plain and not is_slot) or self._holds_saves(directory):
            return False
        own = [path for path in files if not is_by_product(path[len(directory) + 1 :])]
        if any(self._is_weights(path, among_dumps) for path in own) or any(self._parts(directory)):
            return True
        if among_dumps and not said & names.CHECKPOINT_WORDS:
            return False
        kinds = {kind_of(base(path)) for path in own}
        is_begun = not files or (kinds == {"config"} and own == files)
        if is_plain and said & names.CHECKPOINT_WORDS:
            return bool(own) or is_begun
        if is_likely:
            return bool(kinds & {"weights", "binary"}) or is_begun
        if directory.isdigit():
            return any(file.endswith((".bin", *names.TORCH_SUFFIXES)) for file in map(base, own))
        return is_slot and in_container and is_begun

    def _is_one_state(self, directory: str) -> bool:
        """Several files of training state, and none that counts saves."""
        files = self._disk.files(directory)
        is_flat = not self._disk.directories(directory) and not any(numbers_in(name).counters for name in files)
        return is_flat and sum(map(is_payload, files)) > 1 and any(map(is_helper, files))

    def _may_be_next(self, directory: str) -> bool:
        """For a directory that is named like a save beside it. Samples may be drawn at steps that are not saved."""
        files = self._disk.below(directory)
        has_only_samples = bool(files) and all(names.is_media(base(path)) for path in files)
        return not (has_only_samples or directory in self._above_certain or self._holds_saves(directory))

    def _has_only_parts(self, directory: str) -> bool:
        """`model/` and `optimizer/`, each a checkpoint by its own layout, are one save."""
        inner = self._disk.directories(directory)
        is_named = bool(inner) and all(words(name) and words(name) <= names.PART_WORDS for name in inner)
        return is_named and any(self._parts(directory))

    def _holds_saves(self, directory: str) -> bool:
        """Whether what is in it has steps or slots of its own, so that it is a run and not a save."""
        disk, name = self._disk, base(directory)
        step, is_plain = serial_number(name), is_counted(name)
        # `bert_ep3` and `final_run` may be runs, though `ep3` and `final` are saves.
        is_pure = words(name) <= names.TRAINING_WORDS | {"global"} or bool(words(name) & names.CHECKPOINT_WORDS)
        is_vague = not (is_pure and (is_plain or words(name) & names.SLOT_WORDS))
        for inner in disk.tree(directory):
            weights = [file for file in disk.files(inner) if kind_of(file) == "weights"]
            subdirectories = [child for child in disk.directories(inner) if not names.is_dump_directory(child)]
            children = [child for child in (*weights, *subdirectories) if not child.startswith("custom_checkpoint_")]
            for child in filter(is_counted, children):
                may_be_a_rank = (
                    disk.is_file(join(inner, child)) and not is_vague and not words(child) & names.COUNTER_WORDS
                )
                if not is_plain or (serial_number(child) != step and not may_be_a_rank):
                    return True
            if is_vague:
                # `model_0.pt` and `model_1.pt` may be two ranks' files; `model_0.pt` and `model_50.pt` are not.
                numbers = {serial_number(file) for file in weights if words(file) & names.PART_WORDS} - {step}
                has_steps = any((number or 0) >= max(len(weights), 2) for number in numbers)
                has_slots = any(words(child) & names.SLOT_WORDS for child in children)
                if has_steps or has_slots or any(map(_may_hold_a_run, subdirectories)):
                    return True
            if inner != directory and base(inner).isdigit() and "_CHECKPOINT_METADATA" in disk.files(inner):
                return True
        return False

    def _parts(self, directory: str) -> Iterator[tuple[str, Claim]]:
        for inner in self._disk.tree(directory)[1:]:
            for layout in layouts.PART_LAYOUTS:
                if found := layout(self._disk, inner):
                    yield inner, found
                    break
            if found := marked.claim(self._disk, inner, self._markers):
                yield inner, found

    def _directory(self, directory: str, claim: Claim | None) -> Candidate:
        disk = self._disk
        parts = list(self._parts(directory))
        claim = claim or self._unknown(directory)
        claims = [part for _, part in parts]
        if self._markers and claim.layout != "explicit":
            if own := marked.claim(disk, directory, self._markers):
                # The user's marker replaces the layout's, but a file list still has to add up.
                claims += [claim] if claim.signal else []
                claim = replace(claim, layout="marker", lacks="", unproven="", signal=own.signal, markers=own.markers)
            elif not self._is_made_of(directory, [path for path, part in parts if part.layout == "marker"]):
                claim = replace(claim, lacks=f"{' or '.join(self._markers)} is missing")
        tree = disk.tree(directory)
        temporaries = [
            join(inner, name) for inner in tree for name in disk.excluded(inner) if final_name(name) is not None
        ]
        path = directory or "."
        if disk.share == "follower" and claim.layout != "explicit":
            claim = follower.own_part(claim, is_vouched=self._offered.get(path, False))
            claims = list(map(follower.own_part, claims))
        claim = nemo.amend(disk, path, claim)
        obsolete = {file for each in (claim, *claims) for file in each.obsolete}
        files = tuple(file for file in disk.below(directory) if file not in obsolete)
        return Candidate(path, series_of(path), files, claim, tuple(tree), tuple(claims), tuple(temporaries))

    def _is_made_of(self, directory: str, parts: Sequence[str]) -> bool:
        inside = {path for part in parts for path in self._disk.below(part)}
        has_all = {join(directory, name) for name in self._disk.directories(directory)} <= set(parts)
        return (
            bool(parts) and has_all and all(path in inside for path in self._disk.below(directory) if is_payload(path))
        )

    def _unknown(self, directory: str) -> Claim:
        disk, skip = self._disk, len(join(directory, ""))
        files = [path for path in disk.below(directory) if not is_by_product(path[skip:])]
        payload = files if self._globs else [path for path in files if is_payload(path)]
        if not payload or (not self._globs and all(map(is_helper, payload))):
            return Claim("directory", "has no weights yet", is_part=bool(payload))
        if huggingface.may_be_begun(disk, directory):
            return Claim("directory", unproven="trainer_state.json is missing")
        if accelerate.may_be_begun(disk, directory):
            return Claim("directory", unproven="lacks random_states_0.pkl")
        exported = [join(directory, name) for name in huggingface.export_files(disk, directory)]
        found = huggingface.claim_export(disk, exported) if exported else None
        if found and (found.lacks or set(payload) <= set(exported)):
            return found
        return Claim("directory")

    def _files_in(self, directory: str, among_dumps: bool) -> Iterator[Candidate]:
        disk = self._disk
        if not disk.files(directory):
            return
        groups = tensorflow.bundles(disk, directory)
        groups += filter(None, (huggingface.export_files(disk, directory), keras.backup_files(disk, directory)))
        taken = {name for members in groups for name in members}
        free = [name for name in disk.files(directory) if name not in taken and disk.is_file(join(directory, name))]
        companions = {name for name in free if self._stands_alone(join(directory, name))}
        groups += side_by_side.by_step(companions)
        free = [name for name in free if name not in companions]
        weights = {name for name in free if self._is_weights(join(directory, name), among_dumps)}
        weights.update(self._just_opened(directory, free, weights))
        groups += side_by_side.group(
            weights,
            (name for name in free if name not in weights),
            lambda name: self._file_series.get(series_of(join(directory, name))),
        )
        temporaries: dict[side_by_side.Key, list[str]] = {}
        for name in disk.excluded(directory):
            if (final := final_name(name)) and kind_of(final) == "weights":
                temporaries.setdefault(side_by_side.key_of(final), []).append(join(directory, name))
        # The fullest first, so that a save under way joins the series of which it is a part.
        for members in sorted(groups, key=lambda members: (-len(members), members)):
            files = tuple(join(directory, name) for name in members)
            if not self._globs or any(map(self._globs.match, files)):
                yield self._side_by_side(files, tuple(temporaries.get(side_by_side.key_of(members[0]), ())))

    def _stands_alone(self, path: str) -> bool:
        """Were it to join its neighbours, their saves would have other files than before."""
        return series_of(path) in self._companions or bool(self._declared and self._declared.has(path))

    def _is_weights(self, path: str, among_dumps: bool) -> bool:
        """By its name where that is plain, and else by what torch.save put in it."""
        name = base(path)
        kind, said, suffix = kind_of(name), words(name), split_suffix(name)[1]
        if (
            self._globs.match(path)
            or path in self._certain
            or (is_payload(name) and series_of(path) in self._file_series)
        ):
            return True
        if kind == "dump":
            return suffix in names.TORCH_SUFFIXES and self._disk.read(path, formats.purpose) == "state"
        if not is_payload(name) or (kind == "binary" and name.startswith(".")):
            return False
        if among_dumps:
            if kind == "binary" or said & (names.CHECKPOINT_WORDS | {"model", "optimizer"}):
                return kind == "weights"
            purpose = self._disk.read(path, formats.purpose) if said & names.TRAINING_WORDS else "data"
            return purpose in ("state", "model") or (purpose is None and bool(said & names.SLOT_WORDS))
        in_container = names.is_container(base(parent(path)))
        if kind == "weights":
            if names.stem_words(name) <= {"shard", "chunk", "part", "of"} and numbers_in(name).ranked:
                return in_container  # Or it is a piece of a data set.
            is_plain = in_container or suffix not in names.TORCH_SUFFIXES or bool(said & names.TRAINING_WORDS)
            return is_plain or self._disk.read(path, formats.purpose) != "data"
        is_named = bool(numbers_in(name).counters) or bool(suffix and said & names.SLOT_WORDS)
        if is_named and in_container and self._disk.nodes[path].size > 256:
            return True
        return suffix not in (".npy", ".npz") and self._disk.read(path, formats.purpose) not in (None, "data")

    def _just_opened(self, directory: str, free: Iterable[str], weights: Iterable[str]) -> Iterator[str]:
        """Those too short to show what they are, but named like others that do."""
        patterns = set(map(pattern, weights))
        for name in free if patterns else ():
            path = join(directory, name)
            is_short = is_payload(name) and self._disk.nodes[path].size < _SHORTER_THAN_A_HEADER
            if is_short and pattern(name) in patterns and self._disk.read(path, formats.purpose) is None:
                yield name

    def _side_by_side(self, files: tuple[str, ...], temporaries: tuple[str, ...]) -> Candidate:
        main = files[0]
        claim = next((found for layout in layouts.FILES_LAYOUTS if (found := layout(self._disk, files))), None)
        if series_of(main) in self._companions:
            claim = Claim("companion", listed=files, is_part=True)
        elif claim is None and all(map(is_helper, files)):
            claim = Claim("files", "has no weights beside it", is_part=True)
        elif claim is None:
            is_alone = len(files) == 1 and not side_by_side.is_part(base(main))
            claim = Claim("file" if len(files) == 1 else "files", alone=is_alone, listed=files)
        if self._disk.share == "follower":
            claim = follower.own_part(claim)
        patterns = [series_of(path) for path in files]
        series = next((self._file_series[key] for key in patterns if key in self._file_series), patterns[0])
        series = series_now(main, series)  # Two models must not meet in one series through `optim_*.pt`.
        for key in patterns:
            self._file_series.setdefault(key, series)
        return Candidate(main, series, files, nemo.amend(self._disk, main, claim), temporaries=temporaries)


def _may_hold_a_run(name: str) -> bool:
    """`checkpoints` or `10-11-12`; but `0` and `rank_0` may hold one process's part of a save."""
    numbers = numbers_in(name)
    return bool(words(name) & {"checkpoints", "ckpts"}) or (len(numbers.counters) > 1 and not numbers.ranked)
