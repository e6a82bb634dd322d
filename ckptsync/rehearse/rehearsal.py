"""The two starts of a rehearsal."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Final, NoReturn

from ckptsync.base import paths
from ckptsync.base.log import log
from ckptsync.base.tasks import Pulse, race
from ckptsync.daemon.reader import reader
from ckptsync.disk.excludes import compile_excludes, final_name
from ckptsync.disk.files import Disk
from ckptsync.disk.scanner import Scanner
from ckptsync.errors import Damaged
from ckptsync.format.manifest import Manifest
from ckptsync.format.pointer import Entry
from ckptsync.history.pointer_store import History
from ckptsync.rehearse import advice, counters
from ckptsync.rehearse.counters import Move, kind_of
from ckptsync.rehearse.outcome import Evidence, Outcome, judge
from ckptsync.rehearse.stage import Stage, Start, staged
from ckptsync.rehearse.witness import Restart, Witness, is_write
from ckptsync.settings import Settings

# With one, a trainer that starts again from step 0 would next save the very step that came back, and look no worse.
_SAVES_BEFORE_THE_KILL: Final = 2
_TICK: Final = 0.1


async def rehearse(run_dir: Path, argv: Sequence[str], settings: Settings, timeout: float, *, keep: bool) -> Outcome:
    with staged(run_dir, settings, keep=keep) as stage, reader(Settings(dest=str(stage.bucket))) as stored:
        rehearsal = _Rehearsal(stage, stored.history, asyncio.get_running_loop().time() + timeout)
        log.info("rehearsal: starting the command, to let it save twice")
        async with stage.started(argv) as start:
            outcome = await rehearsal.until_the_third_save(start)
        await rehearsal.read_commits()
        guesses = rehearsal.advice(settings)
        if outcome is None:
            log.info("rehearsal: killed the command and ckptsync; wiping the directory, and starting both again")
            stage.wipe()
            async with stage.started(argv) as start:
                outcome = await rehearsal.until_the_next_save(start)
        return replace(outcome, advice=(*outcome.advice, *guesses))


class _Rehearsal:
    def __init__(self, stage: Stage, history: History, deadline: float) -> None:
        self._stage = stage
        self._root = str(stage.run_dir)
        self._history = history
        self._deadline = deadline
        self._commits: dict[str, tuple[Entry, Manifest]] = {}
        self._committed = Pulse()
        self._has_missed_events = False
        self._turns: dict[str, int] = {}
        """The order in which the files were last written."""

    async def until_the_third_save(self, start: Start) -> Outcome | None:
        """None once it is time for the kill."""
        turns, is_saving = itertools.count(), asyncio.Event()
        names: set[str] = set()

        def hear(event: str, path: str) -> None:
            if is_write(event):
                self._turns[path] = next(turns)
                name = paths.name(path)
                if names and not is_saving.is_set() and (kind_of(name) in names or final_name(name) is not None):
                    log.info("rehearsal: the command is saving again", file=path)
                    is_saving.set()

        async def saving() -> None:
            await self._committed.until(lambda: len(self._saves()) >= _SAVES_BEFORE_THE_KILL)
            saves = self._saves()
            parts = (save for entry, save in self._commits.values() if entry.lead == saves[-1].id)
            files = (file for save in (saves[-1], *parts) for file in save.files if file.kind == "file")
            names.update(kind_of(paths.name(file.path)) for file in files)
            # Some filesystems give no events, and some trainers never use a name twice.
            await race(is_saving.wait(), self._committed.until(lambda: len(self._saves()) > len(saves) + 1))

        code = await self._attend(start, hear, saving)
        await self.read_commits()
        count = len(self._saves())
        if code is None and count >= _SAVES_BEFORE_THE_KILL and not self._is_overdue:
            return None
        stored = f"{count} save{'s' * (count != 1)} stored"
        if code:
            return Outcome("CANNOT TELL", f"the command exited with {code} at its first start; its output is above")
        if code == 0:
            reason = f"the command ended before it could be killed in a save, with {stored}"
            way_on = "Let it train for longer: for five saves or more, a few seconds apart."
        else:
            reason = f"the time ran out with {stored}"
            way_on = "Have it save more often, or give a longer --timeout."
        return Outcome("CANNOT TELL", reason, (way_on if count else advice.for_no_saves(self._sizes()),))

    async def until_the_next_save(self, start: Start) -> Outcome:
        earlier = dict(self._commits)
        old_paths = {entry.path for entry, _ in earlier.values()}
        run = self._history.run.settled
        point = next((entry for entry in reversed(run.live) if entry.path == start.resume_from), None)
        if point is None:
            return Outcome("FAILED", "the command's saves were stored, and `resume` found none of them to go on from")
        # Lightning's last.ckpt and its newest numbered file are one save, and it reads just one of them.
        same_step = (entry for entry in run.newest_by_name.values() if entry.step == point.step is not None)
        twins = {entry.id for entry in (*run.whole_save(point), *same_step)}
        saves = [manifest for entry, manifest in earlier.values() if entry.id in twins]
        files = {file.path: (save.path, file.size) for save in saves for file in save.files if file.kind == "file"}
        restart = Restart(self._root, files, {save.path for save in saves if save.step is not None})

        def later() -> list[Entry]:
            new = (entry for entry, _ in self._commits.values() if entry.id not in earlier and not entry.lead)
            new = (entry for entry in new if entry.role == point.role)
            return sorted(new, key=lambda entry: entry.rank)

        def move() -> Move | None:
            # A name that nothing foretold, such as one with a hash, has only the step that ckptsync gave it.
            steps = (entry.step for entry in later() if entry.path not in old_paths)
            step = next((step for step in steps if step not in (None, point.step)), None)
            fallback = None if step is None or point.step is None else Move("step", point.step, step)
            return counters.most_telling(restart.moves.values()) or fallback

        def is_decided() -> bool:
            if later():
                restart.stop_counting_reads()
            if found := move():
                return found.after < found.before or bool(later())
            # Some trainers begin by saving again the step that they loaded.
            return len(later()) >= (2 if restart.read & files.keys() else 1)

        async def decided() -> None:
            while not is_decided():
                await race(self._committed.wait(), restart.changed.wait())

        code = await self._attend(start, restart.hear, decided)
        await self.read_commits()
        read = restart.read & files.keys()
        loaded = {files[path][0] for path in read}
        others = {save.path for _, save in earlier.values() if any(file.path in restart.read for file in save.files)}
        is_blind = self._has_missed_events or (bool(later()) and not restart.has_heard_writes)
        return judge(
            Evidence(
                checkpoint=point.path if point.path in loaded or not loaded else min(loaded),
                read=None if is_blind and not read else read,
                unread=[path for path, (save, size) in files.items() if save in loaded and size and path not in read],
                others_read=others - {save.path for save in saves},
                move=move(),
                has_saved=bool(later()),
                exit_code=code,
            )
        )

    def advice(self, settings: Settings) -> list[str]:
        if not (saves := self._saves()) or settings.layout:
            return []
        beside = [[entry.path for entry, _ in self._commits.values() if entry.lead == save.id] for save in saves]
        always = [path for path in beside[-1] if all(kind_of(path) in map(kind_of, each) for each in beside)]
        return list(advice.for_saves(saves, always, self._turns, settings.settle))

    async def read_commits(self) -> None:
        run = await self._history.refresh()
        for entry in run.oldest_first if run else ():
            if entry.held or entry.abandoned:
                self._commits.pop(entry.id, None)
                continue
            with suppress(Damaged):  # A name that is written over has been pruned since the pointer was read.
                known = self._commits.get(entry.id)
                self._commits[entry.id] = entry, known[1] if known else await self._history.manifest(entry)
        self._committed.fire()

    async def _attend(
        self, start: Start, hear: Callable[[str, str], None], enough: Callable[[], Awaitable[None]]
    ) -> int | None:
        """Lets the command go. Gives its exit code, if it ends before there is enough to go by and the time is up."""

        async def keep_reading_commits() -> NoReturn:
            while True:
                await self.read_commits()
                await asyncio.sleep(_TICK)

        with closing(Witness(self._root, hear)) as witness:
            start.release()
            time_left = asyncio.sleep(self._deadline - asyncio.get_running_loop().time())
            code: int | None = await race(
                start.command.exited(), enough(), time_left, keep_reading_commits(), witness.keep_listening()
            )
            self._has_missed_events = witness.has_missed_some
        return code

    @property
    def _is_overdue(self) -> bool:
        return asyncio.get_running_loop().time() >= self._deadline

    def _saves(self) -> list[Manifest]:
        """Of the series that has the most, oldest first. A save that was mended counts once."""
        by_series: dict[str, dict[object, Manifest]] = defaultdict(dict)
        for entry, manifest in sorted(self._commits.values(), key=lambda commit: commit[0].rank):
            if (latest := self._history.run.latest) and entry.role == latest.role and not entry.lead:
                by_series[entry.series][entry.id if entry.step is None else (entry.path, entry.step)] = manifest
        return list(max(by_series.values(), key=len, default={}).values())

    def _sizes(self) -> dict[str, int]:
        nodes = Scanner(Disk(), self._root, compile_excludes()).scan(0).nodes
        return {path: node.size for path, node in nodes.items() if node.kind == "file"}
