"""What an operator sees over HTTP."""

import socket
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from ckptsync.base.progress import Progress
from ckptsync.daemon.metrics import serving
from ckptsync.settings.loading import checked
from tests.daemon.runs import METRICS, flush, outage, save_file, save_shards, slow, wipe
from tests.support.servers import free_port

WHEN_ALL_IS_SAFE = {
    "lag_seconds": 0,
    "lag_bytes": 0,
    "pending_files": 0,
    "missing_nodes": 0,
    "pinned_bytes": 0,
    "checkpoints_skipped_total": 0,
}


def readings(watcher, names):
    return {name: watcher.metric(name) for name in names}


def listening_sockets(pid):
    tables = (Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            held.add(str(descriptor.readlink()))
    return held & {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}


def test_every_metric_reads_true_after_a_resume_and_a_commit(ckptsync, run):
    save_shards(run, "step-1")
    ckptsync.sync(run)
    wipe(run)
    began = time.time()
    watcher = ckptsync.watch(run, "--resume", *METRICS)
    saved = save_shards(run, "step-2")
    flush(run)
    save_file(run, "step-3/__0_0.distcp")
    expected = WHEN_ALL_IS_SAFE | {
        "unfinished_checkpoints": 1,
        "local_step": 2,
        "committed_step": 2,
        "commits_total": 1,
        "uploaded_bytes_total": sum(map(len, saved.values())),
        "reused_bytes_total": 0,
        "commit_duration_seconds_count": 1,
        "restore_duration_seconds_count": 1,
    }
    watcher.wait_until(lambda: watcher.metric("unfinished_checkpoints"), "the next save to be seen")
    assert readings(watcher, expected) == expected
    assert began < watcher.metric("start_timestamp_seconds") < watcher.metric("last_commit_timestamp_seconds")
    assert watcher.metric("store_requests_total", op="put", outcome="ok") >= len(saved)
    assert watcher.metric("store_requests_total", op="put", outcome="error") == 0
    assert "\nprocess_start_time_seconds " in watcher.get("/metrics")[1]
    assert [watcher.get(route)[0] for route in ("/healthz", "/readyz", "/")] == [200, 200, 404]
    assert len(listening_sockets(watcher.pid)) == 1


def test_lag_is_0_while_idle_rises_in_an_outage_and_falls_by_itself(proxied, s3_proxy, run):
    watcher = proxied.watch(run, "--retry-for", 0.1, *METRICS)
    flush(run)
    assert readings(watcher, ["committed_step", "local_step"]) == {"committed_step": None, "local_step": None}
    with outage(s3_proxy):
        watcher.wait_until(lambda: watcher.metric("store_requests_total", outcome="error") > 2, "failures")
        assert readings(watcher, WHEN_ALL_IS_SAFE) == WHEN_ALL_IS_SAFE
        (data,) = save_file(run, "step_1.pt").values()
        watcher.wait_for("checkpoint finished")
        watcher.wait_until(lambda: watcher.metric("lag_seconds") > 2, "the lag to rise")
        expected = {"lag_bytes": len(data), "pinned_bytes": len(data), "pending_files": 1, "local_step": 1}
        assert readings(watcher, expected) == expected
        assert (watcher.get("/healthz")[0], watcher.get("/readyz")[0]) == (200, 200)
    watcher.wait_until(lambda: readings(watcher, WHEN_ALL_IS_SAFE) == WHEN_ALL_IS_SAFE, "the lag to fall")
    assert watcher.metric("committed_step") == 1


@pytest.mark.quick
@pytest.mark.unforked
def test_no_port_is_opened_unless_asked(ckptsync, run):
    save_file(run, "step_1.pt")
    watcher = ckptsync.watch(run)
    flush(run)
    assert not any(listening_sockets(pid) for pid in (watcher.pid, *watcher.children()))


def test_a_port_that_is_taken_is_a_clear_error(ckptsync, run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        failed = ckptsync.sync(run, "--metrics", f"127.0.0.1:{taken.getsockname()[1]}", code=1)
    assert "give another --metrics" in failed.stderr


@pytest.mark.quick
def test_a_port_with_no_host_answers_on_both_families_and_shows_a_stuck_loop_and_missing_nodes():
    port, progress = free_port(), Progress(alive_at=time.monotonic(), missing_nodes=(3,))
    with serving(checked(metrics=f":{port}").metrics, progress):
        for host in ("127.0.0.1", *(["[::1]"] if socket.has_dualstack_ipv6() and has_ipv6_loopback() else [])):
            with urllib.request.urlopen(f"http://{host}:{port}/metrics") as reply:
                assert b'ckptsync_node_missing{rank="3"} 1' in reply.read()
        progress.alive_at -= 3600
        with pytest.raises(OSError, match="503"):
            urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz")


def has_ipv6_loopback():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.parametrize("when", ["fenced while it runs", slow("refused at its start")])
def test_with_a_fence_file_a_writer_that_lost_the_run_stays_until_sigterm_and_then_exits_4(
    ckptsync, run, tmp_path, when
):
    fence, verdict = tmp_path / "fenced", tmp_path / "verdict"
    watch = ("watch", run, ckptsync.dest, "--fence-file", fence, "--verdict-file", verdict, *METRICS)
    if when == "fenced while it runs":
        watcher = ckptsync.start(*watch)
        watcher.wait_for("watching")
        assert not fence.exists()
        save_file(tmp_path / "other", "step_1.pt")
        ckptsync.sync(tmp_path / "other", "--take-over", 1)
    else:
        save_file(tmp_path / "other", "step_1.pt")
        ckptsync.sync(tmp_path / "other")
        watcher = ckptsync.start(*watch)
    watcher.wait_for("staying until SIGTERM")
    assert fence.exists() and ckptsync.dest in verdict.read_text()
    assert (watcher.get("/healthz")[0], watcher.get("/readyz")[0]) == (200, 503)
    ckptsync.run("flush", run, code=5)
    watcher.stop(4)
