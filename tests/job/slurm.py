"""A real SLURM with two nodes, in network and PID namespaces of its own. Each node has its own scratch disk."""

import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

from tests.job.harness import children_of, descendants_of, is_alive
from tests.support.servers import REPO, ServerProcess, missing, wait_until

TOOLS = REPO / ".tools/slurm"
NODES = ("n1", "n2")
PATIENCE = 240.0

_CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort=21817
SlurmUser=root
AuthInfo=socket={home}/munge.socket
PluginDir={plugins}
PlugStackConfig=/dev/null
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=2
KillWait=60
NodeName=n[1-2] NodeHostname={host} NodeAddr=127.0.0.1 Port=[21818-21819] CPUs=16
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""
# Without a second address, SLURM's name lookups fail.
_START = """\
set -e
cd {home}
ip link set lo up
ip addr add 127.0.0.2/8 dev lo
mungekey --create --keyfile munge.key
munged --foreground --force --key-file munge.key --socket {home}/munge.socket --pid-file munge.pid \
    --log-file munge.log --seed-file munge.seed &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld-wlm -D &
for node in n1 n2; do
    unshare --mount sh -c "mount --bind disk-$node scratch && exec slurmd-wlm -D -N $node -d {stepd}" &
done
wait
"""


class Slurm:
    def __init__(self, home: Path) -> None:
        if not (TOOLS / ".installed").exists():
            missing("SLURM (scripts/install-slurm)")
        namespaces = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        if subprocess.run([*namespaces, "true"], capture_output=True, check=False).returncode:
            missing("unshare, with leave to make namespaces,")
        self.home = home
        self.scratch = home / "scratch"
        """One path, and on each node another disk."""
        self.disks = [home / f"disk-{node}" for node in NODES]
        for directory in (self.scratch, *self.disks):
            directory.mkdir()
        (plugins,) = TOOLS.glob("usr/lib/*/slurm-wlm")
        programs = [Path(sys.executable).parent, *(TOOLS / part for part in ("usr/bin", "usr/sbin", "bin"))]
        self._env = {
            "SLURM_CONF": str(home / "slurm.conf"),
            "PATH": ":".join(map(str, [*programs, os.environ["PATH"]])),
            "LD_LIBRARY_PATH": ":".join(map(str, [plugins, plugins.parent, *TOOLS.glob("lib/*-linux-*")])),
        }
        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(_CONF.format(home=home, host=host, plugins=plugins))
        start = _START.format(home=shlex.quote(str(home)), stepd=TOOLS / "usr/sbin/slurmstepd-wlm")
        self.server = ServerProcess([*namespaces, "sh", "-c", start], self._env, home / "log", self._is_up)

    def call(self, *command, env=None, check=True):
        enter = ["nsenter", f"--target={self._init()}", "--net", "--pid", "--mount", f"--wdns={self.home}"]
        env = {**os.environ, **self._env, **(env or {})}
        done = subprocess.run([*enter, *map(str, command)], env=env, capture_output=True, text=True, check=False)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def submit(self, *arguments, env):
        return self.call("sbatch", "--parsable", *arguments, env=env)

    def field(self, job, name):
        return self.call("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}")

    def output(self, job):
        path = self.home / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def wait_until(self, job, condition, what):
        try:
            wait_until(condition, what, PATIENCE)
        except TimeoutError as error:
            raise AssertionError(f"{error}; the job is {self.field(job, 'State')}:\n{self.output(job)}") from None

    def leftovers(self):
        """The processes of jobs that still run."""
        lines = (Path(f"/proc/{pid}/cmdline").read_text() for pid in filter(is_alive, descendants_of(self._init())))
        return [line for line in lines if "python" in line]

    def _init(self):
        (init,) = (pid for child in children_of(os.getpid()) if self._is_holder(child) for pid in children_of(child))
        return init

    def _is_holder(self, pid):
        line = Path(f"/proc/{pid}/cmdline").read_text()
        return line.startswith("unshare") and str(self.home) in line

    def _is_up(self):
        has_begun = all((self.home / f"{node}.pid").exists() for node in NODES)
        return has_begun and self.call("sinfo", "--noheader", "--format=%t %D", check=False) == "idle 2"
