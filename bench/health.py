"""python -m bench.health: what the scan adds to the hash of a file in the page cache, in CPU-seconds a GiB."""

import tempfile
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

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
    source = jobs.Source(str(path), disk.node(str(path)).stamp)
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


def main() -> None:
    torch.set_num_threads(1)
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
    print("| Case | Hash | The scan adds |\n|---|--:|--:|")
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
    main()
