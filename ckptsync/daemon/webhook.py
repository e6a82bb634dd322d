"""Posts JSON to a URL, on a thread of its own, so that a dead receiver holds nothing up. The URL is a secret."""

import json
import queue
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from typing import Final

from ckptsync.base.log import log

_TIMEOUT: Final = 10.0
# What has stopped the syncing may well have cut the way to the receiver too.
_PAUSES: Final = (1.0, 5.0, 30.0, 120.0, 600.0)
_MOST_WAITING: Final = 100
_TICK: Final = 0.01


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Followed, a POST would become a GET with no message, and pass for delivered."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class Webhook:
    def __init__(self, url: str) -> None:
        self._url = url
        self._waiting: queue.Queue[Mapping[str, object]] = queue.Queue(_MOST_WAITING)
        self._is_failing = False
        self._closing = threading.Event()
        threading.Thread(target=self._deliver_in_order, name="ckptsync-notify", daemon=True).start()

    def post(self, message: Mapping[str, object]) -> None:
        with suppress(queue.Full):
            self._waiting.put_nowait(message)

    def close(self, patience: float) -> None:
        """Gives what is waiting one more try, for `patience` seconds at most."""
        self._closing.set()
        deadline = time.monotonic() + patience
        while self._waiting.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(_TICK)
        if self._waiting.unfinished_tasks:
            log.warning("the receiver of --notify has not answered; not waiting for it")

    def _deliver_in_order(self) -> None:
        while True:
            self._deliver(json.dumps(self._waiting.get()).encode())
            self._waiting.task_done()

    def _deliver(self, body: bytes) -> None:
        for pause in (*_PAUSES, None):
            is_last = pause is None or self._closing.is_set()
            if self._try(body) or is_last:
                return
            self._closing.wait(pause)

    def _try(self, body: bytes) -> bool:
        """Whether there is no use in trying again."""
        try:
            request = urllib.request.Request(
                self._url, body, {"Content-Type": "application/json", "User-Agent": "ckptsync"}
            )
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT).close()
        except urllib.error.HTTPError as error:
            self._complain(f"it answered {error.code}")
            return error.code < 500 and error.code not in (408, 429)
        except Exception as error:
            # Only its kind: the text of many an error quotes the URL.
            self._complain(type(error.reason if isinstance(error, urllib.error.URLError) else error).__name__)
            return False
        self._is_failing = False
        return True

    def _complain(self, cause: str) -> None:
        if not self._is_failing:
            log.warning("a notice did not reach the receiver of --notify", cause=cause)
        self._is_failing = True
