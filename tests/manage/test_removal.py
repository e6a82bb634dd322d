"""`rm`: what it refuses, what it spares, and what it leaves when it is cut short."""

import itertools
import os
import pty
import shutil
from pathlib import Path

import pytest

import ckptsync
from ckptsync.stores.base import Body, Expect
from ckptsync.stores.local.store import LocalStore
from tests.manage.runs import numbered, restored, save_in_parts
from tests.support import layouts
from tests.support.cli import tree


def test_it_deletes_the_run_and_nothing_beside_it(any_rig):
    rig = any_rig
    rig.train(layouts.dcp, 1)
    (rig.run / "train.log").write_text("a line\n")
    rig.sync()
    others = ["inner/.ckptsync/latest", "inner/step_1.pt", "notes.txt"]
    for key in others:
        rig.store.put(key, Body.of(b"not ours", rig.store.checksum_kind), Expect.ABSENT, {})
    before = rig.store.list("")
    planned = rig.dest.delete(dry_run=True)
    assert rig.store.list("") == before and list(planned.spared) == ["notes.txt"]
    assert rig.dest.delete().objects.keys() == planned.objects.keys()
    assert [item.key for item in rig.store.list("")] == others


def test_it_refuses_a_live_writer_a_tag_and_a_parent(rig):
    rig.train(numbered, 1)
    with rig.watching(), pytest.raises(ckptsync.NotOurs, match="is writing"):
        rig.dest.delete()
    rig.dest.tag("paper")
    with pytest.raises(ckptsync.UsageError, match="tagged"):
        rig.dest.delete()
    with pytest.raises(ckptsync.NoCheckpoint, match="is not a run, but holds runs"):
        ckptsync.Destination(Path(rig.bucket.url).parent).delete()
    assert restored(rig.bucket.url, rig.scratch) == tree(rig.run)
    rig.dest.untag("paper")
    rig.dest.delete()
    assert not os.path.exists(rig.bucket.url)


def test_cut_short_at_any_delete_it_lists_nothing_and_can_be_finished(rig, monkeypatch):
    rig.train(layouts.huggingface, 1)
    rig.sync()
    delete = LocalStore.delete
    for survives in itertools.count():
        shutil.copytree(rig.bucket.url, place := rig.scratch / f"copy-{survives}")
        turns = itertools.count()

        def dying(store, key, turns=turns, survives=survives):
            if not key.startswith(".ckptsync/store/") and next(turns) >= survives:
                raise ckptsync.CkptsyncError("killed")
            delete(store, key)

        with ckptsync.Destination(place) as dest:
            try:
                with monkeypatch.context() as patch:
                    patch.setattr(LocalStore, "delete", dying)
                    dest.delete()
                break
            except ckptsync.CkptsyncError as error:
                assert str(error) == "killed"
            assert dest.checkpoints() == []
            assert not list(place.glob("*/trainer_state.json")) or tree(place / "checkpoint-1") == tree(
                rig.run / "checkpoint-1"
            )
            with pytest.raises(ckptsync.NotSafe, match="the same `ckptsync rm` finishes"):
                dest.check()
            dest.delete()
        assert not {key for key in tree(place) if not key.startswith(".ckptsync/store/")}
    assert survives > 5


def test_it_asks_first_and_a_step_goes_with_its_whole_save(rig, cli):
    save_in_parts(rig, 10, 20, 30)
    dest, ckptsync = rig.bucket.url, cli.on(rig.bucket)

    def answered(answer, *words, code):
        ours, theirs = pty.openpty()
        os.write(ours, answer)
        try:
            return ckptsync.run("rm", dest, *words, stdin=theirs, code=code)
        finally:
            os.close(ours)
            os.close(theirs)

    assert ckptsync.run("rm", dest, code=2).events("give --yes")
    assert ckptsync.with_env(CKPTSYNC_DEST=dest).run("rm", "--yes", code=2)
    assert ckptsync.run("rm", dest, "--step", 30, "--yes", code=2).events("is the latest")
    assert "actor/step_10/" in ckptsync.run("rm", dest, "--dry-run").stdout
    assert "the whole run" in answered(b"\n", code=1).stderr
    assert rig.steps() == [10, 10, 20, 20, 30, 30]
    answered(b"y\n", "--checkpoint", "actor/step_20", code=0)
    assert rig.steps() == [10, 10, 30, 30]
    ckptsync.run("rm", dest, "--yes")
    assert not os.path.exists(dest)
