"""`runs`, `du` and `status --check`."""

import json
import os
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

import ckptsync
from ckptsync.history.pending_work import PendingSave, PendingWork
from ckptsync.stores.base import Body, Expect
from tests.api.rig import Rig
from tests.manage.runs import numbered
from tests.support import layouts
from tests.support.servers import wait_until


def put(store, key, data):
    store.put(key, Body.of(data, store.checksum_kind), Expect.ANYTHING, {})


def test_runs_are_found_at_any_depth_and_a_damaged_one_hides_no_other(bucket, tmp_path, threads_for_workers):
    rig = Rig(replace(bucket, url=f"{bucket.url}/team/lr 3e-4"), tmp_path)
    rig.train(numbered, 5, 7)
    rig.sync()
    rig.dest.tag("v1", 5)
    put(bucket.open(), "broken/.ckptsync/latest", b"{")
    put(bucket.open(), "data/shard", b"no run")
    broken, run = ckptsync.runs(bucket.url)
    assert broken.name == "broken" and "ckptsync repair" in broken.problem
    assert (run.name, run.url, run.step, run.writer, run.tags) == ("team/lr 3e-4", rig.dest.url, 7, "stopped", ("v1",))
    assert (run.size, run.health) == (sum(each.size for each in rig.dest.checkpoints()), rig.dest.latest().health)
    assert [each.name for each in ckptsync.runs(bucket.url, depth=1)] == ["broken"]
    assert [each.name for each in rig.dest.runs()] == ["."]


def test_finding_runs_never_lists_what_is_in_one(s3_proxy, tmp_path, threads_for_workers):
    rig = Rig(replace(s3_proxy.bucket, url=f"{s3_proxy.bucket.url}/a"), tmp_path)
    rig.train(layouts.dcp, 1)
    rig.sync()
    requests = []
    s3_proxy.rule = lambda request: requests.append(request) and None
    assert len(ckptsync.runs(s3_proxy.bucket.url)) == 1
    assert len(requests) == 5 and not any("/a/" in str(request.query) for request in requests)


def test_a_slow_beat_does_not_land_on_the_last_word(s3_proxy, tmp_path, threads_for_workers):
    rig, is_overtaken = Rig(s3_proxy.bucket, tmp_path), threading.Event()

    def slow_unless_last(exchange):
        if b'"verdict":null' in exchange.body:
            is_overtaken.wait(0.4)
            return exchange.forward()
        reply = exchange.forward()
        is_overtaken.set()
        return reply

    s3_proxy.rule = lambda request: slow_unless_last if request.is_write and "/heartbeats/" in request.key else None
    rig.train(numbered, 5)
    rig.sync(heartbeat=0.01)
    wait_until(lambda: all(request.status for request in s3_proxy.requests), "every answer")
    assert [run.writer for run in rig.dest.runs()] == ["stopped"]


def test_ls_and_status_on_a_parent_point_to_runs(rig, cli):
    rig.train(numbered, 5)
    rig.sync()
    parent = Path(rig.bucket.url).parent
    assert cli.run("ls", parent).events(f"`ckptsync runs {parent}`")
    assert cli.run("status", parent, code=3).events(f"`ckptsync runs {parent}`")
    assert cli.run("runs", parent).stdout.splitlines()[1].split()[:2] == ["destination", "5"]
    (row,) = json.loads(cli.run("runs", parent, "--json").stdout)
    assert row["step"] == 5 and 0 <= row["age_seconds"] < 600


def test_du_accounts_for_every_byte(any_rig):
    rig, store = any_rig, any_rig.store
    (rig.run / "train.log").write_text("12345")
    for step in (1, 2):
        rig.train(layouts.fixed_directory, step)
        rig.sync()
    put(store, "_epochs/1/old.log", b"123")
    save = PendingSave(path="next", series="next", step=None, plain_keys=("next/a", "next/b"))
    put(store, ".ckptsync/notes/1-dead", PendingWork(id="1-dead", save=save, uploads=("next/b",)).encode())
    put(store, "next/a", b"1234567")
    store.put_part("next/b", store.begin("next/b", {}), 1, Body.of(b"x" * 100, store.checksum_kind))
    usage = rig.dest.usage()
    assert [usage.kinds[kind].size for kind in ("loose", "leftovers", "unfinished", "pruned")] == [5, 3, 107, 0]
    assert usage.size == sum(item.size for item in store.list("")) + 100
    old, new = rig.dest.checkpoints()
    assert usage.by_checkpoint[new.id] > 2 * new.size  # Its versioned keys, and its mirrored ones.

    rig.dest.remove(name=old.id)
    assert usage.kinds["checkpoints"].size - rig.dest.usage().kinds["checkpoints"].size == usage.by_checkpoint[old.id]


def test_check_exits_5_for_an_old_checkpoint_or_a_silent_writer(rig, cli):
    ckptsync = cli.on(rig.bucket)
    rig.train(numbered, 1)
    for path in rig.run.iterdir():
        os.utime(path, (time.time() - 3 * 3600,) * 2)
    watcher = ckptsync.watch(rig.run, "--heartbeat", 0.1)
    watcher.wait_for("committed")
    ckptsync.run("status", ckptsync.dest, "--check", "--max-age", "4h")
    assert ckptsync.run("status", ckptsync.dest, "--check", "--max-age", "2h", code=5).events("is 3 hours old")
    watcher.kill()

    wait_until(lambda: rig.dest.status().writer == "silent", "the heartbeat to be overdue")
    ckptsync.run("status", ckptsync.dest)
    assert (
        "silent" in json.loads(ckptsync.run("status", ckptsync.dest, "--check", "--json", code=5).stdout)["problems"][0]
    )
    rig.dest.finish()
    rig.dest.check(max_age=1)


def test_check_raises_if_there_is_nothing_to_check(rig):
    with pytest.raises(ckptsync.NoCheckpoint):
        rig.dest.check()
    rig.sync()
    with pytest.raises(ckptsync.NotSafe, match="no checkpoint yet"):
        rig.dest.check(max_age=60)
