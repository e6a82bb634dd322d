"""`Destination` and `Checkpoint`."""

import asyncio
import io
import json
import os
import pickle
import random
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest

import ckptsync
from ckptsync.cli import listing
from ckptsync.format import keys
from ckptsync.history.publish import Publisher
from ckptsync.stores.base import MIN_PART_SIZE, Denied, StoreError
from ckptsync.stores.local.store import LocalStore
from ckptsync.stores.spec import Location
from tests.api.rig import weights
from tests.support import layouts
from tests.support.cli import tree
from tests.support.objects import put
from tests.trainers.installed import require


@pytest.mark.quick
def test_latest_best_and_by_step(rig):
    assert rig.dest.checkpoints() == [] and rig.dest.latest(missing_ok=True) is None
    for step, loss in ((10, 3), (20, 1), (30, 2)):
        rig.save(step, loss=loss)
    rig.sync()
    dest = rig.dest
    assert [dest.latest().step, dest.best("loss:min").step, dest.best("loss:max").step] == [30, 20, 10]
    assert dest.get(20) == dest.get(name="step-20") == dest.get(name=dest.get(20).id) == dest.checkpoints()[1]
    assert dest.get(25, missing_ok=True) is None and dest.best("acc:max", missing_ok=True) is None
    with pytest.raises(ckptsync.NoCheckpoint, match="they have loss"):
        dest.best("acc:max")
    for wrong in (lambda: dest.best("loss"), lambda: dest.get("20"), lambda: dest.wait(-1), lambda: dest.follow("")):
        with pytest.raises(ckptsync.UsageError):
            wrong()


@pytest.mark.quick
def test_an_argument_of_the_wrong_kind_is_named(rig):
    rig.save(10)
    rig.sync()
    dest, latest = rig.dest, rig.dest.latest()
    for argument, wrong in (
        ("checkpoint", lambda: dest.restore(rig.scratch / "copy", 0)),
        ("only", lambda: latest.download(rig.scratch / "copy", only=Path("model.pt"))),
        ("consumers", lambda: dest.wait(10, 60)),
        ("name", lambda: dest.get(name=Path("step-10"))),
        ("metrics", lambda: latest.ack(0.5, consumer="eval")),
    ):
        with pytest.raises(ckptsync.UsageError, match=f"^`?{argument}"):
            wrong()
    assert not (rig.scratch / "copy").exists() and not dest.latest().acks


def test_a_misspelt_destination_and_swapped_arguments_are_pointed_out(cli, tmp_path):
    listed = cli.run("ls", tmp_path / "typo")
    assert listed.stdout == "" and "typo has no checkpoint yet" in listed.stderr
    assert "comes after the destination" in cli.run("restore", tmp_path / "copy", f"file://{tmp_path}/d", code=2).stderr


def test_restore_prints_no_path_that_it_left_out(rig, cli):
    rig.save(10)
    (rig.run / "train.log").write_text("log")
    rig.sync()
    assert cli.run("restore", rig.bucket.url, rig.scratch / "logs", "--only", "train.log").stdout == ""
    assert tree(rig.scratch / "logs") == {"train.log": b"log"}


@pytest.mark.quick
def test_missing_ok_does_not_hide_a_store_that_cannot_be_read(rig, monkeypatch):
    def refuse(*_):
        raise Denied("no")

    monkeypatch.setattr(LocalStore, "get", refuse)
    with pytest.raises(Denied):
        rig.dest.latest(missing_ok=True)


@pytest.mark.quick
def test_a_misspelt_setting_is_refused():
    with pytest.raises(ckptsync.UsageError, match="did you mean endpoint-url"):
        ckptsync.Destination("somewhere", endpoint_ulr="http://127.0.0.1:1")


def test_download_gives_one_checkpoint_and_restore_gives_the_run(rig):
    rig.train(layouts.deepspeed, 1, 2)
    (rig.run / "train.log").write_text("log")
    rig.sync()
    first = rig.dest.get(1)
    assert first.files() == {path: len(data) for path, data in tree(rig.run / first.path).items()}
    assert tree(first.download(rig.scratch / "all")) == tree(rig.run / "global_step1")
    assert os.listdir(rig.scratch / "all") == ["global_step1"]
    assert os.listdir(first.download(rig.scratch / "some", only="*model_states*")) == ["mp_rank_00_model_states.pt"]
    with pytest.raises(ckptsync.UsageError, match="matches no file"):
        first.download(rig.scratch / "none", only="*.onnx")
    whole = tree(rig.dest.restore(rig.scratch / "run-then", first).parent)
    assert (whole["latest"], whole["train.log"]) == (b"global_step1", b"log")


