"""Pins the saves in the backlog, looks at each a second time, and lets the pins go."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.tasks import Pulse, together
from ckptsync.disk.scan import Scan
from ckptsync.transfer.jobs import SourceChanged
from ckptsync.upload.admission import Intake
from ckptsync.upload.backlog import Waiting
from ckptsync.workspace.workspace import Workspace

_PINNING_LANES: Final = 3
# A file can be rewritten without its mtime moving, for as long as one tick of the filesystem's clock.
_TICK: Final = 0.02
_COARSE_TICK: Final = 2.0


class Pinner:
    def __init__(self, workspace: Workspace, intake: Intake, changed: Pulse) -> None:
        self._workspace = workspace
        self._world = workspace.world
        self._intake = intake
        self._changed = changed

    async def keep_pinning(self) -> None:
        await together(self._keep_unpinning(), *(self._pin_in_turn() for _ in range(_PINNING_LANES)))

    def release_all(self) -> None:
        for waiting in self._intake.backlog:
            self._intake.unpin(waiting)
        while self._intake.unpinning:
            self._intake.unpinning.pop().release()
        self._intake.pins.clear()

    async def _keep_unpinning(self) -> NoReturn:
        """Off the loop, since freeing a large file can take seconds."""
        while True:
            await self._changed.until(lambda: self._intake.unpinning)
            await self._world.offload(self._intake.unpinning.pop().release)

    def _next_to_pin(self) -> Waiting | None:
        if not self._intake.backlog:
            return None

        def wants_it(waiting: Waiting) -> bool:
            lacks_pin = waiting.pin is None and waiting in self._intake.affordable
            is_free = not waiting.is_pinning and waiting is not self._intake.backlog.in_flight
            is_known = self._intake.scan is not None and self._intake.scan.at >= waiting.needs_scan_after
            is_resting = waiting.trouble is not None and waiting.retry_at > self._world.now()
            return (lacks_pin or not waiting.is_confirmed) and is_free and is_known and not is_resting

        return max(filter(wants_it, self._intake.backlog), key=lambda waiting: waiting.rank, default=None)

    async def _pin_in_turn(self) -> NoReturn:
        while True:
            while (waiting := self._next_to_pin()) is None:
                await self._changed.wait()
            waiting.is_pinning = True
            try:
                await self._pin(waiting)
            except SourceChanged:
                self._intake.spoiled(waiting)
            except OSError as error:
                self._intake.troubled(waiting, error)
            waiting.is_pinning = False
            self._intake.ration()

    async def _pin(self, waiting: Waiting) -> None:
        save, scan = waiting.save, waiting.scan
        await asyncio.sleep(self._rest_of_tick(waiting))
        if waiting.pin is None and waiting in self._intake.affordable:
            take = partial(self._intake.pins.take, save.path, waiting.nodes, is_reused=self._intake.is_reused(waiting))
            waiting.pin = await self._world.offload(take)
        if not self._intake.backlog.holds(waiting):
            return self._intake.unpin(waiting)
        if waiting.is_confirmed:
            return None
        # A walk is not a snapshot: it can list a marker and miss the file that was written just before it.
        if await self._world.offload(
            partial(self._workspace.scanner.missed_files_of, save.path, save.finished_ns, self._with_borrowed(scan))
        ):
            raise SourceChanged
        waiting.is_confirmed = True
        log.info("checkpoint finished", checkpoint=save.path, step=save.step, bytes=waiting.size, evidence=save.reason)
        for other in self._intake.backlog:
            if (
                other.save.path == save.path
                and other.rank < waiting.rank
                and other is not self._intake.backlog.in_flight
            ):
                self._intake.skip(other, "overwritten")
        return None

    def _with_borrowed(self, scan: Scan) -> Scan:
        if self._intake.whole_scan is None or not self._workspace.borrowed:
            return scan
        borrowed = {
            path: node
            for path, node in self._intake.whole_scan.nodes.items()
            if path not in (self._intake.scan or scan).nodes
        }
        return replace(scan, nodes={**borrowed, **scan.nodes})

    def _rest_of_tick(self, waiting: Waiting) -> float:
        now, finished_ns = self._world.now(), waiting.save.finished_ns
        fine = max(node.changed_at for node in waiting.nodes.values()) + _TICK - now
        coarse = finished_ns / 1e9 + _COARSE_TICK - now if finished_ns % 10**9 == 0 else 0.0
        return max(0.0, min(fine, _TICK), min(coarse, _COARSE_TICK))
