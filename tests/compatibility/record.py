"""Has a release store a run, and records its bucket, run directory and state.

python -m tests.compatibility.record 2b05b15 > tests/compatibility/format_1.json
"""

import json
import os
import subprocess
import sys
import tempfile
from base64 import b64encode
from pathlib import Path

from tests.support.files import torch_zip
from tests.support.layouts import finish, write
from tests.support.servers import REPO, Bucket


def _files(root):
    def described(path):
        content = {"link": os.readlink(path)} if path.is_symlink() else {"data": b64encode(path.read_bytes()).decode()}
        return content | {"mtime_ns": path.lstat().st_mtime_ns}

    return {str(path.relative_to(root)): described(path) for path in sorted(root.rglob("*")) if not path.is_dir()}


def record(commit, place):
    archive = subprocess.check_output(["git", "archive", commit, "ckptsync"], cwd=REPO)
    subprocess.run(["tar", "-x"], input=archive, cwd=place, check=True)
    run, bucket = place / "run", Bucket(str(place / "bucket"), {}, "")

    def release(*arguments):
        command = [sys.executable, "-m", "ckptsync", *arguments]
        subprocess.run(command, cwd=place, env=os.environ | {"PYTHONPATH": str(place)}, check=True, stdout=sys.stderr)

    for step in (1, 2, 3):
        finish(write(run / f"step-{step}/head.pt", torch_zip(step, 16)))
        if step == 3:
            (run / "step-3/backbone.pt").symlink_to("../step-2/backbone.pt")
        else:
            finish(write(run / f"step-{step}/backbone.pt", torch_zip(-step, 16)))
        finish(write(run / f"step-{step}/DONE", ""))
        finish(write(run / "latest", f"step-{step}"))
        finish(write(run / f"best_model_fold{step}.pt", torch_zip(("fold", step), 16)))
        finish(write(run / "train.log", "a step\n" * step))
        release("sync", run, bucket.url, "--marker", "DONE", "--settle", "0.1")
    release("ack", bucket.url, "--checkpoint", "step-3", "--consumer", "eval", "--metric", "loss=0.5")

    store = bucket.open()
    listed = (item.key for item in store.list("") if "heartbeats" not in item.key)  # Those name this machine.
    objects = {key: store.get(key, 0, 1 << 20) for key in listed}
    return {
        "bucket": {
            key: {"data": b64encode(data).decode(), "metadata": stat.metadata} for key, (data, stat) in objects.items()
        },
        "run": _files(run),
        "state": _files(next(place.glob(".run.ckptsync/*/epoch.json")).parent),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(record(sys.argv[1], Path(scratch)), indent=1))
