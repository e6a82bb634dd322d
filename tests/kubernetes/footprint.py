"""Measures what the chart's default resources rest on: `pytest -s tests/kubernetes/footprint.py`. CI never runs it."""

import os
import resource
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

pytestmark = [pytest.mark.timeout(3600), pytest.mark.unforked]

MIB = 1 << 20


def memory(process):
    """Of the process and its workers, in MiB. Shared pages count once, and the page cache not at all."""
    total = 0
    for pid in [process.pid, *process.children()]:
        with suppress(OSError, IndexError):
            total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return total // 1024


def measure(what, process, stop_when=lambda: False, code=0):
    before, peak = resource.getrusage(resource.RUSAGE_CHILDREN), 0
    while process.popen.poll() is None:
        with suppress(OSError):
            peak = max(peak, memory(process))
        if stop_when():
            process.signal(signal.SIGTERM)
        time.sleep(0.2)
    process.wait(code)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"\n{what}: peak {peak} MiB, {sum(after[:2]) - sum(before[:2]):.1f} CPU-seconds")


def test_large_files(cli, cloud_bucket, tmp_path):
    ckptsync, checkpoint = cli.on(cloud_bucket), tmp_path / "run/step-1"
    checkpoint.mkdir(parents=True)
    for shard in range(2):
        with (checkpoint / f"shard-{shard}.dat").open("wb") as file:
            file.writelines(os.urandom(MIB) for _ in range(1024))
    (checkpoint / "DONE").touch()

    watcher = ckptsync.start("watch", tmp_path / "run", ckptsync.dest, "--marker=DONE")
    measure(f"{ckptsync.dest[:2]}, 2 GiB up", watcher, lambda: watcher.events("committed"))
    shutil.rmtree(tmp_path / "run")
    measure(f"{ckptsync.dest[:2]}, 2 GiB down", ckptsync.start("resume", tmp_path / "new", ckptsync.dest))
    shutil.rmtree(tmp_path / "new")


def test_many_files(cli, s3_bucket, tmp_path):
    for directory in range(100):
        samples = tmp_path / f"run/samples-{directory}"
        samples.mkdir(parents=True)
        for number in range(1000):
            (samples / f"{number}.txt").write_text("sample")

    watcher = cli.on(s3_bucket).start("watch", tmp_path / "run", s3_bucket.url, "--drain-timeout=30")
    measure("s3, a backlog of 100,000 files", watcher, lambda: watcher.events("watching"), code=None)
