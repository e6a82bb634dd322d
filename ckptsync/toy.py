"""A stand-in for a trainer, for trying ckptsync out. It needs no framework, and knows nothing of ckptsync.

    python -m ckptsync.toy RUN_DIR --steps 100 --save-every 10

It resumes from the newest `step-N.safetensors`, and saves and exits when it gets SIGTERM or SIGUSR1. Its last line is
a digest of the final weights, which is the same however often the run was interrupted. As one of several nodes it
saves and reads only its own shard, `step-N-rankK.safetensors`.
"""

import argparse
import hashlib
import json
import os
import re
import signal
import struct
import sys
import time
from pathlib import Path

_STATE_SIZE = 32
_KEPT = 3


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m ckptsync.toy", description="Pretend to train a model.")
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--step-seconds", type=float, default=0.1)
    parser.add_argument("--size", type=int, default=1 << 20, metavar="BYTES", help="of a checkpoint")
    is_one_of_several = os.environ.get("CKPTSYNC_NODES", "") not in ("", "1")
    rank = (os.environ.get("CKPTSYNC_NODE_RANK") or None) if is_one_of_several else None
    parser.add_argument("--rank", type=int, default=rank, metavar="K", help="by default CKPTSYNC_NODE_RANK")
    args = parser.parse_args()
    if args.save_every < 1 or args.step_seconds < 0:
        parser.error("--save-every must be at least 1, and --step-seconds at least 0")
    return args


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.split("-")[1])


def _checkpoints(run_dir: Path, ending: str) -> list[Path]:
    return sorted((path for path in run_dir.iterdir() if re.fullmatch(rf"step-\d+{ending}", path.name)), key=_step_of)


def _save(path: Path, state: bytes, size: int) -> None:
    """Straight to the final name, as most scripts do, so that a kill leaves a torn file."""
    weights = hashlib.shake_128(state).digest(max(0, size - _STATE_SIZE)) + state
    header = json.dumps({"weights": {"dtype": "U8", "shape": [len(weights)], "data_offsets": [0, len(weights)]}})
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode() + weights)


def _load(path: Path) -> tuple[int, bytes]:
    data = path.read_bytes()
    state = data[-_STATE_SIZE:]
    weights = data[8 + int.from_bytes(data[:8], "little") :]
    if not weights or weights != hashlib.shake_128(state).digest(max(0, len(weights) - _STATE_SIZE)) + state:
        sys.exit(f"{path} is torn")
    return _step_of(path), state


def main() -> None:
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: received.append(number))
    args = _arguments()
    args.run_dir.mkdir(parents=True, exist_ok=True)

    def log(line: str) -> None:
        print(line, flush=True)
        with (args.run_dir / "train.log").open("a") as file:
            print(line, file=file)

    ending = ".safetensors" if args.rank is None else f"-rank{args.rank}.safetensors"
    found = _checkpoints(args.run_dir, ending)
    done, state = _load(found[-1]) if found else (0, str(args.rank or "").encode().ljust(_STATE_SIZE, b"\0"))
    log(f"resumed from step {done}" if found else "starting from step 0")
    for step in range(done + 1, args.steps + 1):
        time.sleep(args.step_seconds)
        state = hashlib.sha256(state + str(step).encode()).digest()
        is_stopping = bool(received)
        if step % args.save_every == 0 or step == args.steps or is_stopping:
            _save(args.run_dir / f"step-{step}{ending}", state, args.size)
            log(f"saved step-{step}")
            for old in _checkpoints(args.run_dir, ending)[:-_KEPT]:
                old.unlink()
        if is_stopping:
            sys.exit(128 + received[0])
    log(f"weights {state.hex()}")


if __name__ == "__main__":
    main()
