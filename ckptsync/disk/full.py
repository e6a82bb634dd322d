"""Tells a full disk from other failures, and words it."""

import errno


def is_full(error: BaseException) -> bool:
    """Out of blocks, inodes or quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def no_room(error: OSError, place: str) -> str:
    """`place` is for a failed write, which names no file."""
    return f"there is no room for {error.filename or place} ({error.strerror}); make room, and try again"
