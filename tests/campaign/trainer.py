"""A trainer that costs almost nothing. Every file says which save it belongs to, so a torn or mixed save shows."""

import hashlib
import os
import pickle
import shutil
import struct
import time
from dataclasses import dataclass
from pathlib import Path

_STAMP = struct.Struct("<QQ")
_KEPT = 2
EVENTS = "events.out.tfevents"


@dataclass(frozen=True)
class Style:
    name: str
    """With `{}` for the step, unless one name is overwritten in place. A directory is a distributed checkpoint."""
    size: int
    interval: float
    pause: float = 0.004
    """Between two writes to one file."""

    def files(self, step, life):
        """In the order of writing. A step that is saved again, in another life, has other bytes."""
        path, stamp = self.name.format(step), _STAMP.pack(step, life)
        block = hashlib.shake_128(stamp).digest(4093)
        weights = (block * (self.size // len(block) + 1))[: self.size] + stamp
        if path.endswith(".safetensors"):
            header = b'{"weights":{"data_offsets":[0,%d]}}' % len(weights)
            return {path: struct.pack("<Q", len(header)) + header + weights}
        shards = {"__0_0.distcp": weights, "__1_0.distcp": block + stamp}
        places = [{"relative_path": name, "offset": 0, "length": len(data)} for name, data in shards.items()]
        shards[".metadata"] = pickle.dumps({"storage_data": dict(enumerate(places)), "save": stamp}, protocol=4)
        return {f"{path}/{name}": data for name, data in shards.items()}

    def step_in(self, run_dir: Path, path: str) -> int:
        """Raises unless `path` is one save, whole."""
        top = run_dir / path
        files = [file for file in top.iterdir() if file.suffix != ".tmp"] if top.is_dir() else [top]
        found = {str(file.relative_to(run_dir)): file.read_bytes() for file in files}
        stamp = max(found.values(), key=len, default=b"")[-_STAMP.size :]
        step, life = _STAMP.unpack(stamp.ljust(_STAMP.size))
        if found != self.files(step, life):
            sizes = {name: len(data) for name, data in found.items()}
            raise AssertionError(f"{top} is not a save that the trainer finished: it holds {sizes}")
        return step


STYLES = (
    Style("step-{}", 50_000, 0.4),
    Style("last", 50_000, 0.4),
    Style("step-{}.safetensors", 50_000, 0.4),
    Style("step-{}", 17 << 20, 2.0, pause=0.2),
    Style("last.safetensors", 50_000, 0.4),
)


def last_logged(run_dir: Path) -> int:
    log = run_dir / "train.log"
    return int(log.read_text().split()[-1]) if log.exists() and log.stat().st_size else 0


def train(style: Style, run_dir: Path, done: int, life: int, saves: int) -> None:
    for step in range(done + 1, done + 1 + saves):
        time.sleep(style.interval)
        for name, data in style.files(step, life).items():
            _write(run_dir / name, data, style.pause)
        (run_dir / "newest.tmp").unlink(missing_ok=True)
        (run_dir / "newest.tmp").symlink_to(style.name.format(step))
        (run_dir / "newest.tmp").replace(run_dir / "newest")
        with (run_dir / "train.log").open("a") as log:
            print("saved", step, file=log)
        with (run_dir / EVENTS).open("ab") as events:  # Large enough to get tails.
            events.write(os.urandom(300 if events.tell() else 500_000))
        old = run_dir / style.name.format(step - _KEPT)
        if "{}" in style.name and old.exists():
            shutil.rmtree(old) if old.is_dir() else old.unlink()


def _write(path: Path, data: bytes, pause: float) -> None:
    """In place and in two halves, so that a kill can tear it. Only the marker is renamed into place."""
    draft = path.with_name(".metadata.tmp") if path.name == ".metadata" else path
    draft.parent.mkdir(parents=True, exist_ok=True)
    with draft.open("wb", buffering=0) as file:
        for half in (data[: len(data) // 2], data[len(data) // 2 :]):
            time.sleep(pause)
            file.write(half)
    if draft != path:
        os.replace(draft, path)
