"""One checkpoint on a shared filesystem, moved by one node and by three, each with a link of its own."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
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


def _upload(bench: "Bench", hosts: Sequence[Host], saved: Path, dest: str) -> float:
    """From the save's appearing to its commit."""
    with bench.rig.directory() as run:
        draft = shutil.copytree(saved, run.parent / "draft", copy_function=os.link)
        with started(bench, hosts, "watch", [run] * len(hosts), dest) as nodes:
            for node in nodes:
                node.when("watching")
            began = time.monotonic()
            draft.rename(run / saved.name)
            seconds = nodes[0].when("committed") - began
            nodes[0].process.terminate()  # Or a resume would wait to see whether it has stopped.
            nodes[0].process.wait()
    return seconds


def _resume(bench: "Bench", hosts: Sequence[Host], saved: Path, dest: str) -> float:
    """From the start of the download until every node is ready."""
    with bench.rig.directory() as run, started(bench, hosts, "resume", [run] * len(hosts), dest) as nodes:
        seconds = max(node.when("ready to resume") for node in nodes) - nodes[0].when("restoring")
        if subprocess.run(["diff", "--recursive", "--brief", saved.parent, run], stdout=sys.stderr).returncode:
            raise RuntimeError(f"what {len(hosts)} nodes resumed with is not what was saved")
        for node in nodes:
            node.process.wait()
    return seconds


def sharing(bench: "Bench") -> Iterator[Row]:
    size, rig = bench.sized(576 * MIB), bench.rig
    with rig.directory() as keep, rig.hosts(_NODES, _RATE) as hosts, rig.bucket() as dest, rig.bucket() as other:
        # One file that is half of it, and several shards.
        saved = keep / save(keep, 1, (weights(size // part) for part in (2, 6, 6, 6)))
        os.sync()
        shared = _upload(bench, hosts, saved, dest), _resume(bench, hosts, saved, dest)
        with ThreadPoolExecutor() as threads:  # Side by side on two hosts, to save time.
            up = threads.submit(_upload, bench, hosts[:1], saved, other)
            down = threads.submit(_resume, bench, hosts[1:2], saved, dest)
            alone = up.result(), down.result()
    for what, one, all_three in zip(("Upload", "`resume`"), alone, shared, strict=True):
        yield Row(f"{what}, 3 nodes on one filesystem", "x one node", {OURS: one / all_three}, at_least(2.5))
