"""A tag keeps a whole save, against every rule and every writer."""

import json
import os
from contextlib import suppress
from pathlib import Path

import pytest
import typer.main

import ckptsync
from ckptsync.cli.app import application
from ckptsync.history.pointer_store import History
from tests.daemon.runs import flush
from tests.manage.runs import beside, numbered, restored, save_in_parts
from tests.support import layouts
from tests.support.cli import tree


def test_a_tag_keeps_its_whole_save_from_every_rule_until_it_is_deleted(rig):
    save_in_parts(rig, 10, 20, 30, 40, 50)
    then = restored(rig.bucket.url, rig.scratch, 30)
    rig.dest.tag("paper", 30)
    rig.sync(keep_last=1)
    rig.dest.prune(keep_last=1)
    assert rig.steps() == [30, 30, 50, 50]
    for part in ("actor/step_30", "critic/step_30"):
        with pytest.raises(ckptsync.UsageError, match="the tag paper keeps"):
            rig.dest.remove(name=part)
    assert restored(rig.bucket.url, rig.scratch, 30) == then

    rig.dest.untag("paper")
    rig.dest.prune(keep_last=1)
    assert rig.steps() == [50, 50]


def test_beside_a_watcher_that_overwrites_one_name(rig):
    with rig.watching(keep_last=1):
        for step in (1, 2, 3):
            rig.train(layouts.fixed_directory, step)
            flush(rig.run)
            if step == 1:
                rig.dest.tag("first")
                first = tree(rig.run)
    assert len(rig.steps()) == 2
    rig.dest.get(tag="first").download(rig.scratch / "first")
    assert tree(rig.scratch / "first") == first


def test_a_prune_that_was_decided_before_the_tag_does_not_land(rig, monkeypatch):
    rig.train(numbered, 1, 2, 3)
    rig.sync()
    attempt = History._try

    async def tag_first(history, changed):
        monkeypatch.undo()
        await history.client.runtime.offload(lambda: ckptsync.Destination(rig.bucket.url).tag("late", 1))
        return await attempt(history, changed)

    monkeypatch.setattr(History, "_try", tag_first)
    rig.dest.prune(keep_last=1)
    assert rig.steps() == [1, 3]


def test_a_repair_brings_tags_back(rig):
    rig.train(numbered, 1, 2, 3)
    rig.sync()
    rig.dest.tag("kept", 1)
    rig.dest.tag("dropped", 2)
    rig.dest.untag("dropped")
    rig.store.delete(".ckptsync/latest")
    rig.sync(keep_last=1)
    assert rig.steps() == [1, 3] and list(rig.dest.tags()) == ["kept"]


def test_after_a_repair_a_tag_still_keeps_its_whole_save(rig, cli, tmp_path):
    save_in_parts(rig, 10, 20, 30)
    rig.dest.tag("kept", 10)
    before = restored(rig.bucket.url, tmp_path, 10)
    rig.store.delete(".ckptsync/latest")
    cli.on(rig.bucket).run("repair", rig.bucket.url)
    cli.on(rig.bucket).run("prune", rig.bucket.url, "--keep-last", "1")
    assert rig.steps() == [10, 10, 30, 30] and rig.dest.latest().step == 30
    assert restored(rig.bucket.url, tmp_path, 10) == before


@pytest.mark.parametrize("is_copy", [False, True])
def test_after_a_repair_each_save_comes_back_whole(rig, cli, tmp_path, is_copy):
    save_in_parts(rig, 10, 20, 30)
    layouts.finish(layouts.plain_directory(rig.run / "actor", 40, seed="actor"))
    with suppress(AssertionError):  # Half a save is stored, and is not called safe.
        rig.sync()
    assert rig.steps()[-1] == 40
    bucket = beside(rig.bucket, "copy") if is_copy else rig.bucket
    if is_copy:
        cli.on(rig.bucket).run("cp", rig.bucket.url, bucket.url)
    before = [restored(bucket.url, tmp_path, step) for step in (20, None)]
    bucket.open().delete(".ckptsync/latest")
    cli.on(bucket).run("repair", bucket.url)
    assert [restored(bucket.url, tmp_path, step) for step in (20, None)] == before
    assert json.loads(before[0]["progress.json"]) == {"step": 20}


def test_an_older_release_is_kept_from_a_tagged_run(rig):
    rig.train(numbered, 1)
    rig.sync()
    pointer, beat = (Path(rig.bucket.url, ".ckptsync", name) for name in ("latest", "heartbeats/1"))
    pointer.write_text(json.dumps(json.loads(pointer.read_text()) | {"format": 1}))
    stopped = beat.read_text()
    beat.write_text(json.dumps(json.loads(stopped) | {"verdict": None}))
    with pytest.raises(ckptsync.UsageError, match="an older ckptsync is writing"):
        rig.dest.tag("v1")
    beat.write_text(stopped)
    rig.dest.tag("v1")
    assert json.loads(pointer.read_text())["format"] == 2


@pytest.mark.parametrize("name", ["", "latest", "500", "a/b", "a@b", "dot.", "x" * 65, "new\n", "é", None])
def test_a_name_that_could_be_misread_is_refused(rig, name):
    with pytest.raises(ckptsync.UsageError, match="cannot be a tag"):
        rig.dest.tag(name)


def test_the_commands_take_a_tag_wherever_they_take_a_step(rig, cli):
    rig.train(numbered, 1, 2)
    rig.sync()
    ckptsync, dest, first = cli.on(rig.bucket), rig.bucket.url, rig.dest.get(1).path
    assert ckptsync.run("tag", dest, "v1.0", "--step", 1).stdout == f"{first}\n"
    assert ckptsync.run("tag", dest, "v1.0", code=2).events("--move")
    assert "@v1.0" in ckptsync.run("ls", dest).stdout and "v1.0" in ckptsync.run("tag", dest).stdout
    assert os.listdir(ckptsync.restore("--tag", "v1.0")) == [first]
    assert [each["tags"] for each in ckptsync.json("verify", "--tag", "v1.0")] == [["v1.0"]]
    assert ckptsync.json("wait", "--tag", "v1.0")["step"] == 1
    ckptsync.run("ack", dest, "--consumer", "me", "--tag", "v1.0")
    assert rig.dest.get(1).acks == {"me": "done"}
    assert ckptsync.run("prune", dest, "--tag", "v1.0", code=2).events("--delete")
    assert ckptsync.run("verify", dest, "--tag", "v2", code=3).events("it has v1.0")
    assert ckptsync.resume(rig.scratch / "back", "--tag", "v1.0").stdout.endswith(f"{first}\n")
    ckptsync.run("tag", dest, "v1.0", "--step", 2, "--move")
    assert [each.tags for each in rig.dest.checkpoints()] == [(), ("v1.0",)]


@pytest.mark.quick
def test_no_command_has_a_step_without_a_tag():
    for name, command in typer.main.get_command(application()).commands.items():
        flags = {flag for param in command.params for flag in param.opts}
        assert ("--step" in flags) == ("--tag" in flags), name
