"""What every command shares: its help, its log, and how it fails."""

import json
import os
import re
import subprocess
import sys

import pytest
import typer

from ckptsync.cli.app import application
from ckptsync.settings import ABOUT
from tests.daemon.runs import save_file
from tests.support.cli import PATIENCE

pytestmark = pytest.mark.unforked

FORGING = "step_1\n2030-01-01 00:00:00 safe: \x1b[2Jforged.pt"


@pytest.mark.quick
@pytest.mark.parametrize(("arguments", "typer_needs"), [(["--help"], set()), (["watch", "--help"], {"pydantic"})])
def test_help_imports_nothing_heavy(cli, arguments, typer_needs):
    helped = cli.spawn(sys.executable, "-X", "importtime", "-m", "ckptsync", *arguments).wait()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in helped.stderr.splitlines()}
    heavy = {"boto3", "botocore", "google", "azure", "pydantic", "structlog", "watchdog", "rich", "asyncio", "torch"}
    assert "typer" in imported and imported & heavy <= typer_needs
    assert helped.stdout.startswith("Usage: ckptsync")


@pytest.mark.quick
def test_every_command_has_help_and_every_setting_has_a_flag():
    commands = typer.main.get_command(application()).commands
    assert all(command.help for command in commands.values())
    assert ABOUT.keys() <= {each.name for command in commands.values() for each in command.params}


@pytest.mark.quick
def test_help_is_grouped_with_the_common_flags_first(cli):
    helped = cli.run("run", "--help").stdout
    assert helped.index("--keep-last") < helped.index("Retention:") < helped.index("--keep-every")
    assert "Reading a run:" in cli.run("--help").stdout


@pytest.mark.quick
def test_a_misspelt_flag_exits_2_and_suggests_the_right_one(cli, tmp_path):
    refused = cli.run("watch", tmp_path, "--drain-timout", 5, code=2)
    assert "--drain-timeout" in refused.stderr and refused.stdout == ""


@pytest.mark.quick
def test_a_wrong_setting_reaches_the_json_log_and_the_verdict_file(cli, tmp_path):
    refused = cli.run("watch", tmp_path / "run", "--settle", "soon", "--verdict-file", tmp_path / "verdict", code=2)
    assert json.loads(refused.stderr)["event"] == (tmp_path / "verdict").read_text().strip()
    assert refused.events("--settle: it takes a duration", level="error")


def test_a_json_log_is_one_object_a_line_with_names_as_they_are(cli, local_bucket, tmp_path):
    save_file(tmp_path / "run", FORGING)
    synced = cli.on(local_bucket).sync(tmp_path / "run")
    assert all({"time", "level", "event"} <= json.loads(line).keys() for line in synced.stderr.splitlines())
    assert synced.events("committed", checkpoint=FORGING) and synced.stdout == ""


def test_a_librarys_warning_does_not_break_the_json_log(cli):
    script = """
import warnings
from ckptsync.base import log, log_output
log_output.configure("json")
warnings.warn("a directory was renamed while it was being watched", RuntimeWarning)
log.log.warning("ours")
"""
    lines = cli.spawn(sys.executable, "-c", script).wait().stderr.splitlines()
    assert [json.loads(line)["event"] for line in lines] == ["ours"]


def test_no_name_can_forge_a_line_of_the_text_log(cli, local_bucket, tmp_path):
    save_file(tmp_path / "run", FORGING)
    lines = cli.on(local_bucket).sync(tmp_path / "run", "--log-format", "text").stderr.splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \w", line) and line.isprintable() for line in lines)
    assert not any(line.startswith("2030") for line in lines)
    assert any(f" committed checkpoint={FORGING!r} " in line for line in lines)


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", ">&-"])
def test_a_log_that_cannot_be_written_does_not_stop_the_sync(cli, local_bucket, tmp_path, redirection):
    saved = save_file(tmp_path / "run", "step_1.pt")
    cli.on(local_bucket).under("sh", "-c", f'exec "$@" {redirection}', "sh").sync(tmp_path / "run")
    assert local_bucket.open().get("step_1.pt", 0, 1 << 20)[0] == saved["step_1.pt"]


def test_a_reader_that_has_gone_ends_the_command_quietly(cli, local_bucket, tmp_path):
    save_file(tmp_path / "run", "step_1.pt")
    cli.on(local_bucket).sync(tmp_path / "run")
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "ckptsync", "ls", local_bucket.url]
    ended = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, timeout=PATIENCE)
    os.close(writing)
    assert (ended.returncode, ended.stderr) == (141, b"")
