"""Keeps the tests, and every process that they start, away from real accounts; and gives them buckets."""

import os
import re
import shutil
import signal
import tempfile
from collections.abc import Iterator
from unittest import mock

import pytest

from tests.support.servers import Bucket

pytest_plugins = [f"tests.support.{name}" for name in ("minio", "gcs", "azurite", "proxy", "cli")]

CLOUDS = ["s3", "gcs", "azure"]
STORES = [pytest.param("local", marks=pytest.mark.quick), "s3_https", *CLOUDS]

_FROM_OUTSIDE = re.compile(
    r"(CKPTSYNC|AWS|BOTO|MINIO|AZURE|AZURITE|IDENTITY|MSI|GOOGLE|GCLOUD|CLOUDSDK|GCE|STORAGE_EMULATOR|SLURM)_.*"
    r"|.*_PROXY|(REQUESTS|CURL)_CA_BUNDLE|HF_TOKEN|WANDB_API_KEY",
    re.IGNORECASE,
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--unforked", action="store_true", help="start every ckptsync command in a fresh interpreter")


def pytest_configure(config: pytest.Config) -> None:
    """Not a fixture, as libraries read the environment when test modules import them."""
    home = tempfile.mkdtemp(prefix="ckptsync-tests-")
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    for name in list(filter(_FROM_OUTSIDE.fullmatch, os.environ)):
        del os.environ[name]
    # A shell's `&` and nohup leave these ignored, here and in every process that the tests start and then signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    # With it, each of the thousand processes that the tests start would compile the package anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        {f"XDG_{kind}_HOME": f"{home}/{kind.lower()}" for kind in ("CONFIG", "STATE", "CACHE", "DATA")},
        AWS_CONFIG_FILE=f"{home}/aws/config",
        AWS_SHARED_CREDENTIALS_FILE=f"{home}/aws/credentials",
        BOTO_CONFIG=f"{home}/aws/boto",
        CLOUDSDK_CONFIG=f"{home}/gcloud",
        AZURE_CONFIG_DIR=f"{home}/azure",
        AWS_EC2_METADATA_DISABLED="true",
        NO_GCE_CHECK="true",
        CKPTSYNC_NICE="0",  # Or one test's workers would starve beside the others.
        AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",  # The default chain asks the metadata address.
        HF_HOME=f"{home}/huggingface",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        RAY_USAGE_STATS_ENABLED="0",
        WANDB_MODE="disabled",
        DO_NOT_TRACK="1",
    )


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in the same hook.
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """Tests that share something costly go to one worker, or each worker would build its own."""
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("cluster"))
        elif item.path.parent.name == "trainers" or item.path.name == "test_real_ranks.py":
            item.add_marker(pytest.mark.xdist_group("trainers"))
        elif item.path.name == "test_real_files.py":
            item.add_marker(pytest.mark.xdist_group("frameworks"))


@pytest.fixture(autouse=True)
def _restored_environment() -> Iterator[None]:
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def local_bucket(tmp_path_factory: pytest.TempPathFactory) -> Bucket:
    return Bucket(str(tmp_path_factory.mktemp("local") / "destination"), {}, "")


@pytest.fixture(params=STORES)
def bucket(request: pytest.FixtureRequest) -> Bucket:
    return request.getfixturevalue(f"{request.param}_bucket")


@pytest.fixture(params=CLOUDS)
def cloud_bucket(request: pytest.FixtureRequest) -> Bucket:
    """The ones that a proxy can stand before."""
    return request.getfixturevalue(f"{request.param}_bucket")
