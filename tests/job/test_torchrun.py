"""torchrun gives each rank a session of its own, passes SIGTERM on to them, and dies of SIGUSR1."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.job.harness import hear, puppet_line, said
from tests.support.servers import missing

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "send"), [("SIGTERM", os.killpg), ("SIGUSR1", os.kill), ("SIGUSR1", os.killpg)])
def test_each_rank_gets_the_signal_once_and_the_answering_save_commits(job, name, send):
    torchrun = Path(sys.executable).with_name("torchrun")
    offline = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not torchrun.exists() or subprocess.run([*offline, "true"], capture_output=True, check=False).returncode:
        missing("torchrun, with a network namespace for it,")
    rank = f'exec {puppet_line(f"await={name}", "sleep=3")} $([ "$RANK" = 0 ] && echo save=1)'
    launch = [torchrun, "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29500", "--no-python"]
    process = job.under(*offline).start([*launch, "sh", "-c", rank])
    hear(process, "pid", 2)

    send(process.pid, signal.Signals[name])
    process.wait_for("safe: step-1")

    assert said(process, "got") == [name] * 2
    assert job.stored_step() == 1
