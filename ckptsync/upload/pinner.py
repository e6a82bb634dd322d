"""Pins the saves in the backlog, looks at each a second time, and lets the pins go."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.tasks import Pulse, together
from ckptsync.disk.scan import Scan
from ckptsync.transfer.jobs import SourceChanged
from ckptsync.upload.admission import Admission
from ckptsync.upload.backlog import Waiting
from ckptsync.workspace.workspace import Workspace

_PINNING_LANES: Final = 3
# A file can be rewritten without its mtime moving, for as long as one tick of the filesystem's clock.
_TICK: Final = 0.02
_COARSE_TICK: Final = 2.0


class Pinner:
    def __init__(self, workspace: Workspace, admission: Admission, changed: Pulse) -> None:
        self._workspace = workspace
        self._runtime = workspace.runtime
        self._admission = admission
        self._changed = changed

    async def keep_pinning(self) -> None:
        await together(self._keep_unpinning(), *(self._pin_in_turn() for _ in range(_PINNING_LANES)))

    def release_all(self) -> None:
        for waiting in self._admission.backlog:
            self._admission.unpin(waiting)
        while self._admission.unpinning:
            self._admission.unpinning.pop().release()
        self._admission.pins.clear()

    async def _keep_unpinning(self) -> NoReturn:
        """Off the loop, since freeing a large file can take seconds."""
        while True:
            await self._changed.until(lambda: self._admission.unpinning)
            await self._runtime.offload(self._admission.unpinning.pop().release)

    def _next_to_pin(self) -> Waiting | None:
        if not self._admission.backlog:
            return None

        def wants_it(waiting: Waiting) -> bool:
            lacks_pin = waiting.pin is None and waiting in self._admission.affordable
            is_free = not waiting.is_pinning and waiting is not self._admission.backlog.in_flight
            is_known = self._admission.scan is not None and self._admission.scan.at >= waiting.needs_scan_after
            is_resting = waiting.trouble is not None and waiting.retry_at > self._runtime.now()
            return (lacks_pin or not waiting.is_confirmed) and is_free and is_known and not is_resting

        return max(filter(wants_it, self._admission.backlog), key=lambda waiting: waiting.rank, default=None)

    async def _pin_in_turn(self) -> NoReturn:
        while True:
            while (waiting := self._next_to_pin()) is None:
                await self._changed.wait()
            waiting.is_pinning = True
            try:
                await self._pin(waiting)
            except SourceChanged:
                self._admission.spoiled(waiting)
            except OSError as error:
                self._admission.troubled(waiting, error)
            waiting.is_pinning = False
            self._admission.ration()

    async def _pin(self, waiting: Waiting) -> None:
        save, scan = waiting.save, waiting.scan
        await asyncio.sleep(self._rest_of_tick(waiting))
        if waiting.pin is None and waiting in self._admission.affordable:
            take = partial(
                self._admission.pins.take, save.path, waiting.nodes, is_reused=self._admission.is_reused(waiting)
            )
            waiting.pin = await self._runtime.offload(take)
        if not self._admission.backlog.holds(waiting):
            return self._admission.unpin(waiting)
        if waiting.is_confirmed:
            return None
        # A walk is not a snapshot: it can list a marker and miss the file that was written just before it.
        if await self._runtime.offload(
            partial(self._workspace.scanner.missed_files_of, save.path, save.finished_ns, self._with_borrowed(scan))
        ):
            raise SourceChanged
        waiting.is_confirmed = True
        log.info("checkpoint finished", checkpoint=save.path, step=save.step, bytes=waiting.size, evidence=save.reason)
        for other in self._admission.backlog:
            if (
                other.save.path == save.path
                and other.rank < waiting.rank
                and other is not self._admission.backlog.in_flight
                and not self._admission.backlog.is_promised(other)
                and (other.is_held or not waiting.is_held)
            ):
                self._admission.skip(other, "overwritten")
        return None

    def _with_borrowed(self, scan: Scan) -> Scan:
        if self._admission.whole_scan is None or not self._workspace.borrowed:
            return scan
        borrowed = {
            path: node
            for path, node in self._admission.whole_scan.nodes.items()
            if path not in (self._admission.scan or scan).nodes
        }
        return replace(scan, nodes={**borrowed, **scan.nodes})

    def _rest_of_tick(self, waiting: Waiting) -> float:
        now, finished_ns = self._runtime.now(), waiting.save.finished_ns
        fine = max(node.changed_at for node in waiting.nodes.values()) + _TICK - now
        coarse = finished_ns / 1e9 + _COARSE_TICK - now if finished_ns % 10**9 == 0 else 0.0
        return max(0.0, min(fine, _TICK), min(coarse, _COARSE_TICK))
