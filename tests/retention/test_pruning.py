"""Retention through the real writer, judged by what the bucket holds and what a restore returns."""

import itertools
import json
import os
import shutil
import threading

import pytest

import ckptsync
from ckptsync.format import keys
from ckptsync.retention import pruning
from ckptsync.stores.base import Denied, StoreError
from ckptsync.stores.local.store import LocalStore
from tests.api.rig import weights
from tests.support import layouts
from tests.support.cli import tree
from tests.support.objects import put, read
from tests.support.servers import wait_until


def test_the_bucket_stays_bounded_and_nothing_is_stray(any_rig):
    rig = any_rig
    with rig.watching(keep_last=2, keep_every=4, keep_best="loss:min"):
        for step in range(1, 8):
            rig.save(step, loss=abs(step - 2))
            rig.dest.wait(step, timeout=60)
    assert rig.steps() == [2, 4, 6, 7]
    rig.assert_tidy()


def test_fifty_checkpoints_leave_three_and_a_pointer_that_stops_growing(rig, monkeypatch):
    monkeypatch.setattr(pruning, "RECENT_REMEMBERED", 4)
    with rig.watching(keep_last=3):
        for step in range(1, 51):
            rig.save(step)
            rig.explicit.flush() if step % 5 == 0 else None
            shutil.rmtree(rig.run / f"step-{step - 5}", ignore_errors=True)
    assert rig.steps() == [48, 49, 50]
    assert len(json.loads(read(rig.store, keys.POINTER))["pruned"]) < 15
    rig.assert_tidy()


@pytest.mark.parametrize(
    ("layout", "others"),
    [
        (layouts.torch_in_place, []),
        (layouts.numbered_pair, []),
        (layouts.fixed_directory, []),
        (layouts.dcp, []),
        (layouts.deepspeed, ["latest"]),
        (layouts.lightning, ["checkpoints/last.ckpt.symlink"]),
    ],
)
def test_each_kind_of_checkpoint_goes_whole(rig, layout, others):
    for step in (1, 2, 3):
        rig.train(layout, step)
        rig.sync(keep_last=1)
    assert rig.steps() == [3]
    rig.assert_tidy(*others)


@pytest.mark.quick
def test_one_that_is_still_on_disk_is_not_sent_again_by_any_later_writer(rig, monkeypatch):
    monkeypatch.setattr(pruning, "RECENT_REMEMBERED", 1)
    rig.save(1, 2, 3, 4)
    rig.sync(keep_last=1)
    assert rig.sync().commits == 0
    shutil.rmtree(rig.scratch / ".run.ckptsync")
    assert rig.sync().commits == 0
    assert rig.resume() == "step-4"
    assert rig.sync().commits == 0
    assert rig.steps() == [4] and sorted(os.listdir(rig.run)) == ["step-1", "step-2", "step-3", "step-4"]


def test_files_added_later_go_with_it_and_do_not_bring_it_back(rig):
    rig.train(layouts.plain_directory, 1, 2)
    rig.sync()
    (rig.run / "step_1/eval.json").write_text("{}")
    (rig.run / "step_10.log").write_text("a neighbour")
    rig.sync()
    assert "step_1/eval.json" in rig.objects()
    rig.dest.prune(keep_last=1)
    (rig.run / "step_1/quantized.bin").write_bytes(b"later still")
    (rig.run / "step_1/eval.log").write_text("and a log")
    rig.sync()
    assert rig.dest.latest().step == 2
    rig.assert_tidy("step_10.log")


def test_a_new_save_under_a_pruned_name_is_committed(rig):
    for step, slot in enumerate("010", 1):
        rig.save(step, name=f"slot-{slot}")
        rig.sync(keep_last=1)
    assert rig.steps() == [3]
    assert read(rig.store, "slot-0/model.pt") == weights(3)
    rig.assert_tidy()


