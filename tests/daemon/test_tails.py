"""A large log's new bytes are stored as a tail, and everything that reads or manages loose files knows of that."""

import random
from pathlib import Path

import pytest

from ckptsync.stores.base import Body, Expect
from tests.daemon.runs import MIB, flush, mirrored, save_file, slow, wipe
from tests.support.cli import tree

LOG = "logs/events.out.tfevents.1"
TAILS = ".ckptsync/tails/"
# In the last, the tail crosses from one block into the next.
each_size = pytest.mark.parametrize("size", [slow(MIB, id="one block"), pytest.param(16 * MIB - 5, id="in parts")])


def append(run, data):
    (run / LOG).parent.mkdir(exist_ok=True)
    with (run / LOG).open("ab") as log:
        log.write(data)
    return (run / LOG).read_bytes()


def with_a_tail(ckptsync, run, size=MIB):
    """Gives the watcher, and all of the log."""
    append(run, random.Random(0).randbytes(size))
    watcher = ckptsync.watch(run)
    for line in (b"", b"step 1\n", b"step 2\n"):
        whole = append(run, line)
        flush(run)
    return watcher, whole


def tails(ckptsync):
    return [path for path in Path(ckptsync.dest, TAILS).rglob("*") if path.is_file()]


def test_a_flush_sends_only_the_tail_and_the_drain_leaves_none(cli, bucket, run):
    ckptsync, store = cli.on(bucket), bucket.open()
    watcher, whole = with_a_tail(ckptsync, run)
    assert (store.stat(LOG).size, [item.size for item in store.list(TAILS)]) == (MIB, [14])
    assert ckptsync.restored("--missing-ok") == {LOG: whole}
    watcher.stop()
    assert (store.get(LOG, 0, 2 * MIB)[0], list(store.list(TAILS))) == (whole, [])


@each_size
def test_after_a_kill_a_resume_has_the_tail_and_the_next_watcher_makes_the_object_whole(ckptsync, run, size):
    watcher, whole = with_a_tail(ckptsync, run, size)
    watcher.kill()
    assert len(tails(ckptsync)) == 1
    wipe(run)
    watcher = ckptsync.watch(run, "--resume")
    assert tree(run) == {LOG: whole}
    flush(run)
    assert (mirrored(ckptsync), tails(ckptsync)) == ({LOG: whole}, [])


@pytest.mark.parametrize(
    ("size", "change"),
    [
        pytest.param(MIB, lambda old: old[:MIB], id="cut back to the plain object"),
        pytest.param(MIB, lambda old: old[:-3] + b"another end", id="changed in the tail"),
        pytest.param(16 * MIB - 5, lambda old: b"!" + old[1:] + b"more", id="changed in the first block"),
        slow(MIB, lambda old: b"anew", id="truncated"),
    ],
)
def test_a_log_that_did_more_than_grow_is_sent_whole_and_the_old_one_kept_with_its_tail(ckptsync, run, size, change):
    _, old = with_a_tail(ckptsync, run, size)
    (run / "new.tmp").write_bytes(new := change(old))
    (run / "new.tmp").replace(run / LOG)
    flush(run)
    assert (mirrored(ckptsync), tails(ckptsync)) == ({LOG: new, f"_epochs/1/{LOG}": old}, [])


@pytest.mark.parametrize("kind", ["local", slow("s3"), slow("gcs"), slow("azure")])
def test_the_tail_of_a_deleted_log_is_joined_to_its_object(cli, run, request, kind):
    bucket = request.getfixturevalue(f"{kind}_bucket")
    store = bucket.open()
    watcher, whole = with_a_tail(cli.on(bucket), run, 9 * MIB)
    (run / LOG).unlink()
    watcher.stop()
    assert (store.get(LOG, 0, 10 * MIB)[0], list(store.list(TAILS))) == (whole, [])


@each_size
def test_cp_du_and_rm_know_of_it(ckptsync, run, tmp_path, size):
    saved = save_file(run, "step_1.pt")
    watcher, whole = with_a_tail(ckptsync, run, size)
    watcher.kill()
    ckptsync.run("cp", ckptsync.dest, copy := tmp_path / "copy")
    assert tree(copy, without=".ckptsync") == saved | {LOG: whole}
    assert ckptsync.json("du")["kinds"]["loose"]["size"] == len(whole)
    ckptsync.run("rm", ckptsync.dest, "--yes")
    assert not tails(ckptsync)


def test_prune_deletes_a_tail_only_once_it_extends_nothing(ckptsync, run):
    save_file(run, "step_1.pt")
    with_a_tail(ckptsync, run)[0].kill()
    ckptsync.run("prune", ckptsync.dest, "--leftovers")
    assert tails(ckptsync)
    Path(ckptsync.dest, LOG).unlink()
    ckptsync.run("prune", ckptsync.dest, "--leftovers")
    assert not tails(ckptsync)


def test_a_damaged_tail_is_reported_and_costs_only_itself(cli, s3_bucket, run):
    ckptsync, store = cli.on(s3_bucket), s3_bucket.open()
    watcher, whole = with_a_tail(ckptsync, run)
    watcher.kill()
    (tail,) = store.list(TAILS)
    store.put(tail.key, Body.of(b"x" * tail.size, store.checksum_kind), Expect.ANYTHING, store.stat(tail.key).metadata)
    assert ckptsync.restored("--missing-ok", code=6) == {LOG: whole[:MIB]}


def test_a_restore_extends_a_log_that_lacks_only_the_tail(ckptsync, run, tmp_path):
    _, whole = with_a_tail(ckptsync, run)
    (tmp_path / "copy").mkdir()
    append(tmp_path / "copy", whole[:MIB])
    ckptsync.run("restore", ckptsync.dest, tmp_path / "copy", "--missing-ok")
    assert tree(tmp_path / "copy") == {LOG: whole}
