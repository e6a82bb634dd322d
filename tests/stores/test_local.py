"""What is peculiar to a directory as a store."""

import errno
import fcntl
import io
import itertools
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import pytest

from ckptsync.stores.base import (
    SCRATCH,
    BadChecksum,
    Body,
    Conflict,
    Denied,
    Expect,
    KeyRefused,
    Listed,
    NotFound,
    Stat,
    Store,
    StoreError,
    Transient,
    UploadGone,
)
from tests.support.objects import put, read, send_parts
from tests.support.servers import REPO, Bucket

pytestmark = pytest.mark.quick

OPEN = """
import os, signal, sys
from ckptsync.stores.base import *
from ckptsync.stores.local.store import LocalStore
from ckptsync.stores.spec import Location, StoreSpec
from tests.support.objects import *
store = LocalStore(StoreSpec(Location.parse(sys.argv[1])))
"""

COUNT_TO_40 = """
print(flush=True)
sys.stdin.read()
done = 0
while done < 40:
    data, seen = store.get("counter", 0, 99)
    assert seen.metadata == {"count": data.decode()}
    count = str(int(data) + 1)
    try:
        put(store, "counter", count.encode(), seen.version, {"count": count})
        done += 1
    except Conflict:
        pass
"""

# Forks, so that each of the many deaths does not cost a start of Python.
DIE_AT_EACH_STEP = """
def die_at(step):
    def mortal(call):
        def counted(*args, **kwargs):
            nonlocal step
            if (step := step - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*args, **kwargs)
        return counted
    for name in ("pwrite", "fsync", "rename", "unlink", "rmdir", "ftruncate", "copy_file_range"):
        if hasattr(os, name):
            setattr(os, name, mortal(getattr(os, name)))

for line in sys.stdin:
    step, statement = line.split(" ", 1)
    if not os.fork():
        die_at(int(step))
        exec(statement)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture
def root(local_bucket: Bucket) -> Path:
    return Path(local_bucket.url)


@pytest.fixture
def store(local_bucket: Bucket) -> Store:
    return local_bucket.open()


def python(code: str, root: Path) -> subprocess.Popen[str]:
    command = [sys.executable, "-c", OPEN + code, root]
    return subprocess.Popen(command, cwd=REPO, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def failing(code: int) -> Callable[..., NoReturn]:
    def call(*_: object, **__: object) -> NoReturn:
        raise OSError(code, os.strerror(code))

    return call


def scratch(root: Path, *names: str) -> list[Path]:
    return [path for name in names for path in (root / SCRATCH / name).glob("*")]


def test_swaps_from_several_processes_lose_no_update(store: Store, root: Path) -> None:
    put(store, "counter", b"0", metadata={"count": "0"})
    counters = [python(COUNT_TO_40, root) for _ in range(3)]
    for counter in counters:
        counter.stdout.readline()
    for counter in counters:
        counter.stdin.close()
    assert [counter.wait() for counter in counters] == [0, 0, 0]
    assert (root / "counter").read_bytes() == b"120"


@pytest.mark.parametrize(
    ("statement", "new"),
    [
        ('put(store, "dir/key", b"new", metadata={"is": "new"})', (b"new", {"is": "new"})),
        ('store.copy("source", store.stat("source"), "dir/key", Expect.ANYTHING, {})', (b"src", {})),
        ('store.complete("dir/key", *send_parts(store, "dir/key", b"new", 2), Expect.ANYTHING, {})', (b"new", {})),
        ('store.delete("dir/key")', None),
    ],
    ids=["put", "copy", "parts", "delete"],
)
def test_a_kill_at_any_step_leaves_the_old_object_or_the_new(
    store: Store, root: Path, statement: str, new: object
) -> None:
    put(store, "source", b"src")
    with python(DIE_AT_EACH_STEP, root) as victim:
        for step in itertools.count():
            old = Stat(3, put(store, "dir/key", b"old", metadata={"is": "old"}), {"is": "old"})
            print(step, statement, file=victim.stdin, flush=True)
            status = int(victim.stdout.readline())
            found = store.stat("dir/key")
            if found == old and status != 0:
                assert read(store, "dir/key") == b"old"
            else:
                assert (found and (read(store, "dir/key"), found.metadata)) == new
            store.discard("dir/key")
            assert scratch(root, "tmp", "uploads") == []
            if status != -signal.SIGKILL:
                break
    assert status == 0
    assert step > 3


def test_a_new_writer_clears_dead_temporary_files_and_no_live_one(
    local_bucket: Bucket, store: Store, root: Path
) -> None:
    def meanwhile() -> io.BytesIO:
        (root / SCRATCH / "tmp/dead").touch()
        put(local_bucket.open(), "other", b"")
        assert len(scratch(root, "tmp")) == 1
        return io.BytesIO(b"live")

    store.put("key", replace(Body.of(b"live", "crc32c"), open=meanwhile), Expect.ABSENT, {})
    assert read(store, "key") == b"live"


def test_the_bytes_are_durable_before_the_name_and_the_name_before_the_return(
    store: Store, root: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    synced, fsync = [], os.fsync

    def recording(fd: int) -> None:
        synced.append((os.fstat(fd).st_ino, (root / "dir/key").exists()))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", recording)
    put(store, "dir/key", b"data")
    before_the_name = [root.parent, root, root / "dir/key", root / SCRATCH / "records", *scratch(root, "records")]
    assert {(path.stat().st_ino, False) for path in before_the_name} <= set(synced)
    assert ((root / "dir").stat().st_ino, True) in synced


def test_versions_differ_and_metadata_holds_though_the_clock_stands_still(
    store: Store, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr("time.time_ns", lambda: 10**18)
    versions = set()
    for turn in map(str, range(6)):
        versions.add(version := put(store, "key", b"same", metadata={"turn": turn}))
        assert store.stat("key") == Stat(4, version, {"turn": turn})
    assert len(versions) == 6


def test_another_tools_file_is_an_object_with_no_metadata(store: Store, root: Path) -> None:
    ours = put(store, "edited", b"ours", metadata={"kind": "loose"})
    for name in ("edited", "placed"):
        (root / name).write_bytes(b"them")
        data, seen = store.get(name, 0, 9)
        assert (data, seen.metadata) == (b"them", {})
        with pytest.raises(Conflict):
            put(store, name, b"x", ours)
        put(store, name, b"x", seen.version)


def test_a_destination_copied_with_its_times_keeps_its_metadata(store: Store, root: Path, tmp_path: Path) -> None:
    put(store, "key", b"data", metadata={"kind": "loose"})
    shutil.copytree(root, tmp_path / "copy")
    assert Bucket(str(tmp_path / "copy"), {}, "").open().stat("key") == store.stat("key")


def test_only_a_write_creates_the_root(tmp_path: Path) -> None:
    store = Bucket(str(tmp_path / "a/b"), {}, "").open()
    assert (store.stat("key"), store.list(""), store.delete("key"), store.discard("key")) == (None, [], None, None)
    assert not (tmp_path / "a").exists()
    put(store, "key", b"data")
    assert (tmp_path / "a/b/key").read_bytes() == b"data"


@pytest.mark.parametrize("destination", ["file", "file/below", "linked"])
def test_a_destination_that_is_no_directory_is_an_error_and_not_empty(tmp_path: Path, destination: str) -> None:
    (tmp_path / "file").touch()
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/.ckptsync").symlink_to(tmp_path)
    store = Bucket(str(tmp_path / destination), {}, "").open()
    for call in (
        lambda: store.stat(".ckptsync/latest"),
        lambda: store.list(".ckptsync/"),
        lambda: put(store, "a", b""),
    ):
        with pytest.raises(StoreError, match="not a plain directory"):
            call()


@pytest.mark.parametrize(("code", "kind"), [(errno.EACCES, Denied), (errno.EIO, Transient), (errno.ESTALE, Transient)])
@pytest.mark.parametrize("unreadable", ["destination", "dir"])
def test_an_unreadable_directory_is_an_error_and_not_empty(
    store: Store, monkeypatch: pytest.MonkeyPatch, unreadable: str, code: int, kind: type[StoreError]
) -> None:
    put(store, "dir/key", b"data")
    real = os.open

    def opening(path: Any, *args: Any, **kwargs: Any) -> int:
        return failing(code)() if Path(path).name == unreadable else real(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", opening)  # Modes do not stop root, which CI may be.
    for call in (lambda: store.stat("dir/key"), lambda: store.list(""), lambda: store.delete("dir/key")):
        with pytest.raises(kind):
            call()


def test_a_full_disk_is_named_and_leaves_the_old_object(
    store: Store, root: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    put(store, "key", b"old")
    monkeypatch.setattr(os, "pwrite", failing(errno.ENOSPC))
    with pytest.raises(StoreError, match="free some space"):
        put(store, "key", b"new")
    assert read(store, "key") == b"old"
    assert scratch(root, "tmp") == []


def test_nothing_outside_is_reached_by_a_symlink_or_by_dots(store: Store, root: Path) -> None:
    outside = root.parent / "outside"
    outside.mkdir()
    (outside / "file").write_bytes(b"private")
    put(store, "key", b"")
    (root / "to-dir").symlink_to(outside)
    (root / "to-file").symlink_to(outside / "file")
    os.mkfifo(root / "pipe")
    for key in ("to-dir/file", "to-dir/new", "to-file", "../outside/file", str(outside / "file"), "pipe"):
        assert store.stat(key) is None
        with pytest.raises(KeyRefused):
            put(store, key, b"overwritten")
        store.delete(key)
    assert store.list("") == [Listed("key", 0)]
    assert store.list("to-dir/") == store.list("../outside/") == []
    assert {path.name: path.read_bytes() for path in outside.iterdir()} == {"file": b"private"}


def test_a_key_cannot_be_the_directory_of_another(store: Store, root: Path) -> None:
    put(store, "a/b", b"data")
    for key in ("a", "a/b/c", "new/" + "x" * 256):
        with pytest.raises(KeyRefused):
            put(store, key, b"", Expect.ABSENT)
        with pytest.raises(NotFound):
            read(store, key)
    assert sorted(os.listdir(root)) == [".ckptsync", "a"]
    assert len(scratch(root, "records")) == 1


def test_empty_directories_do_not_keep_a_key_from_its_name(store: Store, root: Path) -> None:
    (root / "a/b/c").mkdir(parents=True)
    put(store, "a", b"data", Expect.ABSENT)
    assert (root / "a").read_bytes() == b"data"


def test_deletes_leave_nothing_and_do_not_trip_writes_to_the_same_directory(store: Store, root: Path) -> None:
    def churn(key: str) -> None:
        for _ in range(40):
            put(store, key, b"data", Expect.ABSENT)
            assert read(store, key) == b"data"
            store.delete(key)

    with ThreadPoolExecutor() as pool:
        list(pool.map(churn, ["a/b/1", "a/b/2", "a/3"]))
    assert os.listdir(root) == [".ckptsync"]
    assert scratch(root, "records", "tmp") == []


def test_a_write_outlives_the_removal_of_its_directory(store: Store, monkeypatch: pytest.MonkeyPatch) -> None:
    put(store, "dir/old", b"")
    rename = os.rename

    def delete_first(source: str, target: str, **directories: int) -> None:
        if target == "new" and store.stat("dir/old"):
            store.delete("dir/old")
        rename(source, target, **directories)

    monkeypatch.setattr(os, "rename", delete_first)
    put(store, "dir/new", b"")
    assert store.list("") == [Listed("dir/new", 0)]


def test_a_read_overtaken_by_two_writes_keeps_bytes_and_metadata_together(
    store: Store, monkeypatch: pytest.MonkeyPatch
) -> None:
    put(store, "key", b"1", metadata={"is": "1"})
    real = os.open

    def overtaken(path: Any, *args: Any, **kwargs: Any) -> int:
        if path == "records":
            monkeypatch.setattr(os, "open", real)
            for count in "23":
                put(store, "key", count.encode(), metadata={"is": count})
        return real(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", overtaken)
    data, found = store.get("key", 0, 9)
    assert (data, found.metadata) == (b"3", {"is": "3"})


def test_parts_are_written_once(store: Store, root: Path) -> None:
    upload = send_parts(store, "key", b"aaabbbc", part_size=3)
    staged = {path.stat().st_ino for path in (root / SCRATCH).rglob("*")}
    store.complete("key", *upload, Expect.ABSENT, {})
    assert (root / "key").read_bytes() == b"aaabbbc"
    assert (root / "key").stat().st_ino in staged
    assert scratch(root, "uploads") == []


def test_a_late_part_cannot_change_the_completed_object(store: Store) -> None:
    upload, receipts = send_parts(store, "key", b"aaabbb", part_size=3)
    store.complete("key", upload, receipts, Expect.ABSENT, {})
    with pytest.raises(UploadGone):
        store.put_part("key", upload, 1, Body.of(b"xxx", "crc32c"))
    assert read(store, "key") == b"aaabbb"


@pytest.mark.parametrize("spoilt", [b"xxx", b"a", b"aaaxxx"])
def test_a_part_spoilt_when_sent_again_must_be_sent_once_more(store: Store, spoilt: bytes) -> None:
    upload, receipts = send_parts(store, "key", b"aaabbb", part_size=3)
    good = Body.of(b"aaa", "crc32c")
    with pytest.raises(BadChecksum):
        store.put_part("key", upload, 1, replace(good, open=lambda: io.BytesIO(spoilt)))
    with pytest.raises(UploadGone):
        store.complete("key", upload, receipts, Expect.ABSENT, {})
    store.put_part("key", upload, 1, good)
    store.complete("key", upload, receipts, Expect.ABSENT, {})
    assert read(store, "key") == b"aaabbb"


def test_a_copy_works_where_the_kernel_will_not_make_it(store: Store, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(os, "copy_file_range", failing(errno.EXDEV), raising=False)
    data = os.urandom(3 << 20)
    store.copy("source", Stat(len(data), put(store, "source", data)), "target", Expect.ABSENT, {})
    assert read(store, "target") == data


def test_a_frozen_writer_makes_others_time_out_and_not_hang(local_bucket: Bucket, root: Path) -> None:
    store = local_bucket.open(request_timeout=0.05)
    put(store, "key", b"old")
    [lock] = scratch(root, "locks")
    with lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(Transient):
            put(store, "key", b"new")
        assert read(store, "key") == b"old"


def test_a_filesystem_without_locks_needs_a_single_writer(
    local_bucket: Bucket, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    with pytest.raises(StoreError, match="--single-writer"):
        put(local_bucket.open(), "key", b"data")
    put(local_bucket.open(single_writer=True), "key", b"data", Expect.ABSENT)
