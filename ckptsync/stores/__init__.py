"""One interface, `Store`, and an adapter for each kind of destination."""

from ckptsync.stores.base import Store
from ckptsync.stores.single_writer import SingleWriter
from ckptsync.stores.spec import StoreSpec


def open_store(spec: StoreSpec) -> Store:
    """Touches neither the network nor credentials: that is left to the first call."""
    store = _adapter(spec)
    return SingleWriter(store) if spec.single_writer else store


def _adapter(spec: StoreSpec) -> Store:
    # Each SDK costs over half a second and 40 MiB to import, in every worker process.
    match spec.location.scheme:
        case "file":
            from ckptsync.stores.local import LocalStore

            return LocalStore(spec)
        case "s3":
            from ckptsync.stores.s3 import S3Store

            return S3Store(spec)
        case "gs":
            from ckptsync.stores.gcs import GcsStore

            return GcsStore(spec)
        case "az":
            from ckptsync.stores.azure import AzureStore

            return AzureStore(spec)
