"""Each signal reaches the trainer once, whoever sends it to whom."""

import asyncio
import fcntl
import os
import pty
import select
import signal
import subprocess
import sys
import termios
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from ckptsync.job.command import Command
from tests.job.harness import children_of, descendants_of, hear, is_alive, puppet, puppet_line, said, workers_of
from tests.support.servers import missing, wait_until

pytestmark = pytest.mark.unforked


def to_ckptsync(pid, number):
    os.kill(pid, number)


def to_the_group(pid, number):
    os.killpg(pid, number)


def to_every_process(pid, number):
    """As SLURM and systemd do. The pause is a sender that loses the processor half way."""
    others = descendants_of(pid)
    os.kill(pid, number)
    time.sleep(0.03)
    for each in others:
        os.kill(each, number)


def to_all_named_ckptsync(pid, number):
    """As `pkill -f ckptsync` does. The puppet's path does not count, since a checkout may have that name."""
    for each in (pid, *descendants_of(pid)):
        if "ckptsync" in Path(f"/proc/{each}/cmdline").read_text().replace("\0".join(puppet()), ""):
            os.kill(each, number)


@pytest.mark.parametrize("send", [to_ckptsync, to_the_group, to_every_process, to_all_named_ckptsync])
def test_each_signal_arrives_once_and_the_answering_save_commits(job, send):
    process = job.start(puppet("save=1", "await=SIGHUP", "save=2", "exit=3"))
    process.wait_for("committed")
    workers = workers_of(process.pid)
    names = ["SIGUSR1", "SIGUSR2", "SIGINT", "SIGTERM", "SIGTERM"]
    for count, name in enumerate(names, 1):
        send(process.pid, signal.Signals[name])
        hear(process, "got", count)
        process.wait_until(lambda count=count: len(process.events("got a signal")) >= count, "ckptsync to get it")
    assert workers and all(map(is_alive, workers))
    process.signal(signal.SIGHUP)  # It queues behind any second copy of the others.
    process.wait(3)

    assert said(process, "got") == [*names, "SIGHUP"]
    assert job.stored_step() == 2


def test_a_command_that_has_left_our_group_still_gets_the_groups_signal(job):
    process = job.start(["setsid", *puppet("await=SIGTERM", "exit=3")])
    hear(process, "pid")
    os.killpg(process.pid, signal.SIGTERM)
    assert said(process.wait(3), "got") == ["SIGTERM"]


@pytest.mark.quick
def test_a_signal_to_everyone_just_before_the_command_exists_is_not_lost():
    async def scenario():
        before = set(children_of(os.getpid()))
        with closing(Command(["sleep", "5"], os.environ, 256)) as command:
            (keeper,) = set(children_of(os.getpid())) - before
            os.kill(keeper, signal.SIGTERM)
            command.relay(signal.SIGTERM)
            return await command.exited()

    assert asyncio.run(scenario()) == 143


def test_the_drains_clock_starts_when_the_command_has_exited(job, tmp_path):
    process = job.start(puppet("await=SIGTERM", f"gate={tmp_path}/go", "save=1", "exit=143"), "--grace", "0.1")
    hear(process, "pid")
    process.signal(signal.SIGTERM)
    hear(process, "got")
    time.sleep(1)  # Well past --grace, which does not apply to a signal from outside.
    assert not process.events("draining")
    (tmp_path / "go").touch()
    process.wait(143)
    assert job.stored_step() == 1


@pytest.mark.parametrize("send", [to_ckptsync, to_the_group])
def test_a_trainer_whose_shell_script_died_of_the_signal_still_saves(job, send):
    trainer = puppet_line("await=SIGUSR1", "sleep=2.5", "save=1")
    process = job.start(["sh", "-c", f'sh -c "{trainer}; true"; true'])
    hear(process, "pid")
    send(process.pid, signal.SIGUSR1)

    assert said(process.wait(128 + signal.SIGUSR1), "got") == ["SIGUSR1"]
    assert job.stored_step() == 1


