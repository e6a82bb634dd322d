"""Says when a node looks for stray tails: at its start, after a file with a tail has gone, and now and then."""

import asyncio
import math
from collections.abc import Callable, Container
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.tasks import steady_now, wait_at_most
from ckptsync.format import keys
from ckptsync.history import stray_tails
from ckptsync.history.pointer_store import History
from ckptsync.stores.base import StoreError
from ckptsync.transfer.client import GaveUp, chore
from ckptsync.workspace.workspace import Workspace

# Retention may be deleting the file's object, with the checkpoint that it lay in.
_SECONDS_AFTER_A_FILE_GOES: Final = 30.0
_SECONDS_BETWEEN_SWEEPS: Final = 3600.0


class TailSweeper:
    def __init__(self, history: History, workspace: Workspace, is_pending: Callable[[str], bool]) -> None:
        """`is_pending` says of a path that it is to be rewritten from the disk."""
        self._history = history
        self._workspace = workspace
        self._is_pending = is_pending
        self._with_tails: set[str] = set()
        self._due = -math.inf
        self._expects_strays = True
        self._sooner = asyncio.Event()
        self._turn = asyncio.Lock()

    def saw_files(self, present: Container[str]) -> None:
        if gone := {path for path in self._with_tails if path not in present}:
            self._with_tails -= gone
            self._expects_strays = True
            self._sweep_within(_SECONDS_AFTER_A_FILE_GOES)

    def saw_a_tail(self, path: str) -> None:
        self._with_tails.add(path)
        # A request that timed out may yet put it back, after we have deleted it.
        self._sweep_within(_SECONDS_BETWEEN_SWEEPS)

    def _sweep_within(self, seconds: float) -> None:
        if steady_now() + seconds < self._due:
            self._due = steady_now() + seconds
            self._sooner.set()

    async def keep_sweeping(self) -> NoReturn:
        while True:
            self._sooner.clear()
            if self._due <= steady_now():
                async with self._turn:
                    await self._sweep()
            else:
                await wait_at_most(None if self._due == math.inf else self._due - steady_now(), self._sooner.wait())

    async def finish(self) -> None:
        async with self._turn:
            if self._expects_strays:
                await self._sweep()

    async def _sweep(self) -> None:
        self._due, self._expects_strays = math.inf, False
        try:
            with chore():
                await stray_tails.settle(self._history, self._is_ours, self._is_tended)
        except GaveUp:
            raise
        except StoreError as error:
            log.warning("some logs are safe, but their plain objects lack their ends", cause=str(error))
            self._sweep_within(_SECONDS_BETWEEN_SWEEPS)

    def _is_ours(self, key: str) -> bool:
        """Node 0 also has those of the ranks that store no loose files any more."""
        group, rank = self._workspace.group, keys.rank_of(key)
        return rank == group.rank or (group.rank == 0 and (rank >= group.nodes or rank in group.sharing))

    def _is_tended(self, key: str) -> bool:
        rank = self._workspace.group.rank
        path = keys.path_of(key.removeprefix(keys.loose_of(rank)))[0]
        is_tended = keys.rank_of(key) == rank and self._is_pending(path)
        if is_tended:
            self.saw_a_tail(path)
        return is_tended