@pytest.mark.parametrize("slots", [("0", "1", "0"), ("0.5", "0.25", "0.5")])
def test_a_delete_that_lands_late_cannot_hit_a_later_step_under_the_same_name(rig, monkeypatch, slots):
    real, sent = LocalStore.delete, []
    monkeypatch.setattr(LocalStore, "delete", lambda store, key: (sent.append(key), real(store, key)))
    for step, slot in enumerate(slots, 1):
        rig.save(step, name=f"slot-{slot}")
        rig.sync(keep_last=1)
    latest = rig.dest.latest()
    assert f"{latest.path}/model.pt" in sent
    real(rig.store, f"{latest.path}/model.pt")
    assert latest.open("model.pt").read() == weights(3)


def test_one_that_was_copied_here_without_its_mtimes_does_not_come_back_as_the_latest(rig):
    rig.train(layouts.torch_by_rename, 1, 2)
    rig.sync()
    os.utime(rig.run / "step_000001.pt")
    rig.sync(keep_last=1)
    assert rig.sync().commits == 0
    assert rig.steps() == [2]


def test_a_rollback_moves_later_pruned_ones_out_of_the_trainers_sight(rig):
    rig.save(1, 2, 3, 5)
    rig.sync(keep_every=2)
    assert rig.resume(step=2) == "step-2"
    assert sorted(os.listdir(rig.run)) == ["step-1", "step-2"]
    with pytest.raises(ckptsync.NoCheckpoint):
        rig.dest.wait(3, timeout=0)


def test_the_base_outlives_keep_last_one_until_the_next_resume(rig):
    rig.save(1)
    rig.sync()
    rig.resume()
    rig.save(2, 3)
    rig.sync(keep_last=1)
    assert rig.steps() == [1, 3]
    rig.resume()
    rig.sync(keep_last=1)
    assert rig.steps() == [3]


def test_what_the_trainers_state_or_its_pointer_names_is_kept(rig):
    rig.train(layouts.huggingface, 10, 20, 30)
    (rig.run / "best").symlink_to("checkpoint-20")
    rig.train(layouts.huggingface, 40, best=10)
    rig.sync(keep_last=1)
    assert rig.steps() == [10, 20, 40]
    restored = rig.dest.restore(rig.scratch / "restored").parent
    assert tree(restored) == {path: data for path, data in tree(rig.run).items() if "-30/" not in path}


def test_a_trainer_pointer_goes_with_the_last_checkpoint_that_it_named(rig):
    rig.save(1, 2)
    (rig.run / "best").symlink_to("step-2")
    rig.sync()
    assert "best.symlink" in rig.objects()
    rig.resume(step=1)
    rig.save(3)
    rig.sync(keep_last=1)
    assert rig.steps() == [1, 3]
    rig.assert_tidy()


def test_an_ack_alone_lets_the_watcher_prune_and_its_metric_counts(rig):
    rig.save(1, 2, 3)
    with rig.watching(keep_last=1, keep_best="score:max", wait_for="eval"):
        rig.explicit.flush()
        rig.dest.ack("eval", 1, metrics={"score": 0.9})
        assert rig.dest.prune(keep_last=1, dry_run=True) == [rig.dest.get(1)]
        assert rig.dest.prune(keep_last=1, dry_run=True, wait=False) == rig.dest.checkpoints()[:2]
        rig.dest.ack("eval", 2, metrics={"score": 0.1})
        wait_until(lambda: rig.steps() == [1, 3], "the watcher to prune")
    rig.assert_tidy()


def test_prune_decides_again_if_the_pointer_moves_under_it(rig, monkeypatch):
    rig.save(1, loss=2)
    rig.save(2, loss=1)
    rig.save(3, loss=3)
    rig.sync()
    real, rivals = LocalStore.put, [ckptsync.Destination(rig.bucket.url)]

    def put_after_an_ack(store, key, *rest):
        if key == keys.POINTER and rivals:
            rivals.pop().ack("eval", 1, metrics={"loss": 0})
        return real(store, key, *rest)

    monkeypatch.setattr(LocalStore, "put", put_after_an_ack)
    assert [each.step for each in rig.dest.prune(keep_best="loss:min")] == [2]
    rig.assert_tidy()


