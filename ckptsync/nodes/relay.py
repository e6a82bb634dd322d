"""`flush`, between nodes: one that has no part in the saves asks node 0, through the store."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final, NoReturn

from ckptsync.base.tasks import each
from ckptsync.format import messages
from ckptsync.format.documents import Document
from ckptsync.history.heartbeat import Verdict
from ckptsync.nodes.joining import WIDTH
from ckptsync.stores.base import Expect
from ckptsync.workspace.workspace import Session

_ANSWER: Final = ".answer"


class _Answer(Document):
    verdict: Verdict


def _prefix(session: Session) -> str:
    return f".ckptsync/group/flushes/{session.ledger.run.pointer.epoch}/"


async def keep_answering(session: Session, flush: Callable[[], Awaitable[Verdict]]) -> NoReturn:
    """Node 0's side. While nobody asks it costs one listing a heartbeat, however many nodes there are."""
    remote, prefix = session.remote, _prefix(session)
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
        await asyncio.sleep(session.settings.heartbeat)


async def ask(session: Session) -> Verdict:
    """Never returns if node 0 is gone."""
    remote, key = session.remote, _prefix(session) + session.world.token()
    await remote.write(key, b"", Expect.ANYTHING)
    while (answer := await messages.read(remote, key + _ANSWER, _Answer)) is None:
        await asyncio.sleep(session.group.pace(min(session.settings.heartbeat, 0.5), 200))
    await remote.tidy(key + _ANSWER)
    return answer.verdict
