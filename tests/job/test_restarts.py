"""`--restarts` and `--stall-timeout`, and the processes that a command leaves behind."""

import os
import signal

from tests.job.harness import hear, is_alive, puppet, puppet_line, said


def first_time(first, later):
    return ["sh", "-c", f'if [ "$CKPTSYNC_RESTART_COUNT" = 0 ]; then {first}; else {later}; fi']


def test_a_crash_during_a_save_restarts_from_the_last_good_checkpoint(job):
    tear = "head -c 100 step-1.safetensors > step-2.safetensors"
    crash = f'{puppet_line("save=1")}; cd "$RUN_DIR"; {tear}; kill -KILL $$'
    carry_on = f'echo sees $(ls "$RUN_DIR"); {puppet_line("save=3")}'

    done = job.start(first_time(crash, carry_on), "--restarts", "3").wait()

    assert said(done, "from") == ["None", "1"]
    assert said(done, "sees") == ["step-1.safetensors"]
    assert job.stored_step() == 3
    assert job.has_ended()


def test_restarts_run_out_and_the_last_exit_code_is_passed_on(job):
    done = job.start(["sh", "-c", "exit $((10 + CKPTSYNC_RESTART_COUNT))"], "--restarts", "2").wait(12)
    assert len(done.events("restarting")) == 2
    assert not job.has_ended()


def test_a_command_that_was_signalled_is_not_restarted(job):
    process = job.start(puppet("await=SIGTERM", "exit=1"), "--restarts", "2")
    hear(process, "pid")
    assert len(said(process.stop(1), "pid")) == 1


def test_exit_0_after_a_signal_does_not_end_the_run(job):
    process = job.start(puppet("await=SIGTERM", "save=1"))
    hear(process, "pid")
    process.stop(0)
    assert not job.has_ended()


def test_stragglers_are_gone_before_the_restart(job, tmp_path):
    """This one has a session of its own, as torchrun's ranks have, and takes no notice of SIGTERM."""
    crash = (
        f"setsid {puppet_line('await=never')} & echo $! > {tmp_path}/rank; {puppet_line(f'gate={tmp_path}/go')}; exit 1"
    )
    process = job.start(first_time(crash, f"! kill -0 $(cat {tmp_path}/rank)"), "--restarts", "1", "--grace", "2")
    hear(process, "pid", 2)
    (tmp_path / "go").touch()

    assert said(process.wait(), "got") == ["SIGTERM"]


def test_what_a_successful_command_leaves_running_is_left_alone(job):
    done = job.start(["sh", "-c", "sleep 300 & echo left $!"]).wait()
    pid = int(*said(done, "left"))
    assert is_alive(pid)
    os.kill(pid, signal.SIGKILL)
    assert done.events("left processes running")


def test_a_stalled_trainer_is_stopped_and_restarted(job):
    hang = f"exec {puppet_line('save=1', 'await=never')}"
    options = ["--stall-timeout", "6", "--grace", "1", "--restarts", "1"]
    done = job.start(first_time(hang, puppet_line()), *options).wait()

    assert said(done, "got") == ["SIGTERM"]
    assert said(done, "from") == ["None", "1"]


def test_a_stall_is_a_failure_even_if_the_trainer_then_exits_0(job):
    job.start(puppet("await=SIGTERM", "save=1"), "--stall-timeout", "6").wait(124)
    assert job.stored_step() == 1
    assert not job.has_ended()


def test_an_excluded_file_is_a_sign_of_life(job):
    busy = 'cd "$RUN_DIR"; mkdir .cache; for i in $(seq 70); do echo >> .cache/log; sleep 0.1; done'
    job.start(["sh", "-c", busy], "--stall-timeout", "5").wait()
