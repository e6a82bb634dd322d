"""A run directory and its destination, with the real writer in this process: a command's start costs a second."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

import ckptsync
from ckptsync.base.progress import Progress
from ckptsync.daemon import watcher
from ckptsync.daemon.machine import MachineRuntime
from ckptsync.history.choose import Ask
from ckptsync.settings.loading import checked
from ckptsync.sync.writer import Writer
from ckptsync.transfer.pool import Pool
from tests.support import layouts
from tests.support.cli import tree
from tests.support.files import torch_zip
from tests.support.servers import Bucket

_QUICK = {"settle": 0.2, "heartbeat": 0.1, "poll": 0.1, "loose_interval": 0.1}
# Some kernels date files by a clock that ticks this rarely, and saves are ordered by their mtimes.
_TICK = 0.011


@dataclass
class Rig:
    bucket: Bucket
    scratch: Path

    def __post_init__(self) -> None:
        self.store = self.bucket.open()
        self.run = self.scratch / "run"
        self.run.mkdir()
        self.dest = ckptsync.Destination(self.bucket.url)
        self.explicit = ckptsync.RunDir(self.run, self.bucket.url)

    def save(self, *steps: int, name: str | None = None, **metrics: float) -> None:
        for step in steps:
            time.sleep(_TICK)
            with self.explicit.checkpoint(step, name=name, metrics=metrics) as save:
                (save.path / "model.pt").write_bytes(weights(step))

    def train(self, layout: layouts.Writer, *steps: int, **options: object) -> None:
        for step in steps:
            time.sleep(_TICK)
            layouts.finish(layout(self.run, step, **options))

    def _live(self, task, settings: dict):
        async def main():
            given = checked(dest=self.bucket.url, **_QUICK | settings)
            async with watcher.attached(self.run, given, Progress(), for_ever=False) as parts:
                return await task(Writer(*parts))

        return asyncio.run(main())

    def sync(self, **settings: object) -> Progress:
        async def task(writer: Writer) -> Progress:
            verdict = await writer.sync()
            assert verdict.safe, verdict.lines
            return writer.repo.progress

        return self._live(task, settings)

    def resume(self, **ask: object) -> str | None:
        async def task(writer: Writer) -> str | None:
            point = await writer.resume(Ask.of(**ask))
            await writer.hand_over()
            return point and point.path

        return self._live(task, {})

    @contextmanager
    def watching(self, **settings: object) -> Iterator[Progress]:
        started, stop, outcome, writers = threading.Event(), threading.Event(), [], []

        async def task(writer: Writer):
            watching = asyncio.ensure_future(watcher.watch(writer))
            writers.append(writer)
            while not stop.is_set() and not watching.done():
                if writer.repo.progress.ready:
                    started.set()
                await asyncio.sleep(0.02)
            writer.stop()
            return await watching

        def serve() -> None:
            try:
                outcome.append(self._live(task, settings))
            finally:
                started.set()

        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            assert started.wait(120) and writers
            yield writers[0].repo.progress
        finally:
            stop.set()
            thread.join(120)
        assert outcome and outcome[0].safe, outcome

    def steps(self) -> list[int | None]:
        return [each.step for each in self.dest.checkpoints()]

    def objects(self) -> set[str]:
        """Every object but the pointer and the heartbeats."""
        keys = {item.key for item in self.store.list("")}
        return {key for key in keys if not key.startswith((".ckptsync/latest", ".ckptsync/heartbeats/"))}

    def assert_tidy(self, *others: str) -> None:
        """Each listed checkpoint restores, and the bucket holds nothing but those and `others`."""
        own, homes = set(others), []
        for each in self.dest.checkpoints():
            place = self.scratch / f"check-{time.monotonic_ns()}"
            each.download(place)
            own |= {*tree(place), f".ckptsync/manifests/{each.id}.json"}
            homes.append(f".ckptsync/data/{each.id}/")
        assert {key for key in self.objects() if not key.startswith(tuple(homes))} == own


def weights(step: int) -> bytes:
    return torch_zip(step)


@pytest.fixture
def threads_for_workers(monkeypatch: pytest.MonkeyPatch) -> None:
    async def work(runtime: MachineRuntime, job):
        return await runtime.request(lambda store: job(store, runtime.disk))

    monkeypatch.setattr(MachineRuntime, "work", work)
    monkeypatch.setattr(Pool, "warm", lambda pool, spec: None)


@pytest.fixture
def rig(local_bucket: Bucket, tmp_path: Path, threads_for_workers: None) -> Iterator[Rig]:
    made = Rig(local_bucket, tmp_path)
    with made.dest:
        yield made


@pytest.fixture
def any_rig(bucket: Bucket, tmp_path: Path, threads_for_workers: None) -> Iterator[Rig]:
    """On each kind of store."""
    made = Rig(bucket, tmp_path)
    with made.dest:
        yield made
