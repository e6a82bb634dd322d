"""A node whose run directory is node 0's own. Node 0 watches it alone, so there is nothing to do but wait."""

import asyncio

from ckptsync.logger import log
from ckptsync.protocol.heartbeat import Verdict
from ckptsync.session import Session


class Passenger:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def work(self) -> None:
        self._session.progress.ready, self._session.progress.unsafe_since = True, None
        log.info("watching is left to node 0, which has the same run directory")
        await asyncio.Future()

    async def flush(self) -> Verdict:
        return self.verdict(everything=False)

    async def sync(self) -> None:
        """Node 0 does it."""

    async def drain(self) -> None:
        """Node 0 does it."""

    async def close(self) -> None:
        """Nobody waits for this node."""

    def verdict(self, *, everything: bool) -> Verdict:
        return Verdict(safe=True, lines=("node 0 watches this directory, and gives the verdict on it",))
