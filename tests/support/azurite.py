"""Fixtures for Azure Blob Storage, on Azurite."""

import base64
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from tests.support.servers import REPO, Bucket, ServerProcess, accepts, free_port, missing

if TYPE_CHECKING:
    from azure.storage.blob import ContainerClient

ACCOUNT = "testaccount"
KEY = base64.b64encode(b"a made-up key for a local server").decode()


class Azurite(ServerProcess):
    def __init__(self, directory: Path) -> None:
        installed = REPO / ".tools/azurite/node_modules/.bin/azurite-blob"
        program = installed if installed.exists() else shutil.which("azurite-blob") or missing("Azurite")
        port = free_port()
        self.endpoint = f"http://127.0.0.1:{port}"
        self.account_url = f"{self.endpoint}/{ACCOUNT}"
        self.connection_string = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={self.account_url}"
        command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--location", directory]
        command += ["--disableTelemetry", "--silent", "--skipApiVersionCheck"]
        super().__init__(command, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}, directory / "log", lambda: accepts(port))

    def stop(self) -> None:
        """Asks first: Azurite saves its index only every few seconds, so a kill would lose acknowledged writes."""
        if self._running:
            reaper, server = self._running
            reaper.kill()
            server.terminate()
            try:
                server.wait(30)
            finally:
                super().stop()


@pytest.fixture(scope="session")
def azurite(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Azurite]:
    """`stop()` and `start()` keep its port and its data."""
    directory = tmp_path_factory.mktemp("azurite")
    server = Azurite(directory)
    server.start()
    yield server
    ServerProcess.stop(server)
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture
def azure_container(azurite: Azurite) -> "ContainerClient":
    """The SDK's own view of `azure_bucket`."""
    from azure.storage.blob import ContainerClient

    azurite.start()  # An earlier test may have failed while it was stopped.
    container = ContainerClient.from_connection_string(
        azurite.connection_string, f"container-{secrets.token_hex(6)}", initial_backoff=0, increment_base=1
    )
    container.create_container()
    return container


@pytest.fixture
def azure_bucket(azurite: Azurite, azure_container: "ContainerClient") -> Bucket:
    env = {"AZURE_STORAGE_CONNECTION_STRING": azurite.connection_string, "CKPTSYNC_ENDPOINT_URL": azurite.account_url}
    return Bucket(f"az://{azure_container.container_name}/runs/a", env, azurite.endpoint)
