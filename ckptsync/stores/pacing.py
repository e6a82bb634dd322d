"""Keeps writes to one name apart, for a store that refuses them when they come too close together."""

import threading
import time
from collections import OrderedDict


class Pacer:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._lock = threading.Lock()
        self._free_at: OrderedDict[str, float] = OrderedDict()

    def wait(self, name: str) -> None:
        with self._lock:
            delay = self._free_at.get(name, 0.0) - time.monotonic()
        if delay > 0:
            time.sleep(delay)

    def wrote(self, name: str) -> None:
        with self._lock:
            now = time.monotonic()
            self._free_at[name] = now + self._interval
            self._free_at.move_to_end(name)
            while next(iter(self._free_at.values())) < now:  # A run writes millions of names.
                self._free_at.popitem(last=False)
