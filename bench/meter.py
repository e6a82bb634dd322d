"""What a command costs, with all its processes."""

import mmap
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from bench.rig import MIB, Rig

_SECONDS_BETWEEN_SAMPLES = 0.25


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu: float
    mebibytes: float
    """At its peak."""
    sent: int
    received: int
    steady_rate: float
    """Bytes a second on the link, between the first tenth of them and the last."""
    write_back: float = 0.0
    """Seconds after its end until what it wrote was on disk."""


def _family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def mebibytes(pid: int) -> float:
    """By proportional set size, which counts a page that the processes share once."""
    with suppress(psutil.Error):
        return sum(process.memory_full_info().pss for process in _family(pid)) / MIB
    return 0.0


def cpu_seconds(pid: int) -> float:
    return sum(sum(process.cpu_times()[:4]) for process in _family(pid))


def warm_memory(size: int) -> None:
    """A virtual machine gives free memory back to its host. Whichever tool went first would pay to get it again."""
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, size, mmap.PAGESIZE):
            memory[offset] = 1


def measure(rig: Rig, command: Sequence[object], env: dict[str, str]) -> Cost:
    peak, ended = [0.0], threading.Event()
    counts, received = [(time.monotonic(), rig.sent())], rig.received()

    def keep_sampling() -> None:
        while not ended.wait(_SECONDS_BETWEEN_SAMPLES):
            peak.append(mebibytes(process.pid))
            counts.append((time.monotonic(), rig.sent()))

    with tempfile.TemporaryFile() as said:
        process = subprocess.Popen(list(map(str, command)), env=env, stdout=subprocess.DEVNULL, stderr=said)
        sampler = threading.Thread(target=keep_sampling)
        sampler.start()
        _, status, usage = os.wait4(process.pid, 0)
        end = time.monotonic()
        ended.set()
        sampler.join()
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            said.seek(0)
            raise RuntimeError(f"{command} exited with {process.returncode}:\n{said.read().decode()[-2000:]}")
    (began, before), sent = counts[0], rig.sent() - counts[0][1]
    middle = [(at, count) for at, count in counts if 0.1 * sent < count - before < 0.9 * sent]
    (first, low), (last, high) = (middle[0], middle[-1]) if len(middle) > 1 else ((began, 0), (end, sent))
    cpu = usage.ru_utime + usage.ru_stime
    return Cost(end - began, cpu, max(peak), sent, rig.received() - received, (high - low) / (last - first))
