"""The units in deploy/systemd. No systemd runs them here: they are checked, and their commands run as it would."""

import configparser
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.job.harness import hear, puppet_line
from tests.job.puppet import checkpoint
from tests.support.servers import REPO, missing

UNITS = REPO / "deploy/systemd"


def installed(name):
    return (UNITS / name).read_text().replace("/usr/local/bin", str(Path(sys.executable).parent))


def start(job, name, **changes):
    """Returns the process, and the unit's [Service] section."""
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(installed(name))
    lines = (UNITS / "example.env").read_text().splitlines()
    example = dict(line.split("=", 1) for line in lines if not line.startswith("#"))
    env = example | changes | {"RUN_DIR": str(job.run_dir), "CKPTSYNC_DEST": job.cli.dest}
    assert env.keys() == example.keys()
    words = []
    for word in unit["Service"]["ExecStart"].split():
        words += [env[word[2:-1]]] if word.startswith("${") else shlex.split(env[word[1:]]) if "$" in word else [word]
    return job.cli.with_env(**env).spawn(*words), unit["Service"]


@pytest.mark.parametrize("name", ["ckptsync-run@.service", "ckptsync-watch@.service"])
def test_systemd_accepts_the_unit(tmp_path, name):
    if not shutil.which("systemd-analyze"):
        missing("systemd-analyze")
    (tmp_path / name).write_text(installed(name))
    verify = ["systemd-analyze", "verify", "--recursive-errors=no", tmp_path / name]
    done = subprocess.run(verify, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_stopping_the_run_unit_stores_the_last_save_and_is_no_failure(job):
    process, service = start(job, "ckptsync-run@.service", COMMAND=puppet_line("await=SIGTERM", "save=1", "exit=143"))
    hear(process, "pid")
    process.stop(int(service["SuccessExitStatus"]))
    assert job.stored_step() == 1


@pytest.mark.slow
def test_stopping_the_watch_unit_stores_the_last_save(job):
    os.mkdir(job.run_dir)
    process, _ = start(job, "ckptsync-watch@.service")
    process.wait_for("watching")
    (job.run_dir / "step-1.safetensors").write_bytes(checkpoint(1))
    process.stop()
    assert job.stored_step() == 1
