"""`--marker` and `--checkpoint-glob`: checking them, and matching paths."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from ckptsync.detect.model import Rules
from ckptsync.errors import UsageError


def validate(rules: Rules) -> None:
    for marker in rules.markers:
        if marker in ("", ".", "..") or any(character in marker for character in "/*?\0"):
            raise UsageError(f"--marker takes one file's name, such as DONE, with no path or wildcard; got {marker!r}")
    for glob in rules.checkpoint_globs:
        segments = _segments(glob)
        if glob.startswith(("/", "!")) or {"", ".", ".."} & set(segments) or set(segments) == {"**"}:
            raise UsageError(
                f"--checkpoint-glob takes a pattern inside the run directory, such as 'ckpt/step_*'; got {glob!r}"
            )


class Globs:
    """`*` stays within a name, `**` spans directories, and a pattern without a `/` matches at any depth."""

    def __init__(self, globs: Sequence[str]) -> None:
        self._patterns = [_segments(glob) if "/" in glob.rstrip("/") else ["**", *_segments(glob)] for glob in globs]

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def match(self, path: str) -> bool:
        return bool(path) and any(_matches(pattern, path.split("/")) for pattern in self._patterns)


def _segments(glob: str) -> list[str]:
    return glob.removeprefix("./").removesuffix("/").split("/")


def _matches(pattern: Sequence[str], names: Sequence[str]) -> bool:
    reached = {0}
    for position, segment in enumerate(pattern, 1):
        if segment == "**" and position < len(pattern):
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatchcase(names[at], segment)}
        if not reached:
            return False
    return len(names) in reached
