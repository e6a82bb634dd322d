"""A watcher that rests is still found by the commands that must not act behind its back."""

import json
import time

import pytest

from tests.faults.rig import MARKED, save
from tests.support.cli import tree


def resting(ckptsync, bucket, run, *options):
    """A watcher, and its last heartbeat."""
    save(run, "step-1")
    watcher, store = ckptsync.watch(run, *options), bucket.open()
    watcher.wait_for("committed")

    def beat():
        return json.loads(store.get(".ckptsync/heartbeats/1", 0, 1 << 16)[0])

    watcher.wait_until(lambda: beat()["rest"], "it to rest")
    return watcher, beat


def test_rm_refuses_and_finish_is_answered(cli, local_bucket, tmp_path):
    ckptsync = cli.on(local_bucket).with_env(**MARKED)
    _, beat = resting(ckptsync, local_bucket, tmp_path / "run", "--heartbeat", 1)
    pointer = local_bucket.open().stat(".ckptsync/latest")
    assert ckptsync.run("rm", ckptsync.dest, "--dry-run", code=4).events("is writing to")
    assert local_bucket.open().stat(".ckptsync/latest") == pointer
    ckptsync.run("finish", ckptsync.dest)
    assert not beat()["rest"]
    assert ckptsync.json("status")["ended"]
    assert ckptsync.run("rm", ckptsync.dest, "--yes", code=4).events("is writing to")


@pytest.mark.slow
def test_by_the_stores_clock_a_resume_need_not_wait_for_one_that_has_overslept(cli, s3_bucket, tmp_path):
    ckptsync = cli.on(s3_bucket).with_env(**MARKED)
    watcher, beat = resting(ckptsync, s3_bucket, tmp_path / "run", "--heartbeat", 0.1)
    watcher.kill()
    last = beat()
    time.sleep(max(0, last["at"] + last["rest"] + 4 - time.time()))  # The passing of time is what is tested.
    assert not ckptsync.run("resume", tmp_path / "again", ckptsync.dest).events("waiting to see")
    assert tree(tmp_path / "again") == tree(tmp_path / "run")
