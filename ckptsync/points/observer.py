"""Turns scans into moves: what has been written since the last one, and what each small file then held."""

import io
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

from ckptsync.base.paths import link_stays_inside, parents
from ckptsync.detect import formats, names
from ckptsync.detect.find import NOT_SEARCHED
from ckptsync.detect.model import Detected, Opener, Save, TrainerPointer
from ckptsync.detect.names import base, is_payload, kind_of, parent
from ckptsync.detect.runs import role_in_run
from ckptsync.detect.shape import is_by_product
from ckptsync.disk.scan import Node, Scan, has_moved
from ckptsync.format.pointer import Entry
from ckptsync.points.move import Move

LARGEST_STATE_FILE = 1 << 20
MOST_STATE_FILES: Final = 64
_MOST_READ_A_SCAN: Final = 256
_ONE_WRITE: Final = 1.0
_MOST_OPENED: Final = 4


@dataclass(frozen=True)
class Sight:
    scan: Scan
    detected: Detected
    at: float
    """When the scan began, by the steady clock."""
    entry_of: Callable[[Save], Entry | None]


@dataclass
class News:
    saves: list[Move] = field(default_factory=list)
    files: list[Move] = field(default_factory=list)
    undone: list[Move] = field(default_factory=list)
    """Checkpoints that have turned out to be no new saves."""
    chatter: set[str] = field(default_factory=set)


