"""Every failure that a user should see as a message, with the exit code that goes with it."""

from typing import ClassVar


class CkptsyncError(Exception):
    """The message names the cause and the way on."""

    exit_code: ClassVar[int] = 1


class UsageError(CkptsyncError):
    """Wrong arguments or settings."""

    exit_code = 2


class NoCheckpoint(CkptsyncError):
    """The destination was read, and has no such checkpoint. Never raised for a store that could not be read."""

    exit_code = 3


class NotOurs(CkptsyncError):
    """The destination, or the run directory, belongs to another writer or run."""

    exit_code = 4


class GroupEnded(NotOurs):
    """A node of our group was replaced, so that no later save can be whole."""


class NotSafe(CkptsyncError):
    """Something finished has not reached the destination."""

    exit_code = 5


class Damaged(CkptsyncError):
    """Stored data is missing, malformed, or does not match its hash."""

    exit_code = 6


def cause_of(error: Exception) -> str:
    """For a message that already names the file."""
    return (error.strerror if isinstance(error, OSError) else None) or str(error)
