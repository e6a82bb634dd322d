"""The demo, and the product as a user installs it."""

import shutil
import subprocess
import sys

import pytest

from tests.support.servers import REPO

SUCCESS = "The final weights match those of an uninterrupted run, bit for bit."


def test_the_demo_ignores_the_users_settings_and_leaves_nothing_behind(cli, tmp_path):
    cli = cli.with_env(TMPDIR=str(tmp_path), CKPTSYNC_EXCLUDE="*", CKPTSYNC_STATE_DIR=str(tmp_path / "state"))
    shown = cli.run("demo", cwd=tmp_path).stdout
    assert "resumed from step" in shown and SUCCESS in shown
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(cli, tmp_path, source):
    def call(*command, cwd=tmp_path):
        subprocess.run(command, cwd=cwd, check=True)

    copy = tmp_path / "source"
    shutil.copytree(REPO / "ckptsync", copy / "ckptsync", ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(lambda path: path.is_file() and path.name != ".git", REPO.iterdir()):
        shutil.copy(file, copy)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--outdir", "dist", copy)
        (requirement,) = tmp_path.glob("dist/*.whl")
    else:
        call("git", "init", "--quiet", cwd=copy)
        call("git", "add", ".", cwd=copy)
        call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "Copy", cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    call(sys.executable, "-m", "venv", "venv")
    call("venv/bin/pip", "install", "--quiet", "--no-compile", requirement)
    shutil.rmtree(copy)

    cli, program = cli.with_env(PYTHONPATH=""), tmp_path / "venv/bin/ckptsync"
    assert cli.spawn(program, "--version", cwd=tmp_path).wait().stdout.startswith("ckptsync 0.")
    assert SUCCESS in cli.spawn(program, "demo", cwd=tmp_path).wait().stdout
    registered = "import fsspec; assert fsspec.filesystem('ckptsync').protocol == 'ckptsync'"
    cli.spawn(tmp_path / "venv/bin/python", "-c", registered, cwd=tmp_path).wait()
    late = ("stores.s3.store", "stores.gcs.store", "stores.azure.store", "daemon.metrics")
    stores = "import " + ", ".join(f"ckptsync.{module}" for module in late)
    cli.spawn(tmp_path / "venv/bin/python", "-c", stores, cwd=tmp_path).wait()
