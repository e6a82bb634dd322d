"""Trainer pointers: links and small text files, outside any checkpoint, that name one."""

import json
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Final

from ckptsync.base.paths import parents
from ckptsync.detect import names
from ckptsync.detect.find import NOT_SEARCHED
from ckptsync.detect.layouts import ray, tensorflow
from ckptsync.detect.model import TrainerPointer
from ckptsync.detect.names import base, join, kind_of, parent
from ckptsync.detect.numbers import guessed_step, series_of, split_suffix
from ckptsync.detect.tree import Disk

_LARGEST: Final = 4096
_SUFFIXES: Final = ("", ".txt", ".dat", ".ptr", ".path", ".link", ".ref", ".tag", ".latest", ".last")
_POINTER_WORDS: Final = names.LATEST_WORDS | {"best"}
_PLAIN_WORDS: Final = (
    _POINTER_WORDS | names.CHECKPOINT_WORDS | names.COUNTER_WORDS | {"checkpointed", "path", "model", "from", "tag"}
)


class Places:
    """Finds the save that a trainer means by a path, a tag or a number."""

    def __init__(self, saves: Mapping[str, str], series: Collection[str]) -> None:
        """`saves` gives the `Save.path` for each save's directory, or for each of its files side by side."""
        self._saves = saves
        self._series = series
        self._by_step: dict[tuple[str, int | None], str] | None = None

    def exactly(self, path: str) -> str | None:
        return self._saves.get(path)

    def find(self, directory: str, text: str) -> str | None:
        return next((self._saves[path] for path in _readings(directory, text) if path in self._saves), None)

    def could_be(self, directory: str, text: str) -> bool:
        return any(series_of(path) in self._series for path in _readings(directory, text))

    def at_step(self, directory: str, step: int) -> str | None:
        if self._by_step is None:
            ordered = sorted(self._saves.items(), key=lambda item: (not names.is_export(base(item[1])), item))
            self._by_step = {(parent(path), guessed_step(base(path))): save for path, save in ordered}
        return self._by_step.get((directory, step))


def _readings(directory: str, text: str) -> Iterator[str]:
    yield posixpath.normpath(posixpath.join(directory, text))
    # The trainer's working directory, and where it mounts the run, are not ours to know.
    segments = posixpath.normpath(text).split("/")[-32:]
    for start in range(len(segments)):
        yield "/".join(segments[start:])
    yield join(directory, segments[-1])


def read_pointer(disk: Disk, path: str, places: Places, was_one: bool) -> TrainerPointer | None:
    node, name = disk.nodes[path], base(path)
    if node.kind == "symlink":
        named = _linked(disk, path, places, was_one)
        text = node.target or ""
    elif (
        name == ray.TRACKER or name == tensorflow.TRACKER or (node.size <= _LARGEST and (was_one or _may_be_one(path)))
    ):
        text = disk.text(path) or ""
        if text or not node.size:
            named = _named(disk, path, text.strip(), places, was_one)
        else:
            # Rewritten since the scan. Taken for loose, it would be mirrored with whatever it names by then.
            is_changing = disk.has_failed_reads and path not in disk.denied
            named = () if is_changing and (was_one or _is_known(name)) else None
    else:
        return None
    if named is None or any(name in NOT_SEARCHED for name in path.split("/")):
        return None
    return TrainerPointer(path, "symlink" if node.kind == "symlink" else "file", text, node.mode, node.mtime_ns, named)


def links_into_saves(
    disk: Disk, files: Sequence[str], places: Places, found: Sequence[TrainerPointer]
) -> tuple[TrainerPointer, ...]:
    """A link to a file within a checkpoint keeps that one too. One is enough for that, and the others stay loose."""
    taken = {pointer.path for pointer in found}
    first: dict[str, TrainerPointer] = {}
    for path in files:
        node = disk.nodes[path]
        if node.target is None or path in taken or any(name in NOT_SEARCHED for name in path.split("/")):
            continue
        if save := next(filter(None, map(places.exactly, parents(disk.link_target(path) or ""))), None):
            first.setdefault(save, TrainerPointer(path, "symlink", node.target, node.mode, node.mtime_ns, (save,)))
    return tuple(first.values())


def _may_be_one(path: str) -> bool:
    name = base(path)
    if _is_known(name):
        return True
    is_text = split_suffix(name)[1] in _SUFFIXES and kind_of(name) in ("text", "binary")
    return is_text and not any(map(names.is_dump_directory, path.split("/")[:-1]))


def _is_known(name: str) -> bool:
    """Whether the name alone says that it is a pointer."""
    said = names.stem_words(name)
    return bool(said & _POINTER_WORDS) and said <= _PLAIN_WORDS and split_suffix(name)[1] in (*_SUFFIXES, ".json")


def _is_slot(name: str) -> bool:
    said = {word for word in names.words(name) if len(word) > 1}
    return bool(said) and said <= names.LATEST_WORDS | names.CHECKPOINT_WORDS | {"slot"}


def _linked(disk: Disk, path: str, places: Places, was_one: bool) -> tuple[str, ...] | None:
    first = target = disk.link_target(path)
    for _ in range(8):
        if target is None:
            return None
        if save := places.exactly(target):
            return (save,)
        if target not in disk.nodes or disk.nodes[target].kind != "symlink":
            break
        target = disk.link_target(target)
    if first is None or (target and target in disk.nodes and disk.nodes[target].kind != "symlink"):
        # Caught between two saves, a name that is used again may not yet have been seen as a checkpoint.
        is_to_a_slot = _is_known(base(path)) and _is_slot(base(target or ""))
        return () if first and (is_to_a_slot or places.could_be("", first)) else None
    is_named = _is_known(base(path)) or kind_of(base(path)) == "weights"
    return () if was_one or is_named or places.could_be("", first) else None


def _named(disk: Disk, path: str, text: str, places: Places, was_one: bool) -> tuple[str, ...] | None:
    """The saves that a text file names; none if it is a pointer all the same; None if it is not one."""
    directory, name = parent(path), base(path)
    if name == ray.TRACKER:
        listing = disk.read(path, ray.snapshot)
        listed = tuple(join(directory, entry) for entry in listing.names) if listing else ()
        return listed if listed and places.exactly(listed[0]) else ()
    if name == tensorflow.TRACKER and (index := tensorflow.index_named(text)):
        return _one(places.find(directory, index))
    is_known = _is_known(name)
    if not text:
        return () if is_known or was_one or name == tensorflow.TRACKER else None
    if name.endswith(".json"):
        found = next((save for value in _strings(text) if (save := places.find(directory, value))), None)
        return _one(found) if found or was_one else None
    is_number = bool(re.fullmatch("[0-9]{1,18}", text))
    if is_number and not (is_known or was_one):
        return None  # A process id or a count may equal a step by chance.
    if save := places.find(directory, text) or (places.at_step(directory, int(text)) if is_number else None):
        return (save,)
    if "\n" in text or (is_number and not was_one and not names.stem_words(name) & names.LATEST_WORDS):
        return None
    return (
        ()
        if was_one or places.could_be(directory, text) or (is_known and " " not in text and not _is_float(text))
        else None
    )


def _is_float(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]*\.[0-9]+(?:e-?[0-9]+)?", text))


def _one(save: str | None) -> tuple[str, ...]:
    return (save,) if save else ()


def _strings(text: str) -> Sequence[str]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return ()
    values = document.values() if isinstance(document, dict) else [document]
    return [value for value in values if isinstance(value, str) and value]
