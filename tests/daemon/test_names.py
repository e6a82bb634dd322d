"""Whatever a directory can hold comes back as it was, or is reported as not safe."""

import os
import stat
from pathlib import Path

import pytest

from tests.daemon.machines import unprivileged
from tests.daemon.runs import flush, mirrored, save_file, save_shards, slow, wipe
from tests.support.cli import tree

ODD_NAMES = (
    *("with space", " leading", "trailing ", "100%", "%41", "%~41", "a+b", "a=b&c?d#e", "-rf", "dot.", "'\"", "<&>"),
    *("naïve", "nai\u0308ve", "日本語", "😀", "new\nline", "tab\t", "cr\r", "\x1b[31m", "back\\slash"),
    os.fsdecode(b"not-utf8-\xff"),
    *("a.symlink", "a.emptydir", "_epochs", "_nodes", ".ckptsync", "long" * 60),
)


def fill(directory: Path) -> None:
    (directory / "empty/nested").mkdir(parents=True)
    (directory / "nothing").touch()
    (directory / "d\n+ é%").mkdir()
    for name in (*ODD_NAMES, "d\n+ é%/inner"):
        (directory / name).write_bytes(os.fsencode(name))
    links = {"relative": "a+b", "odd": "new\nline", "dangling": "absent", "looping": "looping", "to-dir": "empty"}
    for name, target in (links | {"to-itself": "."}).items():
        (directory / name).symlink_to(target)


def attributes(root: Path) -> dict[str, tuple[int, int]]:
    return {str(path.relative_to(root)): (path.lstat().st_mode, path.lstat().st_mtime_ns) for path in root.rglob("*")}


@pytest.mark.parametrize(
    "bucket", [pytest.param("local", marks=pytest.mark.quick), "s3", slow("gcs"), slow("azure")], indirect=True
)
def test_odd_names_empty_things_and_links_come_back_in_a_checkpoint_and_outside_one(cli, bucket, run):
    ckptsync, name = cli.on(bucket), "é 1%+\n/step-1"
    fill(run)
    fill(run / name)
    save_shards(run, name)
    ckptsync.sync(run)
    expected = tree(run)
    wipe(run)
    assert ckptsync.resume(run).stdout == f"{run}/{name}\n"
    assert tree(run) == expected


def test_modes_and_mtimes_come_back_for_a_user_who_is_not_root(ckptsync, run):
    ckptsync = unprivileged(ckptsync)
    (run / "step-1/extra").mkdir(parents=True)
    (run / "step-1/extra/vocabulary").write_text("a b c")
    save_shards(run, "step-1")
    (run / "samples").mkdir()
    (run / "launch.sh").write_text("#!/bin/sh\n")
    (run / "from-1969").write_text("old")
    modes = {"step-1/__0_0.distcp": 0o400, "step-1/extra": 0o555, "step-1": 0o550, "launch.sh": 0o751, "samples": 0o700}
    for number, (path, mode) in enumerate(modes.items()):
        (run / path).chmod(mode)
        os.utime(run / path, ns=(0, 1_600_000_000_123_456_789 + number))
    os.utime(run / "from-1969", ns=(0, -5))
    ckptsync.sync(run)
    restored = ckptsync.restore()
    assert attributes(restored) == attributes(run)
    ckptsync.run("restore", ckptsync.dest, restored)
    assert attributes(restored) == attributes(run)


def test_a_change_of_mode_alone_is_synced(ckptsync, run):
    (run / "launch.sh").write_text("#!/bin/sh\n")
    watcher = ckptsync.watch(run)
    flush(run)
    (run / "launch.sh").chmod(0o700)
    watcher.stop()
    assert stat.S_IMODE((ckptsync.restore("--missing-ok") / "launch.sh").stat().st_mode) == 0o700


@pytest.mark.parametrize("kind", ["relative", "absolute"])
def test_last_ckpt_as_a_link_is_stored_once_and_works_wherever_it_is_restored(ckptsync, run, kind):
    saved = save_file(run, "checkpoints/epoch=0-step=5.ckpt")
    ((name, data),) = saved.items()
    (run / "checkpoints/last.ckpt").symlink_to(run / name if kind == "absolute" else Path(name).name)
    ckptsync.sync(run)
    wipe(run)
    assert list(tree(Path(ckptsync.dest)).values()).count(data) == 1
    assert (ckptsync.restore() / "checkpoints/last.ckpt").read_bytes() == data