def test_open_fetches_only_the_blocks_that_are_read(any_rig, monkeypatch):
    rig, chance = any_rig, random.Random(0)
    data = chance.randbytes(2 * MIN_PART_SIZE + 5000)
    with rig.explicit.checkpoint(1) as save:
        (save.path / "weights.raw").write_bytes(data)
        (save.path / "empty").touch()
        (save.path / "link").symlink_to("weights.raw")
    rig.sync()
    found, fetched, real = rig.dest.latest(), [], type(rig.store).get

    def get(store, key, offset, length):
        fetched.extend([offset] if key.endswith("weights.raw") else [])
        return real(store, key, offset, length)

    monkeypatch.setattr(type(rig.store), "get", get)
    with found.open("link") as file:
        assert file.seek(-100, os.SEEK_END) == len(data) - 100
        assert file.read(1000) == data[-100:]
        assert fetched == [2 * MIN_PART_SIZE]
        local = io.BytesIO(data)
        for offset in (MIN_PART_SIZE - 1, len(data) + 1, *(chance.randrange(len(data)) for _ in range(10))):
            length = chance.choice([0, 2, 10_000, MIN_PART_SIZE + 1, -1])
            assert file.seek(offset) == local.seek(offset)
            is_same = file.read(length) == local.read(length)
            assert is_same and file.tell() == local.tell()
    assert found.open("empty").read() == b""
    with pytest.raises(ckptsync.UsageError, match=r"weights\.raw"):
        found.open("../elsewhere")


def test_torch_loads_from_an_open_file_and_its_tensors_serve_as_metrics(rig):
    require("torch")
    import torch

    torch.save({"step": 7, "weight": torch.arange(5)}, rig.run / "step_7.pt")
    rig.sync()
    with rig.dest.latest().open() as file:
        assert torch.load(file)["weight"].tolist() == [0, 1, 2, 3, 4]
    rig.dest.latest().ack({"loss": torch.tensor(0.5), "diverged": torch.tensor(float("nan"))}, consumer="eval")
    assert rig.dest.latest().metrics == {"loss": 0.5}


def test_damage_is_told_from_pruning(rig):
    rig.save(1, 2)
    rig.sync()
    pruned, damaged = rig.dest.checkpoints()
    rig.dest.prune(keep_last=1)
    put(rig.store, "step-2/model.pt", weights(2)[::-1])
    for found, error in ((pruned, ckptsync.NoCheckpoint), (damaged, ckptsync.Damaged)):
        with pytest.raises(error):
            found.open("model.pt").read()
        with pytest.raises(error):
            found.download(rig.scratch / "copy")


def test_restore_passes_over_a_companion_that_is_pruned_while_it_reads(rig, monkeypatch):
    rig.save(1, 2)
    rig.sync()
    real, rivals = LocalStore.get, [ckptsync.Destination(rig.bucket.url)]

    def get(store, key, *rest):
        if key == "step-2/model.pt" and rivals:
            rivals.pop().prune(keep_last=1)
        return real(store, key, *rest)

    monkeypatch.setattr(LocalStore, "get", get)
    assert os.listdir(rig.dest.restore(rig.scratch / "copy", everything=True).parent) == ["step-2"]


def test_a_url_gives_that_very_save_of_an_overwritten_name(rig, monkeypatch):
    async def skip(*_, **__):
        """As if the watcher were killed between its commit and its publish."""

    rig.save(1, name="last")
    rig.sync()
    assert rig.dest.latest().url() == f"{rig.bucket.url}/last"
    rig.save(2, name="last")
    with monkeypatch.context() as patch:
        patch.setattr(Publisher, "checkpoint", skip)
        rig.sync()
    assert tree(Path(rig.dest.latest().url())) == tree(rig.run / "last")
    with pytest.raises(ckptsync.CkptsyncError, match="running watcher"):
        rig.dest.get(1).url(timeout=0)
    rig.sync()
    assert Path(rig.dest.get(1).url(), "model.pt").read_bytes() == weights(1)
    for each in rig.dest.checkpoints():
        url = listing.as_json(each, Location.parse(rig.bucket.url))["url"]
        assert Path(url, "model.pt").read_bytes() == weights(each.step)


