"""Files of floats, and their scan by the product's own jobs, in this process."""

import json
import struct
from pathlib import Path

import numpy

from ckptsync.disk.files import Disk
from ckptsync.format.blocks import cut
from ckptsync.health import findings, formats
from ckptsync.health.file_scan import FileScan
from ckptsync.health.judge import judge
from ckptsync.transfer import jobs

NAN, INF = float("nan"), float("inf")


def floats(*last: float, shape=(4, 4), fill=0.5) -> numpy.ndarray:
    array = numpy.full(shape, fill, numpy.float32)
    array.reshape(-1)[array.size - len(last) :] = last
    return array


def safetensors(tensors: dict[str, numpy.ndarray], padding: int = 0) -> bytes:
    """`padding` is how many bytes past a multiple of 8 the values begin."""
    header, at = {}, 0
    for name, array in tensors.items():
        header[name] = {
            "dtype": f"F{8 * array.itemsize}",
            "shape": array.shape,
            "data_offsets": [at, at + array.nbytes],
        }
        at += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + padding)
    return struct.pack("<Q", len(text)) + text + b"".join(array.tobytes() for array in tensors.values())


def scanned(path: Path, listed=None):
    disk = Disk()
    source = jobs.Source(str(path), disk.node(str(path)).stamp)
    with path.open("rb") as file:
        scan = FileScan(formats.contents_of(path.name, file, source.stamp.size, listed), source.stamp.size)
    for block in reversed(cut(source.stamp.size)):
        scan.record(block, jobs.scanning(jobs.hash_block, source, [block], block, scan.spans_in(block), None, disk)[1])
    return scan.result()


def tallies(path: Path) -> dict:
    contents = scanned(path)
    assert not contents.unread
    return {each.name: each.tally for each in (*contents.tensors, *contents.numbers)}


def findings_of(save: Path):
    paths = sorted(save.iterdir()) if save.is_dir() else [save]
    files = {path.name: scanned(path) for path in paths if formats.may_hold_numbers(path.name)}
    return findings.of_all({0: findings.of_node(save.name, files)}, findings.item_names(files))


def health(save: Path, before: Path | None = None):
    return judge(findings_of(save), before and findings_of(before))
