"""Deals blocks to node 0 and its helpers so that all finish together, and takes back those that do not get done."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.tasks import Pulse, race, steady_now, together, wait_at_most
from ckptsync.format.blocks import Block
from ckptsync.format.orders import MOST_TASKS, Task
from ckptsync.history.repository import Repository
from ckptsync.sharing.bell import Bell
from ckptsync.sharing.line import Line, patience
from ckptsync.stores.base import MIN_PART_SIZE
from ckptsync.workspace.workspace import Workspace

# Asking and hearing back takes some tenths of a second, so less work than either of these stays with node 0.
_FEWEST_BLOCKS: Final = 16
_FEWEST_SECONDS: Final = 1.5
_SECONDS_OF_WORK_AHEAD: Final = 4.0
_LEAST_WAIT: Final = 2.0
_TICK: Final = 0.25


def is_worth_sharing(size: int) -> bool:
    return size > _FEWEST_BLOCKS * MIN_PART_SIZE


@dataclass(frozen=True)
class Work:
    """What is to be done with each block of one file."""

    do: Callable[[Block], Awaitable[None]]
    """By node 0."""
    task_for: Callable[[Block], Awaitable[Task | None]]
    """For a helper. None if no bytes need to move after all, and the block is done."""
    accept: Callable[[Task, str], Awaitable[bool]]
    """Given a helper's receipt, says whether the block is done."""


@dataclass(eq=False)
class _Hand:
    """One node's part in a round, which lasts for as long as any block is unfinished."""

    line: Line | None
    """None for node 0."""
    taken: int = 0
    held: int = 0
    """Bytes: all that it was dealt, and those that are unfinished."""
    blocks_held: int = 0
    done: int = 0
    finished_at: deque[float] = field(default_factory=deque)
    is_out: bool = False


