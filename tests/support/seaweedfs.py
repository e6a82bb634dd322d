"""SeaweedFS: a second S3 server, written by others than MinIO's makers."""

import os
import shutil
import uuid
from collections.abc import Iterator
from typing import Any

import pytest

from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.servers import REPO, Bucket, ServerProcess, accepts, free_port, missing

_BUCKET = "tests"


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """Gives its endpoint. It has one bucket, since each takes volumes of its own."""
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    path = f"{REPO / '.tools/seaweedfs/bin'}{os.pathsep}{os.environ['PATH']}"
    program, directory = shutil.which("weed", path=path) or missing("SeaweedFS"), tmp_path_factory.mktemp("seaweedfs")
    ports: dict[str, int] = {}
    for name in (f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")):
        ports[name] = next(port for port in iter(free_port, None) if port not in ports.values())
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    config = Config(retries={"total_max_attempts": 1})
    client: Any = boto3.Session(ACCESS_KEY, SECRET_KEY).client("s3", "us-east-1", endpoint_url=endpoint, config=config)

    def takes_an_object() -> bool:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=_BUCKET)
            return bool(client.put_object(Bucket=_BUCKET, Key="ready", Body=bytes(4096)))
        except (BotoCoreError, ClientError):
            return False

    command = [program, "server", f"-dir={directory}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=2048", "-volume.max=100", "-s3", "-s3.port.iceberg=0"]
    server = ServerProcess(
        [*command, *(f"-{name}={port}" for name, port in ports.items())],
        {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY},
        directory / "log",
        lambda: accepts(ports["s3.port"]) and takes_an_object(),
    )
    server.start()
    yield endpoint
    server.stop()
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture
def seaweedfs_bucket(seaweedfs: str) -> Bucket:
    env = {"AWS_ENDPOINT_URL": seaweedfs, "AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
    return Bucket(f"s3://{_BUCKET}/{uuid.uuid4().hex[:12]}", env | {"AWS_DEFAULT_REGION": "us-east-1"}, seaweedfs)
