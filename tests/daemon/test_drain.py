"""What a signal does, and what the last lines then say."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.daemon.runs import MIB, flush, mirrored, save_file, save_shards, slow, wipe
from tests.support.cli import PATIENCE, tree
from tests.support.proxy import Hang, Hold, Reset, first
from tests.support.servers import free_port


def last_lines(process, count):
    return [event["event"] for event in process.events()][-count:]


@pytest.mark.parametrize("number", [pytest.param(signal.SIGTERM, marks=pytest.mark.quick), signal.SIGHUP])
def test_a_signal_drains_the_newest_first_and_the_last_line_says_what_is_safe(ckptsync, run, number):
    watcher = ckptsync.under("env", "--default-signal").watch(run)
    watcher.signal(signal.SIGSTOP)
    saves = save_shards(run, "step-1") | save_shards(run, "step-2") | save_shards(run, "step-3")
    watcher.signal(number)
    watcher.signal(signal.SIGCONT)
    watcher.wait()
    assert watcher.events("committed")[0]["step"] == 3
    assert last_lines(watcher, 1) == [f"safe: step-3 (step 3) is the latest checkpoint in {ckptsync.dest}"]
    assert mirrored(ckptsync) == saves


@pytest.mark.unforked
def test_repeated_signals_to_every_process_are_one_shutdown(proxied, s3_proxy, run):
    s3_proxy.rule = first(hold := Hold(), lambda request: request.key == "step_1.pt" and request.is_write)
    saved = save_file(run, "step_1.pt")
    watcher = proxied.watch(run, "--workers", 1)
    assert hold.reached.wait(PATIENCE)
    for pid in (watcher.pid, *watcher.children()):
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
            os.kill(pid, number)
    watcher.wait_for("draining")
    hold.release()
    deadline = time.monotonic() + PATIENCE
    while watcher.popen.poll() is None and time.monotonic() < deadline:  # To its very last moment.
        watcher.signal(signal.SIGTERM)
        time.sleep(0.002)
    watcher.wait(0)
    assert (len(watcher.events("draining")), watcher.events("a worker died")) == (1, [])
    assert proxied.restored() == saved


@pytest.mark.unforked
def test_a_signal_during_the_start_still_drains(ckptsync, run):
    saved = save_file(run, "step_1.pt")
    watcher = ckptsync.start("watch", run, ckptsync.dest)

    def is_holding_signals():
        status = dict(line.split(":", 1) for line in Path(f"/proc/{watcher.pid}/status").read_text().splitlines())
        return (int(status["SigBlk"], 16) | int(status["SigCgt"], 16)) & 1 << signal.SIGTERM - 1

    watcher.wait_until(is_holding_signals, "Python to have started")
    watcher.stop()
    assert mirrored(ckptsync) == saved


@pytest.mark.parametrize("fault", [pytest.param(Hang(), id="hangs"), slow(Reset(), id="resets")])
def test_a_drain_that_runs_out_of_time_exits_5_and_names_what_is_not_safe(proxied, s3_proxy, run, tmp_path, fault):
    old = save_file(run, "step_1.pt")
    verdict = tmp_path / "termination-log"
    watcher = proxied.watch(run, "--drain-timeout", 3, "--request-timeout", "1h", "--verdict-file", verdict)
    flush(run)
    s3_proxy.rule = lambda _: fault
    save_file(run, "step_2.pt")
    (run / "train.log").write_text("saved\n")
    watcher.wait_for("checkpoint finished", step=2)
    safe, *unsafe = last_lines(watcher.stop(5), 3)
    assert safe.startswith("safe: step_1.pt")
    assert [line.rpartition(": ")[0] for line in unsafe] == [
        "NOT safe: checkpoint step_2.pt",
        "NOT safe: file train.log",
    ]
    assert verdict.read_text().splitlines() == [*unsafe, safe]
    s3_proxy.heal()
    assert proxied.restored() == old


def test_a_watcher_that_never_reached_the_store_is_alive_but_not_ready_and_exits_5(cli, s3_bucket, run):
    ckptsync = cli.on(s3_bucket.via(f"http://127.0.0.1:{free_port()}"))
    save_file(run, "step_1.pt")
    options = ("--metrics", "127.0.0.1:0", "--drain-timeout", 0.5, "--retry-for", 0.1)
    watcher = ckptsync.start("watch", run, ckptsync.dest, *options)
    watcher.wait_until(lambda: watcher.metric("lag_seconds") > 1, "the lag to rise")
    assert (watcher.get("/healthz")[0], watcher.get("/readyz")[0]) == (200, 503)
    assert last_lines(watcher.stop(5), 1)[0].startswith("NOT safe: nothing has reached")


def test_a_torn_save_is_kept_aside_at_the_drain_and_cleared_once_it_commits(ckptsync, run):
    old = save_shards(run, "step-1")
    new = save_shards(run, "step-2")
    (run / "step-2/.metadata").unlink()
    watcher = ckptsync.watch(run).stop()
    assert last_lines(watcher, 1)[0].startswith("unfinished: step-2 ")
    assert mirrored(ckptsync) == old | {f"_epochs/1/{path}": new[path] for path in new if "distcp" in path}

    (run / "step-2/.metadata").write_bytes(new["step-2/.metadata"])
    ckptsync.sync(run)
    assert mirrored(ckptsync) == old | new


def test_a_drain_waits_for_a_save_of_unknown_layout_to_settle(ckptsync, run):
    watcher = ckptsync.watch(run, "--settle", 2)
    saved = save_file(run, "step_1/model.pt") | save_file(run, "step_1/optimizer.pt")
    assert watcher.stop().events("committed", checkpoint="step_1")
    assert mirrored(ckptsync) == saved


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), slow(signal.SIGTERM, 1)])
def test_a_resume_that_is_cut_short_shows_nothing_and_carries_on(proxied, s3_proxy, run, number, code):
    saved = save_shards(run, "step-1", sizes=(9 * MIB, 900))
    proxied.sync(run)
    wipe(run)

    def blocks_read():
        return [each for each in s3_proxy.requests if each.method == "GET" and each.key.endswith("__0_0.distcp")]

    s3_proxy.rule = first(Hang(), lambda request: request in blocks_read(), skip=1)
    cut_short = proxied.start("resume", run, proxied.dest, "--connections", 1)
    cut_short.wait_until(lambda: len(blocks_read()) == 2, "the second block to be asked for")
    cut_short.signal(number)
    assert (cut_short.wait(code).stdout, tree(run)) == ("", {})
    assert "cut short" in proxied.sync(run, code=4).stderr

    s3_proxy.requests.clear()
    assert proxied.resume(run).stdout == f"{run}/step-1\n"
    assert tree(run) == saved
    assert len(blocks_read()) == 1
