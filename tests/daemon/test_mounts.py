"""Run directories on mounts that are read-only, small, or FUSE."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.daemon.machines import after
from tests.daemon.runs import METRICS, MIB, flush, is_part, outage, save_file, save_shards
from tests.support.cli import PATIENCE, tree
from tests.support.proxy import Hold, first
from tests.support.servers import missing, wait_until


def test_with_the_disk_read_only_deleted_and_overwritten_saves_still_commit(ckptsync, run):
    ckptsync = after(ckptsync, 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"', run.parent)
    watcher = ckptsync.watch(run, "--bwlimit", "50k")
    deleted = save_shards(run, "step-1", sizes=(20_000, 20_000))
    watcher.wait_for("checkpoint finished", checkpoint="step-1")
    shutil.rmtree(run / "step-1")
    watcher.wait_for("committed")
    overwritten = save_file(run, "last.pt", size=50_000)
    watcher.wait_for("checkpoint finished", checkpoint="last.pt")
    (run / "last.pt").write_bytes(b"PK")
    watcher.stop()
    assert tree(run.parent) == {"run/last.pt": b"PK"}
    assert ckptsync.restored() == deleted | overwritten


def test_pins_leave_the_trainer_room_on_a_small_disk_however_long_the_outage(proxied, s3_proxy, run):
    small = after(proxied, 'mount -t tmpfs -o size=8m tmpfs "$0" && mkdir "$0/run"', run.parent)
    watcher = small.watch(run, "--pin-budget", "1T", *METRICS)
    inside = Path(f"/proc/{watcher.pid}/root{run}")
    with outage(s3_proxy):
        for step in range(1, 21):
            saved = save_file(inside, f"step_{step}.pt", size=MIB)
            watcher.wait_for("checkpoint finished", step=step)
            (inside / f"step_{step - 1}.pt").unlink(missing_ok=True)
        assert watcher.metric("pinned_bytes") >= MIB
    watcher.stop()
    assert proxied.restored() == saved


def test_a_copy_is_not_let_go_for_the_room_that_it_takes_itself(proxied, s3_proxy, run):
    small = after(proxied, 'mount -t tmpfs -o size=8m tmpfs "$0" && mkdir "$0/run"', run.parent)
    watcher = small.watch(run)
    inside = Path(f"/proc/{watcher.pid}/root{run}")
    with outage(s3_proxy):
        # Under half of what is free without its copy, and over half of what is free with it.
        saved = save_file(inside, "last.pt", size=9 * MIB // 4)
        watcher.wait_for("checkpoint finished", checkpoint="last.pt")
        (copy,) = inside.parent.glob(".*.ckptsync/pins/*/copy-*")
        saved |= save_shards(inside, "other/step-1")
        watcher.wait_for("checkpoint finished", checkpoint="other/step-1")
        assert copy.exists()
        (inside / "last.pt").write_bytes(b"PK")
    watcher.stop(None)
    assert proxied.restored("--all") == saved


def test_a_run_directory_that_is_a_mount_of_its_own_resumes_with_nothing_of_ours_left_in_it(ckptsync, run):
    saved = save_shards(run, "step-1")
    ckptsync.sync(run)
    shutil.rmtree(run / "step-1")
    watcher = after(ckptsync, 'mount --bind "$0" "$0"', run).watch(run, "--resume")
    saved |= save_shards(run, "step-2")
    watcher.stop()
    assert tree(run) == saved
    assert ckptsync.restored("--all") == saved


@pytest.fixture
def fuse(cli, tmp_path):
    """The mount, and the directory behind it, where a write sends no event: as from another host."""
    if shutil.which("bindfs") is None or not Path("/dev/fuse").exists():
        missing("bindfs, with FUSE,")
    mount, behind = tmp_path / "mount", tmp_path / "behind"
    mount.mkdir()
    (behind / "run").mkdir(parents=True)
    server = cli.spawn("bindfs", "-f", "--no-allow-other", behind, mount)
    server.wait_until(mount.is_mount, "the mount")
    yield mount / "run", behind / "run"
    subprocess.run(["fusermount", "-u", "-z", mount], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["1G", "0"], ids=["pinned", "unpinned"])
def test_on_fuse_the_trainer_can_delete_a_directory_whose_file_is_being_sent(proxied, s3_proxy, fuse, budget):
    run, _ = fuse
    save_file(run, "control/file")
    with (run / "control/file").open(), pytest.raises(OSError, match="not empty"):
        shutil.rmtree(run / "control")
    wait_until(lambda: not list((run / "control").iterdir()), "FUSE to let go")
    (run / "control").rmdir()

    s3_proxy.rule = first(hold := Hold(), is_part, times=2)
    watcher = proxied.watch(run, "--pin-budget", budget)
    saved = save_shards(run, "step-1", sizes=(17 * MIB, 900))
    assert hold.reached.wait(PATIENCE)
    shutil.rmtree(run / "step-1")
    hold.release()
    if budget != "0":
        flush(run)
        assert proxied.restored() == saved
    watcher.stop(None)


@pytest.mark.slow
def test_on_fuse_a_save_from_another_host_commits_and_resumes(ckptsync, fuse):
    run, behind = fuse
    watcher = ckptsync.watch(run, "--poll", 0.3)
    for seed in (1, 2):
        saved = save_file(behind, "last.pt", seed)
        watcher.wait_until(lambda seed=seed: len(watcher.events("committed")) == seed, "the commit")
    watcher.stop()
    shutil.rmtree(run)
    ckptsync.resume(run)
    assert tree(behind) == saved
