"""What retention keeps of a run that has diverged, pruning after each commit as a watcher does."""

import pytest

from ckptsync.format.health import Health
from ckptsync.retention.policy import Policy, expired, reasons_to_keep
from ckptsync.settings.values import best
from tests.retention.test_rules import EMPTY, commit

pytestmark = pytest.mark.quick

SAVES = {
    "+": {"health": Health(state="healthy")},
    "x": {"health": Health(state="unhealthy")},
    "?": {},
    "B": {"health": Health(state="healthy"), "marked": "bad"},
}


def left(story, steps=None, **rules):
    run, policy = EMPTY, Policy(**rules)
    for step, kind in zip(steps or range(1, 99), story, strict=False):
        run = commit(run, step, metrics={"loss": 0 if kind == "x" else 1 / step}, **SAVES[kind])
        run = run.without(expired(run, reasons_to_keep(run, policy)))
    return [entry.step for entry in run.oldest_first]


@pytest.mark.parametrize(
    ("story", "steps"),
    [
        ("+++xxxx", [3, 4, 7]),
        ("+++x???", [3, 4, 7]),
        ("++??xxx", [4, 5, 7]),
        ("+++xx++", [7]),
        ("+++BB++", [3, 4, 7]),
        ("+++????", [7]),
        ("xxxxxxx", [1, 7]),
    ],
)
def test_keep_last_1(story, steps):
    assert left(story, keep_last=1) == steps


def test_a_loss_of_0_is_not_the_best():
    assert left("+++xx++", keep_last=1, keep_best=(best("loss:min"),)) == [7]


def test_a_restart_from_step_0_does_not_push_the_last_good_one_out():
    assert 200 in left("++xxx+++", [100, 200, 300, 400, 500, 10, 20, 30], keep_last=1)
