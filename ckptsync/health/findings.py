"""Sums up the scans of a checkpoint's files, and then those of its nodes. No I/O."""

import hashlib
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from typing import Final

from ckptsync.base import paths
from ckptsync.detect.names import stem_words
from ckptsync.detect.numbers import pattern
from ckptsync.format.health import MAX_SUSPECTS, Findings, Suspect
from ckptsync.health.formats import trainer_numbers
from ckptsync.health.roles import Role, role_of
from ckptsync.health.tensors import Contents, Tensor

ItemNames = Mapping[tuple[str, int], str]
"""What DCP's `.metadata` calls each item, by the shard's path within the checkpoint and the offset."""

_DIGITS: Final = 10
_MOST_NAMES: Final = 200_000
_FIRST_LISTED: Final[tuple[Role, ...]] = ("loss", "grad_norm", "weights", "other")


def within(save: str, path: str) -> str:
    """A file's path within its checkpoint."""
    return path.removeprefix(f"{save}/") if save == "." or path.startswith(f"{save}/") else paths.name(path)


def kind_of_file(file: str) -> str:
    """What is the same in each save, and on each rank."""
    return "/".join(map(pattern, file.split("/")))


def fingerprint(file: str, name: str) -> str:
    text = f"{kind_of_file(file)}\0{name}".encode(errors="backslashreplace")
    return hashlib.sha256(text).hexdigest()[:_DIGITS]


def fingerprints(findings: Findings) -> set[str]:
    return {findings.names[at : at + _DIGITS] for at in range(0, len(findings.names), _DIGITS)}


def role(suspect: Suspect) -> Role:
    if suspect.name == trainer_numbers.STUCK_SCALER:
        return "loss"
    return role_of(paths.name(suspect.file), suspect.name, suspect.shape)


def item_names(files: Mapping[str, Contents]) -> ItemNames:
    return {
        (posixpath.join(posixpath.dirname(index), shard), offset): name
        for index, contents in files.items()
        for (shard, offset), name in contents.item_names.items()
    }


def full_name(names: ItemNames, file: str, item: int | None, name: str) -> str:
    if item is None:
        return name
    return ".".join(filter(None, (names.get((file, item), f"item at {item}"), name)))


def of_node(save: str, files: Mapping[str, Contents], node: int = 0) -> Findings:
    """`files` have been scanned, and are by their paths within the checkpoint `save`."""
    scanned = [(file, tensor) for file, contents in files.items() for tensor in contents.tensors if tensor.tally]
    numbers = [(file, number) for file, contents in files.items() for number in contents.numbers]
    numbers += [(paths.name(save), number) for number in trainer_numbers.in_name(paths.name(save))]
    names = {fingerprint(file, tensor.name) for file, tensor in (*scanned, *numbers) if tensor.item is None}
    unread = (f"{file}: {contents.unread}" for file, contents in files.items() if contents.unread)
    found = Findings(
        values=sum(tensor.values for _, tensor in scanned),
        unread=next(unread, ""),
        has_scaler=any(each.has_scaler or "scaler" in stem_words(paths.name(file)) for file, each in files.items()),
    )
    return _with(found, names, _suspects([*scanned, *numbers], node))


def of_all(nodes: Mapping[int, Findings | None], names: ItemNames) -> Findings:
    """By rank, with None for a node that did not scan."""
    parts = [part for part in nodes.values() if part]
    unread = (part.unread if part else f"node {rank} did not scan its files" for rank, part in nodes.items())
    found = Findings(
        values=min(2**63, sum(part.values for part in parts)),
        unlisted=min(2**62, sum(part.unlisted for part in parts)),
        unread=next(filter(None, unread), ""),
        has_scaler=any(part.has_scaler for part in parts),
    )
    seen = {fingerprint(file, name) for file, name in {(kind_of_file(file), name) for (file, _), name in names.items()}}
    suspects = (_named(each, names) for part in parts for each in part.suspects)
    return _with(found, seen.union(*map(fingerprints, parts)), suspects)


def _suspects(tensors: Iterable[tuple[str, Tensor]], node: int) -> Iterator[Suspect]:
    for file, (name, _, shape, _, tally, item) in tensors:
        if tally and (tally.nan or tally.inf):
            yield Suspect(file=file, name=name, node=node, shape=shape, nan=tally.nan, inf=tally.inf, item=item)


def _named(suspect: Suspect, names: ItemNames) -> Suspect:
    if suspect.item is None or (suspect.file, suspect.item) not in names:
        return suspect
    return suspect.but(name=full_name(names, suspect.file, suspect.item, suspect.name), item=None)


def _with(found: Findings, names: set[str], suspects: Iterable[Suspect]) -> Findings:
    roles = ((role(each), each) for each in suspects)
    ranked = sorted((pair for pair in roles if pair[0] != "bookkeeping"), key=lambda pair: _FIRST_LISTED.index(pair[0]))
    return found.but(
        names="".join(sorted(names)[:_MOST_NAMES]),
        suspects=tuple(each for _, each in ranked[:MAX_SUSPECTS]),
        unlisted=found.unlisted + len(ranked[MAX_SUSPECTS:]),
    )
