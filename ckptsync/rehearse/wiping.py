"""Deletes what was made since a given time, and nothing else: a trainer may move or link a data set into its run."""

import ctypes
import os
import stat
import struct
from contextlib import suppress
from typing import Final

_AT_FDCWD: Final = -100
_AT_SYMLINK_NOFOLLOW: Final = 0x100
_STATX_BTIME: Final = 0x800
_STATX_SIZE: Final = 256
_MASK_AND_BIRTH: Final = struct.Struct("=I76xqI")
_LIBC: Final = ctypes.CDLL(None)


def born_ns(path: str) -> int:
    """By the filesystem's clock. Where that keeps no such time, the last write stands in."""
    found = ctypes.create_string_buffer(_STATX_SIZE)
    failed = _LIBC.statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, found)
    mask, seconds, nanoseconds = _MASK_AND_BIRTH.unpack_from(found)
    return os.lstat(path).st_mtime_ns if failed or not mask & _STATX_BTIME else int(seconds * 10**9 + nanoseconds)


def wipe(root: str, since_ns: int, *, spare_links: bool = False) -> list[str]:
    """Empties `root`, following no link and entering no mount. Gives what stays, other than the way to it.

    With `spare_links`, a hard link to an older file goes too, as long as the file has another.
    """
    if os.path.islink(root) or not os.path.isdir(root):
        return []
    device, left, directories = os.lstat(root).st_dev, [], [root]
    are_new: list[str] = []
    for directory in directories:
        try:
            names = os.listdir(directory)
        except OSError:
            left.append(directory)
            continue
        for path in (f"{directory}/{name}" for name in names):
            try:
                found, is_new = os.lstat(path), born_ns(path) >= since_ns
                if stat.S_ISDIR(found.st_mode) and found.st_dev == device and not os.path.ismount(path):
                    directories.append(path)
                    are_new += [path] * is_new
                elif not stat.S_ISDIR(found.st_mode) and (is_new or (spare_links and found.st_nlink > 1)):
                    os.unlink(path)
                else:
                    left.append(path)
            except FileNotFoundError:
                pass
            except OSError:
                left.append(path)
    for directory in reversed(are_new):
        with suppress(OSError):  # Something in it stays.
            os.rmdir(directory)
    return sorted(left)
