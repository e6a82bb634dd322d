"""Where a save goes among those of its series."""

from itertools import permutations

import pytest

from ckptsync.detect.model import Save
from ckptsync.history.ordering import Placed, Setback, higher_than, place, place_found
from tests.retention.test_rules import EMPTY, commit

pytestmark = pytest.mark.quick


def save(step, finished_ns=1, name="step-{}"):
    return Save(name.format(step), name, step, "file", "finished", "", (), finished_ns)


@pytest.mark.parametrize("times", list(permutations((10, 20, 30))))
def test_among_saves_that_were_found_steps_decide(times):
    saves = {step: save(step, time) for step, time in zip((800, 900, 1000), times, strict=True)}
    orders = place_found(saves, 1, None, 0)
    assert sorted(saves, key=lambda step: (orders[step], step)) == [800, 900, 1000]


def test_steps_decide_between_series_that_were_copied_together_and_only_then():
    saves = {"new": save(1000, 10, "version_10/step-{}"), "old": save(900, 20, "version_9/step-{}")}
    orders = place_found(saves, 1, None, settle=1)
    assert orders["new"] > orders["old"]
    orders = place_found(saves, 1, None, settle=1e-9)
    assert orders["new"] < orders["old"]


def test_a_higher_step_comes_last_though_the_clock_was_set_back():
    assert place((1, 5), (0, 200), [Placed((1, 50), (0, 100))], trusts_time=True) > (1, 50)


def test_a_lower_step_comes_last_only_if_its_time_is_trusted():
    others = [Placed((1, 10), (0, 50)), Placed((1, 50), (0, 900))]
    assert place((1, 60), (0, 100), others, trusts_time=True) == (1, 60)
    assert (1, 10) < place((1, 60), (0, 100), others, trusts_time=False) < (1, 50)


def test_a_late_save_of_an_earlier_try_keeps_its_time():
    others = [Placed((1, 50), (0, 1000)), Placed((1, 90), (0, 20))]
    assert place((1, 40), (0, 900), others, trusts_time=False) == (1, 40)


def test_starting_afresh_in_a_new_folder_is_a_setback_until_the_step_is_reached():
    run = commit(EMPTY, 900, name="version_0/step-{}").but(base="e1")
    name = "version_1/step-{}"
    assert higher_than(run, save(10, name=name)).id == "e1"
    run = commit(run, 10, name=name, behind="e1")
    assert Setback.of(run).steps == 890
    assert higher_than(run, save(20, name=name)).id == "e1"
    assert higher_than(run, save(900, name=name)) is None
    assert Setback.of(commit(run, 900, name=name)) is None


def test_two_names_that_are_written_in_turn_are_no_setback():
    assert higher_than(commit(EMPTY, 0, 1, name="ckpt_{}.pt"), save(0, name="ckpt_{}.pt")) is None
    assert higher_than(commit(EMPTY, 0, 1, name="epoch_{}.pt"), save(0, name="epoch_{}.pt")).step == 1
