"""python -m bench.health: what the scan adds to the hash of a file, and to the time to safe."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from bench.saves import write_slowly
from ckptsync.disk.files import Disk
from ckptsync.format.blocks import cut
from ckptsync.health import findings, formats
from ckptsync.health.file_scan import FileScan
from ckptsync.health.judge import judge
from ckptsync.transfer import jobs

_SIZE = 256 << 20
_TRIES = 5


def _tensors(dtype: torch.dtype, count: int = 32, scale: float = 1.0) -> dict[str, torch.Tensor]:
    values = (torch.randn(_SIZE // count // dtype.itemsize) * scale).to(dtype)
    return {f"layers.{number}.weight": values.clone() for number in range(count)}


def _seconds(path: Path, *, is_scanned: bool) -> float:
    disk = Disk()
    source = jobs.Source(str(path), disk.node(str(path)).stamp, algorithm="blake3")
    began = time.process_time()
    if is_scanned:
        with path.open("rb") as file:
            scan = FileScan(formats.contents_of(path.name, file, source.stamp.size), source.stamp.size)
        for block in cut(source.stamp.size):
            spans = scan.spans_in(block)
            scan.record(block, jobs.scanning(jobs.hash_block, source, [block], block, spans, None, disk)[1])
        found = findings.of_node(path.name, {path.name: scan.result()})
        judge(findings.of_all({0: found}, {}), found)
        assert found.values and not found.unread
    else:
        for block in cut(source.stamp.size):
            jobs.hash_of(source, block, disk)
    return (time.process_time() - began) * (1 << 30) / source.stamp.size


def _time_to_safe(data: bytes, *options: str) -> float:
    """Of a watcher's second save, to a directory in memory."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        (run := Path(scratch, "run")).mkdir()
        command = [sys.executable, "-m", "ckptsync", "watch", run, f"{scratch}/stored", "--log-format=json", "--nice=0"]
        with subprocess.Popen([*command, "--no-reuse", *options], stderr=subprocess.PIPE) as watcher:
            try:
                events = (json.loads(line)["event"] for line in watcher.stderr)
                assert "watching" in events
                for step in (1, 2):
                    write_slowly(run / f"step-{step}.safetensors", data, 100 << 20)
                    written_at = time.monotonic()
                    assert "committed" in events
                return time.monotonic() - written_at
            finally:
                watcher.kill()


def _times_to_safe() -> None:
    print("| Time to safe | Without the scan | With it |\n|---|--:|--:|")
    for name, size in (("256 MiB", _SIZE), ("1 MiB", 1 << 20)):
        data = safetensors.torch.save({"weight": torch.randn(size // 2).bfloat16()})
        pairs = [(_time_to_safe(data, "--no-health"), _time_to_safe(data)) for _ in range(2 * _TRIES - 1)]
        without, scanned = map(statistics.median, zip(*pairs, strict=True))
        print(f"| {name} | {without:.3f} s | {scanned:.3f} s |", flush=True)


def _cpu_seconds() -> None:
    cases = {
        "float32": lambda: _tensors(torch.float32),
        "bfloat16": lambda: _tensors(torch.bfloat16),
        "float8": lambda: _tensors(torch.float8_e4m3fn),
        "float64": lambda: _tensors(torch.float64),
        "bfloat16, all NaN": lambda: _tensors(torch.bfloat16, scale=float("nan")),
        "bfloat16, tensors of 1 MiB": lambda: _tensors(torch.bfloat16, 256),
        "bfloat16, tensors of 64 KiB": lambda: _tensors(torch.bfloat16, 4096),
        "float32, DCP": lambda: _tensors(torch.float32),
    }
    print("| CPU-seconds a GiB | The hash | The scan adds |\n|---|--:|--:|")
    for name, make in cases.items():
        with tempfile.TemporaryDirectory() as directory:
            if name.endswith("DCP"):
                dcp.save(make(), checkpoint_id=directory, no_dist=True)
            else:
                torch.save(make(), f"{directory}/model.pt")
            path = max(Path(directory).iterdir(), key=lambda each: each.stat().st_size)
            pairs = [(_seconds(path, is_scanned=False), _seconds(path, is_scanned=True)) for _ in range(_TRIES)]
        alone, both = map(min, zip(*pairs, strict=True))
        print(f"| {name} | {alone:.2f} | {both - alone:.2f} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ("cpu", "safe"):
        {"cpu": _cpu_seconds, "safe": _times_to_safe}[part]()
