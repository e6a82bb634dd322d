"""Relative paths within a run directory."""

import itertools
import os
import posixpath
from collections.abc import Iterator
from typing import Final

MAX_PATH_BYTES: Final = 4096


def is_inside(path: str) -> bool:
    """Whether it is a plain relative path that stays below the directory that it is joined to."""
    try:
        size = len(os.fsencode(path))
    except UnicodeError:
        return False
    return size <= MAX_PATH_BYTES and "\0" not in path and all(part not in ("", ".", "..") for part in path.split("/"))


def doubles_back(target: str) -> bool:
    """Whether `..` follows a name. That name may be a link, so the text alone does not say where the whole leads."""
    return ".." in itertools.dropwhile(lambda part: part in ("", ".", ".."), target.split("/"))


def link_stays_inside(path: str, target: str) -> bool:
    """Holds through any chain of links that each pass."""
    resolved = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
    return bool(target) and (resolved == "." or is_inside(resolved)) and not doubles_back(target)


def parents(path: str) -> Iterator[str]:
    """The directories above a path, nearest first, without the run directory itself."""
    while path := path.rpartition("/")[0]:
        yield path


def name(path: str) -> str:
    return path.rpartition("/")[2]


def shown(path: str) -> str:
    """A name as it may stand in a line of text: one with a newline or an escape code in it cannot forge output."""
    return path if path.isprintable() else ascii(path)
