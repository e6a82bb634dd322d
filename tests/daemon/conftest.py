from pathlib import Path

import pytest

from tests.support.cli import Cli


@pytest.fixture
def run(tmp_path: Path) -> Path:
    """An empty run directory. Its parent stands for the machine's disk."""
    (tmp_path / "disk/run").mkdir(parents=True)
    return tmp_path / "disk/run"


@pytest.fixture
def ckptsync(cli, local_bucket) -> Cli:
    return cli.on(local_bucket)


@pytest.fixture
def proxied(cli, s3_proxy) -> Cli:
    return cli.on(s3_proxy.bucket)
