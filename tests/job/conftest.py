import os

import pytest

from tests.job.harness import Job


@pytest.fixture
def job(cli, local_bucket, tmp_path):
    for name in [name for name in os.environ if name.startswith("LSB_")]:
        del os.environ[name]  # Or a test would requeue the job that runs the tests.
    return Job(cli.on(local_bucket), tmp_path / "run")
