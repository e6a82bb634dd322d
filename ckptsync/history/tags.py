"""Tags: names that keep a checkpoint for ever. The pointer holds them, so no prune can cross one.

Each also has a note of its own, from which `repair` puts it back.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from ckptsync.base.tasks import each
from ckptsync.errors import Damaged, NoCheckpoint, UsageError
from ckptsync.format import keys
from ckptsync.format.documents import FORMAT, Document, Id
from ckptsync.format.pointer import TAG_PATTERN, Entry
from ckptsync.format.run import Run
from ckptsync.history.choose import Ask, find
from ckptsync.history.heartbeat import last_of
from ckptsync.history.pointer_store import History
from ckptsync.stores.base import Expect
from ckptsync.transfer.client import StoreClient

MOST_TAGS: Final = 1000


class _Note(Document):
    id: Id


def check_tag(name: object) -> str:
    """A letter comes first, so that in `run@NAME` no tag is taken for a step or an id."""
    if not (isinstance(name, str) and re.fullmatch(TAG_PATTERN, name)) or name == "latest":
        raise UsageError(
            f"{name!r:.100} cannot be a tag: begin with a letter, use up to 64 letters, digits, `.`, `_` and `-`, "
            "and do not end with a dot; `latest` is taken"
        )
    return name


async def tag(history: History, name: str, ask: Ask, *, move: bool = False) -> Entry:
    client, run = history.client, await history.refresh()
    chosen = find(run, ask, client.location)
    await _require_writer_to_heed_tags(client, history.run)

    def change(run: Run) -> Run:
        holder = run.tagged.get(name)
        if chosen.id not in run.by_id:
            raise NoCheckpoint(f"retention has just removed {chosen.path!r}")
        if holder and holder.id != chosen.id and not move:
            raise UsageError(f"{name} is the tag of {holder.path!r}, which may be pruned without it; --move moves it")
        if not holder and len(run.tagged) >= MOST_TAGS:
            raise UsageError(f"the run has {MOST_TAGS} tags, which is the limit; --delete removes one")
        # A release that knows nothing of tags would prune the checkpoint, and must now refuse the run.
        return run if holder and holder.id == chosen.id else run.with_tag(name, chosen.id).but(format=FORMAT)

    run = await history.update(change)
    await write_notes(client, run, [name])
    return run.tagged[name]


async def untag(history: History, name: str) -> Entry:
    entry = find(await history.refresh(), Ask(tag=name), history.client.location)
    await history.update(lambda run: run.with_tag(name, None) if name in run.tagged else run)
    await history.client.tidy(keys.TAGS + name)
    return entry


async def write_notes(client: StoreClient, run: Run, names: Iterable[str]) -> None:
    await each(
        names, lambda name: client.write(keys.TAGS + name, _Note(id=run.tagged[name].id).encode(), Expect.ANYTHING)
    )


async def with_noted_tags(client: StoreClient, run: Run) -> Run:
    for item in (await client.list(keys.TAGS))[:MOST_TAGS]:
        with suppress(Damaged, UsageError):
            if note := await client.load(_Note, item.key):
                run = run.with_tag(check_tag(item.key.removeprefix(keys.TAGS)), note.id)
    return run


async def _require_writer_to_heed_tags(client: StoreClient, run: Run) -> None:
    beat = await last_of(client, run.pointer) if run.pointer.format < FORMAT else None
    if beat and not beat.verdict and not beat.is_stale(client.runtime.now()):
        raise UsageError(
            f"an older ckptsync is writing to {client.location}, and would prune a tagged checkpoint; "
            "restart the job with this release, or copy the checkpoint out with `ckptsync cp --step`"
        )
