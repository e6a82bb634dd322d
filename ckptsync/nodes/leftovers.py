"""Clears away the other nodes' answers, and what they stored for saves that will never commit. Only node 0 deletes."""

from collections import defaultdict
from collections.abc import Callable, Container
from contextlib import suppress

from ckptsync.base.tasks import each
from ckptsync.errors import CkptsyncError
from ckptsync.format import keys
from ckptsync.history.pending_work import PendingWork
from ckptsync.history.pointer_store import History
from ckptsync.nodes.joining import WIDTH
from ckptsync.retention import pruning
from ckptsync.transfer.client import chore


async def clear_answers(history: History, under_way: Callable[[], Container[str]]) -> None:
    client = history.client
    by_save: dict[str, list[str]] = defaultdict(list)
    for item in await client.list(keys.ANSWERS):
        by_save[item.key.removeprefix(keys.ANSWERS).partition("/")[0]].append(item.key)
    if by_save:
        # If we are fenced, the listing may hold answers to our successor.
        await history.refresh()
    for save_id, answers in by_save.items():
        if save_id in under_way():
            continue
        if not history.run.has_listed(save_id):
            noted = [key for key in answers if key.endswith(".note")]
            records = await each(noted, lambda key: client.load_message(PendingWork, key), WIDTH)
            if doomed := _merged([pending for pending in records if pending and pending.id == save_id]):
                await pruning.retire(history, [doomed])
                # Node 0's own record has the same id, and must stay until its own files are gone.
                await pruning.delete_covered(client, doomed)
        await each(answers, client.tidy, WIDTH)


async def clear_earlier_messages(history: History) -> None:
    """Or each preemption would leave a few more objects for every node that has no part in the saves."""
    client = history.client
    with suppress(CkptsyncError), chore():
        for item in await client.list(keys.GROUP):
            if (epoch := keys.epoch_of_message(item.key)) is not None and epoch < history.run.pointer.epoch:
                await client.tidy(item.key)


def _merged(records: list[PendingWork]) -> PendingWork | None:
    saves = [pending.save for pending in records if pending.save]
    if not saves:
        return None
    plain_keys = tuple(dict.fromkeys(key for save in saves for key in save.plain_keys))
    uploads = tuple(dict.fromkeys(key for pending in records for key in pending.uploads))
    return records[0].but(save=saves[0].but(plain_keys=plain_keys), uploads=uploads)
