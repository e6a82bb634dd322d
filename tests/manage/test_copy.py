"""`cp`: what a restore of the copy gives, whatever happened to it or to its source on the way."""

import json
import os
from pathlib import Path

import pytest

import ckptsync
from ckptsync.manage.copy_loose import LooseCopier
from ckptsync.manage.copy_run import RunCopier
from tests.api.rig import Rig
from tests.daemon.runs import is_part, slow
from tests.manage.runs import LARGE, beside, mirror, numbered, restored, save_in_parts, save_large
from tests.support import layouts
from tests.support.cli import tree
from tests.support.proxy import FlipReplyByte, Hold, Refuse, first


def test_a_copy_within_a_store_stays_on_the_server_and_a_second_sends_only_what_is_new(any_rig):
    rig, copy = any_rig, beside(any_rig.bucket, "copy")
    (rig.run / "train.log").write_text("one\n")
    save_large(rig, 1)
    done = rig.dest.copy_to(copy.url)
    assert (done.checkpoints, done.step) == (1, 1) and done.copied_on_server > LARGE > done.streamed
    assert restored(copy.url, rig.scratch) == tree(rig.run)

    again = rig.dest.copy_to(copy.url)
    assert (again.checkpoints, again.streamed, again.copied_on_server) == (0, 0, 0)


@pytest.mark.parametrize(
    "layout",
    [
        layouts.fixed_directory,
        layouts.composer,
        *map(slow, (layouts.huggingface, layouts.deepspeed, layouts.fixed_pair)),
    ],
)
def test_a_copy_that_is_kept_up_shows_what_its_source_does(rig, layout):
    copy = beside(rig.bucket, "copy")
    for step in (10, 20, 30):
        rig.train(layout, step)
        (rig.run / "train.log").write_text("line\n" * step)
        rig.sync()
        rig.dest.copy_to(copy.url)
        assert mirror(copy.open()) == mirror(rig.store)
    with ckptsync.Destination(copy.url) as dest:
        assert dest.checkpoints() == rig.dest.checkpoints()
        for each in dest.checkpoints():
            theirs = rig.dest.get(name=each.id).download(rig.scratch / f"theirs-{each.id}")
            assert tree(each.download(rig.scratch / each.id).parent) == tree(theirs.parent)
        assert dest.usage().kinds["unfinished"].size == 0
        dest.check()


def test_a_fork_starts_from_a_whole_save_and_trains_on_apart(rig, tmp_path_factory):
    save_in_parts(rig, 10, 20, 30, 40)
    fork = Rig(beside(rig.bucket, "fork"), tmp_path_factory.mktemp("fork"))
    before = mirror(rig.store)
    rig.dest.copy_to(fork.bucket.url, 30)
    assert fork.steps() == [30, 30]
    fork.resume()
    assert sorted(os.listdir(fork.run)) == ["actor", "critic", "progress.json", "train.log"]
    assert os.listdir(fork.run / "actor") == os.listdir(fork.run / "critic") == ["step_30"]
    assert json.loads((fork.run / "progress.json").read_text()) == {"step": 30}
    assert mirror(fork.store)["progress.json"] == b'{"step": 30}'

    save_in_parts(fork, 35)
    assert (fork.dest.latest().step, fork.dest.status().went_back_from) == (35, None)
    assert mirror(rig.store) == before
    with pytest.raises(ckptsync.NotOurs, match="trained on"):
        rig.dest.copy_to(fork.bucket.url)


def test_an_archive_keeps_what_the_source_prunes_and_follows_its_rollback(rig):
    url = beside(rig.bucket, "archive").url
    rig.train(numbered, 10, 20, 30)
    rig.sync()
    rig.dest.tag("paper", 20)
    rig.dest.copy_to(url)
    rig.resume(step=20)
    rig.dest.prune(keep_last=1)
    rig.dest.remove(30)
    rig.dest.copy_to(url)
    with ckptsync.Destination(url) as archive:
        assert [(each.step, each.abandoned) for each in archive.checkpoints()] == [(10, False), (20, False), (30, True)]
        assert archive.latest() == archive.get(tag="paper")
    assert restored(url, rig.scratch) == restored(rig.bucket.url, rig.scratch)


