"""One interface, `Store`, and an adapter for each kind of destination."""

import threading

from ckptsync.stores.base import Store
from ckptsync.stores.s3.signing import Access, Ask, FindAccess
from ckptsync.stores.single_writer import SingleWriter
from ckptsync.stores.spec import StoreSpec


def open_store(spec: StoreSpec, find_access: FindAccess | None = None) -> Store:
    """Touches neither the network nor credentials: that is left to the first call.

    Stores on S3 that are given one `find_access` share its credentials, and need no SDK of their own.
    """
    store = _adapter(spec, find_access or access_finder(spec))
    return SingleWriter(store) if spec.single_writer else store


def access_finder(spec: StoreSpec) -> FindAccess:
    finder: FindAccess | None = None
    lock = threading.Lock()

    def find(ask: Ask) -> Access:
        nonlocal finder
        with lock:
            from ckptsync.stores.s3.access import AccessFinder

            finder = finder or AccessFinder(spec)
            return finder(ask)

    return find


def _adapter(spec: StoreSpec, find_access: FindAccess) -> Store:
    # Each SDK costs over half a second and 40 MiB to import.
    match spec.location.scheme:
        case "file":
            from ckptsync.stores.local.store import LocalStore

            return LocalStore(spec)
        case "s3":
            from ckptsync.stores.s3.store import S3Store

            return S3Store(spec, find_access)
        case "gs":
            from ckptsync.stores.gcs.store import GcsStore

            return GcsStore(spec)
        case "az":
            from ckptsync.stores.azure.store import AzureStore

            return AzureStore(spec)
