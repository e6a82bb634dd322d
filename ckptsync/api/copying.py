"""Joins two destinations for a copy: which settings go with which, and whether the store can do the work."""

import hashlib
from contextlib import suppress
from dataclasses import replace

import platformdirs

from ckptsync.daemon.machine import connected
from ckptsync.errors import UsageError
from ckptsync.history.choose import Ask
from ckptsync.history.repository import Repository
from ckptsync.manage.copy_run import Copied, RunCopier
from ckptsync.manage.relay import Relay
from ckptsync.settings import Settings, values
from ckptsync.stores.spec import Location
from ckptsync.transfer.client import StoreClient
from ckptsync.transfer.journal import Journal


def source_settings(settings: Settings) -> Settings:
    """Without those that say how to write, which the source's kind of store may not take."""
    return replace(settings, sse=None, acl=None, kms_key=None, storage_class=None)


def target_settings(
    source: Settings, url: str, *, endpoint_url: str | None = None, profile: str | None = None
) -> Settings:
    """The source's own. Its endpoint carries over only to the same kind of store, or from a directory."""
    is_alike = source.location.scheme in ("file", Location.parse(url).scheme)
    try:
        given = None if endpoint_url in (None, "default") else values.endpoint(endpoint_url)
    except ValueError as error:
        raise UsageError(f"--to-endpoint-url: {error}, or `default`") from None
    endpoint = source.endpoint_url if endpoint_url is None and is_alike else given
    return replace(source, dest=url, endpoint_url=endpoint, profile=profile or source.profile, no_sign_request=False)


async def copy_run(source: StoreClient, ours: Settings, theirs: Settings, ask: Ask) -> Copied:
    disk, here, there = source.runtime.disk, ours.location, theirs.location
    is_one_service = (here.scheme, here.account_host) == (there.scheme, there.account_host) and (
        here.scheme == "file" or (ours.endpoint_url, ours.profile) == (theirs.endpoint_url, theirs.profile)
    )
    if is_one_service and f"{there}/".startswith(f"{here}/"):
        raise UsageError(f"{there} is the run that is being copied, or lies inside it; give a destination outside it")
    # The parts already sent. With no room for that, a file that was cut short starts again.
    folder = platformdirs.user_cache_path("ckptsync") / "copies"
    journal = str(folder / hashlib.sha256(repr((str(there), theirs.endpoint_url)).encode()).hexdigest()[:32])
    with suppress(OSError):
        disk.make_dirs(str(folder))
    with connected(there, theirs, source.progress, disk) as client:
        target = Repository(client, theirs).client
        relay = Relay(source, target, Journal(disk, journal), on_server=is_one_service and not theirs.no_reuse)
        done = await RunCopier(source, target, relay).copy(ask)
    with suppress(OSError):
        disk.remove(journal)
    return done
