"""A ckptsync on each of several hosts, and the moments at which they log."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from bench.hosts import Host
from bench.rig import wait_until

if TYPE_CHECKING:
    from bench.cases import Bench


class Node:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.process = process
        self._heard: dict[str, float] = {}
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        for line in self.process.stderr or ():
            if line.startswith(b"{"):
                self._heard.setdefault(json.loads(line)["event"], time.monotonic())

    def when(self, beginning: str) -> float:
        """The moment of the first log line that begins so."""

        def found() -> list[float]:
            return [at for event, at in list(self._heard.items()) if event.startswith(beginning)]

        wait_until(lambda: found() or not self._listener.is_alive(), f"ckptsync to log {beginning!r}")
        if not found():
            raise RuntimeError(f"ckptsync ended, having logged {list(self._heard)}")
        return found()[0]


@contextmanager
def started(
    bench: "Bench",
    hosts: Sequence[Host],
    command: str,
    runs: Sequence[Path],
    dest: str,
    *options: str,
    is_marked: bool = True,
) -> Iterator[list[Node]]:
    env = {name: value for name, value in bench.tools[0].env.items() if is_marked or name != "CKPTSYNC_MARKER"}
    with ExitStack() as stack:
        nodes = []
        for rank, (host, run) in enumerate(zip(hosts, runs, strict=True)):
            place = ["--nodes", str(len(hosts)), "--node-rank", str(rank), *options]
            words = [*host.prefix, sys.executable, "-m", "ckptsync", command, str(run), f"s3://{dest}", *place]
            process = subprocess.Popen(words, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            stack.callback(process.wait)
            stack.callback(process.kill)
            nodes.append(Node(process))
        yield nodes
