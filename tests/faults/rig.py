"""What the fault tests share: saves to sync, views of a bucket, and a `StoreClient` in this very process."""

import asyncio
import json
import random
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from ckptsync.base.progress import Progress
from ckptsync.daemon.machine import MachineRuntime
from ckptsync.daemon.reader import Reader
from ckptsync.disk.files import Disk
from ckptsync.format import keys
from ckptsync.history.choose import Ask
from ckptsync.settings.loading import checked
from ckptsync.stores.base import MIN_PART_SIZE, NotFound
from ckptsync.transfer.client import StoreClient
from tests.support.cli import tree
from tests.support.objects import read
from tests.support.proxy import Fault, Request, Rule
from tests.support.servers import Bucket

TWO_PARTS = MIN_PART_SIZE + 1000
FOUR_PARTS = 3 * MIN_PART_SIZE + 1000
MARKED = {"CKPTSYNC_MARKER": "DONE"}


def save(run: Path, name: str, size: int = 1000, seed: object = None) -> dict[str, bytes]:
    """A checkpoint that is finished once it holds DONE. Gives its files as `tree` would."""
    shutil.rmtree(run / name, ignore_errors=True)
    (run / name).mkdir(parents=True)
    chance = random.Random(f"{name} {seed}")
    files = {f"{name}/weights": chance.randbytes(size), f"{name}/state": chance.randbytes(100), f"{name}/DONE": b"1"}
    for path, data in files.items():
        (run / path).write_bytes(data)
    return files


def differing(found: dict, expected: dict) -> list[str]:
    """pytest would spend minutes on showing how two large files differ."""
    return sorted(path for path in found.keys() | expected.keys() if found.get(path, ...) != expected.get(path, ...))


def committed(bucket: Bucket) -> list[dict]:
    try:
        return json.loads(read(bucket.open(), keys.POINTER))["history"]
    except NotFound:
        return []


def is_part(request: Request) -> bool:
    is_gcs_part = request.query.get("uploadType") and "/store/parts/" in request.key
    return bool("partNumber" in request.query or request.query.get("comp") == "block" or is_gcs_part)


def is_swap(request: Request) -> bool:
    return request.is_write and request.key == keys.POINTER


def is_download(request: Request) -> bool:
    return request.method == "GET" and bool({"range", "x-ms-range"} & request.headers.keys())


def each_once(fault: Fault, when: Callable[[Request], object] = lambda _: True) -> Rule:
    """Fails the first sending of every different request, so that each step of a commit meets the fault."""
    seen = set()

    def rule(request: Request) -> Fault | None:
        what = (request.method, request.key, *sorted(request.query), request.query.get("partNumber"))
        what += (request.headers.get("range"),)
        if what in seen or not when(request):
            return None
        seen.add(what)
        return fault

    return rule


def unfinished_uploads(request: pytest.FixtureRequest, bucket: Bucket) -> list[str]:
    """By the server's own account."""
    url = urlsplit(bucket.url)
    if url.scheme == "s3":
        server = request.getfixturevalue("minio_https" if "AWS_CA_BUNDLE" in bucket.env else "minio")
        return server.open_uploads(bucket)
    if url.scheme == "gs":
        names = list(request.getfixturevalue("gcs_contents").objects)
        return sorted({name.rpartition("/")[0] for name in names if "/store/parts/" in name})
    if url.scheme == "az":
        container = request.getfixturevalue("azure_container")
        with_staged = set(container.list_blob_names(include=["uncommittedblobs"]))
        return sorted(with_staged - set(container.list_blob_names()))
    return sorted(path.name for path in Path(bucket.url).glob(".ckptsync/store/uploads/*"))


class _WithoutWorkers(MachineRuntime):
    """Jobs run on threads, which spares a test the second of CPU that a worker's start takes."""

    async def work(self, job):
        return await self.request(lambda store: job(store, self.disk))


@contextmanager
def in_process(bucket: Bucket, connections: int = 4, patience: float = 60) -> Iterator[Reader]:
    spec = bucket.spec()
    with closing(_WithoutWorkers(spec, 1, Disk())) as runtime:
        client = StoreClient(runtime, spec.location, Progress(), patience)
        yield Reader(client, checked(dest=bucket.url, connections=connections))


def restored(bucket: Bucket, directory: Path, checkpoint: str | None = None, everything: bool = False) -> dict:
    with in_process(bucket) as source:
        asyncio.run(source.restore(directory, Ask(checkpoint=checkpoint), everything=everything))
    return tree(directory)
