"""What the tests of `ckptsync run` share."""

import os
import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from ckptsync import Destination
from tests.job import puppet as _puppet
from tests.support.cli import Cli, Process


def puppet(*script):
    return [sys.executable, "-I", "-S", _puppet.__file__, *map(str, script)]


def puppet_line(*script):
    return shlex.join(puppet(*script))


def toy(run_dir, *options):
    return [sys.executable, "-m", "ckptsync.toy", run_dir, "--size", "4096", "--step-seconds", "0.02", *options]


def said(process, word):
    """The rest of each line of stdout that begins with `word`."""
    return [line.partition(" ")[2] for line in process.stdout.splitlines() if line.startswith(f"{word} ")]


def hear(process, word, times=1):
    process.wait_until(lambda: len(said(process, word)) >= times, f"{word!r} {times} times")
    return said(process, word)[times - 1]


def state_of(pid):
    """As `ps` gives it; None once it has been reaped."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def is_alive(pid):
    return state_of(pid) not in (None, "Z")


def children_of(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for task in tasks for child in task.read_text().split()]


def descendants_of(pid):
    return [each for child in children_of(pid) for each in (child, *descendants_of(child))]


def workers_of(pid):
    return [child for child in children_of(pid) if b"transfer.worker" in Path(f"/proc/{child}/cmdline").read_bytes()]


@dataclass(frozen=True)
class Job:
    cli: Cli
    run_dir: Path

    def with_env(self, **variables):
        return replace(self, cli=self.cli.with_env(**variables))

    def under(self, *prefix):
        return replace(self, cli=self.cli.under(*prefix))

    def start(self, command, *options, **popen) -> Process:
        cli = self.cli.with_env(RUN_DIR=str(self.run_dir))
        return cli.start("run", self.run_dir, cli.dest, *options, "--", *command, **popen)

    def stored_step(self, nodes=1):
        """Of the latest checkpoint, whose bytes are read back and checked."""
        with Destination(self.cli.dest) as stored:
            latest = stored.latest()
            contents = []
            for name in sorted(latest.files()):
                with latest.open(name) as file:
                    contents.append(file.read())
        assert contents == [_puppet.checkpoint(latest.step, rank) for rank in range(nodes)]
        return latest.step

    def has_ended(self):
        with Destination(self.cli.dest) as stored:
            return stored.status().ended

    def with_program(self, name, script):
        """A shell script of that name, first on the PATH."""
        program = self.cli.scratch / "bin" / name
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        return self.with_env(PATH=f"{program.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}")
