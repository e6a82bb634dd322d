"""`flush`, between nodes: one that has no part in the saves asks node 0, through the store."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final, NoReturn

from ckptsync.base.tasks import each
from ckptsync.format.documents import Document
from ckptsync.format.verdict import Verdict
from ckptsync.history.pointer_store import Ledger
from ckptsync.history.repository import Repository
from ckptsync.nodes.joining import WIDTH
from ckptsync.settings import NodeSettings
from ckptsync.stores.base import Expect
from ckptsync.workspace.group import Group

_ANSWER: Final = ".answer"


class _Answer(Document):
    verdict: Verdict


def _prefix(ledger: Ledger) -> str:
    return f".ckptsync/group/flushes/{ledger.run.pointer.epoch}/"


async def keep_answering(ledger: Ledger, settings: NodeSettings, flush: Callable[[], Awaitable[Verdict]]) -> NoReturn:
    """Node 0's side. While nobody asks it costs one listing a heartbeat, however many nodes there are."""
    remote, prefix = ledger.remote, _prefix(ledger)
    answered: set[str] = set()

    async def answer(requests: list[str]) -> None:
        data = _Answer(verdict=await flush()).encode()
        await each(requests, lambda key: remote.write(key + _ANSWER, data, Expect.ANYTHING), WIDTH)
        await each(requests, remote.tidy, WIDTH)

    while True:
        listed = {item.key for item in await remote.list(prefix) if not item.key.endswith(_ANSWER)}
        # Where deletes are denied, a request stays after its answer.
        if requests := sorted(listed - answered):
            await answer(requests)
        answered = listed
        await asyncio.sleep(settings.heartbeat)


async def ask(repo: Repository, group: Group, settings: NodeSettings) -> Verdict:
    """Never returns if node 0 is gone."""
    remote, key = repo.remote, _prefix(repo.ledger) + repo.world.token()
    await remote.write(key, b"", Expect.ANYTHING)
    while (answer := await remote.load_message(_Answer, key + _ANSWER)) is None:
        await asyncio.sleep(group.pace(min(settings.heartbeat, 0.5), 200))
    await remote.tidy(key + _ANSWER)
    return answer.verdict
