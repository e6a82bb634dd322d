"""Node 0's line to one helper: writes its orders, reads its reports, and knows what it may still be doing."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Final, NoReturn

from ckptsync.base.tasks import Pulse, steady_now
from ckptsync.errors import CkptsyncError
from ckptsync.format.orders import Fetch, Order, Report, Task, order_key, report_key
from ckptsync.history.repository import Repository
from ckptsync.stores.base import Expect
from ckptsync.workspace.group import Group

WRITE_GAP: Final = 1.0
"""GCS takes about one write a second to a name. Only a node that would otherwise idle writes sooner."""
_BEAT: Final = 2.0
_SLOW_POLL: Final = 0.5


def poll_pause(group: Group, *, is_urgent: bool) -> float:
    return group.pace(0.1 if is_urgent else _SLOW_POLL, 100)


def patience(group: Group) -> float:
    """The silence after which either side stops counting on the other."""
    return 2 * (_BEAT + WRITE_GAP + poll_pause(group, is_urgent=False))


class Line:
    def __init__(self, repo: Repository, group: Group, rank: int, changed: Pulse) -> None:
        self.rank = rank
        self._client = repo.client
        self._group = group
        self._changed = changed
        self._link = repo.link
        self._epoch = repo.history.run.pointer.epoch
        self._order = Order(writer=repo.runtime.token(), seq=0, tasks={})
        self._numbers = itertools.count()
        self._asked: dict[int, tuple[Task, asyncio.Future[str | None]]] = {}
        self._unsettled: dict[int, tuple[str, int]] = {}
        """Tasks that the helper may be at: what each writes into, and the first order that had it."""
        self._news = Pulse()
        self._written_at = self._heard_at = float("-inf")
        self._seq_heard = 0
        self.is_absent = False
        """Until its next report."""

    @property
    def is_silent(self) -> bool:
        return steady_now() - self._heard_at > patience(self._group)

    @property
    def is_asked(self) -> bool:
        return bool(self._asked)

    def may_write_into(self, target: str) -> bool:
        """`target` is a loan, or an upload's id."""
        return any(target == each for each, _ in self._unsettled.values())

    async def ask(self, task: Task) -> str | None:
        """The receipt; or None if the helper could not do it, or it was taken back."""
        if self.is_absent:
            return None
        number, outcome = next(self._numbers), asyncio.Future[str | None]()
        self._asked[number] = task, outcome
        self.wake()
        try:
            return await outcome
        finally:
            del self._asked[number]

    def take_back(self) -> None:
        self.is_absent = True
        for number in self._asked:
            self._settle(number, None)
        self._changed.fire()

    def wake(self) -> None:
        self._news.fire()

    async def keep_attending(self, is_lending: Callable[[], bool], is_urgent: Callable[[], bool]) -> NoReturn:
        def has_business() -> bool:
            return bool(is_lending() or self._asked or self._order.tasks or (self._unsettled and not self.is_silent))

        while True:
            await self._news.until(lambda: is_lending() or self._asked)
            self._heard_at = steady_now()
            while has_business():
                await asyncio.sleep(poll_pause(self._group, is_urgent=is_urgent() or self._is_short_of_work()))
                with suppress(CkptsyncError):  # It shows as silence, and node 0 does the work.
                    await self._read()
                    await self._write()
            self._changed.fire()

    def _open_tasks(self) -> dict[int, Task]:
        return {number: task for number, (task, outcome) in self._asked.items() if not outcome.done()}

    def _is_short_of_work(self) -> bool:
        tasks = self._open_tasks()
        return len(tasks.keys() & self._order.tasks.keys()) < min(len(tasks), self._link.slots)

    async def _write(self) -> None:
        tasks, age = self._open_tasks(), steady_now() - self._written_at
        is_news = tasks.keys() != self._order.tasks.keys()
        if age >= _BEAT or (is_news and (age >= WRITE_GAP or not tasks or self._is_short_of_work())):
            self._order = order = self._order.but(seq=self._order.seq + 1, tasks=tasks)
            for number, task in tasks.items():
                self._unsettled.setdefault(number, (task.loan if isinstance(task, Fetch) else task.upload, order.seq))
            self._written_at = steady_now()
            await self._client.write(order_key(self._epoch, self.rank), order.encode(), Expect.ANYTHING)

    async def _read(self) -> None:
        if not self._unsettled and self._seq_heard == self._order.seq:
            return
        report = await self._client.load_message(Report, report_key(self._epoch, self.rank))
        if report is None or report.writer != self._order.writer:
            return
        if report.seq > self._seq_heard:
            self._seq_heard, self._heard_at, self.is_absent = report.seq, steady_now(), False
        for number, receipt in report.done.items():
            self._settle(number, receipt)
        busy = set(report.busy)
        self._unsettled = {n: each for n, each in self._unsettled.items() if each[1] > report.seq or n in busy}
        self._changed.fire()

    def _settle(self, number: int, receipt: str | None) -> None:
        if number in self._asked and not (outcome := self._asked[number][1]).done():
            outcome.set_result(receipt)
