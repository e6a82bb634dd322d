"""Time to safe on two nodes, and what a run asks of the store while it is idle: on one node, and on 64."""

import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from bench.nodes import started
from bench.report import OURS, Row, at_most
from bench.rig import MIB, REPO
from bench.saves import weights, write_slowly
from bench.tools import MARKER
from tests.support.layouts import finish, huggingface

if TYPE_CHECKING:
    from bench.cases import Bench

_METRICS = "127.0.0.1:9400"
_SECONDS_UNTIL_AT_REST = 8
_READ_METRICS = f"import urllib.request as r; print(r.urlopen('http://{_METRICS}/metrics').read().decode())"
_SIMULATE = "from tests.simulation.test_scale import group_cost; print(group_cost({}, 8, 400).idle_requests_a_second)"


def _require_same(saved: Path, restored: Path) -> None:
    if subprocess.run(["diff", "--recursive", "--brief", saved, restored], stdout=sys.stderr).returncode:
        raise RuntimeError(f"{restored} is not what was saved")


def nodes(bench: "Bench") -> Iterator[Row]:
    for title, is_marked in (("Time to safe, 2 nodes, 300 MiB each", False), ("The same with `--marker`", True)):
        yield Row(title, "s", {OURS: _time_to_safe(bench, is_marked=is_marked)}, at_most(2))


def _time_to_safe(bench: "Bench", *, is_marked: bool) -> float:
    """A distributed checkpoint's `.metadata` is known to follow a barrier, and a user's marker is not."""
    rig, shards = bench.rig, [weights(bench.sized(300 * MIB)) for _ in range(2)]
    with rig.bucket() as dest, rig.directory() as first, rig.directory() as second, rig.hosts(2, 55 * MIB) as hosts:
        name = "shard-{}.safetensors" if is_marked else "__{}_0.distcp"
        paths = [run / "checkpoint-1" / name.format(rank) for rank, run in enumerate((first, second))]
        with (
            started(bench, hosts, "watch", [first, second], dest, is_marked=is_marked) as watchers,
            ThreadPoolExecutor(2) as trainers,
        ):
            for watcher, path in zip(watchers, paths, strict=True):
                watcher.when("watching")
                path.parent.mkdir()
            list(trainers.map(write_slowly, paths, shards, [50 * MIB] * 2))
            places = [{"relative_path": path.name, "offset": 0, "length": len(shards[0])} for path in paths]
            listing = pickle.dumps({"storage_data": dict(enumerate(places))})
            paths[0].with_name(MARKER if is_marked else ".metadata").write_bytes(listing)
            written_at = time.monotonic()
            seconds = watchers[0].when("committed") - written_at
        paths[1].rename(paths[0].with_name(paths[1].name))
        bench.tools[0].restore(dest, first)
    return seconds


def rest(bench: "Bench") -> Iterator[Row]:
    rig, window = bench.rig, bench.sized(60)
    with rig.bucket() as dest, rig.directory() as run, rig.directory() as again, rig.hosts(1, 55 * MIB) as hosts:

        def requests() -> tuple[float, float]:
            """All so far, and those of them that are billed as writes."""
            text = subprocess.check_output([*hosts[0].prefix, sys.executable, "-S", "-c", _READ_METRICS], text=True)
            lines = [line for line in text.splitlines() if line.startswith("ckptsync_store_requests_total")]
            dear = [line for line in lines if 'op="stat"' not in line and 'op="get"' not in line]
            return sum(float(line.split()[-1]) for line in lines), sum(float(line.split()[-1]) for line in dear)

        finish(huggingface(run, 1))
        with started(bench, hosts, "watch", [run], dest, "--metrics", _METRICS, is_marked=False) as [watcher]:
            watcher.when("committed")
            time.sleep(_SECONDS_UNTIL_AT_REST)
            ends_at, before = time.monotonic() + window, requests()
            time.sleep(max(0.0, ends_at - time.monotonic()))
            made, written = (60 * (now - then) / window for now, then in zip(requests(), before, strict=True))
        with started(bench, hosts, "resume", [again], dest, is_marked=False) as [successor]:
            waited = successor.when("restoring") - successor.when("waiting to see")
            successor.when("ready to resume")
        _require_same(run, again)
    yield Row("Idle, requests", "a minute", {OURS: made}, at_most(10))
    yield Row("Idle, of those PUT or LIST", "a minute", {OURS: written})
    yield Row("The wait of a `resume` after `kill -9`", "s", {OURS: waited}, at_most(10))


def crowd(bench: "Bench") -> Iterator[Row]:
    command = [sys.executable, "-c", _SIMULATE.format(max(2, bench.sized(64)))]
    rate = float(subprocess.check_output(command, cwd=REPO, text=True).splitlines()[-1])
    yield Row("64 idle nodes with 8 files each, simulated", "requests a second", {OURS: rate}, at_most(15))
