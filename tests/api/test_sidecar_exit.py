"""A program does not exit 0 while its sidecar has a save that is not stored."""

import sys

import pytest

SCRIPT = """
import atexit, ckptsync, pathlib, sys
atexit.register(print, "an earlier handler ran")
run = ckptsync.Sidecar(*sys.argv[1:], bwlimit={bwlimit}, drain_timeout={seconds})
def save():
    with run.checkpoint(1) as save:
        (save.path / "state.txt").write_text("1" * 1000)
{ending}
"""


@pytest.mark.parametrize(
    ("ending", "code"),
    [("with run: save(); sys.exit(0)", 1), ("with run: save(); sys.exit(7)", 7), ("run.start(); save()", 5)],
)
def test_a_save_that_is_not_stored_shows_in_the_exit_code(cli, local_bucket, tmp_path, ending, code):
    script = SCRIPT.format(bwlimit=1, seconds=1, ending=ending)
    program = cli.spawn(sys.executable, "-c", script, tmp_path / "run", local_bucket.url)
    assert program.popen.wait(120) == code, program.stderr
    assert "NOT safe" in program.stderr and ("NotSafe" in program.stderr) == (code == 1)
    assert program.stdout == "an earlier handler ran\n"


def test_a_sidecar_that_is_never_stopped_drains_and_exits_0(cli, local_bucket, tmp_path):
    script = SCRIPT.format(bwlimit=None, seconds=60, ending="run.start(); save()")
    cli.spawn(sys.executable, "-c", script, tmp_path / "run", local_bucket.url).wait()
    assert cli.on(local_bucket).listed() == ["step-1"]