def test_a_source_that_prunes_under_the_copy_is_followed(rig, monkeypatch):
    rig.train(layouts.dcp, 1)
    rig.sync()
    bring, copy = RunCopier._bring_file, beside(rig.bucket, "copy")

    async def bring_and_train_on(copier, entry, *rest):
        if entry.step == 1 and rest[-1].path.endswith("__1_0.distcp"):
            await copier._source.runtime.offload(lambda: (rig.train(layouts.dcp, 2), rig.sync(keep_last=1)))
        await bring(copier, entry, *rest)

    monkeypatch.setattr(RunCopier, "_bring_file", bring_and_train_on)
    assert rig.dest.copy_to(copy.url).step == 2
    assert mirror(copy.open()) == mirror(rig.store)


def test_a_log_that_grows_faster_than_it_can_be_copied_arrives_as_it_once_was(rig, monkeypatch):
    (log := rig.run / "train.log").write_text("one\n")
    rig.sync()
    read, copy = LooseCopier._read, beside(rig.bucket, "copy")

    async def read_late(copier, *rest):
        log.write_text(log.read_text() + "more\n")
        await copier._source.runtime.offload(rig.sync)
        return await read(copier, *rest)

    monkeypatch.setattr(LooseCopier, "_read", read_late)
    rig.dest.copy_to(copy.url)
    assert mirror(copy.open()) == {"train.log": b"one\n"}


def test_damage_at_the_source_is_never_copied(rig):
    rig.train(numbered, 1, 2)
    rig.sync()
    old, new = (Path(rig.bucket.url, each.path) for each in rig.dest.checkpoints())
    old.write_bytes(old.read_bytes()[::-1])
    with pytest.raises(ckptsync.Damaged, match="all else is copied"):
        rig.dest.copy_to(rig.scratch / "most")
    assert [each.step for each in ckptsync.Destination(rig.scratch / "most").checkpoints()] == [2]

    new.write_bytes(new.read_bytes()[::-1])
    with pytest.raises(ckptsync.Damaged, match="is damaged"):
        rig.dest.copy_to(rig.scratch / "none")
    assert ckptsync.Destination(rig.scratch / "none").checkpoints() == []


def test_it_refuses_a_place_that_is_not_its_own(rig):
    rig.train(numbered, 1, 2)
    rig.sync()
    (rig.scratch / "busy").mkdir()
    (rig.scratch / "busy/thesis.tex").write_text("mine")
    rig.dest.copy_to(rig.scratch / "copy")
    for target, step, why in (
        (rig.bucket.url, None, "being copied"),
        (f"{rig.bucket.url}/inner", None, "inside"),
        (rig.scratch / "busy", None, "not empty"),
        (rig.scratch / "copy/inner", None, "inside the run"),
        (rig.scratch / "copy", 1, "a later checkpoint"),
        (rig.scratch / "new", 7, "no checkpoint at step 7"),
    ):
        with pytest.raises(ckptsync.CkptsyncError, match=why):
            rig.dest.copy_to(target, step)
    assert not (rig.scratch / "new").exists() and (rig.scratch / "busy/thesis.tex").read_text() == "mine"


def test_killed_between_stores_it_lists_nothing_and_then_carries_on_within_the_file(rig, cli, s3_proxy, tmp_path):
    save_large(rig, 1)
    target, hold = cli.on(s3_proxy.bucket), Hold()
    s3_proxy.rule = first(hold, is_part, skip=2)
    copying = target.start("cp", rig.bucket.url, target.dest, "--connections", 1)
    copying.wait_until(hold.reached.is_set, "the third part")
    copying.kill()
    s3_proxy.heal()
    assert target.listed() == []
    assert target.json("du")["kinds"]["unfinished"]["size"] == 16 << 20
    assert target.resume(tmp_path / "early", code=4).events("the same `ckptsync cp` finishes")
    assert target.run("restore", target.dest, tmp_path / "early", "--missing-ok", code=1).events("cut short")

    done = json.loads(target.run("cp", rig.bucket.url, target.dest, "--json").stdout)
    hold.release()
    assert 0 < done["streamed"] < 2 << 20
    assert target.restored() == tree(rig.run)
    assert target.json("du")["kinds"]["unfinished"]["size"] == 0


