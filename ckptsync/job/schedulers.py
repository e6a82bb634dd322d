"""How SLURM and LSF are asked to put this job back in the queue."""

import shlex
import shutil
import signal
import subprocess
from collections.abc import Mapping
from typing import Final

from ckptsync.errors import CkptsyncError, UsageError, cause_of

_TIMEOUT: Final = 120.0


def requeue_command(env: Mapping[str, str]) -> list[str]:
    """An element of an array is named as such, since the array's own id would requeue every element."""
    if job := env.get("SLURM_JOB_ID"):
        array, element = env.get("SLURM_ARRAY_JOB_ID"), env.get("SLURM_ARRAY_TASK_ID")
        argv = ["scontrol", "requeue", f"{array}_{element}" if array and element else job]
    elif job := env.get("LSB_JOBID"):
        element = env.get("LSB_JOBINDEX", "0")
        argv = ["brequeue", job if element in ("", "0") else f"{job}[{element}]"]
    else:
        raise UsageError("--requeue works inside a SLURM or LSF job, and neither SLURM_JOB_ID nor LSB_JOBID is set")
    if not shutil.which(argv[0]):
        raise UsageError(f"--requeue needs {argv[0]}, which is not on the PATH")
    return argv


def requeue(argv: list[str]) -> None:
    """The scheduler may end the job, and the client with it, before that has heard the answer."""
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CkptsyncError(f"`{shlex.join(argv)}` failed: {cause_of(error)}") from error
    if done.returncode not in (0, -signal.SIGTERM, -signal.SIGINT):
        said = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise CkptsyncError(f"`{shlex.join(argv)}` failed: {said or f'exit code {done.returncode}'}")
