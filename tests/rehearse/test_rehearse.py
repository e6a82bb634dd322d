"""`ckptsync rehearse`, as a process, on trainers that resume and on trainers that only seem to."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.cli import tree

TRAINER = Path(__file__).with_name("trainer.py")
slow = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    (tmp_path / "disk").mkdir()
    return tmp_path / "disk/run"


@pytest.fixture
def start(cli, run):
    def start(words, *options):
        quick = cli.with_env(CKPTSYNC_SETTLE="0.4")
        return quick.start("rehearse", run, *options, "--", sys.executable, "-S", TRAINER, run, *words.split())

    return start


def assert_nothing_is_left(run, *but):
    pid = int(run.with_name("pid").read_text())
    assert not psutil.pid_exists(pid)
    assert set(os.listdir(run.parent)) == {"pid", *but}


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("last", 0, r"PASSED: the command read last.pt, of step \d+, and next saved step \d+"),
        (
            "last ignores",
            1,
            r"FAILED: last.pt came back at step \d+; .* never read it, and next saved step 10",
        ),
        ("last forgets-the-step", 1, r"FAILED: .* the command read it, but next saved step 10"),
        ("last-with-no-step ignores", 1, r"FAILED: last.pt came back, and the command never read it"),
        ("last-with-no-step", 3, r"CANNOT TELL: the command read last.pt, but no step shows"),
        pytest.param("last-by-epoch", 0, r"PASSED: .* next saved epoch", marks=slow),
        pytest.param("last-by-epoch forgets-the-step", 1, r"FAILED: .* next saved epoch 10", marks=slow),
        pytest.param("directory ignores", 1, r"FAILED: .* never read it, and next saved step 10", marks=slow),
        pytest.param("last crashes", 1, r"FAILED: the command exited with 9 once last.pt had come back", marks=slow),
        pytest.param("last ends-at-once", 3, r"CANNOT TELL: the command ended .*\n.*wrote nothing", marks=slow),
    ],
)
def test_the_verdict(words, code, said, start, run):
    assert re.match(said, start(words).wait(code).stdout)
    assert_nothing_is_left(run)


@slow
def test_a_step_that_comes_from_outside_the_run_directory_is_no_pass(start):
    assert "a new machine may not have" in start("last ignores counts-elsewhere").wait(1).stdout


def test_a_guess_is_named_with_its_remedy_and_what_the_rehearsal_did_not_make_is_kept(start, run):
    outside = run.with_name("outside")
    (outside / "moved").mkdir(parents=True)
    (outside / "moved/shard.txt").write_text("moved in")
    (outside / "shard.txt").write_text("behind a link")

    rehearsal = start("directory moves-data-in", "--json", "--exclude", "linked").wait(0)

    advice = "\n".join(json.loads(rehearsal.stdout)["advice"])
    assert "--marker state.json" in advice and "--settle" in advice
    assert re.search(r"did not read step_\d+/optimizer.pt\.", advice)
    assert tree(run) == {"data/shard.txt": b"moved in"}
    assert tree(outside) == {"shard.txt": b"behind a link"}
    assert_nothing_is_left(run, "run", "outside")


@slow
def test_the_remedy_removes_the_guess_and_no_real_destination_is_touched(cli, start, run, tmp_path):
    config = tmp_path / "ckptsync.toml"
    config.write_text(f'dest = "{tmp_path}/real"\nmarker = "state.json"\nrequeue = true\n')
    rehearsal = start("directory", "--config", config, "--keep").wait(0)
    assert "guess" not in rehearsal.stdout and not (tmp_path / "real").exists()
    assert json.loads(cli.run("plan", run, "--json").stdout)["latest"]


@slow
def test_a_save_in_two_folders_gets_a_layout_that_can_be_pasted(start, tmp_path):
    said = start("two-folders").wait(0).stdout
    layout = said[said.index("[[layout]]") :]
    assert '"weights/model_{step}.pt"' in layout and '"state/optimizer_{step}.pt"' in layout
    (tmp_path / "ckptsync.toml").write_text(layout)
    assert "guess" not in start("two-folders", "--config", tmp_path / "ckptsync.toml").wait(0).stdout


def test_the_time_limit(start, run):
    assert start("last never-saves", "--timeout", "3").wait(3).stdout.startswith("CANNOT TELL: the time ran out")
    assert not run.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=slow)])
def test_an_interrupt_ends_the_trainer_and_leaves_nothing(number, start, run):
    rehearsal = start("last")
    rehearsal.wait_for("committed")
    os.killpg(rehearsal.pid, number)
    assert rehearsal.wait(128 + number).stdout == ""
    assert_nothing_is_left(run)


@pytest.mark.quick
def test_a_directory_that_holds_anything_is_refused(start, run):
    run.mkdir()
    (run / ".hidden").write_text("mine")
    assert "new or empty" in start("last").wait(2).stderr
    assert tree(run.parent) == {"run/.hidden": b"mine"}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "code"), [("", 2), ("true", 2), ("s3://bucket/run -- true", 2), ("-- no-such-trainer", 127)]
)
def test_a_wrong_command_line_makes_nothing(words, code, cli, run):
    cli.run("rehearse", run, *words.split(), code=code)
    assert os.listdir(run.parent) == []