@pytest.mark.parametrize("name", [None, "last"])
def test_prune_beside_a_busy_watcher(rig, name):
    stop = threading.Event()

    def keep_pruning():
        with ckptsync.Destination(rig.bucket.url) as other:
            while not stop.wait(0.01):
                other.prune(keep_last=1)

    with rig.watching() as progress:
        pruner = threading.Thread(target=keep_pruning)
        pruner.start()
        try:
            for step in range(1, 11):
                rig.save(step, name=name)
                rig.dest.wait(step, timeout=60)
            wait_until(lambda: rig.steps() == [10], "the last prune")
        finally:
            stop.set()
            pruner.join()
    assert progress.commits == 10
    rig.assert_tidy()


def test_a_prune_cut_short_at_any_delete_is_finished_by_the_next_writer(rig, monkeypatch):
    real = LocalStore.delete
    for nth in itertools.count():
        rig.train(layouts.dcp, *([] if nth else [1]), nth + 2)
        rig.sync()
        doomed, deletes = rig.dest.checkpoints()[0].path, itertools.count()

        def delete(store, key, nth=nth, deletes=deletes):
            if "/store/" not in key and next(deletes) >= nth:
                raise StoreError("cut short")
            real(store, key)

        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, "delete", delete)
            try:
                rig.dest.prune(keep_last=1)
                break
            except StoreError:
                left = {key for key in rig.objects() if key.startswith(f"{doomed}/")}
                assert f"{doomed}/.metadata" not in left or len(left) == 3
        rig.sync()
        rig.assert_tidy()
    assert nth > 4


def test_a_watcher_that_may_not_delete_goes_on_and_prune_clears_up_later(rig, monkeypatch):
    def refuse(store, key):
        raise Denied("no right to delete")

    rig.train(layouts.torch_by_rename, 1, 2)
    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "delete", refuse)
        rig.sync(keep_last=1)
        assert rig.steps() == [2] and "step_000001.pt" in rig.objects()
        with pytest.raises(Denied):
            rig.dest.prune()
    rig.dest.prune()
    assert "step_000001.pt" not in rig.objects()


def test_a_bucket_copied_without_metadata_is_pruned_and_a_strangers_object_stays(rig):
    rig.save(1, 2)
    rig.sync()
    for key in rig.objects():
        put(rig.store, key, read(rig.store, key))
    put(rig.store, "step-1/from-another-tool", b"x")
    rig.dest.prune(keep_last=1)
    rig.assert_tidy("step-1/from-another-tool")


def test_more_are_pruned_than_one_swap_may_drop(rig, monkeypatch):
    monkeypatch.setattr(pruning, "MOST_UNSWEPT", 2)
    rig.save(*range(1, 9))
    rig.sync(keep_last=5)
    assert rig.steps() == [4, 5, 6, 7, 8]
    assert len(rig.dest.prune(keep_last=1)) == 4
    rig.assert_tidy()


def test_the_command(rig, cli):
    rig.save(1, 2, loss=1)
    (rig.run / "step-3").mkdir()
    (rig.run / "step-3/model.pt").write_bytes(weights(3)[:100])
    rig.sync()
    ckptsync, before = cli.on(rig.bucket), rig.objects()
    planned = ckptsync.json("prune", "--keep-last", 1, "--leftovers", "--dry-run")
    assert [each["step"] for each in planned["checkpoints"]] == [1]
    assert planned["leftovers"] == {"_epochs/1/step-3/model.pt": 100}
    assert "they have loss" in ckptsync.run("prune", ckptsync.dest, "--keep-best", "los:min", code=2).stderr
    assert rig.objects() == before
    assert ckptsync.run("prune", ckptsync.dest, "--keep-last", 1).stdout.splitlines()[1].startswith("step-1 ")
    rig.assert_tidy("_epochs/1/step-3/model.pt")
    rig.dest.clear_leftovers()
    rig.assert_tidy()
