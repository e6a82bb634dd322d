"""One interface, `Store`, and an adapter for each kind of destination."""

import threading
from importlib import import_module
from typing import Final

from ckptsync.stores.base import Store
from ckptsync.stores.s3.keys import FindKeys, Keys
from ckptsync.stores.single_writer import SingleWriter
from ckptsync.stores.spec import Scheme, StoreSpec

_PACKAGES: Final = {"file": "local", "s3": "s3", "gs": "gcs", "az": "azure"}


def open_store(spec: StoreSpec, find_keys: FindKeys | None = None) -> Store:
    """Touches neither the network nor credentials: that is left to the first call.

    Stores on S3 that are given one `find_keys` share its credentials.
    """
    store = _adapter(spec, find_keys or key_finder(spec))
    return SingleWriter(store) if spec.single_writer else store


def preload(scheme: Scheme) -> None:
    """What `open_store` and a first call would load."""
    import_module(f"{__name__}.{_PACKAGES[scheme]}.store")
    if scheme == "s3":
        from ckptsync.stores.s3.credentials import load_descriptions

        load_descriptions()


def key_finder(spec: StoreSpec) -> FindKeys:
    finder: FindKeys | None = None
    lock = threading.Lock()

    def find(refused: Keys | None) -> Keys:
        nonlocal finder
        with lock:
            from ckptsync.stores.s3.credentials import KeyFinder

            finder = finder or KeyFinder(str(spec.location), spec.profile)
            return finder(refused)

    return find


def _adapter(spec: StoreSpec, find_keys: FindKeys) -> Store:
    # Each SDK costs over half a second and 40 MiB to import.
    match spec.location.scheme:
        case "file":
            from ckptsync.stores.local.store import LocalStore

            return LocalStore(spec)
        case "s3":
            from ckptsync.stores.s3.store import S3Store

            return S3Store(spec, find_keys)
        case "gs":
            from ckptsync.stores.gcs.store import GcsStore

            return GcsStore(spec)
        case "az":
            from ckptsync.stores.azure.store import AzureStore

            return AzureStore(spec)
