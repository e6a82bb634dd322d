"""A watcher stays out of the trainer's way."""

import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from ckptsync.base.limits import most_workers
from ckptsync.disk.excludes import compile_excludes
from ckptsync.disk.files import Disk
from ckptsync.disk.glance import MOST_FILES, Glance
from ckptsync.disk.scanner import Scanner
from tests.support.cli import tree
from tests.support.files import torch_zip
from tests.support.proxy import Proxy
from tests.support.servers import missing


@pytest.mark.quick
@pytest.mark.parametrize(
    ("files", "workers"),
    [
        ({}, 32),
        ({"cpu.max": "max 100000\n", "memory.max": "max\n"}, 32),
        ({"cpu.max": "4800000 100000\n"}, 48),
        ({"memory.max": "1073741824\n"}, 4),
        ({"memory/memory.limit_in_bytes": "1000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 32),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_the_workers_fit_the_containers_limit(tmp_path, monkeypatch, files, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    (tmp_path / "cpu").mkdir()
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert most_workers(tmp_path) == workers


@pytest.mark.unforked
def test_workers_give_way_until_the_drain(cli, local_bucket, tmp_path):
    ckptsync, run, usual = cli.on(local_bucket), tmp_path / "run", os.getpriority(os.PRIO_PROCESS, 0)
    if usual >= 2:
        pytest.skip("the tests themselves run at a low priority")
    run.mkdir()
    data = torch_zip(1)
    (run / "step_1.pt").write_bytes(data[:500])
    watcher = ckptsync.watch(run, "--nice", "2", "--settle", "100", "--drain-timeout", "200")

    def priorities():
        try:
            return {os.getpriority(os.PRIO_PROCESS, pid) for pid in watcher.children()}
        except (ProcessLookupError, FileNotFoundError):
            return None

    watcher.wait_until(lambda: priorities() == {2}, "the workers to give way")
    (run / "train.log").write_text("stopping")
    watcher.signal(signal.SIGTERM)
    watcher.wait_until(lambda: priorities() == {usual}, "workers of the usual priority")
    (run / "step_1.pt").write_bytes(data)
    watcher.wait()
    assert ckptsync.restored() == tree(run)


_THREE_AT_ONCE = """
import asyncio, pathlib, subprocess
from ckptsync.transfer.pool import lower_priority

async def main():
    workers = [subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) for _ in range(3)]
    for worker in workers:
        lower_priority(worker, 2)
    while not all(pathlib.Path(f"/proc/{each.pid}/autogroup").read_text().endswith(" 2\\n") for each in workers):
        await asyncio.sleep(0.05)

asyncio.run(asyncio.wait_for(main(), 20))
"""


def test_an_ordinary_users_workers_give_way_though_they_start_together():
    if not os.path.exists("/proc/self/autogroup"):
        pytest.skip("this kernel does not share the CPU by session")
    assert subprocess.run(["unshare", "--map-root-user", sys.executable, "-c", _THREE_AT_ONCE]).returncode == 0


@pytest.mark.slow
def test_a_stored_checkpoint_leaves_the_page_cache(cli, local_bucket, tmp_path):
    if not shutil.which("fincore"):
        missing("fincore")
    saved = tmp_path / "run/step_1.pt"
    saved.parent.mkdir()
    saved.write_bytes(torch_zip(1, size=9 << 20))

    def pages():
        time.sleep(0.5)
        return int(subprocess.check_output(["fincore", "--noheadings", "--output", "PAGES", saved]))

    watcher = cli.on(local_bucket).watch(saved.parent)
    watcher.wait_for("committed")
    assert pages()
    watcher.wait_until(lambda: not pages(), "its pages to be dropped")


def test_a_small_new_file_costs_one_request_and_replaces_nothing_unseen(cli, s3_bucket, tmp_path):
    first, second = tmp_path / "one/run", tmp_path / "two/run"
    for run in (first, second):
        run.mkdir(parents=True)
        (run / "notes.txt").write_text(run.parent.name)
    with Proxy(s3_bucket) as proxy:
        cli.on(proxy.bucket).sync(first)
        assert [request.method for request in proxy.requests if request.key == "notes.txt"] == ["PUT"]
    cli.on(s3_bucket).sync(second, "--take-over", "1")
    store = s3_bucket.open()
    assert [store.get(key, 0, 9)[0] for key in ("_epochs/1/notes.txt", "notes.txt")] == [b"one", b"two"]


@pytest.fixture
def crowded(tmp_path):
    run = tmp_path / "run"
    (run / "samples").mkdir(parents=True)
    (run / "logs").mkdir()
    (run / "logs/old.log").write_text("old\n")
    for number in range(MOST_FILES + 50):
        (run / f"samples/{number}.png").touch()
    (run / "logs/train.log").write_text("step 1\n")
    return run


@pytest.mark.quick
@pytest.mark.parametrize("path", ["logs/train.log", "samples/new.png", "last.pt"])
def test_a_glance_finds_a_new_name_and_a_log_that_grew(crowded, path):
    os.utime(crowded / "samples", (1, 1))
    scan = Scanner(Disk(), str(crowded), compile_excludes(())).scan(float("inf"))
    glance = Glance(Disk(), scan, scan.nodes, {"logs/train.log"})
    assert glance.changed_logs(scan) == []
    with (crowded / path).open("a") as file:
        file.write("more\n")
    assert glance.changed_logs(scan) == ([path] if path.endswith(".log") else None)


@pytest.mark.quick
def test_while_a_log_grows_a_glance_finds_a_save_over_an_old_name(crowded):
    (crowded / "logs/last.pt").write_text("old")
    scan = Scanner(Disk(), str(crowded), compile_excludes(())).scan(float("inf"))
    scan = scan.amended({"logs/last.pt": replace(scan.nodes["logs/last.pt"], changed_at=0.0)}, scan.at)
    glance = Glance(Disk(), scan, scan.nodes.keys() - {"logs/last.pt"}, {"logs/train.log"})
    for name in ("last.pt", "train.log"):
        (crowded / "logs" / name).write_text("another size")
    assert glance.changed_logs(scan) is None


@pytest.mark.slow
def test_what_a_glance_misses_is_found_by_the_next_scan(cli, local_bucket, crowded):
    watcher, stored = cli.on(local_bucket).watch(crowded, "--poll", "0.2"), local_bucket.open()
    cli.run("flush", crowded)
    with (crowded / "logs/old.log").open("a", buffering=1) as log:
        log.write("again\n")
        watcher.wait_until(lambda: stored.get("logs/old.log", 0, 99)[0] == b"old\nagain\n", "the old log")
