"""MinIO, as the S3 of the tests: one server over HTTP and one over HTTPS."""

import os
import shutil
import ssl
import urllib.request
import uuid
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pytest

from tests.support.servers import REPO, Bucket, ServerProcess, free_port, missing

ACCESS_KEY = "testkey"
SECRET_KEY = "testsecret"


class Minio:
    """`stop` kills it, and `start` brings it back on the same port with the same data."""

    def __init__(self, directory: Path, https: bool = False) -> None:
        program = shutil.which("minio", path=f"{REPO / '.tools/minio/bin'}{os.pathsep}{os.environ['PATH']}")
        if program is None:
            missing("MinIO")
        address, certificates = f"127.0.0.1:{free_port()}", directory / "certs"
        certificates.mkdir(parents=True)
        self.endpoint = f"{'https' if https else 'http'}://{address}"
        self.ca_bundle = _issue_certificate(certificates) if https else None
        self._process = ServerProcess(
            [program, "server", directory / "data", "--address", address, "--certs-dir", certificates, "--quiet"],
            {
                "MINIO_ROOT_USER": ACCESS_KEY,
                "MINIO_ROOT_PASSWORD": SECRET_KEY,
                "MINIO_UPDATE": "off",
                "MINIO_BROWSER": "off",
                "MINIO_CALLHOME_ENABLE": "off",
            },
            directory / "minio.log",
            self._is_ready,
        )

    def start(self) -> None:
        self._process.start()

    def stop(self) -> None:
        self._process.stop()

    def restart(self) -> None:
        self.stop()
        self.start()

    @cached_property
    def client(self) -> Any:
        """A plain boto3 client, for looking at a bucket as another tool would."""
        import boto3

        session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1")
        return session.client("s3", endpoint_url=self.endpoint, verify=self.ca_bundle)

    def new_bucket(self, prefix: str = "runs/one") -> Bucket:
        self.start()  # An earlier test may have failed while it had the server stopped.
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        if self.ca_bundle:
            env["AWS_CA_BUNDLE"] = self.ca_bundle
        return Bucket(f"s3://{name}/{prefix}".rstrip("/"), env, self.endpoint)

    def open_uploads(self, bucket: Bucket) -> list[str]:
        """Their whole keys. With no prefix MinIO lists those of every bucket, so each key is then asked for alone."""

        def listed(prefix: str) -> list[str]:
            reply = self.client.list_multipart_uploads(Bucket=urlsplit(bucket.url).netloc, Prefix=prefix)
            return [upload["Key"] for upload in reply.get("Uploads", [])]

        return [key for candidate in sorted(set(listed(""))) for key in listed(candidate)]

    def _is_ready(self) -> bool:
        context = ssl.create_default_context(cafile=self.ca_bundle) if self.ca_bundle else None
        try:
            # The port opens, and the liveness check passes, some time before requests are served.
            with urllib.request.urlopen(f"{self.endpoint}/minio/health/cluster", timeout=5, context=context):
                return True
        except OSError:
            return False


def _issue_certificate(directory: Path) -> str:
    import trustme

    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_pem.write_to_path(directory / "private.key")
    certificate.cert_chain_pems[0].write_to_path(directory / "public.crt")
    authority.cert_pem.write_to_path(directory.parent / "ca.pem")
    return str(directory.parent / "ca.pem")


def _serve(directory: Path, https: bool) -> Iterator[Minio]:
    server = Minio(directory, https)
    server.start()
    yield server
    server.stop()
    shutil.rmtree(directory / "data")


@pytest.fixture(scope="session")
def minio(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Minio]:
    yield from _serve(tmp_path_factory.mktemp("minio"), https=False)


@pytest.fixture(scope="session")
def minio_https(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Minio]:
    yield from _serve(tmp_path_factory.mktemp("minio-https"), https=True)


@pytest.fixture
def s3_bucket(minio: Minio) -> Bucket:
    return minio.new_bucket()


@pytest.fixture
def s3_https_bucket(minio_https: Minio) -> Bucket:
    return minio_https.new_bucket()
