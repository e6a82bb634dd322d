"""One checkpoint on a shared filesystem, moved by one node and by three, each with a link of its own."""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bench.hosts import Host
from bench.nodes import started
from bench.report import OURS, Row, at_least
from bench.rig import MIB
from bench.saves import save, weights

if TYPE_CHECKING:
    from bench.cases import Bench

_NODES = 3
_RATE = 20 * MIB


def _seconds(bench: "Bench", hosts: Sequence[Host], saved: Path) -> tuple[float, float]:
    """From the save's appearing to its commit; and from the start of its download until every node is ready."""
    with bench.rig.bucket() as dest, bench.rig.directory() as run, bench.rig.directory() as again:
        with started(bench, hosts, "watch", [run] * len(hosts), dest) as nodes:
            for node in nodes:
                node.when("watching")
            began = time.monotonic()
            moved = saved.rename(run / saved.name)
            up = nodes[0].when("committed") - began
            nodes[0].process.terminate()  # Or the resume would wait to see whether it has stopped.
            nodes[0].process.wait()
        moved.rename(saved)
        with started(bench, hosts, "resume", [again] * len(hosts), dest) as nodes:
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
