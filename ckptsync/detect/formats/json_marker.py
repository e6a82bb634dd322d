"""A marker, index or tracker in JSON. One that is too large to parse is read from its two ends."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, Final

from ckptsync.detect.formats import json_file
from ckptsync.detect.formats.errors import CutShort, Malformed, PastLimit
from ckptsync.detect.formats.reading import read_at

_END_BYTES: Final = 1 << 20
_LAST_KEYS_TRIED: Final = 200
_KEY: Final = re.compile(r'\s*[{,]\s*"([^"\\]{0,256})"\s*:\s*')
_LATER_KEY: Final = re.compile(r',(?=\s*"[^"\\]{0,256}"\s*:)')
_FLAT_OBJECT: Final = re.compile(r"\{[^{}]*\}")
_UNPARSED: Final = (ValueError, RecursionError)


class Abridged(dict[str, object]):
    """The entries before and after those that are too large."""

    def __init__(self, head: str, tail: str) -> None:
        super().__init__(_last_entries(tail) | dict(_first_entries(head)))
        self._tail = tail

    def last_objects(self) -> Iterator[object]:
        """Those with no other in them, such as the last lines of a history."""
        for found in _FLAT_OBJECT.finditer(self._tail):
            with suppress(*_UNPARSED):
                yield json.loads(found[0])


def load(file: BinaryIO, size: int) -> dict[str, object]:
    """Never raises `PastLimit`: the trainer's marker only grows, so no later save would commit either."""
    try:
        document = json_file.load(file, size)
    except PastLimit:
        document = _abridged(file, size)
    if not isinstance(document, dict):
        raise Malformed("not an object")
    return document


def texts_under(key: str, file: BinaryIO, size: int) -> list[str]:
    """The different short strings that `key` has, at any depth of a file of any size."""
    entry = re.compile(rb'"%b": ?"([^"\\]{1,255})"' % re.escape(key.encode()))
    overlap, found = len(key) + 512, dict[bytes, None]()
    for offset in range(0, size, _END_BYTES):
        found |= dict.fromkeys(entry.findall(read_at(file, size, offset, min(_END_BYTES + overlap, size - offset))))
    return [text.decode(errors="replace") for text in found]


def _abridged(file: BinaryIO, size: int) -> Abridged | None:
    length = min(size, _END_BYTES)
    head, tail = (read_at(file, size, at, length).decode(errors="replace") for at in (0, size - length))
    if not head.lstrip().startswith("{"):
        return None
    # With an indent, only the outermost brace begins a line.
    if not tail.rstrip().endswith("\n}" if head.startswith("{\n ") else "}"):
        raise CutShort("the document has no end")
    return Abridged(head, tail)


def _first_entries(head: str) -> Iterator[tuple[str, object]]:
    at = 0
    with suppress(*_UNPARSED):
        while key := _KEY.match(head, at):
            value, at = json.JSONDecoder().raw_decode(head, key.end())
            if at < len(head):  # Or it may be half a number.
                yield key[1], value


def _last_entries(tail: str) -> dict[str, object]:
    for comma in list(_LATER_KEY.finditer(tail))[-_LAST_KEYS_TRIED:]:
        with suppress(*_UNPARSED):  # From an inner key on, the braces do not add up.
            return dict(json.loads("{" + tail[comma.end() :]))
    return {}
