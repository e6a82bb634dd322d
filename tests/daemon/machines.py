"""Machines that differ from this one: a user who is not root, mounts of its own, a kernel that sends no events."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support.cli import Cli
from tests.support.servers import missing

_OWN_MOUNTS = ("unshare", "--user", "--map-root-user", "--mount")


def unprivileged(ckptsync: Cli) -> Cli:
    """Root reads anything, whatever its mode."""
    if os.geteuid() != 0:
        return ckptsync
    if shutil.which("setpriv") is None:
        missing("setpriv")
    return ckptsync.under("setpriv", "--inh-caps=-all", "--bounding-set=-all")


def after(ckptsync: Cli, script: str, place: Path | str = "") -> Cli:
    """Each process gets namespaces of its own, in which `script` has been run with `place` as `$0`."""
    if shutil.which("unshare") is None or subprocess.run([*_OWN_MOUNTS, "true"]).returncode:
        missing("unshare, with user namespaces,")
    return ckptsync.under(*_OWN_MOUNTS, "sh", "-c", f'{script} && exec "$@"', str(place))


def with_inotify_watches(ckptsync: Cli, count: int) -> Cli:
    """The limit is the new user namespace's own."""
    return after(ckptsync, f"echo {count} > /proc/sys/user/max_inotify_watches")
