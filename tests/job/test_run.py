"""`run` from end to end: what the command is given, and what its caller gets back."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.job.harness import hear, puppet, said, toy


@pytest.mark.quick
def test_a_preempted_job_ends_on_the_same_weights_on_an_empty_disk(job, tmp_path):
    first = job.start(toy(job.run_dir, "--steps", "100000"))
    hear(first, "saved", 2)
    first.stop(143)
    step = int(said(first, "saved")[-1].removeprefix("step-"))
    shutil.rmtree(tmp_path)

    second = job.start(toy(job.run_dir, "--steps", step + 5)).wait()

    assert said(second, "resumed") == [f"from step {step}"]
    unbroken = job.cli.spawn(*toy(tmp_path / "other", "--steps", step + 5, "--step-seconds", "0")).wait()
    assert said(second, "weights") == said(unbroken, "weights") != []


def test_the_command_is_told_its_checkpoint_and_nothing_on_a_first_start(job, tmp_path):
    show = 'echo "path ${CKPTSYNC_RESUME_FROM-unset}"; exec "$@"'
    stale = job.with_env(CKPTSYNC_RESUME_FROM="/stale", CKPTSYNC_RESUME_STEP="9")
    first = stale.start(["sh", "-c", show, "sh", *puppet("save=3")]).wait()
    shutil.rmtree(tmp_path)
    second = stale.start(["sh", "-c", show, "sh", *puppet()]).wait()

    assert said(first, "path") + said(first, "from") == ["unset", "None"]
    assert said(second, "path") + said(second, "from") == [f"{job.run_dir}/step-3.safetensors", "3"]


def test_the_commands_words_are_its_own_and_the_destination_may_be_left_out(job):
    words = ["--help", "--", "two words", "", "--restarts", "$HOME", os.fsdecode(b"\xff")]
    cli = job.cli.with_env(CKPTSYNC_DEST=job.cli.dest)

    done = cli.run("run", job.run_dir, "--", "printf", "%s|", *words)

    assert done.stdout == "".join(f"{word}|" for word in words)
    assert done.events("starting", destination=job.cli.dest)


@pytest.mark.parametrize("words", [["dest", "true"], ["dest", "more", "--", "true"]])
def test_a_command_must_follow_two_dashes(cli, tmp_path, words):
    assert "then `--` and the command" in cli.run("run", "out", *words, code=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_death_by_a_signal_is_passed_on_and_the_last_save_is_stored(job):
    job.start(["sh", "-c", '"$@"; kill -KILL $$', "sh", *puppet("save=1")]).wait(137)
    assert job.stored_step() == 1


def test_a_command_that_cannot_be_found_takes_nothing_over(job, tmp_path):
    (tmp_path / "plain").touch()
    assert "use sh -c" in job.start(["python train.py"]).wait(127).stderr
    assert "Permission denied" in job.start([tmp_path / "plain"]).wait(126).stderr
    assert not os.path.exists(job.cli.dest)


def test_a_command_that_cannot_be_executed_is_not_restarted(job, tmp_path):
    script = tmp_path / "train"
    script.write_text("#!/no/such/python\n")
    script.chmod(0o755)
    done = job.start([script], "--restarts", "2").wait(127)
    assert "the interpreter" in done.stderr
    assert not done.events("restarting")


def test_success_with_a_save_that_is_not_safe_exits_5(job):
    big = toy(job.run_dir, "--steps", "1", "--size", 1 << 22)
    done = job.start(big, "--bwlimit", "1K", "--drain-timeout", "1").wait(5)
    assert done.events("NOT safe")
    job.cli.run("latest", job.cli.dest, code=3)


def test_the_command_starts_as_if_it_had_been_run_directly(job, tmp_path):
    """Our blocked and ignored signals, our raised limit and our descriptors stay ours. The caller's are passed on."""

    def as_under_nohup_with_few_files():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_NOFILE, (300, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    # Of the masks, signals 1 to 28: the C library keeps some higher ones for itself.
    masks = r"s/^(Sig(Blk|Ign):).*(.{7})$/\1\3/p; /open files/p"
    show = ["sed", "-nE", masks, "/proc/self/status", "/proc/self/limits"]
    with (tmp_path / "given").open("w") as given:
        popen = {"preexec_fn": as_under_nohup_with_few_files, "pass_fds": [given.fileno()]}
        for command in (show, ["ls", "/proc/self/fd"]):
            assert job.start(command, **popen).wait().stdout == job.cli.spawn(*command, **popen).wait().stdout != ""


def test_an_ignored_sigchld_does_not_lose_the_exit_code(job):
    job.start(puppet("exit=9"), preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)).wait(9)