class Crew:
    def __init__(self, repo: Repository, workspace: Workspace) -> None:
        self._link = repo.link
        self._progress = repo.progress
        self._patience = patience(workspace.group)
        self._bell = Bell(repo, workspace)
        self._changed = Pulse()
        self._lines = [Line(repo, workspace.group, rank, self._changed) for rank in workspace.group.sharing]
        self._turn = asyncio.Lock()
        self._own_bytes = self._own_seconds = 0.0
        self._busy_since = self._idle_since = 0.0
        self._new_round()

    def _new_round(self) -> None:
        self._own = _Hand(None)
        self._helpers = [_Hand(line) for line in self._lines]
        self._entered = self._unfinished = 0
        self._is_lending = False

    def _seconds_alone(self, size: int) -> float | None:
        """At node 0's own rate so far."""
        return size * self._own_seconds / self._own_bytes if self._own_bytes else None

    async def keep_going(self) -> None:
        attending = (line.keep_attending(lambda: self._is_lending, self._is_ending) for line in self._lines)
        await together(self._keep_ringing(), self._keep_minding(), *attending)

    def _is_ending(self) -> bool:
        return not self._own.blocks_held

    async def spread(self, blocks: Sequence[Block], work: Work) -> None:
        """Returns when each block is done, by whichever node. Files take their turns in the order of their coming."""
        left = sum(block.length for block in blocks)
        self._enter(left)
        running: dict[asyncio.Task[bool], None] = {}
        failures: list[BaseException] = []
        ended = Pulse()
        waiting = deque(blocks)

        def on_end(hand: _Hand, block: Block, task: "asyncio.Task[bool]") -> None:
            nonlocal left
            del running[task]
            error = None if task.cancelled() else task.exception()
            is_done = not task.cancelled() and not error and task.result()
            self._release(hand, block, is_done=is_done)
            if is_done:
                left -= block.length
                self._unfinished -= block.length
            elif error:
                failures.append(error)
            else:
                waiting.append(block)
            ended.fire()

        async def keep_dealing() -> NoReturn:
            while True:
                await ended.until(lambda: waiting)
                async with self._turn:
                    while waiting:
                        hand = await self._deal(waiting[0])
                        task = asyncio.create_task(self._carry(hand, block := waiting.popleft(), work))
                        task.add_done_callback(partial(on_end, hand, block))
                        running[task] = None

        try:
            await race(ended.until(lambda: failures or not (waiting or running)), keep_dealing())
            if failures:
                raise failures[0]
        finally:
            try:
                await asyncio.gather(*[task for task in running if task.cancel()], return_exceptions=True)
            finally:
                self._leave(left)

    async def has_let_go(self, target: str) -> bool:
        """Waits until no helper can still write into a loan or an upload. False if that cannot be known."""

        def writers() -> list[Line]:
            return [line for line in self._lines if line.may_write_into(target)]

        await wait_at_most(2 * self._patience, self._changed.until(lambda: not writers() or self._is_stuck(target)))
        return not writers()

    async def until_stuck(self, target: str) -> None:
        await self._changed.until(lambda: self._is_stuck(target))

    def _is_stuck(self, target: str) -> bool:
        return any(line.is_silent and line.may_write_into(target) for line in self._lines)

    def _enter(self, size: int) -> None:
        if not self._entered:
            self._idle_since = steady_now()
        self._entered += size
        self._unfinished += size
        transfer = self._progress.transfer
        seconds = self._seconds_alone(transfer.size - transfer.done if transfer else self._unfinished)
        # Not by the checkpoint's size: most of it may have gone up during the save.
        if is_worth_sharing(self._entered) and (seconds is None or seconds >= _FEWEST_SECONDS):
            self._is_lending = True
            for line in self._lines:
                line.wake()
        self._changed.fire()

    def _leave(self, undone: int) -> None:
        self._unfinished -= undone
        if not self._unfinished:
            if helpers := [hand for hand in self._helpers if hand.done]:
                moved = sum(hand.done for hand in helpers)
                log.info("other nodes took a share", nodes=len(helpers), bytes=moved, of=self._entered)
            self._new_round()
        self._changed.fire()

    async def _deal(self, block: Block) -> _Hand:
        while (hand := self._next_hand()) is None:
            await self._changed.wait()
        if hand is self._own and not hand.blocks_held:
            self._busy_since = steady_now()
        hand.taken += block.length
        hand.held += block.length
        hand.blocks_held += 1
        return hand

    def _next_hand(self) -> _Hand | None:
        """Equal shares, except that a node that is running dry takes what the slower ones have no room for.

        By room alone, whichever node came first would take the last blocks, and the others would idle.
        """
        helpers = (hand for hand in self._helpers if hand.line and not (hand.line.is_absent or hand.is_out))
        hands = [self._own, *(helpers if self._is_lending else ())]
        share, load = self._entered / len(hands), self._unfinished / len(hands)
        owed = (hand for hand in hands if len(hands) == 1 or hand.taken < share or hand.held < load / 2)
        return min(filter(self._has_room, owed), key=lambda hand: hand.taken, default=None)

    def _has_room(self, hand: _Hand) -> bool:
        if hand.line is None:
            return hand.blocks_held < self._link.slots
        # A helper must have enough to last until its next order, however fast it turns out to be.
        while hand.finished_at and hand.finished_at[0] < steady_now() - _SECONDS_OF_WORK_AHEAD:
            hand.finished_at.popleft()
        slots = self._link.slots
        return hand.blocks_held < min(MOST_TASKS, slots + max(slots, 2 * len(hand.finished_at)))

    async def _carry(self, hand: _Hand, block: Block, work: Work) -> bool:
        """False if the block has to be dealt again."""
        if hand.line is None:
            await work.do(block)
            return True
        if (task := await work.task_for(block)) is None:
            return True
        receipt = None if hand.is_out else await hand.line.ask(task)
        if receipt is not None and await work.accept(task, receipt):
            hand.done += block.length
            hand.finished_at.append(steady_now())
            return True
        # What it cannot read or write once, it will probably not the next time.
        hand.is_out |= not hand.line.is_absent
        return False

    def _release(self, hand: _Hand, block: Block, *, is_done: bool) -> None:
        hand.held -= block.length
        hand.blocks_held -= 1
        if not is_done:
            hand.taken -= block.length
        elif hand.line is None:
            now = self._idle_since = steady_now()
            self._own_bytes += block.length
            self._own_seconds += now - self._busy_since
            self._busy_since = now
        self._changed.fire()

    async def _keep_ringing(self) -> NoReturn:
        """The first ring tells the helpers that there is a bell to listen for."""
        while True:
            await self._bell.ring()
            if self._is_lending:
                await asyncio.sleep(self._patience / 2)
            await self._changed.until(lambda: self._is_lending)

    async def _keep_minding(self) -> NoReturn:
        while True:
            await self._changed.until(lambda: self._is_lending)
            await asyncio.sleep(_TICK)
            self._take_back(lambda line: line.is_silent, "is silent")
            # Having waited for as long as the work would take it, node 0 has lost at most as much again.
            seconds = self._seconds_alone(sum(hand.held for hand in self._helpers)) or 0
            if not self._own.blocks_held and steady_now() - self._idle_since > max(_LEAST_WAIT, seconds):
                self._take_back(lambda line: line.is_asked, "is slow")
            self._changed.fire()

    def _take_back(self, is_at_fault: Callable[[Line], bool], fault: str) -> None:
        for hand in self._helpers:
            if (line := hand.line) and not line.is_absent and is_at_fault(line):
                log.warning(f"node {line.rank} {fault}; the others take over its share", bytes=hand.held)
                hand.is_out |= not line.is_silent
                line.take_back()
                self._idle_since = steady_now()  # Or whoever is dealt those blocks would be called slow at once.
