"""What a run's objects take up, by what they are for."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Final, Literal

from ckptsync.base.log import log
from ckptsync.base.tasks import each
from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.format.pointer import Entry, Pruned
from ckptsync.format.run import Run
from ckptsync.history import pending_work
from ckptsync.history.nested_runs import without_other_runs
from ckptsync.history.pointer_store import History
from ckptsync.manage.finding import require_run
from ckptsync.stores.base import StoreError
from ckptsync.transfer.client import GaveUp, StoreClient

Kind = Literal["checkpoints", "pruned", "loose", "leftovers", "unfinished", "records"]

FREED_BY: Final[Mapping[Kind, str]] = {
    "checkpoints": "`ckptsync prune --keep-last N`, or `ckptsync rm --step N`",
    "pruned": "`ckptsync prune`, with the right to delete",
    "loose": "any tool, for logs; --exclude keeps them out",
    "leftovers": "`ckptsync prune --leftovers`",
    "unfinished": "the next `run`, `watch`, `sync` or `cp` finishes or clears them",
    "records": "`ckptsync rm`, with the whole run",
}


@dataclass(frozen=True)
class Share:
    size: int
    objects: int
    freed_by: str


@dataclass(frozen=True)
class Usage:
    """The bytes that a run holds in its bucket."""

    kinds: Mapping[Kind, Share]
    by_checkpoint: Mapping[str, int]
    """By id. It is more than the checkpoint's size where files have both a versioned and a mirrored key."""

    @property
    def size(self) -> int:
        return sum(share.size for share in self.kinds.values())


async def usage_of(history: History) -> Usage:
    client = history.client
    await require_run(history)
    listed = without_other_runs(await client.list(""))
    # In this order, so that what was uploaded by the time of the listing is in a record or in the pointer.
    pending = [*await pending_work.read_all(client), *await pending_work.read_other_nodes(client)]
    run = await require_run(history)
    owners = {key: work.id for work in pending if work.save for key in work.save.plain_keys}
    owners |= await _mirrored_owners(history, run)
    sizes, counts, by_checkpoint = Counter[Kind](), Counter[Kind](), dict.fromkeys(run.by_id, 0)
    for item in listed:
        owner = keys.save_of(item.key) or owners.get(item.key)
        kind = _kind_of(item.key, owner, run)
        sizes[kind] += item.size
        counts[kind] += 1
        if owner in by_checkpoint:
            by_checkpoint[owner] += item.size
    parts = await _unfinished_parts(client, {key for work in pending for key in work.uploads})
    sizes["unfinished"] += sum(parts)
    counts["unfinished"] += sum(map(bool, parts))
    return Usage({kind: Share(sizes[kind], counts[kind], way) for kind, way in FREED_BY.items()}, by_checkpoint)


def _kind_of(key: str, owner: str | None, run: Run) -> Kind:
    if owner:
        return "checkpoints" if owner in run.by_id else "pruned" if owner in run.pruned else "unfinished"
    is_record = key.startswith(keys.OWN) and not key.startswith(keys.TAILS)
    return "records" if is_record else "leftovers" if key.startswith(keys.LEFTOVERS) else "loose"


async def _mirrored_owners(history: History, run: Run) -> dict[str, str]:
    async def keys_of(save: Entry | Pruned) -> list[str]:
        with suppress(Damaged):
            return [member.mirrored_key for member in (await history.manifest(save)).files if member.kind != "dir"]
        return []

    saves: list[Entry | Pruned] = [gone for gone in run.pointer.pruned if not gone.swept]
    saves += run.newest_by_name.values()
    return {key: save.id for save, own in zip(saves, await each(saves, keys_of), strict=True) for key in own}


async def _unfinished_parts(client: StoreClient, uploads: set[str]) -> list[int]:
    try:
        return await each(uploads, lambda key: client.request("list", lambda store: store.unfinished_bytes(key)))
    except GaveUp:
        raise
    except StoreError as error:
        log.warning("the parts of unfinished uploads cannot be listed, so they are not counted", cause=str(error))
        return []
