"""When an adapter looks for credentials afresh."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final, Generic, TypeVar

from ckptsync.stores.base import Denied, Forbidden

T = TypeVar("T")

_SECONDS_BETWEEN_DOUBTS: Final = 60.0


class Kept(Generic[T]):
    """A connection, made when it is first needed. After a refusal it is made again, since an SDK reads a credentials
    file only once, and keeps to the first source that worked."""

    def __init__(self, connect: Callable[[], T]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._connection: T | None = None
        self._doubted_at = float("-inf")

    def get(self) -> T:
        with self._lock:
            self._connection = self._connection or self._connect()
            return self._connection

    @contextmanager
    def until_refused(self) -> Iterator[None]:
        used = self._connection
        try:
            yield
        except Denied as error:
            with self._lock:
                if used is None or used is self._connection:
                    self._doubt(error)
            raise

    def _doubt(self, error: Denied) -> None:
        if isinstance(error, Forbidden):
            # One missing permission may be met at every file, and each new connection costs a token and a handshake.
            if time.monotonic() - self._doubted_at < _SECONDS_BETWEEN_DOUBTS:
                return
            self._doubted_at = time.monotonic()
        self._connection = None
