"""Finds which of a checkpoint's objects somebody has deleted, without reading any."""

import posixpath
from collections.abc import Iterable, Mapping
from typing import Final

from ckptsync.base.tasks import each
from ckptsync.format import keys
from ckptsync.format.labels import Label
from ckptsync.format.manifest import Manifest, Member
from ckptsync.stores.base import StoreError, Transient
from ckptsync.transfer.client import StoreClient

MOST_ASKED_FOR_SINGLY: Final = 16
# On S3 a listing costs as much as twelve looks, and an idle watcher can spare two requests a minute.
_MOST_CALLED_SINGLY: Final = 2
_SHORT_LISTING: Final = 500
_LISTED_FOR_A_KEY: Final = 10

Sizes = Mapping[str, int | None]
"""By key. None stands for any size."""


class RollCall:
    """Asks for the same objects again and again in few requests, by listing the folders that hold little else."""

    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._crowded: set[str] = set()

    async def finds_all(self, wanted: Sizes, objects: int) -> bool:
        """False proves nothing. `objects` is a guess at how many are stored, to spare a first listing of a crowd."""
        if len(wanted) <= _MOST_CALLED_SINGLY:
            return all([await self._finds_all({key: size}) for key, size in wanted.items()])
        if _is_a_crowd(objects, wanted):
            self._crowded.add("")
        return await self._finds_all(wanted)

    async def _finds_all(self, wanted: Sizes) -> bool:
        folder = posixpath.join(posixpath.commonpath([posixpath.dirname(key) for key in wanted]), "")
        if len(wanted) == 1:
            found = {key: seen.size for key in wanted if (seen := await self._client.stat(key))}
        elif folder in self._crowded:
            parts: dict[str, dict[str, int | None]] = {}
            for key, size in wanted.items():
                name, slash, _ = key.removeprefix(folder).partition("/")
                parts.setdefault(name + slash, {})[key] = size
            return all(await each(parts.values(), self._finds_all))
        else:
            try:
                listed = await self._client.once("list", lambda store: store.list(folder))
            except StoreError as error:
                # Waited out, a refusal of somebody else's folder in it would hold up every later check.
                if not isinstance(error, Transient):
                    self._crowded.add(folder)
                return False
            found = {item.key: item.size for item in listed}
            if _is_a_crowd(len(found), wanted):
                self._crowded.add(folder)
        return all(key in found and size in (None, found[key]) for key, size in wanted.items())


def _is_a_crowd(objects: int, wanted: Sizes) -> bool:
    return objects > max(_SHORT_LISTING, _LISTED_FOR_A_KEY * len(wanted))


async def missing_files(client: StoreClient, manifest: Manifest, members: Iterable[Member]) -> list[Member]:
    """Those that a restore would not find."""
    absent = await absent_of(client, manifest, [(each, each.places(manifest.id)[0]) for each in members])
    return await still_missing(client, manifest, [member for member, _ in absent])


async def absent_of(
    client: StoreClient, manifest: Manifest, wanted: list[tuple[Member, str]]
) -> list[tuple[Member, str]]:
    """Of files, each with a key: those that are not at it. Many are first looked for in two listings."""
    wanted = [(member, key) for member, key in wanted if member.kind == "file"]
    if len(wanted) > MOST_ASKED_FOR_SINGLY:
        prefixes = [
            keys.versioned_prefix(manifest.id),
            "" if manifest.path == "." else f"{keys.mirrored(manifest.path)}/",
        ]
        listed = {(item.key, item.size) for items in await each(prefixes, client.list) for item in items}
        wanted = [(member, key) for member, key in wanted if (key, member.size) not in listed]
    found = await each(wanted, lambda pair: _holds(client, pair[1], manifest.id, pair[0]))
    return [pair for pair, is_there in zip(wanted, found, strict=True) if not is_there]


async def still_missing(client: StoreClient, manifest: Manifest, members: list[Member]) -> list[Member]:
    async def is_missing(member: Member) -> bool:
        # In both orders: a writer may move the object between our two looks.
        for key in (*reversed(member.places(manifest.id)), member.places(manifest.id)[1]):
            if await _holds(client, key, manifest.id, member):
                return False
        return True

    return [member for member, is_gone in zip(members, await each(members, is_missing), strict=True) if is_gone]


async def _holds(client: StoreClient, key: str, save_id: str, member: Member) -> bool:
    found = await client.stat(key)
    if found is None or found.size != member.size:
        return False
    label = Label.of(found.metadata)
    return label.save == save_id or label.kind == "foreign"
