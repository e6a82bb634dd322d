"""The fork server. When it stops standing in, the other tests still pass, and only take twice as long."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.files import torch_zip
from tests.support.fork_server import Forked
from tests.support.servers import wait_until

pytestmark = pytest.mark.quick


@pytest.fixture
def ckptsync(cli, local_bucket):
    if cli.forks is None:
        pytest.skip("--unforked")
    return cli.on(local_bucket)


def test_a_command_and_its_worker_are_forked_and_die_of_a_kill(ckptsync, tmp_path):
    def forks():
        (server,) = (each for each in psutil.Process().children() if ckptsync.forks.address in each.cmdline())
        return {each for parent in server.children() for each in parent.children()}

    before = forks()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/step_1.pt").write_bytes(torch_zip(1))
    watcher = ckptsync.watch(tmp_path / "run", "--workers", 1)
    watcher.wait_for("committed")
    (worker,) = forks() - before - {psutil.Process(watcher.pid)}
    assert (os.getpgid(watcher.pid), os.getsid(worker.pid)) == (watcher.pid, worker.pid)
    watcher.kill()
    assert watcher.popen.returncode == -signal.SIGKILL
    wait_until(lambda: not Path(f"/proc/{worker.pid}").exists(), "the worker to end")


@pytest.mark.parametrize("name", ["GCE_METADATA_HOST", "PYTHONHASHSEED", "LC_ALL"])
def test_a_variable_that_is_read_during_the_start_takes_a_fresh_interpreter(ckptsync, name):
    assert ckptsync.forks.can_stand_in({**os.environ, **ckptsync.env})
    assert not ckptsync.forks.can_stand_in({**os.environ, name: "another"})


def test_a_forked_command_says_and_exits_as_a_fresh_one(ckptsync):
    forked, fresh = (each.run("ls", "--no-such-flag", code=2) for each in (ckptsync, ckptsync.unforked()))
    assert isinstance(forked.popen, Forked) and not isinstance(fresh.popen, Forked)
    assert (forked.stdout, forked.stderr) == (fresh.stdout, fresh.stderr)