def test_a_link_that_doubles_back_through_another_is_stored_as_where_it_really_leads(ckptsync, run):
    (run / "step-1/a/b").mkdir(parents=True)
    (run / "step-1/a/wanted").write_text("wanted")
    (run / "step-1/deep").symlink_to("a/b")
    (run / "step-1/link").symlink_to("deep/../wanted")
    save_shards(run, "step-1")
    ckptsync.sync(run)
    assert os.readlink(ckptsync.restore() / "step-1/link") == "a/wanted"


@pytest.mark.parametrize("target", ["absent.ckpt", "last.ckpt", "../../outside.ckpt"])
def test_last_ckpt_that_dangles_loops_or_leaves_the_run_does_not_hold_up_the_checkpoint(ckptsync, run, target):
    ((_, outside),) = save_file(run.parent, "outside.ckpt").items()
    saved = save_file(run, "checkpoints/epoch=0-step=5.ckpt")
    (run / "checkpoints/last.ckpt").symlink_to(target)
    ckptsync.sync(run)
    assert outside not in tree(Path(ckptsync.dest)).values()
    assert saved.items() <= ckptsync.restored().items()


def test_links_that_leave_the_run_come_back_as_links_and_nothing_behind_them_is_sent(ckptsync, run):
    outside = run.parent / "scratch"
    ((_, secret),) = save_file(outside, "step_9.pt").items()
    (run / "step-1").mkdir()
    (run / "step-1/base-model").symlink_to(outside / "step_9.pt")
    save_shards(run, "step-1")
    (run / "data").symlink_to("../scratch")
    (run / "file").symlink_to(outside / "step_9.pt")
    warnings = ckptsync.sync(run).events("a link leads out of the run directory")
    assert [(each["path"], each["to"]) for each in warnings] == [("data", str(outside))]
    assert secret not in tree(Path(ckptsync.dest)).values()
    assert ckptsync.restored() == tree(run)


def test_pipes_and_temporary_files_are_passed_over_and_exclude_follows_gitignore(ckptsync, run):
    os.mkfifo(run / "pipe")
    kept = ("uv.lock", "wanted.tmp", "keep.png", "sub/top.txt")
    for name in (*kept, "a.tmp", "b.lock", ".git/HEAD", "sub/__pycache__/c.pyc", "sub/d.png", "top.txt"):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text(name)
    ckptsync.sync(run, *(f"--exclude={each}" for each in ("*.png", "!keep.png", "!wanted.tmp", "/top.txt")))
    assert mirrored(ckptsync) == {name: name.encode() for name in kept}


@pytest.mark.parametrize("closed", ["notes.txt", slow("samples"), "step-2/__1_0.distcp", slow("step-2")])
def test_what_cannot_be_read_is_reported_as_not_safe_until_it_can(ckptsync, run, closed):
    ckptsync = unprivileged(ckptsync)
    save_shards(run, "step-1")
    save_shards(run, "step-2")
    (run / "samples").mkdir()
    for name in ("notes.txt", "samples/a.txt"):
        (run / name).write_text(name)
    (run / closed).chmod(0)
    events = [event["event"] for event in ckptsync.sync(run, code=5).events()]
    assert events[-1].startswith("NOT safe") and closed.partition("/")[0] in events[-1]
    latest = "step-1" if closed.startswith("step") else "step-2"
    assert any(event.startswith(f"safe: {latest} ") for event in events)

    (run / closed).chmod(0o700)
    ckptsync.sync(run)
    assert mirrored(ckptsync) == tree(run)


@pytest.mark.parametrize("dest", [pytest.param("run/backup", marks=pytest.mark.quick), "link/backup", "run", "."])
def test_a_destination_and_a_run_directory_inside_one_another_are_refused(cli, run, dest):
    (run.parent / "link").symlink_to(run)
    assert "one inside the other" in cli.run("watch", "run", dest, code=2, cwd=run.parent).stderr
    assert tree(run.parent) == {"link": str(run), "run": None}


def test_a_state_directory_inside_the_run_directory_is_refused(ckptsync, run):
    assert "--state-dir outside" in ckptsync.sync(run, "--state-dir", run / "state", code=2).stderr
    assert tree(run) == {}


def test_sync_of_a_directory_that_is_not_there_is_an_error(ckptsync, run):
    assert "there is no directory" in ckptsync.sync(run / "typo", code=2).stderr
