import fsspec
import pytest

from ckptsync.api.filesystem import CheckpointFileSystem
from tests.api.rig import any_rig, rig, threads_for_workers

__all__ = ["any_rig", "rig", "threads_for_workers"]


@pytest.fixture
def filesystem():
    """Registered here too, as a checkout need not be installed."""
    fsspec.register_implementation("ckptsync", CheckpointFileSystem, clobber=True)
    return fsspec.filesystem("ckptsync")


@pytest.fixture(params=["local", "s3", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("gcs", "azure"))])
def bucket(request):
    """What differs between the stores is in their contract, which always runs on all."""
    return request.getfixturevalue(f"{request.param}_bucket")
