"""The records of early uploads. After a crash each node clears its own, and node 0 those of nodes that have left."""

from ckptsync.base.tasks import each
from ckptsync.format import keys
from ckptsync.history import pending_work
from ckptsync.history.pending_work import PendingWork
from ckptsync.history.pointer_store import History


def new_record(history: History, key: str) -> PendingWork:
    owner = f"{history.member}-" if history.member else ""
    return PendingWork(id=owner + history.client.runtime.token(), uploads=(key,))


def is_another_nodes(history: History, pending: PendingWork) -> bool:
    """For node 0, which may start again while that node is in the middle of a file."""
    return pending.id.rpartition("-")[0] in history.run.pointer.members[1:]


async def clear_own(history: History) -> None:
    """For any other node, before it opens an upload."""
    client = history.client
    for item in await client.list(keys.PENDING_WORK):
        is_own = item.key.startswith(f"{keys.PENDING_WORK}{history.member}-")
        if is_own and (pending := await client.load_message(PendingWork, item.key)):
            await each(pending.uploads, client.discard)
            await pending_work.close(client, pending)
