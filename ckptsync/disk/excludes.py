"""Which paths are never synced."""

import re
from collections.abc import Callable, Sequence
from typing import Final

from pathspec import GitIgnoreSpec

from ckptsync.errors import UsageError

DEFAULT_EXCLUDES: Final = (
    # Files on their way to another name.
    "*.tmp",
    "*.tmp.[0-9]*",
    "*.temp",
    "*.part",
    "*.partial",
    ".tmp*",
    "*.orbax-checkpoint-tmp*",
    "tmp-checkpoint-*/",
    "tmp.pth.tar",
    "recovery_tmp.pth.tar",
    # Locks and signals.
    "*.lock",
    "!uv.lock",
    "!poetry.lock",
    "!pixi.lock",
    "*.__lock",
    "._signal_file_*",
    "*-unfinished",  # Restored without its trainer, it would make NeMo delete a whole checkpoint.
    "!*-unfinished/",
    "checkpoint-is-incomplete.txt",
    # Editors, filesystems and caches.
    "*.swp",
    "*~",
    ".nfs[0-9a-f]*",
    ".fuse_hidden*",
    ".DS_Store",
    "/lost+found/",
    ".git/",
    ".cache/",
    "__pycache__/",
    ".ipynb_checkpoints/",
    ".venv/",
)
# After the user's patterns, so that no `!` brings back ckptsync's own state, which a nested watcher may have left.
_OWN_STATE: Final = (".*.ckptsync/",)
_TEMPORARY: Final = re.compile(
    r"\.tmp.*|(?:recovery_)?tmp\.pth\.tar|(.+?)\.(?:tmp(?:\.[0-9].*)?|temp|part|partial|orbax-checkpoint-tmp.*)",
    re.DOTALL,
)

Excludes = Callable[[str], bool]
"""Takes a relative path, with a trailing `/` if it is a directory."""


def compile_excludes(patterns: Sequence[str] = ()) -> Excludes:
    """The defaults, then `patterns`, by gitignore rules: `!pattern` takes a default back."""
    return compile_patterns("--exclude", [*DEFAULT_EXCLUDES, *patterns, *_OWN_STATE])


def compile_patterns(flag: str, patterns: Sequence[str]) -> Callable[[str], bool]:
    try:
        return GitIgnoreSpec.from_lines(patterns).match_file
    except (ValueError, re.error) as error:
        raise UsageError(f"{flag} takes gitignore patterns: {error}") from error


def final_name(name: str) -> str | None:
    """The name that a temporary file is on its way to; empty if it does not say; None if it is not temporary."""
    match = _TEMPORARY.fullmatch(name)
    return (match[1] or "") if match else None
