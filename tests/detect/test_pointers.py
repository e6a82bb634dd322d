"""Which links and small files name a checkpoint."""

import pytest

from tests.detect.bench import SETTLE, Bench
from tests.support import layouts

pytestmark = pytest.mark.quick

SAVE = ("ckpts/step_200",)


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    bench.do(layouts.plain_directory(tmp_path / "ckpts", 200))
    return bench


def named_by(bench, path):
    """None if it is loose."""
    detected = bench.detect(after=SETTLE)
    names = {pointer.path: pointer.names for pointer in detected.pointers}.get(path)
    assert (path in detected.loose) == (names is None)
    assert [pointer.path for pointer in detected.saves[0].pointers] == ([path] if names else [])
    return names


@pytest.mark.parametrize(
    ("path", "text", "names"),
    [
        ("preempt/run.dat", "ckpts/step_200\n", SAVE),
        ("resume_from", "/mnt/elsewhere/run/ckpts/step_200/", SAVE),
        ("ckpts/last_checkpoint", "step_200", SAVE),
        ("ckpts/latest_step.txt", "200", SAVE),
        ("latest.json", '{"step": 200, "path": "./ckpts/step_200"}', SAVE),
        ("ckpts/latest", "", ()),
        ("ckpts/latest", "step_2", ()),
        ("preempt/run.dat", "ckpts/step_300", ()),
        ("ckpts/pid", "200", None),
        ("best.txt", "0.4312", None),
        ("best.json", '{"accuracy": 0.9}', None),
        ("notes.txt", "ckpts/step_200 was good\nbut slow", None),
        ("eval/source.txt", "ckpts/step_200", None),
    ],
)
def test_a_text_file(bench, path, text, names):
    bench.put(path, text)
    assert named_by(bench, path) == names


@pytest.mark.parametrize(
    ("path", "target", "names"),
    [
        ("ckpts/last", "step_200", SAVE),
        ("serving", "ckpts/../ckpts/step_200/", SAVE),
        ("ckpts/last.ckpt", "step_300", ()),
        ("ckpts/last.ckpt", "last.ckpt", ()),
        ("ckpts/last.ckpt", "../../outside.ckpt", None),
        ("data", "/mnt/data", None),
        ("all", "ckpts", None),
    ],
    ids=["relative", "roundabout", "dangling", "looping", "outside", "absolute", "no checkpoint"],
)
def test_a_link(bench, path, target, names):
    bench.do(layouts.link(bench.root / path, target))
    assert named_by(bench, path) == names


def test_a_link_to_a_link(bench):
    bench.do(layouts.link(bench.root / "ckpts/last", "step_200"))
    bench.do(layouts.link(bench.root / "current", "ckpts/last"))
    assert [pointer.path for pointer in bench.save(SAVE[0], after=SETTLE).pointers] == ["ckpts/last", "current"]
