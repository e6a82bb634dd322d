"""Which paths are never synced."""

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

Excludes = Callable[[str], bool]
"""Takes a relative path, with a trailing `/` if it is a directory."""


def compile_excludes(patterns: Sequence[str] = ()) -> Excludes:
    """The defaults, then `patterns`, by gitignore rules: `!pattern` takes a default back."""
    try:
        return GitIgnoreSpec.from_lines([*DEFAULT_EXCLUDES, *patterns, *_OWN_STATE]).match_file
    except ValueError as error:
        raise UsageError(f"--exclude takes gitignore patterns: {error}") from error
