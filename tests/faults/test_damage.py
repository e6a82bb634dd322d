"""Stored bytes go bad: `verify` finds it, `restore` refuses, and `resume` falls back and says so."""

import asyncio
import json
from pathlib import Path

import pytest

from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.restore.verify import flaws_of
from tests.faults.rig import MARKED, TWO_PARTS, committed, differing, in_process, restored, save
from tests.support.cli import tree
from tests.support.objects import put, read


@pytest.fixture
def ckptsync(cli, local_bucket):
    return cli.on(local_bucket).with_env(**MARKED, CKPTSYNC_WORKERS="1")


def three_saves(ckptsync, run):
    saves = {step: save(run, f"step-{step}", TWO_PARTS if step == 3 else 1000) for step in (1, 2, 3)}
    ckptsync.sync(run)
    return saves


def ids(bucket):
    return {entry["step"]: entry["id"] for entry in committed(bucket)}


def rewrite(store, key, change):
    """The metadata stays, as it does when a disk goes bad."""
    put(store, key, change(read(store, key)), metadata=store.stat(key).metadata)


def flip_last(data):
    return data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize("kind", ["s3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gcs", "azure"))])
def test_every_kind_of_damage_is_found(request, cli, kind, tmp_path):
    bucket = request.getfixturevalue(f"{kind}_bucket")
    three_saves(cli.on(bucket).with_env(**MARKED, CKPTSYNC_WORKERS="1"), tmp_path / "run")
    store, manifest = bucket.open(), keys.manifest(ids(bucket)[3])
    rewrite(store, "step-3/weights", flip_last)
    store.delete("step-3/state")
    rewrite(store, "step-2/weights", lambda data: data[:-1])

    async def flaws(source):
        run = await source.history.refresh()
        return {entry.step: await flaws_of(source.history, source.mover, entry) for entry in run.entries}

    with in_process(bucket) as source:
        assert asyncio.run(flaws(source)) == {
            1: [],
            2: [f"{bucket.url}/step-2/weights: block 1 does not match its hash"],
            3: [
                f"{bucket.url}/step-3/state: it is missing",
                f"{bucket.url}/step-3/weights: block 2 does not match its hash",
            ],
        }
    rewrite(store, manifest, flip_last)
    with pytest.raises(Damaged, match=f"does not match its hash; the newest good one .* {ids(bucket)[1]}"):
        restored(bucket, tmp_path / "back")


def test_what_each_command_makes_of_damage(ckptsync, local_bucket, tmp_path):
    dest = local_bucket.url
    ckptsync.run("verify", dest, code=3)
    saves = three_saves(ckptsync, tmp_path / "run")
    known = ids(local_bucket)
    header, row = ckptsync.run("verify", dest).stdout.splitlines()
    assert header.startswith("RESULT") and row.split() == ["ok", "step-3", known[3]]
    rewrite(local_bucket.open(), "step-3/weights", flip_last)
    Path(dest, keys.manifest(known[2])).unlink()

    newest = ckptsync.run("verify", dest, code=6)
    assert (
        newest.stdout.splitlines()[1].split()[:2] == ["DAMAGED", "step-3"]
        and "step-3/weights: block 2" in newest.stdout
    )
    assert f"--checkpoint {known[1]}" in newest.stderr
    everything = ckptsync.run("verify", dest, "--all", "--json", code=6)
    assert [(each["step"], len(each["damage"])) for each in json.loads(everything.stdout)] == [(3, 1), (2, 1), (1, 0)]
    assert everything.events("2 checkpoints are damaged; the newest good one is 'step-1'")

    refused = ckptsync.run("restore", dest, tmp_path / "back", "--missing-ok", code=6)
    assert f"--checkpoint {known[1]}" in refused.stderr
    assert refused.stdout == "" and not tree(tmp_path / "back")

    resumed = ckptsync.resume(tmp_path / "resumed")
    assert resumed.stdout == f"{tmp_path}/resumed/step-1\n"
    assert [line["damaged"] for line in resumed.events("DAMAGED", level="error")] == ["step-3", "step-2"]
    assert not differing(tree(tmp_path / "resumed"), saves[1])

    again = save(tmp_path / "resumed", "step-3", seed="after the fall")
    ckptsync.sync(tmp_path / "resumed")
    assert not differing(restored(local_bucket, tmp_path / "mended"), again)


def test_a_run_with_nothing_whole_is_not_a_first_start(ckptsync, local_bucket, tmp_path):
    save(tmp_path / "run", "step-1")
    ckptsync.sync(tmp_path / "run")
    Path(local_bucket.url, "step-1/weights").unlink()
    for _ in range(2):  # A pod tries again.
        assert "there is none before it" in ckptsync.resume(tmp_path / "resumed", code=6).stderr
    rewrite(local_bucket.open(), keys.POINTER, flip_last)
    assert keys.POINTER in ckptsync.resume(tmp_path / "resumed", code=6).stderr
    assert not tree(tmp_path / "resumed")


def test_a_checkpoint_that_is_pruned_while_it_is_read_is_not_damaged(ckptsync, local_bucket, tmp_path):
    three_saves(ckptsync, tmp_path / "run")

    async def flaws(source):
        oldest = (await source.history.refresh()).oldest_first[0]
        ckptsync.run("prune", local_bucket.url, "--keep-last", 1)
        return await flaws_of(source.history, source.mover, oldest)

    with in_process(local_bucket) as source:
        assert asyncio.run(flaws(source)) is None