@pytest.mark.slow
def test_a_flipped_bit_is_read_again_and_a_refused_copy_is_streamed(s3_proxy, tmp_path, threads_for_workers):
    rig = Rig(s3_proxy.bucket, tmp_path)
    (rig.run / "train.log").write_text("a line\n")
    save_large(rig, 1)
    flips = [
        first(FlipReplyByte(), lambda r, key=key: r.method == "GET" and r.key == key)
        for key in ("step_1.pt", "train.log")
    ]
    refusal = Refuse(501, "NotImplemented")
    s3_proxy.rule = lambda r: refusal if "x-amz-copy-source" in r.headers else flips[0](r) or flips[1](r)
    done = rig.dest.copy_to(url := beside(rig.bucket, "copy").url)
    assert done.copied_on_server == 0
    assert restored(url, tmp_path) == tree(rig.run)


@pytest.mark.slow
def test_from_one_cloud_to_another(cli, s3_bucket, azure_bucket, tmp_path, threads_for_workers):
    rig = Rig(s3_bucket, tmp_path)
    save_large(rig, 1)
    azure = cli.on(azure_bucket)
    here, there = s3_bucket.env["AWS_ENDPOINT_URL"], azure_bucket.env["CKPTSYNC_ENDPOINT_URL"]
    endpoints = "--endpoint-url", here, "--to-endpoint-url", there
    azure.with_env(**s3_bucket.env).run("cp", s3_bucket.url, azure.dest, *endpoints)
    assert azure.restored() == tree(rig.run)


@pytest.mark.slow
def test_the_target_may_have_its_own_endpoint_and_profile(cli, s3_bucket, s3_proxy, tmp_path, threads_for_workers):
    rig, env = Rig(s3_bucket, tmp_path), s3_bucket.env
    rig.train(numbered, 1)
    rig.sync()
    profiles = tmp_path / "credentials"
    keys = "aws_access_key_id={}\naws_secret_access_key={}\n".format
    profiles.write_text(
        f"[good]\n{keys(env['AWS_ACCESS_KEY_ID'], env['AWS_SECRET_ACCESS_KEY'])}[bad]\n{keys('no', 'no')}"
    )
    ckptsync, copy = cli.on(s3_bucket).with_env(AWS_SHARED_CREDENTIALS_FILE=str(profiles)), beside(s3_bucket, "copy")
    words = "cp", s3_bucket.url, copy.url, "--to-endpoint-url", s3_proxy.bucket.endpoint, "--to-profile"
    ckptsync.run(*words, "bad", code=1)
    writes = []
    s3_proxy.rule = lambda request: writes.append(request.method) and None
    ckptsync.run(*words, "good")
    assert "PUT" in writes and cli.on(copy).restored() == tree(rig.run)


def test_a_second_copy_keeps_a_mark_and_says_when_it_moves_a_tag(rig, cli):
    copy = beside(rig.bucket, "copy")
    save_in_parts(rig, 10, 20)
    rig.dest.copy_to(copy.url)
    with ckptsync.Destination(copy.url) as there:
        there.mark("bad", step=20)
        there.tag("paper", step=10)
        rig.dest.tag("paper", step=20)
        again = cli.on(rig.bucket).run("cp", rig.bucket.url, copy.url)
        assert there.latest(healthy=True).step == 10
    assert again.events("a tag has moved", tag="paper")
    assert again.events("latest save is unhealthy")
