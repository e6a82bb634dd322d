"""Google's storage-testbench, which its own client libraries are tested on. No registry has it, so CI has not."""

import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
import requests

from tests.support.servers import Bucket, ServerProcess, accepts, free_port, missing

# Its own command starts a second process that watches for edits, and that would outlive the tests.
_SERVE = """
import sys, testbench, werkzeug
werkzeug.run_simple("127.0.0.1", int(sys.argv[1]), testbench.run(), threaded=True)
"""


@pytest.fixture(scope="session")
def testbench(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """Gives its endpoint. It pins old libraries, so it runs in the environment that its command was installed in."""
    program = Path(shutil.which("storage-testbench") or missing("storage-testbench")).resolve()
    port, log = free_port(), tmp_path_factory.mktemp("testbench") / "log"
    server = ServerProcess([program.with_name("python"), "-I", "-c", _SERVE, str(port)], {}, log, lambda: accepts(port))
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop()


@pytest.fixture
def testbench_bucket(testbench: str) -> Bucket:
    name = f"bucket-{secrets.token_hex(6)}"
    requests.post(f"{testbench}/storage/v1/b?project=test", json={"name": name}, timeout=60).raise_for_status()
    env = {"STORAGE_EMULATOR_HOST": testbench, "CKPTSYNC_ENDPOINT_URL": testbench}
    return Bucket(f"gs://{name}/runs/a", env, testbench)