def test_timings_add_up_over_restarts(rig, cli):
    rig.save(1, 2)
    rig.sync()
    shutil.rmtree(rig.run)
    rig.resume()
    rig.save(3)
    rig.sync(keep_last=1, wait_for="eval")
    rig.dest.ack("eval", 3)
    status = rig.dest.status()
    assert (status.commits.count, status.restores.count, status.writer, status.ended) == (3, 1, "stopped", False)
    assert 0 < status.commits.minimum < status.commits.mean < status.commits.maximum < status.commits.total
    shown = cli.on(rig.bucket).json("status")
    assert shown["restores"] == {"count": 1} | dict.fromkeys(
        ["mean_seconds", "min_seconds", "max_seconds", "total_seconds"], status.restores.total
    )
    assert shown["consumers"] == {"eval": {"done": 1, "skipped": 0, "failed": 0, "pending": 2}}


def test_status_names_the_nodes_that_are_behind(rig, cli):
    rig.save(1)
    rig.sync()
    for key, change in (
        (keys.POINTER, {"members": ["a", "b", "c"]}),
        (keys.heartbeat(1), {"missing_nodes": [2], "verdict": None}),
    ):
        put(rig.store, key, json.dumps(json.loads(Path(rig.bucket.url, key).read_bytes()) | change).encode())
    assert rig.dest.status().missing_nodes == (2,)
    assert "3; BEHIND: 2" in cli.run("status", rig.bucket.url).stdout


def test_the_commands_choose_the_best(rig, cli):
    rig.save(1, loss=1)
    rig.save(2, loss=2)
    rig.sync()
    ckptsync = cli.on(rig.bucket)
    assert ckptsync.json("latest", "--best", "loss:min")["step"] == 1
    assert ckptsync.restored("--best", "loss:min")["step-1/model.pt"] == weights(1)
    assert ckptsync.resume(rig.run, "--best", "loss:min").stdout == f"{rig.run}/step-1\n"


@pytest.mark.quick
def test_it_works_inside_a_running_event_loop_after_a_chdir_and_after_pickling(rig, monkeypatch):
    rig.save(1)
    rig.sync()
    monkeypatch.chdir(Path(rig.bucket.url).parent)
    dest = ckptsync.Destination("destination")
    monkeypatch.chdir(rig.scratch)

    async def cell():
        return dest.latest()

    assert pickle.loads(pickle.dumps(asyncio.run(cell()))).open("model.pt").read() == weights(1)


@pytest.mark.quick
def test_a_destination_that_is_dropped_takes_its_thread_along(rig):
    before = set(threading.enumerate())
    ckptsync.Destination(rig.bucket.url).checkpoints()
    assert "ckptsync" not in {thread.name for thread in set(threading.enumerate()) - before}


@pytest.mark.quick
def test_an_interrupted_download_can_be_repeated_at_once(rig, monkeypatch):
    rig.save(1)
    rig.sync()
    found, real, release = rig.dest.latest(), LocalStore.get, threading.Event()

    def interrupt(store, key, *rest):
        if key.endswith("model.pt") and not release.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            release.wait(60)
            raise StoreError("abandoned")
        return real(store, key, *rest)

    monkeypatch.setattr(LocalStore, "get", interrupt)
    with pytest.raises(KeyboardInterrupt):
        found.download(rig.scratch / "copy")
    release.set()
    assert (found.download(rig.scratch / "copy") / "model.pt").read_bytes() == weights(1)


GUEST = """
import sys
before = set(sys.modules)
import ckptsync
assert set(sys.modules) - before == {"ckptsync"}

import logging, os, signal, structlog
def host():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return handlers, signal.pthread_sigmask(0, []), logging.root.handlers[:], structlog.is_configured()
heard = []
logging.getLogger("ckptsync").addFilter(lambda record: heard.append(record.getMessage()))
logging.getLogger("ckptsync").setLevel("INFO")
as_it_was = host()

dest = ckptsync.Destination(sys.argv[1])
path = dest.latest().download(sys.argv[2])
(path / "model.pt").write_text("in the way")
if (child := os.fork()) == 0:
    sys.exit(dest.latest().step)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
dest.latest().download(sys.argv[2])
dest.latest().ack(consumer="eval")
assert host() == as_it_was
assert {line.split()[0] for line in heard} == {"restoring", "moved"}, heard
assert not {"torch", "boto3", "typer"} & set(sys.modules)
"""


def test_it_is_a_quiet_guest_in_another_program(rig, cli):
    rig.save(1)
    rig.sync()
    program = cli.spawn(sys.executable, "-W", "ignore", "-c", GUEST, rig.bucket.url, rig.scratch / "copy").wait()
    assert (program.stdout, program.stderr) == ("", "")
