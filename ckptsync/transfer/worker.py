"""A worker process: runs the jobs that come down its socket, a thread each, until the socket closes."""

import gc
import logging
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Final, NoReturn, cast

from ckptsync.errors import CkptsyncError
from ckptsync.stores import open_store
from ckptsync.stores.s3.keys import Keys
from ckptsync.transfer.jobs import SourceChanged

if TYPE_CHECKING:
    from ckptsync.transfer.runtime import Job

# A scheduler signals every process of a job at once, and that is just when the drain needs its workers.
IGNORED_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def reply_to(number: int, call: Callable[[], object]) -> bytes:
    """The number, the result and the error, pickled."""
    try:
        return pickle.dumps((number, call(), None))
    except (CkptsyncError, SourceChanged, OSError) as error:
        return pickle.dumps((number, None, error))
    except Exception:
        return pickle.dumps((number, None, RuntimeError(f"in another process:\n{traceback.format_exc()}")))


def serve(parent: Connection, asks: Connection) -> None:
    def find_keys(refused: Keys | None) -> Keys:
        """The parent has them."""
        with one_ask_at_a_time:
            asks.send(refused)
            _, keys, error = asks.recv()
        if error:
            raise error
        return cast(Keys, keys)

    one_ask_at_a_time = threading.Lock()
    spec, disk = parent.recv()
    store = open_store(spec, find_keys)
    # Twice, or a hash that another node is waiting for would queue behind transfers that hold every connection.
    threads = ThreadPoolExecutor(2 * spec.connections)
    one_reply_at_a_time = threading.Lock()

    def run(number: int, job: "Job[Any]") -> None:
        reply = reply_to(number, lambda: job(store, disk))
        with one_reply_at_a_time:
            parent.send_bytes(reply)

    parent.send(True)
    while True:
        threads.submit(run, *parent.recv())


def main(descriptors: Iterable[int]) -> NoReturn:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or importing NumPy starts a thread for each of the machine's cores.
    for ignored in IGNORED_SIGNALS:
        signal.signal(ignored, signal.SIG_IGN)
    # With no handler the SDKs' warnings go to stderr, and they can hold signed URLs.
    logging.getLogger().handlers[:] = [logging.NullHandler()]
    logging.captureWarnings(True)
    with suppress(EOFError, OSError):
        serve(*map(Connection, descriptors))
    # The parent is gone, however it died. Waiting for the threads would let a dead writer go on writing.
    os._exit(0)


if __name__ == "__main__":
    gc.set_threshold(50_000)  # At the default, a fifth of the start-up goes on searching the imports for garbage.
    main(map(int, sys.argv[1:]))
