"""Builds a checkpoint out of the watcher's sight, marks it, and renames it into the run directory."""

import hashlib
import json
import os
import shutil
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Final

import filelock

from ckptsync.base import paths
from ckptsync.detect.layouts.explicit import MARKER
from ckptsync.errors import UsageError

_PREFIX: Final = ".tmp-ckptsync-"
# A younger one may have been made by another process that has yet to lock it.
_ABANDONED_AFTER: Final = 60.0


@contextmanager
def staged(final: Path) -> Iterator[Path]:
    """An empty directory that can be renamed to `final`. Whatever is not is removed, also after a crash."""
    if os.path.lexists(final) and (final.is_symlink() or not (final / MARKER).exists()):
        raise UsageError(f"{final} exists, and was not saved through ckptsync; move it away, or give another name")
    area = final.with_name(_PREFIX + hashlib.sha256(os.fsencode(final.name)).hexdigest()[:16])
    area.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(final.parent, but=area)
    with ExitStack() as stack:
        try:
            stack.enter_context(_lock(area))
        except filelock.Timeout:
            raise UsageError(f"{final} is already being saved; save it from one process only, such as rank 0") from None
        stack.callback(shutil.rmtree, area, ignore_errors=True)
        for left in ("new", "old"):
            shutil.rmtree(area / left, ignore_errors=True)
        (area / "new").mkdir()
        yield area / "new"


def _lock(area: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(area / "lock", blocking=False, thread_local=False)


def _remove_abandoned(directory: Path, but: Path) -> None:
    for area in set(directory.glob(f"{_PREFIX}*")) - {but}:
        with suppress(OSError):  # Also `filelock.Timeout`.
            if time.time() - area.stat().st_mtime > _ABANDONED_AFTER:
                with _lock(area):
                    shutil.rmtree(area)


def seal(directory: Path, name: str, step: int | None, metrics: Mapping[str, float]) -> int:
    """Write the marker, and give its mtime. `name` is the path that the directory will have in the run."""
    (directory / MARKER).unlink(missing_ok=True)  # Handed over with the rest, it may be a link to another's.
    sizes: dict[str, int | None] = {}
    newest_ns = 0
    for path in _leaves(directory):
        within, found = path.relative_to(directory).as_posix(), path.lstat()
        if stat.S_ISLNK(found.st_mode) and not paths.link_stays_inside(f"{name}/{within}", os.readlink(path)):
            raise UsageError(f"{within!r} is a link out of the run directory, so its data would not be stored; copy it")
        if not (stat.S_ISLNK(found.st_mode) or stat.S_ISREG(found.st_mode)):
            raise UsageError(f"{within!r} is not a file, a link or a directory, so it cannot be stored")
        sizes[within] = found.st_size if stat.S_ISREG(found.st_mode) else None
        newest_ns = max(newest_ns, found.st_mtime_ns)
    if not sizes:
        raise UsageError(f"the checkpoint {name!r} has no files, so it is not saved")
    marker = directory / MARKER
    # With the time in it, a save that repeats the last one's bytes is a new save all the same, and can be waited for.
    marker.write_text(json.dumps({"step": step, "metrics": metrics, "files": sizes, "saved_ns": time.time_ns()}))
    # A marker vouches only for files no newer than itself, and these may be dated by another clock.
    if marker.stat().st_mtime_ns < newest_ns:
        os.utime(marker, ns=(newest_ns, newest_ns))
    return marker.stat().st_mtime_ns


def _leaves(directory: Path) -> Iterator[Path]:
    """Unlike `rglob`, it does not pass over what it may not list."""
    for path in sorted(directory.iterdir()):
        if path.is_dir() and not path.is_symlink():
            yield from _leaves(path)
        else:
            yield path


def put_in_place(directory: Path, final: Path) -> None:
    with suppress(FileNotFoundError):
        final.rename(directory.with_name("old"))
    directory.rename(final)


def take_tree(source: Path, directory: Path, *, copy: bool) -> None:
    def link(file: str, path: str) -> None:
        try:
            os.link(file, path)
        except OSError:
            shutil.copy2(file, path)

    mode = directory.stat().st_mode
    shutil.copytree(source, directory, symlinks=True, copy_function=shutil.copy2 if copy else link, dirs_exist_ok=True)
    directory.chmod(mode)  # A temporary directory is private, and the watcher may be another user.
