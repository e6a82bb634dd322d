"""JSON. Only the beginning of a valid document is torn: much that is named `.json` is something else, and whole."""

import json
import re
from typing import BinaryIO, Final

from ckptsync.detect.formats.errors import CutShort, Malformed, PastLimit
from ckptsync.detect.formats.reading import read_at
from ckptsync.detect.formats.verdict import Verdict

MAX_BYTES: Final = 64 << 20
MAX_VALUES: Final = 3_000_000
"""Parsed, a two-byte value can take eighty, so the size alone does not bound memory."""

_WORDS: Final = ("true", "false", "null", "NaN", "Infinity", "-Infinity")
_REST_OF_NUMBER: Final = re.compile(r"\.|[eE][-+]?")
_REST_OF_ESCAPE: Final = re.compile(r"u[0-9a-fA-F]{0,4}")
_TRACE_EVENTS: Final = re.compile(rb'\s*\[\s*\{.*"ph"\s*:', re.DOTALL)


def check(file: BinaryIO, size: int) -> Verdict:
    try:
        document = load(file, size)
    except CutShort:
        if _TRACE_EVENTS.match(read_at(file, size, 0, min(size, 512))):
            return Verdict("opaque", "JSON trace events, whose closing bracket is optional")
        raise
    return Verdict("whole", "JSON") if isinstance(document, dict | list) else Verdict("opaque", "a bare JSON value")


def load(file: BinaryIO, size: int) -> object:
    return load_at(file, size, 0, size)


def load_at(file: BinaryIO, size: int, offset: int, length: int) -> object:
    if length > MAX_BYTES:
        raise PastLimit(f"{length} bytes of JSON")
    data = read_at(file, size, offset, length)
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise PastLimit(f"more than {MAX_VALUES} JSON values")
    try:
        return json.loads(data.decode(json.detect_encoding(data), errors="replace"))
    except json.JSONDecodeError as error:
        if _ran_out(error):
            raise CutShort("the document has no end") from None
        raise Malformed(f"not one document ({error})") from None
    except (RecursionError, ValueError) as error:  # ValueError: an integer of thousands of digits.
        raise PastLimit("JSON too costly to parse") from error


def _ran_out(error: json.JSONDecodeError) -> bool:
    """Whether more text could have made the document valid."""
    if error.msg.startswith("Unterminated string"):
        return True
    rest = error.doc[error.pos : error.pos + 16]
    if error.msg.startswith("Invalid \\u"):
        return _REST_OF_ESCAPE.fullmatch(rest) is not None
    if error.msg.startswith("Expecting value"):
        return any(word.startswith(rest) for word in _WORDS)
    return error.msg.startswith("Expecting") and (not rest or _REST_OF_NUMBER.fullmatch(rest) is not None)
