"""A trainer with the habits and faults that a rehearsal must tell apart: `trainer.py RUN_DIR LAYOUT [HABIT...]`."""

import json
import mmap
import os
import pickle
import shutil
import signal
import sys
import time
from pathlib import Path

run, layout, habits = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
EVERY = 10
signal.signal(signal.SIGINT, signal.SIG_DFL)


def write(path, data):
    """Slowly, so that a kill tears it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=0) as file:
        file.write(data[:5])
        time.sleep(0.15)
        file.write(data[5:])


def save(step):
    weights = os.urandom(2000)
    if layout == "directory":
        write(run / f"step_{step}/model.pt", pickle.dumps({"model": weights}))
        write(run / f"step_{step}/optimizer.pt", pickle.dumps({"moments": weights[:500]}))
        write(run / f"step_{step}/state.json", json.dumps({"step": step}).encode())
    elif layout == "two-folders":
        write(run / f"weights/model_{step}.pt", pickle.dumps({"model": weights}))
        write(run / f"state/optimizer_{step}.pt", pickle.dumps({"moments": weights}))
    else:
        key = {"last": "step", "last-by-epoch": "epoch", "last-with-no-step": "n"}[layout]
        write(run / "last.pt", pickle.dumps({key: step, "model": weights}))


def load():
    if layout == "two-folders":
        found = list(run.glob("*/*.pt"))
        return max((int(path.stem.split("_")[1]) for path in found if pickle.loads(path.read_bytes())), default=0)
    if layout != "directory":
        return next(iter(pickle.loads((run / "last.pt").read_bytes()).values())) if (run / "last.pt").exists() else 0
    if not (found := os.environ.get("CKPTSYNC_RESUME_FROM")):
        return 0
    with open(f"{found}/model.pt", "rb") as file:
        load.mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return json.loads(Path(found, "state.json").read_text())["step"]


outside = run.with_name("outside")
if "moves-data-in" in habits and outside.exists():
    shutil.move(outside / "moved", run / "data") if (outside / "moved").exists() else None
    (run / "linked").symlink_to(outside)
step = 0 if "ignores" in habits else load()
if step and "crashes" in habits:
    sys.exit(9)
if "forgets-the-step" in habits:
    step = 0
if "counts-elsewhere" in habits and outside.exists():
    step = int(outside.read_text())
run.with_name("pid").write_text(str(os.getpid()))
while "ends-at-once" not in habits:
    time.sleep(0.6)
    step += EVERY
    if "never-saves" not in habits:
        save(step)
    if "counts-elsewhere" in habits:
        outside.write_text(str(step))
