"""Which way a run has moved between two saves."""

import json
import os
import pickle

import pytest

from ckptsync.rehearse.counters import Move, in_file, in_name, most_telling, moves
from tests.support.files import torch_zip

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("before", "after", "move"),
    [
        ({"step": 20}, {"step": 20}, None),
        ({"step": 20}, {"epoch": 1}, None),
        ({"step": 20, "epoch": 1}, {"step": 30, "epoch": 1}, Move("step", 20, 30)),
        ({"step": 90, "epoch": 1}, {"step": 10, "epoch": 2}, Move("epoch", 1, 2)),
        ({"step": 10, "epoch": 2}, {"step": 90, "epoch": 0}, Move("epoch", 2, 0)),
        ({"global_step": 90, "epoch": 1}, {"global_step": 10, "epoch": 2}, Move("global_step", 90, 10)),
        ({"step_in_name": 2, "step": 20}, {"step_in_name": 3, "step": 10}, Move("step", 20, 10)),
    ],
)
def test_a_counter_that_fell_outweighs_one_that_rose_unless_a_new_epoch_explains_it(before, after, move):
    assert most_telling(moves(before, after)) == move


@pytest.mark.parametrize(
    ("data", "counters"),
    [
        (torch_zip(0, step=7), {"step": 7}),
        (torch_zip(0, step=7)[:-9], {}),
        (pickle.dumps({"epoch": 3, "lr": 1, "step": True}), {"epoch": 3}),
        (json.dumps({"global_step": 5, "step": "5"}).encode(), {"global_step": 5}),
        (b"12\n", {"iter": 12}),
        (b"PK", {}),
        (b"", {}),
    ],
    ids=range(7),
)
def test_what_a_file_states(data, counters, tmp_path):
    (tmp_path / "iter.txt").write_bytes(data)
    assert in_file(str(tmp_path / "iter.txt")) == counters


def test_a_pipe_states_nothing(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert in_file(str(tmp_path / "pipe")) == {}


def test_what_a_name_states():
    assert in_name("epoch=2-step=30-loss=0.5.ckpt") == {"epoch_in_name": 2, "step_in_name": 30}
    assert in_name("checkpoint_2026-01-31_09-30-00.123456") == {}
