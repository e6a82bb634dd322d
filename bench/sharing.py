"""One checkpoint on a shared filesystem, moved by one node and by three, each with a link of its own."""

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
from bench.report import OURS, Row, at_least
from bench.rig import MIB, wait_until
from bench.saves import save, weights

if TYPE_CHECKING:
    from bench.cases import Bench

_NODES = 3
_RATE = 20 * MIB


class _Node:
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
def _started(bench: "Bench", hosts: Sequence[Host], command: str, run: Path, dest: str) -> Iterator[list[_Node]]:
    with ExitStack() as stack:
        nodes = []
        for rank, host in enumerate(hosts):
            place = ["--nodes", str(len(hosts)), "--node-rank", str(rank)]
            words = [*host.prefix, sys.executable, "-m", "ckptsync", command, str(run), f"s3://{dest}", *place]
            process = subprocess.Popen(words, env=bench.tools[0].env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            stack.callback(process.wait)
            stack.callback(process.kill)
            nodes.append(_Node(process))
        yield nodes


def _seconds(bench: "Bench", hosts: Sequence[Host], saved: Path) -> tuple[float, float]:
    """From the save's appearing to its commit; and from the start of its download until every node is ready."""
    with bench.rig.bucket() as dest, bench.rig.directory() as run, bench.rig.directory() as again:
        with _started(bench, hosts, "watch", run, dest) as nodes:
            for node in nodes:
                node.when("watching")
            began = time.monotonic()
            moved = saved.rename(run / saved.name)
            up = nodes[0].when("committed") - began
            nodes[0].process.terminate()  # Or the resume would wait to see whether it has stopped.
            nodes[0].process.wait()
        moved.rename(saved)
        with _started(bench, hosts, "resume", again, dest) as nodes:
            down = max(node.when("ready to resume") for node in nodes) - nodes[0].when("restoring")
        if subprocess.run(["diff", "--recursive", "--brief", saved.parent, again], stdout=sys.stderr).returncode:
            raise RuntimeError(f"what {len(hosts)} nodes resumed with is not what was saved")
    return up, down


def sharing(bench: "Bench") -> Iterator[Row]:
    size = bench.sized(432 * MIB)
    with bench.rig.directory() as keep, bench.rig.hosts(_NODES, _RATE) as hosts:
        # One file that is half of it, and several shards.
        saved = keep / save(keep, 1, (weights(size // part) for part in (2, 6, 6, 6)))
        alone, shared = (_seconds(bench, hosts[:count], saved) for count in (1, _NODES))
    for what, one, all_three in zip(("Upload", "`resume`"), alone, shared, strict=True):
        yield Row(f"{what}, 3 nodes on one filesystem", "x one node", {OURS: one / all_three}, at_least(2.5))
