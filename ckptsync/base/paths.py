"""Relative paths within a run directory."""

import itertools
import os
import posixpath
from collections.abc import Iterator
from typing import Final

MAX_PATH_BYTES: Final = 4096
_LONGEST_NAME: Final = 255
_DEEPEST_PATH: Final = 512
# The system's limit is on the whole path, and a restore puts its staging directory in front.
_LONGEST_SAFE_PATH: Final = MAX_PATH_BYTES - 512


def is_inside(path: str) -> bool:
    """Whether it is a plain relative path that stays below the directory that it is joined to."""
    try:
        size = len(os.fsencode(path))
    except UnicodeError:
        return False
    return size <= MAX_PATH_BYTES and "\0" not in path and all(part not in ("", ".", "..") for part in path.split("/"))


def why_refused(path: str) -> str:
    """Why a restore does not even try this path; empty if it does."""
    names = os.fsencode(path).split(b"/")
    if len(names) > _DEEPEST_PATH or max(map(len, names)) > _LONGEST_NAME:
        return f"it is too long; a path may have {_DEEPEST_PATH} names, of {_LONGEST_NAME} bytes each"
    return ""


def why_unrestorable(path: str) -> str:
    """Why a writer must not call this path safe; empty if it may."""
    if len(path) <= _LONGEST_NAME // 4:  # This is asked of every file at every scan.
        return ""
    if len(os.fsencode(path)) > _LONGEST_SAFE_PATH:
        why = f"it is too long; a path may have {_LONGEST_SAFE_PATH} bytes"
    else:
        why = why_refused(path)
    return why and f"{why}: shorten it, or leave it out with --exclude"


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


def without_digits(path: str) -> str:
    """What the paths of one file in two saves have in common."""
    return "".join(character for character in path if not character.isdigit())
