"""`inspect`, and the same from Python."""

import os

import numpy
import pytest

from ckptsync import Destination, TensorInfo
from tests.health.scanning import INF, NAN, floats, safetensors

pytestmark = pytest.mark.quick


@pytest.fixture
def ckptsync(cli, local_bucket, tmp_path):
    saves = {
        10: {"a.weight": floats(), "b.weight": floats(), "c.weight": floats(), "mask": floats(-INF)},
        20: {"a.weight": floats(-1), "b.weight": floats(50), "c.weight": floats(NAN, INF), "mask": floats(-INF)},
    }
    for step, tensors in saves.items():
        (directory := tmp_path / f"run/step-{step}").mkdir(parents=True)
        (directory / "model.safetensors").write_bytes(safetensors(tensors))
        numpy.save(directory / "order.npy", numpy.arange(3))
        (directory / "optimizer.msgpack").write_bytes(b"\x81" * 9)
        (directory / "DONE").touch()
    (tmp_path / "tmp").mkdir()
    runner = cli.on(local_bucket).with_env(TMPDIR=str(tmp_path / "tmp"))
    runner.sync(tmp_path / "run", "--marker", "DONE")
    yield runner
    assert os.listdir(tmp_path / "tmp") == []


def test_it_lists_tensors_and_compares_two_steps(ckptsync):
    listed = ckptsync.run("inspect", ckptsync.dest)
    rows = [line.split() for line in listed.stdout.splitlines()]
    assert ["model.safetensors", "c.weight", "4x4", "float32", "0.5", "1", "NaN,", "1", "inf"] in rows
    assert ["order.npy", "order", "3", "int64", "-", "0"] in rows
    assert listed.events("could not be scanned", file="optimizer.msgpack")

    compared = ckptsync.json("inspect", "--step", "20", "--compare", "10")
    assert [(each["name"], each["blew_up"], each["growth"]) for each in compared["tensors"]] == [
        ("c.weight", True, 1),
        ("b.weight", False, 100),
        ("a.weight", False, 2),
        ("mask", False, 1),
    ]
    table = ckptsync.run("inspect", ckptsync.dest, "--compare", "step-10").stdout.splitlines()
    assert table[2].split() == ["model.safetensors", "b.weight", "0.5", "50", "100x", "0", "0"]
    ckptsync.run("inspect", ckptsync.dest, "--compare", "15", code=3)
    ckptsync.run("inspect", ckptsync.dest, "--only", "*.pt", code=2)


def test_from_python(ckptsync):
    with Destination(ckptsync.dest) as stored:
        before, after = (stored.get(step).inspect("*.safetensors") for step in (10, 20))
    assert after.tensors[2] == TensorInfo("model.safetensors", "c.weight", (4, 4), "float32", 0.5, 1, 1)
    assert (len(after.tensors), after.unread) == (4, {})
    assert [each.after.name for each in after.compare(before) if each.blew_up] == ["c.weight"]


def test_damage_is_not_taken_for_tensors(ckptsync):
    with open(f"{ckptsync.dest}/step-20/model.safetensors", "r+b") as file:
        file.seek(250)
        file.write(b"\xff" * 4)
    ckptsync.run("inspect", ckptsync.dest, code=6)
