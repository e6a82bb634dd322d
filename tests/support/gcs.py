"""Fixtures for GCS, on the tests' own server."""

from collections.abc import Iterator

import pytest

from tests.support.gcs_objects import GcsBucket
from tests.support.gcs_server import GcsServer
from tests.support.servers import Bucket


@pytest.fixture(scope="session")
def gcs_server() -> Iterator[GcsServer]:
    """`stop()` and `start()` keep its port and its data."""
    with GcsServer() as server:
        yield server


@pytest.fixture
def gcs_contents(gcs_server: GcsServer) -> Iterator[GcsBucket]:
    """The server's side of `gcs_bucket`: every object in it, temporary ones too, and its limits."""
    gcs_server.start()  # An earlier test may have failed while it was stopped.
    contents = gcs_server.new_bucket()
    yield contents
    del gcs_server.buckets[contents.name]


@pytest.fixture
def gcs_bucket(gcs_server: GcsServer, gcs_contents: GcsBucket) -> Bucket:
    env = {"STORAGE_EMULATOR_HOST": gcs_server.endpoint, "CKPTSYNC_ENDPOINT_URL": gcs_server.endpoint}
    return Bucket(f"gs://{gcs_contents.name}/runs/a", env, gcs_server.endpoint)
