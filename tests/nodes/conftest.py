import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from tests.support.cli import Cli, Process
from tests.support.files import dcp_metadata


@dataclass(frozen=True)
class Nodes:
    """Several ckptsyncs on one destination, each with a directory for its disk."""

    cli: Cli
    disks: Path
    count: int = 2
    is_shared: bool = False

    def but(self, **changes):
        return replace(self, **changes)

    def dir(self, rank: int) -> Path:
        return self.disks / f"node{0 if self.is_shared else rank}/run"

    def start(self, command: str, rank: int, *options) -> Process:
        place = ("--nodes", self.count, "--node-rank", rank)
        return self.cli.start(command, self.dir(rank), self.cli.dest, *place, *options)

    def run(self, command: str, *options, code: int = 0) -> list[Process]:
        return [each.wait(code) for each in [self.start(command, rank, *options) for rank in range(self.count)]]

    def watch(self, *options) -> list[Process]:
        watchers = [self.start("watch", rank, *options) for rank in range(self.count)]
        for watcher in watchers:
            watcher.wait_for("watching")
        return watchers

    def wipe(self) -> None:
        shutil.rmtree(self.disks)

    def shard(self, name: str, rank: int, seed: object = 0) -> bytes:
        data = f"{name} {rank} {seed}".encode().ljust(500 + rank, b".")
        (self.dir(rank) / name).mkdir(parents=True, exist_ok=True)
        (self.dir(rank) / name / f"__{rank}_0.distcp").write_bytes(data)
        return data

    def marker(self, name: str) -> bytes:
        data = dcp_metadata({f"__{rank}_0.distcp": 500 + rank for rank in range(self.count)})
        (self.dir(0) / name / ".metadata").write_bytes(data)
        return data

    def save(self, name: str, seed: object = 0) -> dict[str, bytes]:
        """A distributed checkpoint. Gives all its files."""
        files = {f"{name}/__{rank}_0.distcp": self.shard(name, rank, seed) for rank in range(self.count)}
        return files | {f"{name}/.metadata": self.marker(name)}


@pytest.fixture
def nodes(cli, local_bucket, tmp_path):
    return Nodes(cli.on(local_bucket), tmp_path / "disks")
