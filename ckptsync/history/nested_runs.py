"""Keeps runs apart where one's destination lies inside another's. All below a pointer belongs to that pointer's run."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Final

from ckptsync.base import paths
from ckptsync.base.log import log
from ckptsync.errors import NotOurs
from ckptsync.format import keys
from ckptsync.history.pointer_store import History
from ckptsync.stores.base import Denied, KeyRefused, Listed, Store, StoreError
from ckptsync.transfer.client import StoreClient

_MOST_NAMED: Final = 5


async def require_own_place(history: History) -> None:
    """Before a writer begins. Raises `NotOurs` if a new run here would hold other runs, or lie inside one."""
    client, where = history.client, history.client.location
    if await client.stat(keys.POINTER):
        return
    with suppress(Denied):  # A disk's own `lost+found` cannot be listed.
        refuse_parent_of_runs(client, listed := await client.list(""))
        if files := [item.key for item in listed if not item.key.startswith(keys.RESERVED)]:
            log.warning(
                f"{where} holds files but no run, so this begins a new one. If it is a copy of a run, copy its "
                "hidden .ckptsync/ too",
                files=len(files),
                such_as=files[0],
            )
    if outer := await _run_above(client):
        raise NotOurs(f"{where} lies inside the run {outer}; give a destination outside it")
    if where.may_mean_a_bucket:
        log.warning(
            f"the destination is the local directory {where}; for a bucket, begin it with s3://, gs:// or az://, "
            "and for a directory, with ./"
        )


def refuse_parent_of_runs(client: StoreClient, listed: Iterable[Listed]) -> None:
    """For a destination that has no run of its own."""
    if inner := sorted(_runs_in(listed)):
        named = ", ".join(paths.shown(client.location.url(place)) for place in inner[:_MOST_NAMED])
        more = f" and {len(inner) - _MOST_NAMED} more" if inner[_MOST_NAMED:] else ""
        raise NotOurs(
            f"{client.location} is not a run, but holds other runs: {named}{more}. "
            "Is the run's name missing? Give one of those, or a new name beside them"
        )


def without_other_runs(listed: Sequence[Listed]) -> Sequence[Listed]:
    inner = _runs_in(listed)
    return [item for item in listed if inner.isdisjoint(paths.parents(item.key))] if inner else listed


def _runs_in(listed: Iterable[Listed]) -> set[str]:
    ending = f"/{keys.POINTER}"
    return {item.key.removesuffix(ending) for item in listed if item.key.endswith(ending)}


async def _run_above(client: StoreClient) -> str | None:
    """As far as we may read: credentials are often good for one prefix only."""
    runtime, where = client.runtime, client.location
    if where.scheme == "file":
        for place in (*paths.parents(where.bucket), ""):
            with suppress(OSError):
                if runtime.disk.node(f"{place}/{keys.POINTER}"):
                    return place or "/"
    elif where.prefix:
        bucket = replace(where, prefix="")
        store = await runtime.offload(partial(runtime.store_at, bucket))
        for prefix in (*(f"{place}/" for place in paths.parents(where.prefix.rstrip("/"))), ""):
            with suppress(StoreError):
                if await runtime.offload(partial(store.stat, prefix + keys.POINTER)):
                    return bucket.url(prefix)
    return None


class Neighbours:
    """For those who write or delete single keys, and have no listing. It asks once about each directory."""

    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._is_run: dict[str, bool] = {}

    async def owner_of(self, key: str) -> str | None:
        """The address of the other run that the key lies in."""
        for place in paths.parents(key):
            if place not in self._is_run:
                self._is_run[place] = await self._client.request("stat", partial(_has_pointer, place))
            if self._is_run[place]:
                return self._client.location.url(place)
        return None

    async def ours(self, candidates: Collection[str]) -> list[str]:
        return [key for key in candidates if not await self.owner_of(key)]


def _has_pointer(place: str, store: Store) -> bool:
    try:
        return store.stat(f"{place}/{keys.POINTER}") is not None
    except StoreError as error:
        # No pointer can be there: its key would be too long, or a file is named `.ckptsync`.
        if type(error) in (StoreError, KeyRefused):
            return False
        raise