class Observer:
    def __init__(self, opener: Opener) -> None:
        self.scans = 0
        self.saves: dict[str, Move] = {}
        """By path, the last move of each checkpoint on disk."""
        self._opener = opener
        self._earlier: dict[str, Move] = {}
        self._files: dict[str, Move] = {}
        self._vanished: dict[Move, list[Node]] = {}
        self._nodes: Mapping[str, Node] = {}
        self._detected: Detected | None = None
        self._last_at: float | None = None
        self._last_save_at = -math.inf
        self._offset = 0.0
        """From an mtime to the steady clock."""

    @property
    def small_files(self) -> dict[str, TrainerPointer]:
        """As they were last read."""
        return {path: move.file for path, move in self._files.items() if move.file}

    def look(self, sight: Sight, is_open: Callable[[Move], bool], noisy: Collection[str]) -> News:
        """Blocks while it reads. `noisy` are the roles of files that are not worth reading."""
        news = News()
        if sight.detected is self._detected:  # Nothing but logs has changed.
            self._last_at, self.scans = sight.at, self.scans + 1
            return news
        self._detected = sight.detected
        self._set_clock(sight)
        here = {save.path: save for save in sight.detected.saves if _may_be_in_a_save(save)}
        for save in here.values():
            self._look_at_save(sight, save, is_open, news)
        gone = [move for path, move in self.saves.items() if path not in here]
        exports = {save.path for save in sight.detected.saves} - here.keys()
        news.undone += [move for move in gone if move.path in exports or _was_no_save(move, news.saves)]
        for move in gone:
            del self.saves[move.path]
            self._earlier.pop(move.path, None)
        news.undone += self._renamed((move for move in gone if move not in news.undone), sight)
        self._look_at_files(sight, noisy, news)
        self._last_save_at = max([self._last_save_at, *(move.start for move in news.saves)])
        self._nodes, self._last_at, self.scans = sight.scan.nodes, sight.at, self.scans + 1
        return news

    def _renamed(self, gone: Iterable[Move], sight: Sight) -> list[Move]:
        """Of those that were settling. A walk during the rename finds neither name, so the next is asked too."""
        settling = ((move, move.save) for move in gone if move.save and not move.is_whole)
        vanished = {move: [self._nodes[path] for path in save.files] for move, save in settling}
        sought = self._vanished | vanished
        found = [sight.scan.nodes[path] for save in (sight.detected.saves if sought else ()) for path in save.files]
        renamed = [move for move, nodes in sought.items() if has_moved(nodes, found)]
        self._vanished = {move: nodes for move, nodes in vanished.items() if move not in renamed}
        return renamed

    def _time_of(self, sight: Sight, mtime_ns: int) -> float:
        """What was filled under a temporary name may be far older than the last scan, but not than the last save."""
        at = mtime_ns / 1e9 + self._offset
        return max(at, min(self._last_save_at, sight.at)) if self.scans else at

    def _set_clock(self, sight: Sight) -> None:
        """The newest change was made since the last scan, whatever a file server's clock says."""
        nodes = sight.scan.nodes.items()
        changed = (
            node.mtime_ns
            for path, node in nodes
            # A clock that is set back gives every file a new `changed_at`, and their mtimes then lie ahead.
            if node.changed_at >= sight.scan.at and not ((old := self._nodes.get(path)) and old.stamp == node.stamp)
        )
        age = sight.scan.at - max(changed, default=sight.scan.at * 1e9) / 1e9
        error = 0.0 if self._last_at is None else age - max(-_ONE_WRITE, min(age, sight.at - self._last_at))
        self._offset = sight.at - sight.scan.at + error

    def _look_at_save(self, sight: Sight, save: Save, is_open: Callable[[Move], bool], news: News) -> None:
        entry = sight.entry_of(save) if save.state == "finished" else None
        mtime_ns, move = entry.finished_ns if entry else save.finished_ns, self.saves.get(save.path)
        earlier = self._earlier.get(save.path)
        if move and move.mtime_ns == mtime_ns:
            move.save, move.is_whole = save, move.is_whole or save.state == "finished"
            move.is_guess |= save.is_guess
            move.is_marked |= save.is_marked
            return
        if move and earlier and earlier.mtime_ns == mtime_ns:  # It was touched, or saved again with the same bytes.
            news.undone.append(move)
            self.saves[save.path] = self._earlier.pop(save.path)
            return
        nodes = [sight.scan.nodes[path] for path in save.files]
        if move and move.save and self._goes_on(move, move.save, save, sight, is_open):
            move.replaces = move.replaces or (move.version if move.is_whole else None)
            move.end, move.mtime_ns, move.has_state, move.is_released = (
                max(self._time_of(sight, mtime_ns), move.end),
                mtime_ns,
                None,
                False,
            )
        else:
            if move and move.is_whole:
                self._earlier[save.path] = move
            move = self._new_move(sight, save, mtime_ns)
            move.is_released, move.was_cut_short = bool(entry and not entry.held), bool(entry and entry.cut_short)
            if part := self._earlier_part_of(save, sight):
                move.replaces = part.version if part.is_whole else part.replaces
                move.start, move.scan = min(move.start, part.start), part.scan
                news.undone.append(part)
            self.saves[save.path] = move
            news.saves.append(move)
        move.save, move.is_whole, move.size = save, save.state == "finished", sum(node.size for node in nodes)
        move.is_guess, move.is_marked = save.is_guess, save.is_marked

    def _new_move(self, sight: Sight, save: Save, mtime_ns: int) -> Move:
        if (file := self._files.get(save.path)) and file.mtime_ns == mtime_ns:  # It had passed for a loose file.
            return Move(save.path, file.start, file.end, mtime_ns, file.scan)
        nodes, before = sight.scan.nodes, self._nodes
        files = (path for path in save.files if nodes[path].kind == "file")
        written = (
            nodes[path].mtime_ns for path in files if path not in before or before[path].stamp != nodes[path].stamp
        )
        # It may have been filled under a temporary name, and have begun long before the last scan.
        end = self._time_of(sight, mtime_ns)
        start = end - max(0, mtime_ns - min(written, default=mtime_ns)) / 1e9
        return Move(
            save.path, max(start, min(end, self._last_save_at)) if self.scans else start, end, mtime_ns, self.scans
        )

    def _earlier_part_of(self, save: Save, sight: Sight) -> Move | None:
        """Of files side by side, the one that names the save may come last."""
        part = next((self.saves[path] for path in save.files if path != save.path and path in self.saves), None)
        if part is None or part.save is None:
            return None
        node, before = sight.scan.nodes[part.path], self._nodes.get(part.path)
        return part if not part.is_whole or (before and before.stamp == node.stamp) else None

    def _goes_on(self, move: Move, before: Save, save: Save, sight: Sight, is_open: Callable[[Move], bool]) -> bool:
        """Whether the change is more of one save, and not the next under the same name."""
        if not (move.is_whole or before.state == "settling"):
            return move.number is not None or is_open(move)
        nodes, old = sight.scan.nodes, self._nodes
        files = (path for path in before.files if old[path].kind == "file")
        has_grown = set(before.files) < set(save.files) and all(old[path].stamp == nodes[path].stamp for path in files)
        return has_grown or (not move.is_whole and move.number is not None)

    def _look_at_files(self, sight: Sight, noisy: Collection[str], news: News) -> None:
        nodes, before = sight.scan.nodes, self._nodes
        pointers = {pointer.path: pointer for pointer in sight.detected.pointers}
        changed = [
            path
            for path in (*pointers, *sight.detected.loose)
            if (node := nodes[path]) is not (old := before.get(path))
            and (old is None or (old.stamp, old.target) != (node.stamp, node.target))
            and (path in pointers or self._may_be_state(path, node))
        ]
        self._files = {path: move for path, move in self._files.items() if path in nodes or move.end > sight.at - 60}
        roles = Counter(map(role_in_run, changed))
        news.chatter = {role for role, count in roles.items() if count > MOST_STATE_FILES and self.scans}
        changed.sort(key=lambda path: -nodes[path].mtime_ns)
        changed = [path for path in changed if role_in_run(path) not in news.chatter][:_MOST_READ_A_SCAN]
        for path in reversed(changed):
            self._look_at_file(sight, path, pointers.get(path), role_in_run(path) not in noisy, news)
        for path, pointer in pointers.items():
            if (move := self._files.get(path)) and move.file and move.file.text == pointer.text and pointer.names:
                move.file = pointer  # What it names may have come only now.

    def _may_be_state(self, path: str, node: Node) -> bool:
        name = base(path)
        if node.kind == "dir" or kind_of(name) == "log" or names.is_media(name) or names.is_written_by_hand(name):
            return False
        if any(above in self.saves or base(above) in NOT_SEARCHED for above in parents(path)):
            return False
        if any(map(names.without_temporary_word, path.split("/"))):
            return False
        if node.target is not None:
            return link_stays_inside(path, node.target)
        if node.size > LARGEST_STATE_FILE:
            is_data = names.stem_words(name) <= {"shard", "chunk", "part", "of"} or names.is_result(path)
            return kind_of(name) == "binary" and not (is_data or is_by_product(role_in_run(path)))
        return not ("*" in (role := role_in_run(path)) and (is_by_product(role) or names.is_result(path)))

    def _look_at_file(self, sight: Sight, path: str, pointer: TrainerPointer | None, reads: bool, news: News) -> None:
        node, last = sight.scan.nodes[path], self._files.get(path)
        at = self._time_of(sight, node.mtime_ns)
        file, is_whole = self._read(path, node) if reads and node.size <= LARGEST_STATE_FILE else (None, True)
        if pointer and file and pointer.text == file.text:
            file = pointer
        if not is_whole and file is None:
            return  # It has changed again, as the next scan shows.
        if file and not file.text and (pointer or (last and (last.size or not last.is_whole))):
            is_whole = False
        if last and not last.is_past and self._is_one_write(last, node, file, at):
            move = last
        else:
            move = self._files[path] = Move(path, at, at, node.mtime_ns, self.scans)
            move.is_new = last is None
            move.is_rewrite = bool(last and last.file and file and last.file.text == file.text)
            news.files.append(move)
        move.end, move.mtime_ns, move.size, move.file, move.is_whole = at, node.mtime_ns, node.size, file, is_whole
        move.is_large = node.size > LARGEST_STATE_FILE

    def _is_one_write(self, last: Move, node: Node, file: TrainerPointer | None, at: float) -> bool:
        if node.size > LARGEST_STATE_FILE:
            pause = 10 * _ONE_WRITE if last.end >= self._last_save_at else _ONE_WRITE / 10
            return not last.is_whole or (node.size > last.size and at - last.end < pause)
        is_longer = bool(last.file and file and file.text.startswith(last.file.text) and node.size > last.size)
        is_filled = not last.size and bool(node.size) and at - last.end < 10 * _ONE_WRITE
        return (
            not last.is_whole
            or is_filled
            or (is_longer and at - last.end < _ONE_WRITE and last.end >= self._last_save_at)
        )

    def _read(self, path: str, node: Node) -> tuple[TrainerPointer | None, bool]:
        if node.target is not None:
            return TrainerPointer(path, "symlink", node.target, node.mode, node.mtime_ns, ()), True
        try:
            with self._opener(path) as file:
                data = file.read(node.size + 1)
        except OSError:
            return None, False
        if len(data) != node.size:
            return None, False
        text = data.decode(errors="surrogateescape")
        is_whole = formats.check(path, io.BytesIO(data), len(data)).state != "torn"
        return TrainerPointer(path, "file", text, node.mode, node.mtime_ns, ()), is_whole

    def look_for_state(self, moves: Iterable[Move]) -> None:
        """Blocks. Sets `has_state`, by the names of a checkpoint's files or by what torch.save put in them."""
        for move in moves:
            if move.save and move.has_state is None and move.is_whole:
                files = move.save.files
                torch_files = [path for path in files if kind_of(base(path)) == "weights"][:_MOST_OPENED]
                is_named = any(is_payload(path) and names.is_training_state(path) for path in files)
                move.has_state = is_named or any(map(self._holds_an_optimizer, torch_files))

    def _holds_an_optimizer(self, path: str) -> bool:
        with suppress(OSError, formats.Malformed), self._opener(path) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            return formats.purpose(file, size) == "state"
        return False


def _may_be_in_a_save(save: Save) -> bool:
    if save.is_temporary and save.state != "finished":
        return False
    return save.role == "resume" or (save.role == "export" and not any(map(names.is_export, save.path.split("/"))))


def _was_no_save(gone: Move, new: Iterable[Move]) -> bool:
    """One that is deleted before it has settled still shows what a save is made of. Not so one that is renamed."""
    if gone.is_whole or gone.save is None:
        return False
    is_renamed = any(parent(move.path) == parent(gone.path) and move.number == gone.number for move in new)
    return gone.save.state != "settling" or is_renamed
