"""Node 0's side of a group's commit: it offers saves, and gathers and checks the other nodes' parts."""

import asyncio
from collections.abc import Collection, Mapping
from typing import Final, Literal, NoReturn

from ckptsync.base.log import log
from ckptsync.base.tasks import Pulse, each, steady_now, wait_at_most
from ckptsync.errors import CkptsyncError, Damaged
from ckptsync.format import keys, messages
from ckptsync.format.messages import Call, Cannot, Offer, Offers, Part, answer_key
from ckptsync.history.polling import idle_pause
from ckptsync.history.repository import Repository
from ckptsync.nodes.joining import WIDTH
from ckptsync.nodes.window import offer_of
from ckptsync.settings import NodeSettings
from ckptsync.stores.base import Expect, Stat
from ckptsync.transfer.client import StoreClient
from ckptsync.transfer.jobs import SourceChanged
from ckptsync.upload.admission import Admission
from ckptsync.upload.attempt import Attempt, StartOver
from ckptsync.upload.backlog import Waiting
from ckptsync.upload.early.ids import ComingSaves
from ckptsync.workspace.group import Group, named
from ckptsync.workspace.workspace import Workspace

_MOST_OFFERED: Final = 16
_MOST_TAKEN: Final = 64
_FIRST_POLL: Final = 0.05
_LAST_POLL: Final = 1.0


class MissingPart(CkptsyncError):
    """A node has not stored its part. It may yet."""


class LostPart(MissingPart):
    """A node no longer has its part."""


class Node0:
    def __init__(
        self,
        repo: Repository,
        workspace: Workspace,
        settings: NodeSettings,
        admission: Admission,
        coming: ComingSaves,
        changed: Pulse,
    ) -> None:
        self._repo = repo
        self._workspace = workspace
        self._settings = settings
        self._client = repo.client
        self._admission = admission
        self._coming = coming
        self._changed = changed
        self._offers: dict[Waiting, Offer] = {}
        self._call: Call | None = None
        self._paired: tuple[str, set[int]] = ("", set())
        self._written: Offers | None = None
        self._turn = asyncio.Lock()
        self.state: Literal["open", "draining", "closed"] = "open"

    async def keep_offering(self) -> NoReturn:
        """Written anew at each heartbeat too, as a sign of life, and because an older write may land after a newer."""
        while True:
            await self._write()
            is_outdated = self._changed.until(lambda: self._current() != self._written)
            await wait_at_most(self._settings.heartbeat, is_outdated)

    async def close(self) -> None:
        self.state = "closed"
        await self._write()

    async def gather(self, waiting: Waiting, attempt: Attempt) -> dict[int, Part]:
        """The parts of all nodes that have one. May be cancelled, and taken up again."""
        by_size = sorted(waiting.nodes, key=lambda path: (path not in waiting.save.markers, -waiting.nodes[path].size))
        offer = self._offer(waiting)
        self._call = Call(
            id=attempt.id, offer=offer, may_take_plain_names=attempt.is_fresh, taken=tuple(by_size[:_MOST_TAKEN])
        )
        self._changed.fire()
        answers, pause = _Answers(self._repo.client, self._workspace.group, self._settings, attempt.id), _FIRST_POLL
        while True:
            await asyncio.sleep(pause)
            pause = min(_LAST_POLL, pause * 1.3)
            await answers.hear()
            # The trainer has begun this name again, so another node's part may be of the second try.
            if not offer.is_reused and self._admission.is_overwritten(waiting):
                raise SourceChanged
            if offer.is_reused:
                await self._pair(waiting, attempt.id, answers)
            lacking = [path for path in lacks(waiting, answers.parts) if not self._workspace.excludes(path)]
            missing = answers.missing() or (answers.empty_handed() if lacking else [])
            self._repo.progress.missing_nodes = tuple(missing)
            if not missing and not lacking:
                return answers.parts
            await self._mind_silence(waiting, answers, missing, lacking)

    async def _pair(self, waiting: Waiting, save_id: str, answers: "_Answers") -> None:
        """Files of a reused name are one save only if ours were still on disk after the other node had chosen its own.

        No window of time can tell that: either node may have missed any number of saves.
        """
        if self._paired[0] != save_id:
            self._paired = (save_id, set())
        paired = self._paired[1]
        chosen = answers.at_work() - paired
        if chosen:
            await self._admission.fresh_scan()
        if not waiting.is_on_disk and (chosen or set(answers.missing()) - paired):
            raise SourceChanged
        paired |= chosen

    def withdraw(self) -> None:
        """Only once the save is committed or set aside, so that a node that reads no call finds it in the pointer."""
        self._call = None
        self._changed.fire()

    async def _mind_silence(
        self, waiting: Waiting, answers: "_Answers", missing: list[int], lacking: list[str]
    ) -> None:
        """A node that is at work may take as long as it needs. One that is not holds up no other checkpoint."""
        settings, pressing = self._settings, self._admission.backlog.pressing(self._repo.history.run)
        patience = settings.node_timeout
        if any(other is not waiting and not other.trouble for other in pressing):
            # A node needs its settle time, and a poll or two, before it can begin.
            group = self._workspace.group
            polls = 2 * group.pace(settings.heartbeat, 200) + max(settings.heartbeat, idle_pause(group.nodes, settings))
            patience = min(patience, self._workspace.settle + polls)
        silent = [rank for rank, seconds in (await answers.silences(missing)).items() if seconds > patience]
        if lacking and not answers.missing() and answers.age > patience:
            raise MissingPart(f"no node has {', '.join(lacking[:3])}, which its file list names")
        if silent:
            self._repo.progress.missing_nodes = tuple(silent)
            hint = "" if answers.parts or waiting.save.expects else " (if only node 0 saves, give --writers 0)"
            raise MissingPart(f"no part has come from {named(silent)}{hint}")

    def _offer(self, waiting: Waiting) -> Offer:
        if waiting not in self._offers:
            self._offers = {each: offer for each, offer in self._offers.items() if self._admission.backlog.holds(each)}
            began_ns, previous_ns = self._admission.timings.of(waiting)
            self._offers[waiting] = offer_of(
                waiting,
                began_ns=began_ns,
                previous_ns=previous_ns,
                is_reused=self._admission.is_reused(waiting),
                slack=self._settings.node_timeout,
            )
        return self._offers[waiting]

    def _current(self) -> Offers:
        run = self._repo.history.run
        queue = self._admission.backlog.by_priority(run)
        return Offers(
            beat="0",
            state=self.state,
            call=self._call,
            waiting=tuple(self._offer(each) for each in queue[:_MOST_OFFERED]),
            coming=self._coming.all,
            lists_all=len(queue) <= _MOST_OFFERED and not self._admission.is_expecting_any,
            seq=run.pointer.seq,
        )

    async def _write(self) -> None:
        async with self._turn:
            offers = self._current()
            key = keys.offers(self._repo.history.run.pointer.epoch)
            await self._client.write(key, offers.but(beat=self._client.runtime.token()).encode(), Expect.ANYTHING)
            self._written = offers


