"""Starts the campaign's processes by forking an interpreter that has done its imports, which halves a round's cost."""

import json
import multiprocessing
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

from ckptsync import cli

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "ckptsync.cli.app", "ckptsync.cli.writer", "ckptsync.stores.s3.store"])


def ckptsync(*arguments):
    sys.argv = ["ckptsync", *map(str, arguments)]
    cli.main()


def _enter(log, env, main, arguments):
    def end_with_the_campaign():
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=end_with_the_campaign, daemon=True).start()
    os.environ.update(env)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(*arguments)


class Child:
    def __init__(self, log: Path, env, main, *arguments):
        log.touch()
        self.log = log
        self._events, self._read = [], 0
        self._process = _context.Process(target=_enter, args=(log, env, main, arguments))
        self._process.start()

    @property
    def exit_code(self):
        return self._process.exitcode

    def events(self, name):
        """Its JSON log lines that have this event."""
        with self.log.open("rb") as file:
            file.seek(self._read)
            whole, end, _ = file.read().rpartition(b"\n")
        self._read += len(whole + end)
        self._events += [json.loads(line) for line in whole.splitlines() if line.startswith(b"{")]
        return [event for event in self._events if event["event"] == name]

    def workers(self):
        pids = []
        for thread in Path(f"/proc/{self._process.pid}/task").glob("*/children"):
            with suppress(FileNotFoundError, ProcessLookupError):
                pids += map(int, thread.read_text().split())
        return pids

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()
        self._process.join()
