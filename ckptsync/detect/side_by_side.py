"""Which files of one directory make one save: `model_100.pt` and `optim_100.pt`, but not `last.pt` and `best.pt`."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Final

from ckptsync.detect import names
from ckptsync.detect.names import is_helper, kind_of, stem_words
from ckptsync.detect.numbers import NAMES_CACHED, numbers_in, pattern, series_of, split_suffix, which_model

Key = tuple[object, ...]
SeriesKnown = Callable[[str], str | None]
"""Gives the series that a file of this name has been a part of."""

_COMPANION_WORDS: Final = names.PART_WORDS | {"meta", "metadata", "config", "args", "trainer", "training", "info"}
_VERSION: Final = re.compile(r"-v[0-9]+(?=\.ckpt\Z)")
"""Lightning adds one where a name is taken."""


@lru_cache(NAMES_CACHED)
def key_of(name: str) -> Key:
    """Equal for the files of one save."""
    counters = tuple(number.text.lstrip("0") for number in numbers_in(name).counters)
    is_exported = split_suffix(name)[1] in names.EXPORT_SUFFIXES
    return counters, stem_words(name) & names.SLOT_WORDS, is_exported, *_VERSION.findall(name)


def is_part(name: str) -> bool:
    """Whether the name suggests that other files belong with it."""
    said = stem_words(name)
    return bool(said & names.PART_WORDS) or numbers_in(name).ranked


def group(weights: Iterable[str], others: Iterable[str], series_known: SeriesKnown) -> list[list[str]]:
    """The saves among `weights`, each with its main file first, and with those of `others` that go with it."""
    by_key: dict[Key, list[str]] = defaultdict(list)
    for name in weights:
        by_key[key_of(name)].append(name)
    groups = {key: _split(sorted(members, key=_precedence), series_known) for key, members in by_key.items()}
    saves = [members for found in groups.values() for members in found]
    numbered = [members for members in saves if numbers_in(members[0]).counters]
    by_stem = {stem: members for members in numbered for stem in (members[0], split_suffix(members[0])[0])}
    by_model = {(key_of(members[0]), which_model(members[0])): members for members in saves}
    for name in others if groups else ():
        if kind_of(name) not in ("log", "dump") and (found := groups.get(key_of(name))):
            if namesake := by_stem.get(split_suffix(name)[0]):
                namesake.append(name)
                continue
            owner = by_model.get((key_of(name), which_model(name)), found[-1])
            if _accompanies(name, owner[0]):
                owner.append(name)
    return saves


def by_step(names: Iterable[str]) -> list[list[str]]:
    """Each name's ranks together."""
    groups: dict[Key, list[str]] = defaultdict(list)
    for name in sorted(names):
        groups[pattern(name), *key_of(name)].append(name)
    return list(groups.values())


def _precedence(name: str) -> tuple[bool, bool, bool, str]:
    said = stem_words(name)
    return is_helper(name), "ema" in said, "model" not in said, name


def _split(members: list[str], series_known: SeriesKnown) -> list[list[str]]:
    if len(members) == 1:
        return [members]
    if len(set(map(pattern, members))) < len(set(map(series_of, members))):
        # Two folds at one epoch are two saves, each with its own optimizer.
        models: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in members:
            models[which_model(name)].append(name)
        if len(models) > 1:
            return [save for names_of_one in models.values() for save in _split(names_of_one, series_known)]
    if numbers_in(members[0]).counters:
        # Two validations in one epoch differ only in their metric.
        unranked = [name for name in members if not numbers_in(name).ranked]
        patterns = Counter(map(pattern, unranked))
        is_repeated = bool(patterns) and min(patterns.values()) > 1
        return [[name] for name in members] if is_repeated else [members]
    # A fixed name that does not sound like a part, such as `pretrained.pt`, is a save of its own.
    parts = [name for name in members if is_part(name)]
    wholes = [name for name in members if not is_part(name)]
    if parts and wholes and all(is_helper(name) or "ema" in stem_words(name) for name in parts):
        # Were a new neighbour to take the optimizer over, it would be asked for the files of the first owner.
        known = [name for name in wholes if series_known(name) and series_known(name) == series_known(parts[0])]
        owner = max(known or wholes, key=lambda name: bool(stem_words(name) & names.CHECKPOINT_WORDS))
        wholes.remove(owner)
        parts.insert(0, owner)
    return [[name] for name in wholes] + ([parts] if parts else [])


def _accompanies(name: str, main: str) -> bool:
    if numbers_in(main).counters:
        return bool(stem_words(name) & _COMPANION_WORDS)
    return is_part(main) and names.is_essential(name)
