"""The watcher beside the command. Whatever becomes of it, the trainer trains on."""

import asyncio
import traceback
from typing import Final

from ckptsync.base.log import log
from ckptsync.base.tasks import race, wait_at_most
from ckptsync.daemon import flush_requests, watcher
from ckptsync.detect.model import Ending
from ckptsync.errors import CkptsyncError, GroupEnded, NotOurs
from ckptsync.format.verdict import Verdict
from ckptsync.history.repository import Repository
from ckptsync.settings import Settings
from ckptsync.sync.writer import Writer
from ckptsync.workspace.workspace import Workspace

_FIRST_PAUSE: Final = 2.0
_LONGEST_PAUSE: Final = 60.0


class Watcher:
    def __init__(self, repo: Repository, workspace: Workspace, settings: Settings) -> None:
        """Starts watching."""
        self.is_fenced = False
        self.group_ended = asyncio.Event()
        self._repo = repo
        self._workspace = workspace
        self._settings = settings
        self._writer = Writer(repo, workspace, settings)
        self._stopping = asyncio.Event()
        self._ending: Ending | None = None
        self._watching = asyncio.ensure_future(self._keep_watching())

    async def drain(self, ending: Ending | None) -> Verdict:
        self._ending = ending
        self._stopping.set()
        self._writer.stop(ending)
        return await self._watching

    async def _keep_watching(self) -> Verdict:
        pause = _FIRST_PAUSE
        while True:
            try:
                return await watcher.watch(self._writer)
            except GroupEnded as error:
                self.group_ended.set()
                await self._rest(None, str(error))
                return Verdict.not_safe(str(error))
            except NotOurs as error:
                self.is_fenced = True
                while not self._stopping.is_set():
                    log.error("the command runs on, but NOTHING that it saves is stored", cause=str(error))
                    await self._rest(_LONGEST_PAUSE, str(error))
                return Verdict.not_safe(str(error))
            except Exception as error:
                cause = str(error) if isinstance(error, CkptsyncError | OSError) else traceback.format_exc()
                if self._stopping.is_set():
                    return Verdict.not_safe(cause)
                log.error("syncing has failed; the command runs on, and it is tried again", cause=cause, pause=pause)
                await self._rest(pause, cause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            self._writer = Writer(self._repo, self._workspace, self._settings)
            if self._stopping.is_set():
                self._writer.stop(self._ending)

    async def _rest(self, seconds: float | None, cause: str) -> None:
        progress = self._repo.progress
        progress.ready = False
        progress.unsafe_since = progress.unsafe_since or self._repo.runtime.now()
        refusing = flush_requests.keep_refusing(self._workspace.state.lock_dir, cause)
        await race(wait_at_most(seconds, self._stopping.wait()), refusing)
