"""`--marker` and `--checkpoint-glob`."""

import pytest

from ckptsync.detect.layouts import explicit
from ckptsync.errors import UsageError
from tests.detect.bench import SETTLE, Bench
from tests.detect.test_directories import expand, fill
from tests.support import layouts

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("glob", "written", "checkpoints"),
    [
        ("round*", "a/round{A,B}/w.txt last.pt", "a/round{A,B}"),
        ("trial_*", "trial_{1,2}/last.pt", "trial_{1,2}"),
        ("*/model.pt", "{100,200}/model.pt a/b/model.pt", "{100,200}/model.pt"),
        ("./out/**/*.npy", "out/{a/b/,}preds_1.npy preds_2.npy", "out/{a/b/,}preds_1.npy"),
        ("wandb/*/files/*.pt", "wandb/run-1/files/model.pt", "wandb/run-1/files/model.pt"),
    ],
)
def test_a_glob_says_what_is_a_checkpoint_and_nothing_else_is(glob, written, checkpoints, tmp_path):
    bench = Bench(tmp_path, checkpoint_globs=(glob,))
    fill(bench, written)
    assert bench.states(after=SETTLE) == dict.fromkeys(expand(checkpoints), "finished")


def test_a_glob_leaves_the_layouts_own_checks_in_place(tmp_path):
    bench = Bench(tmp_path, checkpoint_globs=("step-*",))
    bench.put("step-1/__0_0.distcp")
    assert bench.save("step-1", after=SETTLE).reason == ".metadata is missing"


def test_a_committed_save_stays_one_under_other_flags(tmp_path):
    bench = Bench(tmp_path)
    bench.do(layouts.plain_directory(tmp_path, 100))
    bench.commit()
    bench.rules = Bench(tmp_path, checkpoint_globs=("*.ckpt",)).rules
    detected = bench.cold_detect()
    assert ([save.path for save in detected.saves], detected.loose) == (["step_100"], ())


def test_a_marker_is_needed_even_where_the_layout_has_its_own(tmp_path):
    bench = Bench(tmp_path, markers=("DONE",))
    bench.do(layouts.dcp(tmp_path, 100))
    assert bench.save("step-100", after=SETTLE, trainer="succeeded").reason == "DONE is missing"
    bench.put("step-100/DONE", "")
    assert bench.save("step-100").markers == ("step-100/.metadata", "step-100/DONE")
    bench.do(layouts.remove(tmp_path / "step-100/__1_0.distcp"))
    assert [save.state for save in bench.cold_detect(after=SETTLE).saves] == ["unfinished"]


def test_parts_may_have_markers_of_their_own(tmp_path):
    bench = Bench(tmp_path, markers=("DONE",))
    for path in ("a/w.raw", "b/w.raw", "a/DONE"):
        bench.put(f"step_1/{path}")
    assert bench.states(after=SETTLE) == {"step_1": "unfinished"}
    bench.put("step_1/b/DONE")
    assert bench.states(after=SETTLE) == {"step_1": "finished"}


def test_a_marker_at_the_end_of_a_run_does_not_make_the_run_a_checkpoint(tmp_path):
    bench = Bench(tmp_path, markers=("DONE",))
    bench.do(layouts.marked_directory(tmp_path / "ckpts", 1))
    bench.put("DONE")
    assert bench.states() == {"ckpts/step_1": "finished"}


@pytest.mark.parametrize(
    "rules",
    [{"markers": (name,)} for name in ("", "a/DONE", "*.done")]
    + [{"checkpoint_globs": (glob,)} for glob in ("", "/abs/*", "../*", "!x", "**")],
    ids=str,
)
def test_a_flag_that_cannot_work_is_refused(rules, tmp_path):
    with pytest.raises(UsageError, match="such as"):
        Bench(tmp_path, **rules)


@pytest.mark.parametrize("rules", [{}, {"markers": ("DONE",)}, {"checkpoint_globs": ("*.ckpt",)}], ids=str)
def test_a_save_made_through_the_api_needs_no_flag_and_heeds_none(rules, tmp_path):
    bench = Bench(tmp_path, **rules)
    bench.put("100/mine/step_1/w.raw")
    bench.put(f"100/mine/{explicit.MARKER}", '{"step": 7, "files": {"step_1/w.raw": 1}}')
    bench.put("100/.tmp-ckptsync-0123/w.raw")
    assert bench.states() == {"100/mine": "finished"}
