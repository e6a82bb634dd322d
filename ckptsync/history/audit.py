"""Finds which of a checkpoint's objects somebody has deleted, without reading any."""

from collections.abc import Iterable
from typing import Final

from ckptsync.base.tasks import each
from ckptsync.format import keys
from ckptsync.format.labels import Label
from ckptsync.format.manifest import Manifest, Member
from ckptsync.transfer.client import StoreClient

_MOST_ASKED_FOR_SINGLY: Final = 16


async def missing_files(client: StoreClient, manifest: Manifest, members: Iterable[Member]) -> list[Member]:
    """Those that a restore would not find."""
    absent = await absent_of(client, manifest, [(each, each.places(manifest.id)[0]) for each in members])
    return await still_missing(client, manifest, [member for member, _ in absent])


async def absent_of(
    client: StoreClient, manifest: Manifest, wanted: list[tuple[Member, str]]
) -> list[tuple[Member, str]]:
    """Of files, each with a key: those that are not at it. Many are first looked for in two listings."""
    wanted = [(member, key) for member, key in wanted if member.kind == "file"]
    if len(wanted) > _MOST_ASKED_FOR_SINGLY:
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
