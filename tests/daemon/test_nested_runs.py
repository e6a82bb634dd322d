"""Destinations that are not what the user meant: mistyped, above other runs, or inside one."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from ckptsync.errors import UsageError
from ckptsync.stores.spec import Location
from tests.daemon.runs import save_file, save_shards
from tests.support.cli import tree


@pytest.mark.parametrize("bucket", ["local_bucket", "s3_bucket"])
def test_a_new_run_above_or_inside_another_is_refused(cli, bucket, request, run, tmp_path):
    parent = cli.on(request.getfixturevalue(bucket))
    first = replace(parent, dest=f"{parent.dest}/first")
    save_file(run, "step_1.pt")
    first.sync(run)
    assert first.dest in parent.resume(tmp_path / "other", code=4).stderr
    assert first.dest in parent.run("restore", parent.dest, tmp_path / "other", "--missing-ok", code=4).stderr
    assert not tree(tmp_path / "other")
    assert f"inside the run {first.dest};" in replace(first, dest=f"{first.dest}/a/b").sync(run, code=4).stderr


def test_a_pair_that_is_nested_already_leaves_each_other_alone(ckptsync, run, tmp_path):
    save_shards(run, "step-1")
    ckptsync.sync(run)
    apart, inner = replace(ckptsync, dest=str(tmp_path / "apart")), tmp_path / "inner"
    save_shards(inner, "last", "theirs")
    (inner / "train.log").write_bytes(b"theirs")
    apart.sync(inner)
    nested = [Path(ckptsync.dest, name) for name in ("eval", "step-1/tuned")]
    for place in nested:
        shutil.copytree(apart.dest, place)

    ours = save_shards(run, "step-2") | save_shards(run, "eval/last", "ours")
    (run / "eval/train.log").write_bytes(b"ours")
    assert "belongs to another run" in ckptsync.sync(run, "--keep-last", "1", code=5).stderr
    assert [tree(place) for place in nested] == [tree(Path(apart.dest))] * 2
    assert ckptsync.restored("--all") == ours


def test_a_copy_of_a_destination_in_the_run_directory_is_not_taken_for_another_run(ckptsync, run):
    save_file(run, "step_1.pt")
    (run / "copy/.ckptsync").mkdir(parents=True)
    (run / "copy/.ckptsync/latest").write_bytes(b"{}" + b" " * 100_000)
    (run / "copy/notes.txt").write_bytes(b"notes")
    ckptsync.sync(run)
    assert not Path(ckptsync.dest, "copy/.ckptsync/latest").exists()
    assert ckptsync.restored() == tree(run)


@pytest.mark.parametrize("text", ["s3:bucket/x", "GS:bucket", "s3//bucket/x", "://bucket", "'s3://b/x'", "me@host:x"])
def test_a_mistyped_url_is_not_a_directory(text):
    with pytest.raises(UsageError, match="mistyped URL"):
        Location.parse(text)
    assert Location.parse(f"./{text}").scheme == "file"


def test_a_bare_relative_path_is_said_to_be_local_once(cli, run, tmp_path):
    runs = [cli.run("sync", run, dest, cwd=tmp_path) for dest in ("bucket/x", "bucket/x", "./bucket/y")]
    assert [len(each.events("local directory")) for each in runs] == [1, 0, 0]