def test_a_signal_during_the_resume_starts_no_command(job, tmp_path):
    live = job.start(puppet("await=SIGTERM"))
    live.wait_for("watching")
    waiting = replace(job, run_dir=tmp_path / "other").start(puppet())
    waiting.wait_for("waiting to see whether the last writer has stopped")

    assert waiting.stop(143).stdout == ""
    live.stop(0)


@pytest.mark.parametrize("victim", ["ckptsync", "keeper"])
def test_the_command_dies_with_us(job, victim):
    """Left running, it would write into a directory that the next `run` takes for idle."""
    ranks = f"setsid {puppet_line('await=never')} & " if victim == "ckptsync" else ""
    process = job.start(["sh", "-c", f"{ranks}exec {puppet_line('save=1', 'await=never')}"])
    hear(process, "pid", 2 if ranks else 1)
    process.wait_for("committed")
    (keeper,) = set(children_of(process.pid)) - set(workers_of(process.pid))
    everyone = descendants_of(process.pid)

    os.kill(process.pid if victim == "ckptsync" else keeper, signal.SIGKILL)

    process.wait(-signal.SIGKILL if victim == "ckptsync" else 137)
    wait_until(lambda: not any(map(is_alive, everyone)), "every process to die")


def test_on_a_terminal_pdb_works_and_ctrl_c_arrives_once(job):
    ours, theirs = pty.openpty()
    screen = bytearray()

    def take_the_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        os.dup2(0, 1)
        os.dup2(0, 2)

    def shows(text):
        with suppress(OSError):
            while select.select([ours], [], [], 0)[0]:
                screen.extend(os.read(ours, 4096))
        return text in screen

    script = f'"{sys.executable}" -c "breakpoint(); pass"; exec {puppet_line("await=SIGHUP", "save=1")}'
    popen = {"stdin": theirs, "process_group": None, "start_new_session": True, "preexec_fn": take_the_terminal}
    process = job.with_env(CKPTSYNC_LOG_FORMAT="text", TERM="xterm").start(["sh", "-c", script], **popen)
    for prompt, keys in [(b"(Pdb) ", b"p 'answer', 6 * 7\n"), (b"'answer', 42", b"c\n"), (b"from None", b"\x03")]:
        process.wait_until(lambda prompt=prompt: shows(prompt), prompt)
        os.write(ours, keys)
    process.wait_until(lambda: shows(b"signal=SIGINT"), "ckptsync to get Ctrl-C")
    process.signal(signal.SIGHUP)
    process.wait()

    assert shows(b"safe: step-1.safetensors")
    assert screen.count(b"got SIGINT") == 1
    assert b"\x1b[?25l" not in screen, "a live view was drawn over the trainer's output"
    os.close(ours)
    os.close(theirs)


def test_as_pid_1_it_reaps_orphans_and_keeps_its_workers_exit_codes(job):
    namespace = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*namespace, "true"], capture_output=True, check=False).returncode:
        missing("unshare, with leave to make a PID namespace,")
    trainer = f"(true &); exec {puppet_line('save=1', 'await=SIGTERM', 'save=2', 'exit=3')}"
    process = job.under(*namespace).start(["sh", "-c", trainer])
    process.wait_for("committed")
    (init,) = process.children()
    before = set(descendants_of(init))
    assert all(map(is_alive, before)), "the command's orphan lies unreaped"

    # As `kubectl exec` does: this shell is not our child, but its orphan is.
    enter = ["nsenter", f"--target={init}", "--user", "--preserve-credentials", "--pid"]
    subprocess.run([*enter, "sh", "-c", "sleep 1000 &"], check=True)
    (orphan,) = set(descendants_of(init)) - before
    os.kill(orphan, signal.SIGKILL)
    os.kill(workers_of(init)[0], signal.SIGKILL)
    assert process.wait_for("a worker died")["exit"] == -signal.SIGKILL
    process.wait_until(lambda: orphan not in children_of(init), "the orphan to be reaped")

    os.kill(init, signal.SIGTERM)
    assert said(process.wait(3), "got") == ["SIGTERM"]
    assert job.stored_step() == 2
