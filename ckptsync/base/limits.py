"""What this process may use of its machine. A container sees all the cores and memory, however small its limits."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Final

USUAL_WORKERS: Final = 2
MOST_WORKERS: Final = 64
USUAL_CONNECTIONS: Final = 16
MOST_CONNECTIONS: Final = 512
_MEMORY_FOR_A_WORKER: Final = 256 << 20
# The SDKs of GCS and Azure hold a reply whole, in up to four copies, and more would not fit into a worker's memory.
_CONNECTIONS_OF_A_WORKER: Final = {"gs": 8, "az": 4}


def most_connections(scheme: str, workers: int) -> int:
    shared_out = workers * _CONNECTIONS_OF_A_WORKER.get(scheme, USUAL_CONNECTIONS)
    return min(max(USUAL_CONNECTIONS, shared_out), MOST_CONNECTIONS)


def most_workers(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """With no limit on the CPU, half of the cores are left to the trainer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = max(cores // 2, USUAL_WORKERS)
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No limit reads as `max`, or as -1.
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
            workers = math.ceil(quota / period) if quota > 0 else workers
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            workers = min(workers, max(USUAL_WORKERS, int((cgroup / name).read_text()) // _MEMORY_FOR_A_WORKER))
    return min(workers, cores, MOST_WORKERS)
