"""A machine dies in the middle of an upload, and another carries the run on. The same test on every store."""

import os
import signal
import sys

import pytest

from tests.faults.rig import FOUR_PARTS, TWO_PARTS, committed, differing, restored, unfinished_uploads
from tests.support.cli import tree

STEPS = 4


def train(ckptsync, run, steps, size=TWO_PARTS):
    options = ["--steps", steps, "--save-every", 1, "--step-seconds", 0, "--size", size]
    return ckptsync.spawn(sys.executable, "-m", "ckptsync.toy", run, *options).wait().stdout.splitlines()


@pytest.mark.parametrize("store", ["local", "s3", "s3_https", "gcs", "azure"])
@pytest.mark.unforked
def test_a_run_outlives_its_machine(request, cli, store, tmp_path):
    bucket = request.getfixturevalue(f"{store}_bucket")
    ckptsync = cli.on(bucket).with_env(CKPTSYNC_WORKERS="1")
    first, second = tmp_path / "first", tmp_path / "second"
    # The limit leaves seconds between two parts, in which the kill falls.
    watcher = ckptsync.watch(first, "--bwlimit", "4M", "--connections", 1, "--metrics", "127.0.0.1:0")
    train(ckptsync, first, 2)
    watcher.wait_for("committed", step=2)
    watcher.wait_until(lambda: watcher.metric("lag_seconds") == 0, "the backlog to go")
    sent = watcher.metric("uploaded_bytes_total")
    train(ckptsync, first, 3, size=FOUR_PARTS)
    watcher.wait_until(lambda: watcher.metric("uploaded_bytes_total") > sent + TWO_PARTS // 2, "a part of step 3")
    workers = watcher.children()
    watcher.signal(signal.SIGSTOP)
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    watcher.kill()
    assert sorted(entry["step"] for entry in committed(bucket)) == [1, 2]
    assert unfinished_uploads(request, bucket)

    successor = ckptsync.watch(second, "--resume")
    assert successor.events("ready to resume", checkpoint="step-2.safetensors")
    lines = train(ckptsync, second, STEPS)
    successor.stop()

    assert lines[0] == "resumed from step 2"
    assert lines[-1] == train(ckptsync, tmp_path / "undisturbed", STEPS, size=100)[-1]
    back = restored(bucket, tmp_path / "back", everything=True)
    assert not differing(back, tree(second) | {"step-1.safetensors": (first / "step-1.safetensors").read_bytes()})
    assert back["train.log"].startswith(b"starting from step 0\n")
    assert not unfinished_uploads(request, bucket)