def test_stdin_is_the_commands(job):
    process = job.start(["cat"], stdin=subprocess.PIPE)
    process.popen.stdin.write(b"for the trainer")
    process.popen.stdin.close()
    assert process.wait().stdout == "for the trainer"


def test_a_file_that_is_flushed_may_be_deleted_at_once(job, tmp_path):
    """The trainer finds the watcher even where its state is not in the usual place."""
    script = '"$@" && echo text > "$RUN_DIR/notes.txt" && "$PYTHON" -m ckptsync flush "$RUN_DIR" && rm "$RUN_DIR"/*'
    trainer = ["sh", "-c", script, "sh", *puppet("save=1")]
    job.with_env(PYTHON=sys.executable).start(trainer, "--state-dir", tmp_path / "state").wait()

    assert not list(job.run_dir.iterdir())
    assert job.stored_step() == 1
    assert job.cli.restored()["notes.txt"] == b"text\n"


def test_the_python_api_in_the_command_needs_no_settings(job):
    script = """if True:
        import ckptsync, sys
        with ckptsync.RunDir(sys.argv[1]).checkpoint(step=4) as save:
            (save.path / "weights").write_text("four")
        save.wait()
        print("latest", ckptsync.Destination().latest().step)
    """
    assert said(job.start([sys.executable, "-c", script, job.run_dir]).wait(), "latest") == ["4"]


@pytest.mark.slow
def test_a_flush_that_cannot_finish_in_time_exits_5(job, tmp_path):
    slow = job.start(toy(job.run_dir, "--size", 1 << 22, "--save-every", "1", "--steps", "1"), "--bwlimit", "1K")
    slow.wait_for("checkpoint finished")
    assert "NOT safe" in job.cli.run("flush", job.run_dir, "--timeout", "0.5", code=5).stderr


def test_a_fenced_job_trains_on_and_says_that_nothing_is_stored(job, tmp_path):
    old = job.start(puppet("save=1", f"gate={tmp_path}/go", "save=2"), "--restarts", "1")
    old.wait_for("committed")
    old.signal(signal.SIGSTOP)
    replace(job, run_dir=tmp_path / "successor").start(puppet("save=5")).wait()
    old.signal(signal.SIGCONT)
    old.wait_for("NOTHING that it saves is stored")

    assert "another writer" in job.cli.run("flush", job.run_dir, code=5).stderr
    (tmp_path / "go").touch()
    old.wait(4)
    assert (said(old, "saved"), said(old, "got")) == (["1", "2"], [])
    assert job.stored_step() == 5


def test_a_watcher_that_fails_is_started_again_and_the_trainer_never_knows(job, tmp_path):
    process = job.start(puppet("save=1", f"gate={tmp_path}/go", "save=2"))
    process.wait_for("committed")
    pointer = tmp_path.joinpath(job.cli.dest, ".ckptsync/latest")
    good = pointer.read_bytes()
    pointer.write_bytes(b"not a pointer")
    process.wait_for("syncing has failed")
    pointer.write_bytes(good)
    (tmp_path / "go").touch()

    assert said(process.wait(), "got") == []
    assert job.stored_step() == 2
