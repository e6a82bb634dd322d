"""A bucket and a state directory that release 2b05b15 wrote, as `record.py` recorded them, open whole."""

import json
import os
from base64 import b64decode
from pathlib import Path

import pytest

from ckptsync.disk.files import Disk
from ckptsync.stores.base import Body, Expect
from ckptsync.stores.spec import Location
from ckptsync.workspace.state import State, state_root
from tests.daemon.runs import save_file, wipe
from tests.support.cli import tree

RECORDED = json.loads(Path(__file__).with_name("format_1.json").read_text())
FOLDS = [f"best_model_fold{fold}.pt" for fold in (1, 2, 3)]


def lay_out(files, root):
    for name, file in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(file["link"]) if "link" in file else path.write_bytes(b64decode(file["data"]))
        os.utime(path, ns=(file["mtime_ns"],) * 2, follow_symlinks=False)


@pytest.fixture
def run(tmp_path, local_bucket):
    run, store = tmp_path / "disk/run", local_bucket.open()
    for key, found in RECORDED["bucket"].items():
        store.put(key, Body.of(b64decode(found["data"]), store.checksum_kind), Expect.ABSENT, found["metadata"])
    lay_out(RECORDED["run"], run)
    lay_out(RECORDED["state"], Path(State.of(Disk(), state_root(run, None), Location.parse(local_bucket.url)).own))
    return run


@pytest.fixture
def ckptsync(cli, local_bucket):
    return cli.on(local_bucket).with_env(CKPTSYNC_MARKER="DONE")


def pointer(ckptsync):
    return json.loads(Path(ckptsync.dest, ".ckptsync/latest").read_text())


def test_it_reads_whole_and_only_a_writer_raises_its_format(ckptsync, run):
    assert ckptsync.restored("--all") == tree(run)
    assert ckptsync.json("latest")["acks"] == {"eval": "done"}
    ckptsync.run("verify", ckptsync.dest, "--all")
    ckptsync.run("prune", ckptsync.dest, "--keep-last", "1")
    assert sorted(ckptsync.listed()) == [*FOLDS, "step-2", "step-3"]
    assert pointer(ckptsync)["format"] == 1

    kept = {path: data for path, data in tree(run).items() if not path.startswith("step-1")}
    wipe(run)
    assert ckptsync.resume(run).stdout == f"{run}/step-3\n"
    assert tree(run) == kept
    assert pointer(ckptsync)["format"] == 2


def test_its_directory_carries_the_same_epoch_on_and_sends_nothing_twice(ckptsync, run):
    save_file(run, "step-4/head.pt")
    save_file(run, "step-4/backbone.pt")
    (run / "step-4/DONE").touch()
    assert [event["checkpoint"] for event in ckptsync.sync(run).events("committed")] == ["step-4"]
    assert (pointer(ckptsync)["format"], pointer(ckptsync)["epoch"]) == (2, 1)
    assert ckptsync.restored("--all") == tree(run)


def test_its_pointer_can_be_built_again(ckptsync, run):
    Path(ckptsync.dest, ".ckptsync/latest").unlink()
    ckptsync.run("repair", ckptsync.dest)
    assert ckptsync.restored("--all") == tree(run)
