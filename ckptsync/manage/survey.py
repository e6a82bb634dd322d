"""Finds the runs below a prefix. It walks folders, and never enters a run, so a run's size costs nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Final, TypeVar, cast

from ckptsync.base.log import log
from ckptsync.base.tasks import each
from ckptsync.errors import CkptsyncError, UsageError
from ckptsync.format.health import HealthState
from ckptsync.history.ending import WriterState, writer_state
from ckptsync.history.heartbeat import last_of
from ckptsync.history.pointer_store import History
from ckptsync.stores.base import Denied, Listed, NoBucket, Stat, Store, StoreError
from ckptsync.transfer.client import GaveUp, StoreClient

T = TypeVar("T")

DEPTH: Final = 4
MOST_FOLDERS: Final = 100_000
_FOLDERS_FOR_A_HINT: Final = 64
_DEPTH_OF_A_HINT: Final = 3


@dataclass(frozen=True)
class RunSummary:
    """One row of `ckptsync runs`."""

    name: str
    """Its path below the prefix; `.` for the prefix itself."""
    url: str
    latest: str | None = None
    """The latest checkpoint's path."""
    step: int | None = None
    committed_at: datetime | None = None
    writer: WriterState | None = None
    host: str | None = None
    ended: bool = False
    health: HealthState | None = None
    checkpoints: int = 0
    size: int = 0
    """Of its checkpoints. `Destination.usage` counts everything."""
    tags: tuple[str, ...] = ()
    problem: str | None = None
    """Why it cannot be read, or used as it is."""


@dataclass
class Survey:
    runs: list[RunSummary] = field(default_factory=list)
    too_deep: list[str] = field(default_factory=list)
    """The folders that were not looked into."""
    is_cut_short: bool = False


async def find_runs(client: StoreClient, depth: int = DEPTH) -> list[RunSummary]:
    found = await _survey(client, depth, MOST_FOLDERS)
    if found.is_cut_short:
        raise UsageError(f"{client.location} has over {MOST_FOLDERS} folders; give a longer prefix, or a lower --depth")
    if found.too_deep:
        said = f"folders over {depth} deep were not searched; --depth goes further"
        log.warning(said, folders=len(found.too_deep), such_as=found.too_deep[0])
    return sorted(found.runs, key=lambda run: run.name)


async def parent_hint(client: StoreClient) -> str | None:
    """For a destination that has no run of its own: where to go, if a quick look finds some below it."""
    try:
        found = await _survey(client, _DEPTH_OF_A_HINT, _FOLDERS_FOR_A_HINT)
    except StoreError:
        return None
    if not found.runs:
        return None
    where = client.location
    return f"{where} is not a run, but holds runs, such as {found.runs[0].name!r}; `ckptsync runs {where}` lists them"


async def _survey(client: StoreClient, depth: int, most: int) -> Survey:
    found = Survey()

    async def visit(folder: str) -> list[str]:
        try:
            if summary := await _summary(_ClientBelow(client, folder), folder.rstrip("/") or "."):
                found.runs.append(summary)
                return []
            names = await client.request("list", lambda store: store.folders(folder))
        except Denied as error:
            if not folder:
                raise
            log.warning("passing over a folder that may not be read", folder=folder, cause=str(error))
            return []
        return [f"{folder}{name}/" for name in names if name not in (".ckptsync", ".", "..")]

    level = [""]
    for _ in range(depth + 1):
        found.is_cut_short |= len(level) > most
        visited, most = level[:most], max(0, most - len(level))
        level = [folder for below in await each(visited, visit, client.link.slots) for folder in below]
    found.too_deep = level
    return found


async def _summary(client: StoreClient, name: str) -> RunSummary | None:
    url = str(client.location)
    try:
        if (run := await History(client).refresh()) is None:
            return None
        beat = await last_of(client, run.pointer)
    except (GaveUp, Denied, NoBucket):
        raise
    except CkptsyncError as error:  # One damaged run must not hide the others.
        return RunSummary(name, url, problem=str(error))
    latest = run.latest
    return RunSummary(
        name,
        url,
        latest=latest.path if latest else None,
        step=latest.step if latest else None,
        committed_at=datetime.fromtimestamp(latest.committed_at, UTC) if latest else None,
        writer=writer_state(beat, client.runtime.now()),
        host=beat.host if beat else None,
        ended=run.has_ended,
        health=(run.unhealthy_part(latest) or latest).health_state if latest else None,
        checkpoints=len(run.entries),
        size=sum(entry.size for entry in run.entries),
        tags=tuple(sorted(run.tagged)),
        problem=run.half_done,
    )


class _ClientBelow(StoreClient):
    """Reads a destination below another through that one's connections. A client for each would cost a handshake."""

    def __init__(self, outer: StoreClient, folder: str) -> None:
        location = outer.location.below(folder.rstrip("/")) if folder else outer.location
        super().__init__(outer.runtime, location, outer.progress, outer.patience)
        self._outer, self._folder = outer, folder

    async def request(self, op: str, call: Callable[[Store], T], *, essential: bool = True) -> T:
        return await self._outer.request(op, lambda store: call(cast(Store, _StoreBelow(store, self._folder))))


@dataclass(frozen=True)
class _StoreBelow:
    """As much of a `Store` as reading a pointer takes."""

    store: Store
    folder: str

    def get(self, key: str, offset: int, length: int) -> tuple[bytes, Stat]:
        return self.store.get(self.folder + key, offset, length)

    def list(self, prefix: str) -> tuple[Listed, ...]:
        listed = self.store.list(self.folder + prefix)
        return tuple(Listed(item.key.removeprefix(self.folder), item.size) for item in listed)
