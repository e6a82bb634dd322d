"""What a run costs while it only logs."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import boto3

from bench import meter
from bench.report import OURS, Row, at_most
from bench.rig import MIB, REPO, Rig, wait_until
from bench.saves import scatter
from bench.tools import Ckptsync

if TYPE_CHECKING:
    from bench.cases import Bench

_EVENTS = "events.out.tfevents.1800000000.host"
_RATE = 300
_TICK = 0.2
# The simulation counts only bodies. These are for a request's headers, and for TLS and TCP around a body.
_BYTES_A_REQUEST, _FRAMING = 2000, 1.02


def log_hour(bench: "Bench") -> Iterator[Row]:
    """On the simulation's clock: a real minute would hold no rewrite at all."""

    def hour(size: int) -> dict[str, float]:
        command = [sys.executable, "-m", "tests.simulation.hour_of_logging", str(bench.sized(size))]
        cost: dict[str, float] = json.loads(subprocess.check_output(command, cwd=REPO))
        return cost

    small, large = hour(5 * MIB), hour(40 * MIB)
    sent = _FRAMING * small["sent"] + _BYTES_A_REQUEST * small["requests"]
    yield Row("A 5 MiB log that grows, in a simulated hour", "MB sent", {OURS: sent / 1e6}, at_most(100))
    yield Row("The same at 40 MiB", "MB of new versions", {OURS: large["versions"] / 1e6}, at_most(500))
    yield Row("The same at 40 MiB, writes", "requests", {OURS: large["writes"]})
    yield Row("The same at 40 MiB, the most that its plain object trails by", "s", {OURS: large["trails"]})


def log_kill(bench: "Bench") -> Iterator[Row]:
    """The log is held open, so that only the poll finds its new bytes."""
    ours, written, lost = Ckptsync(bench.rig), [], 0.0
    with bench.rig.directory() as run, bench.rig.bucket() as dest, (run / _EVENTS).open("wb", buffering=0) as log:
        size = log.write(os.urandom(bench.sized(40 * MIB)))
        stored = _Stored(bench.rig, dest)
        with ours.watching(run, dest):
            wait_until(lambda: stored.size() == size, "the first upload")
            end = time.monotonic() + bench.sized(55)
            while time.monotonic() < end:
                size += log.write(os.urandom(int(_RATE * _TICK)))
                written.append((time.monotonic(), size))
                time.sleep(_TICK)
                safe = stored.size()
                lost = max(lost, next((time.monotonic() - at for at, length in written if length > safe), 0))
        data = _restored(ours, dest, _EVENTS)
        if len(data) < safe or not (run / _EVENTS).read_bytes().startswith(data):
            raise RuntimeError("the restored log is not the prefix that was stored")
    yield Row("A 40 MiB log that grows, the most that a kill loses", "s", {OURS: lost}, at_most(15))


def log_scan(bench: "Bench") -> Iterator[Row]:
    ours = Ckptsync(bench.rig)
    with bench.rig.directory() as run, bench.rig.bucket() as dest:
        scatter(run, bench.sized(50_000), 64)

        def keep_logging(seconds: int) -> None:
            for step in range(seconds):
                with (run / "train.log").open("a") as log:
                    print("step", step, file=log)
                time.sleep(1)

        keep_logging(1)
        with ours.watching(run, dest):
            ours.flush(run)
            began, before = time.monotonic(), meter.cpu_seconds(ours.pid)
            keep_logging(bench.sized(65))  # More than a whole round of glances and its walk.
            cpu = (meter.cpu_seconds(ours.pid) - before) / (time.monotonic() - began)
            ours.flush(run)
        if _restored(ours, dest, "train.log") != (run / "train.log").read_bytes():
            raise RuntimeError("the restored log is not the one that was written")
    yield Row("50,000 files and a log that is reopened each second", "% of a core", {OURS: 100 * cpu}, at_most(3))


def _restored(ours: Ckptsync, dest: str, name: str) -> bytes:
    with ours.rig.directory() as directory:
        meter.measure(ours.rig, [*ours.restore_command(dest, directory), "--only", name], ours.env)
        return (directory / name).read_bytes()


class _Stored:
    def __init__(self, rig: Rig, dest: str) -> None:
        env = rig.env
        session = boto3.Session(env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"], region_name=env["AWS_REGION"])
        self._client = session.client("s3", endpoint_url=rig.endpoint, verify=rig.ca_bundle)
        self._bucket = dest.partition("/")[0]

    def size(self) -> int:
        """Of the plain object, and of the tail that it names."""
        listed = self._client.list_objects_v2(Bucket=self._bucket).get("Contents", ())
        sizes = {item["Key"]: int(item["Size"]) for item in listed if item["Key"].endswith(_EVENTS)}
        if (plain := min(sizes, key=len, default=None)) is None:
            return 0
        found = self._client.head_object(Bucket=self._bucket, Key=plain)
        token = {name.lower(): value for name, value in found["Metadata"].items()}.get("ckptsync-tail")
        return int(found["ContentLength"]) + sum(size for key, size in sizes.items() if f"/{token}/" in key)
