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
