"""Every node sends its files while they are being written."""

import os
import signal

import pytest

from tests.early.test_early import BLOCK, sent, write_all_but_the_end
from tests.nodes.conftest import Nodes
from tests.support.files import torch_zip

_OPTIONS = ("--metrics", "127.0.0.1:0", "--marker", "DONE")


def begin_shards(nodes, watchers, name):
    """Gives the files that they will be, once three blocks of each have gone up."""
    files = {f"step-1/{name.format(rank)}": os.urandom(3 * BLOCK + 5000) for rank in range(nodes.count)}
    for rank, (path, data) in enumerate(files.items()):
        (nodes.dir(rank) / "step-1").mkdir()
        with (nodes.dir(rank) / path).open("wb") as file:
            write_all_but_the_end(watchers[rank], file, data)
    return files


@pytest.fixture
def nodes(cli, bucket, tmp_path):
    nodes = Nodes(cli.on(bucket), tmp_path / "disks")
    for rank in range(nodes.count):
        nodes.dir(rank).mkdir(parents=True)
    return nodes


@pytest.mark.parametrize(
    "bucket", ["s3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("local", "gcs", "azure"))], indirect=True
)
def test_each_shard_is_sent_once_and_mostly_early(nodes):
    watchers = nodes.watch(*_OPTIONS)
    files = begin_shards(nodes, watchers, "shard-{}.bin")
    for rank, (path, data) in enumerate(files.items()):
        with (nodes.dir(rank) / path).open("ab") as file:
            file.write(data[file.tell() :])
    (nodes.dir(0) / "step-1/DONE").touch()
    for watcher in watchers:
        watcher.wait_for("committed")
        assert sent(watcher) == 3 * BLOCK + 5000
    assert nodes.cli.restored() == files | {"step-1/DONE": b""}


@pytest.mark.parametrize("bucket", ["local"], indirect=True)
def test_files_side_by_side_that_each_node_names_its_own_way(nodes):
    watchers = nodes.watch("--metrics", "127.0.0.1:0")
    files = {f"step-9-rank{rank}.pt": torch_zip(rank, size=3 * BLOCK + 5000) for rank in (0, 1)}
    for rank, (path, data) in enumerate(files.items()):
        with (nodes.dir(rank) / path).open("wb") as file:
            write_all_but_the_end(watchers[rank], file, data)
    for rank, (path, data) in enumerate(files.items()):
        with (nodes.dir(rank) / path).open("ab") as file:
            file.write(data[file.tell() :])
    for watcher, data in zip(watchers, files.values(), strict=True):
        watcher.wait_for("committed")
        assert sent(watcher) == len(data)
    assert nodes.cli.restored() == files


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
@pytest.mark.parametrize("is_killed", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_save_that_never_finishes_leaves_no_open_upload(nodes, minio, bucket, is_killed):
    watchers = nodes.watch(*_OPTIONS)
    begin_shards(nodes, watchers, "shard-{}.bin")
    assert len(minio.open_uploads(bucket)) == 2
    for watcher in watchers:
        watcher.signal(signal.SIGKILL if is_killed else signal.SIGTERM)
    for watcher in watchers:
        watcher.wait(None)
    if is_killed:
        nodes.wipe()
        nodes.run("resume")
        nodes.run("sync")
    assert not minio.open_uploads(bucket)
