"""A run of several nodes, copied elsewhere."""

import signal
from dataclasses import replace

import pytest

from tests.support.cli import tree


@pytest.mark.slow
def test_a_group_resumes_from_a_copy_with_each_nodes_own_files(nodes, tmp_path):
    watchers, files = nodes.watch(), nodes.save("step-1")
    for rank in range(2):
        (nodes.dir(rank) / "train.log").write_text(f"of node {rank}")
    watchers[0].wait_for("committed")
    for watcher in watchers:
        watcher.signal(signal.SIGTERM)
    for watcher in watchers:
        watcher.wait()
    nodes.cli.run("cp", nodes.cli.dest, tmp_path / "copy", "--step", 1)
    nodes.cli.run("rm", nodes.cli.dest, "--yes")
    nodes.wipe()
    nodes.but(cli=replace(nodes.cli, dest=str(tmp_path / "copy"))).run("resume")
    for rank in range(2):
        assert tree(nodes.dir(rank)) == files | {"train.log": f"of node {rank}".encode()}