def lacks(waiting: Waiting, parts: Mapping[int, Part]) -> list[str]:
    """What the layout's file list names and no node has, at that size."""
    stored = {(path, node.size) for path, node in waiting.nodes.items()}
    stored |= {(member.path, member.size) for part in parts.values() for member in part.files}
    names = {path for path, _ in stored}
    expected = (waiting.save.expects or {}).items()
    return sorted(
        path for path, size in expected if (path not in names if size is None else (path, size) not in stored)
    )


class _Answers:
    """How the other nodes stand with one call."""

    def __init__(self, client: StoreClient, group: Group, settings: NodeSettings, save_id: str) -> None:
        self._client = client
        self._group = group
        self._settings = settings
        self._client = client
        self._id = save_id
        self._began = self._probed_at = steady_now()
        self._keys: set[str] = set()
        self._signs: dict[int, tuple[Stat | None, float]] = {}
        self.parts: dict[int, Part] = {}

    @property
    def age(self) -> float:
        return steady_now() - self._began

    def _has(self, rank: int, kind: messages.AnswerKind) -> bool:
        return answer_key(self._id, rank, kind) in self._keys

    async def hear(self) -> None:
        self._keys = {item.key for item in await self._client.list(keys.answers(self._id))}
        others = self._group.others
        for rank in (rank for rank in others if self._has(rank, "cannot")):
            said = await self._client.load_message(Cannot, answer_key(self._id, rank, "cannot"))
            if said and said.why == "gone":
                raise LostPart(f"{named([rank])} no longer has its part")
            raise StartOver
        await each([rank for rank in others if self._has(rank, "part") and rank not in self.parts], self._read, WIDTH)

    async def _read(self, rank: int) -> None:
        try:
            part = await self._client.load(Part, answer_key(self._id, rank, "part"))
        except Damaged as error:
            log.warning("a node's part is damaged; asking for it again", node=rank, cause=str(error))
            raise StartOver from error
        if part:
            self.parts[rank] = part.but(files=tuple(member.but(node=rank) for member in part.files))

    def at_work(self) -> set[int]:
        """The nodes that have chosen their files."""
        return {rank for rank in self._group.others if self._has(rank, "note")}

    def empty_handed(self) -> list[int]:
        return [rank for rank in self._group.others if rank not in self.parts]

    def missing(self) -> list[int]:
        """A node that said it had no files, and has since found some, is waited for."""
        return [rank for rank in self.empty_handed() if self._has(rank, "note") or not self._has(rank, "none")]

    async def silences(self, ranks: Collection[int]) -> dict[int, float]:
        """For how many seconds each has shown no sign of work on this call."""

        async def probe(rank: int) -> None:
            found = await self._client.stat(answer_key(self._id, rank, "busy"))
            if rank not in self._signs or found != self._signs[rank][0]:
                self._signs[rank] = (found, steady_now())

        if steady_now() - self._probed_at >= self._group.pace(self._settings.heartbeat, 200):
            await each([rank for rank in ranks if self._has(rank, "busy")], probe, WIDTH)
            self._probed_at = steady_now()
        return {rank: self._probed_at - self._signs.get(rank, (None, self._began))[1] for rank in ranks}
