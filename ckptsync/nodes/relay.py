"""`flush`, between nodes: one that has no part in the saves asks node 0, through the store."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final, NoReturn

from ckptsync.base.tasks import each
from ckptsync.format import keys
from ckptsync.format.documents import Document
from ckptsync.format.verdict import Verdict
from ckptsync.history.pointer_store import History
from ckptsync.history.repository import Repository
from ckptsync.nodes.joining import WIDTH
from ckptsync.settings import NodeSettings
from ckptsync.stores.base import Expect
from ckptsync.workspace.group import Group

_ANSWER: Final = ".answer"


class _Answer(Document):
    verdict: Verdict


async def keep_answering(history: History, settings: NodeSettings, flush: Callable[[], Awaitable[Verdict]]) -> NoReturn:
    """Node 0's side. While nobody asks it costs one listing a heartbeat, however many nodes there are."""
    client, prefix = history.client, keys.flushes(history.run.pointer.epoch)
    answered: set[str] = set()

    async def answer(requests: list[str]) -> None:
        data = _Answer(verdict=await flush()).encode()
        await each(requests, lambda key: client.write(key + _ANSWER, data, Expect.ANYTHING), WIDTH)
        await each(requests, client.tidy, WIDTH)

    while True:
        listed = {item.key for item in await client.list(prefix) if not item.key.endswith(_ANSWER)}
        # Where deletes are denied, a request stays after its answer.
        if requests := sorted(listed - answered):
            await answer(requests)
        answered = listed
        await asyncio.sleep(settings.heartbeat)


async def ask(repo: Repository, group: Group, settings: NodeSettings) -> Verdict:
    """Never returns if node 0 is gone."""
    client, key = repo.client, keys.flushes(repo.history.run.pointer.epoch) + repo.runtime.token()
    await client.write(key, b"", Expect.ANYTHING)
    while (answer := await client.load_message(_Answer, key + _ANSWER)) is None:
        await asyncio.sleep(group.pace(min(settings.heartbeat, 0.5), 200))
    await client.tidy(key + _ANSWER)
    return answer.verdict
