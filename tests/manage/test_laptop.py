"""What somebody does from a laptop: the recipes, completion, and reading without Linux."""

import os
import sys
from pathlib import Path

import pytest

from ckptsync.cli.app import COMMANDS
from tests.api.rig import Rig
from tests.api.test_docs import examples
from tests.conftest import CLOUDS
from tests.manage.runs import address, numbered
from tests.support.cli import tree
from tests.support.servers import REPO

_READER = """
import os, sys, ckptsync
from ckptsync.api.filesystem import CheckpointFileSystem
from ckptsync.cli.app import application
assert not hasattr(os, "posix_fadvise")
dest, url, place = sys.argv[1:]
for words in ("status", "ls", "latest", "runs", "du", "tag", "verify", "inspect", "wait --step 1"):
    assert not application(words.split()[0])([*words.split(), dest], standalone_mode=False), words
assert not application("cp")(["cp", dest, f"{place}/copy"], standalone_mode=False)
assert not application("restore")(["restore", f"{place}/copy", f"{place}/restored"], standalone_mode=False)
assert ckptsync.Destination(dest).latest().download(f"{place}/api").read_bytes() == CheckpointFileSystem().cat_file(url)
"""


@pytest.mark.parametrize("kind", ["local", *(pytest.param(kind, marks=pytest.mark.slow) for kind in CLOUDS)])
def test_reading_needs_nothing_that_only_linux_has(kind, request, cli, tmp_path, threads_for_workers):
    rig = Rig(request.getfixturevalue(f"{kind}_bucket"), tmp_path)
    rig.train(numbered, 1)
    rig.sync()
    laptop = cli.on(rig.bucket).with_env(PYTHONPATH=f"{Path(__file__).parent / 'not_linux'}:{REPO}")
    laptop.spawn(sys.executable, "-c", _READER, rig.bucket.url, f"{address(rig.bucket.url)}@1", tmp_path).wait()
    assert tree(tmp_path / "restored") == tree(rig.run)


@pytest.mark.slow
def test_the_recipes_work_in_their_order(rig, cli):
    rig.train(numbered, 10, 20, 30)
    rig.sync()
    names = {"DEST": rig.bucket.url, "PREFIX": os.path.dirname(rig.bucket.url)}
    shell = cli.with_env(**names, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    said = shell.spawn("sh", "-ec", examples("runs.md", "sh"), cwd=rig.scratch).wait().stdout
    assert "refused" in said and "look at" not in said
    exec(examples("runs.md", "python"), dict(names))
    assert sorted(os.listdir(names["PREFIX"])) == ["destination", "low-lr"]
    assert {each.step: each.tags for each in rig.dest.checkpoints()} == {20: ("paper", "release"), 30: ()}


@pytest.mark.quick
@pytest.mark.unforked
@pytest.mark.parametrize(("typed", "offered"), [("ru", ["run", "runs"]), ("cp --to-p", ["--to-profile"])])
def test_the_shell_completes_commands_and_flags(cli, typed, offered):
    asked = cli.with_env(
        _CKPTSYNC_COMPLETE="complete_bash", COMP_WORDS=f"ckptsync {typed}", COMP_CWORD=str(len(typed.split()))
    )
    assert asked.run().stdout.split() == offered


@pytest.mark.quick
def test_the_top_help_gives_each_command_one_line(cli):
    listed = cli.with_env(COLUMNS="80").run("--help").stdout.partition(f"{next(iter(COMMANDS))}:\n")[2]
    assert [line.split()[0] for line in listed.splitlines() if line.startswith(" ")] == [
        name for group in COMMANDS.values() for name in group
    ]
