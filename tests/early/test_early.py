"""A large file goes up while it is being written, and counts only if the finished file still matches."""

import os
import signal

import pytest

from tests.support.cli import tree
from tests.support.files import safetensors, torch_zip
from tests.support.layouts import finish, huggingface

BLOCK = 8 << 20
on_every_store = pytest.mark.parametrize("bucket", ["local", "s3", "gcs", "azure"], indirect=True)


def sent(watcher):
    return watcher.metric("uploaded_bytes_total")


def write_all_but_the_end(watcher, file, data):
    """Returns once its first three blocks have gone up."""
    before = sent(watcher)
    file.write(data[: 3 * BLOCK + 100])
    file.flush()
    watcher.wait_until(lambda: sent(watcher) >= before + 3 * BLOCK, "three blocks to be sent early")


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@on_every_store
def test_in_place_by_rename_and_overwritten_each_is_sent_once_and_mostly_early(cli, bucket, run):
    ckptsync = cli.on(bucket)
    watcher = ckptsync.watch(run, "--metrics", "127.0.0.1:0", "--poll", "1h")
    total = 0
    for number, name in enumerate(("step_1.pt", "step_2.pt.tmp", "last.pt", "last.pt"), 1):
        data = torch_zip(number, size=3 * BLOCK + 5000)
        with (run / name).open("wb") as file:
            write_all_but_the_end(watcher, file, data)
            assert len(watcher.events("committed")) == number - 1
            file.write(data[file.tell() :])
        (run / name).rename(run / name.removesuffix(".tmp"))
        watcher.wait_until(lambda number=number: len(watcher.events("committed")) == number, "the commit")
        total += len(data)
        assert sent(watcher) == total
    watcher.stop()
    assert ckptsync.restored("--all") == tree(run)


@on_every_store
def test_a_block_that_is_rewritten_after_it_was_sent_is_sent_again(cli, bucket, run):
    ckptsync = cli.on(bucket)
    watcher = ckptsync.watch(run, "--metrics", "127.0.0.1:0")
    data = torch_zip(1, size=3 * BLOCK + 5000)
    with (run / "step_1.pt").open("wb") as file:
        write_all_but_the_end(watcher, file, data[:BLOCK] + bytes(100) + data[BLOCK + 100 :])
        os.pwrite(file.fileno(), data[BLOCK : BLOCK + 100], BLOCK)
        file.write(data[file.tell() :])
    watcher.wait_for("committed")
    assert sent(watcher) == len(data) + BLOCK
    assert ckptsync.restored() == {"step_1.pt": data}


def test_a_temporary_file_that_has_its_size_before_its_bytes(cli, local_bucket, run):
    ckptsync = cli.on(local_bucket)
    watcher = ckptsync.watch(run, "--metrics", "127.0.0.1:0")
    data, save = safetensors(1, size=5 * BLOCK), run / "checkpoint-1"
    save.mkdir()
    with (save / ".tmpAb3xYz").open("wb") as file:
        file.truncate(len(data))
        write_all_but_the_end(watcher, file, data)
        file.write(data[file.tell() :])
    (save / ".tmpAb3xYz").rename(save / "model.safetensors")
    finish(huggingface(run.with_name("rest"), 1))
    for name in sorted(os.listdir(run.with_name("rest") / "checkpoint-1"), key="trainer_state.json".__eq__):
        if name != "model.safetensors":
            (save / name).write_bytes((run.with_name("rest") / "checkpoint-1" / name).read_bytes())
    watcher.wait_for("committed")
    assert sent(watcher) < len(data) + BLOCK
    assert ckptsync.restored() == tree(run)


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL])
def test_a_save_that_never_finishes_leaves_no_object_and_no_open_upload(cli, minio, s3_bucket, run, end):
    ckptsync = cli.on(s3_bucket)
    watcher = ckptsync.watch(run, "--metrics", "127.0.0.1:0")
    with (run / "step_1.pt").open("wb") as file:
        write_all_but_the_end(watcher, file, torch_zip(1, size=4 * BLOCK))
    assert minio.open_uploads(s3_bucket)
    watcher.signal(end)
    watcher.wait(None)
    if end == signal.SIGKILL:
        (run / "step_1.pt").unlink()
        ckptsync.sync(run)
    assert not minio.open_uploads(s3_bucket)
    assert s3_bucket.open().stat("step_1.pt") is None
    assert ckptsync.listed() == []


@pytest.mark.slow
def test_the_save_that_overtakes_one_of_its_name_at_the_drain_has_an_id_of_its_own(cli, local_bucket, run):
    ckptsync = cli.on(local_bucket)
    saves = [{f"last/model_{x}.pt": torch_zip((n, x), size=2 * BLOCK + 5000) for x in "abcdefgh"} for n in (1, 2)]
    options = ("--connections", "1", "--settle", "3", "--bwlimit", "4M", "--drain-timeout", "100")
    watcher = ckptsync.watch(run, *options)
    (run / "last").mkdir()
    for number, files in enumerate(saves, 1):
        watcher.signal(signal.SIGSTOP)
        for path, data in files.items():
            (run / path).write_bytes(data)
        watcher.signal(signal.SIGCONT)
        watcher.wait_until(lambda n=number: len(watcher.events("checkpoint finished")) == n, "the save")
        watcher.wait_until(lambda: local_bucket.open().stat("last/model_a.pt"), "a first file to be stored")
    watcher.stop(code=None)  # The older save may miss the end of the drain.
    assert ckptsync.restored() == saves[1]


def test_each_series_reuses_its_own_blocks_while_it_is_written(cli, s3_bucket, run):
    ckptsync = cli.on(s3_bucket)
    watcher = ckptsync.watch(run, "--metrics", "127.0.0.1:0", "--marker", "DONE")
    models = {name: os.urandom(3 * BLOCK + 5000) for name in ("actor", "critic")}
    for number, (step, name) in enumerate(((step, name) for step in (1, 2) for name in models), 1):
        (save := run / f"{name}/checkpoint-{step}").mkdir(parents=True)
        (save / "model.bin").write_bytes(models[name])
        least = (number - 1) * len(models[name]) + 3 * BLOCK
        watcher.wait_until(lambda n=least: sent(watcher) + watcher.metric("reused_bytes_total") >= n, "early blocks")
        (save / "DONE").touch()
        watcher.wait_until(lambda n=number: len(watcher.events("committed")) == n, "the commit")
    assert sent(watcher) == sum(map(len, models.values()))
    assert ckptsync.restored("--all") == tree(run)


def test_under_a_limit_a_finished_save_does_not_queue_behind_all_of_an_unfinished_one(cli, local_bucket, run):
    watcher = cli.on(local_bucket).watch(run, "--metrics", "127.0.0.1:0", "--marker", "DONE", "--bwlimit", "6M")
    (run / "checkpoint-1").mkdir()
    (run / "checkpoint-1/model.bin").write_bytes(os.urandom(16 * BLOCK))
    watcher.wait_until(lambda: sent(watcher), "a block to be sent early")
    (run / "adapter-1").mkdir()
    (run / "adapter-1/model.bin").write_bytes(b"small")
    (run / "adapter-1/DONE").touch()
    watcher.wait_for("committed")
    assert sent(watcher) < 12 * BLOCK
