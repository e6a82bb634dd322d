"""The watcher beside the command. Whatever becomes of it, the trainer trains on."""

import asyncio
import traceback
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.tasks import race, wait_at_most
from ckptsync.daemon import flush_requests, watcher
from ckptsync.errors import CkptsyncError, GroupEnded, NotOurs
from ckptsync.history.heartbeat import Verdict
from ckptsync.sync.writer import Life
from ckptsync.workspace.workspace import Session

_FIRST_PAUSE: Final = 2.0
_LONGEST_PAUSE: Final = 60.0


class Sidecar:
    def __init__(self, session: Session) -> None:
        """Starts watching."""
        self.is_fenced = False
        self.group_ended = asyncio.Event()
        self._session = session
        self._life = Life(session)
        self._stopping = asyncio.Event()
        self._trainer_succeeded = False
        self._watching = asyncio.ensure_future(self._keep_watching())

    async def drain(self, *, trainer_succeeded: bool) -> Verdict:
        self._trainer_succeeded = trainer_succeeded
        self._stopping.set()
        self._life.stop(trainer_succeeded=trainer_succeeded)
        return await self._watching

    async def _keep_watching(self) -> Verdict:
        pause = _FIRST_PAUSE
        while True:
            try:
                return await watcher.watch(self._life)
            except GroupEnded as error:
                self.group_ended.set()
                await self._rest(None, str(error))
                return _not_safe(str(error))
            except NotOurs as error:
                self.is_fenced = True
                while not self._stopping.is_set():
                    log.error("the command runs on, but NOTHING that it saves is stored", cause=str(error))
                    await self._rest(_LONGEST_PAUSE, str(error))
                return _not_safe(str(error))
            except Exception as error:
                cause = str(error) if isinstance(error, CkptsyncError | OSError) else traceback.format_exc()
                if self._stopping.is_set():
                    return _not_safe(cause)
                log.error("syncing has failed; the command runs on, and it is tried again", cause=cause, pause=pause)
                await self._rest(pause, cause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            self._life = Life(self._session)
            if self._stopping.is_set():
                self._life.stop(trainer_succeeded=self._trainer_succeeded)

    async def _rest(self, seconds: float | None, cause: str) -> None:
        progress = self._session.progress
        progress.ready = False
        progress.unsafe_since = progress.unsafe_since or self._session.world.now()
        await race(wait_at_most(seconds, self._stopping.wait()), self._refuse_flushes(cause))

    async def _refuse_flushes(self, cause: str) -> NoReturn:
        """A trainer that calls `flush` would otherwise wait for ever."""

        async def refuse() -> Verdict:
            return _not_safe(cause)

        await flush_requests.keep_answering(self._session.state.lock_dir, refuse)


def _not_safe(cause: str) -> Verdict:
    return Verdict(safe=False, lines=(f"NOT safe: {cause}",))
