"""A run's destination, for those who use its checkpoints."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Final, Literal, Self, SupportsFloat, overload

from ckptsync.api.arguments import Place, ask_of, settings_of, several, step_of, timeout_of
from ckptsync.api.checkpoint import Checkpoint
from ckptsync.api.engine import Engine
from ckptsync.daemon.reader import Reader
from ckptsync.errors import NoCheckpoint, NotSafe, UsageError
from ckptsync.format.health import Mark
from ckptsync.format.pointer import Entry, Timing
from ckptsync.format.run import Run
from ckptsync.history import ending, evaluators, health, tags
from ckptsync.history.choose import Ask, find
from ckptsync.history.ending import WriterState
from ckptsync.history.heartbeat import last_of
from ckptsync.history.ordering import Setback
from ckptsync.history.repair import repair
from ckptsync.manage import survey
from ckptsync.manage.check import problems
from ckptsync.manage.finding import require_run
from ckptsync.manage.survey import RunSummary
from ckptsync.retention import pruning
from ckptsync.retention.policy import Policy, Reasons
from ckptsync.workspace.state import run_directory

if TYPE_CHECKING:
    from ckptsync.manage.copy_run import Copied
    from ckptsync.manage.removal import Deletion
    from ckptsync.manage.usage import Usage

_POLL: Final = 1.0
_DEEPEST: Final = 64


@dataclass(frozen=True)
class Status:
    latest: Checkpoint | None
    ended: bool
    writer: WriterState
    """`running`, `stopped`, or `silent` if it was killed or cut off."""
    lag_seconds: float
    """The age of the oldest change that was not yet safe, when the writer was last heard from.

    A `silent` writer's lag is unknown, and this is then the most that it can be.
    """
    missing_nodes: tuple[int, ...]
    """The ranks that a commit is waiting for."""
    commits: Timing
    """From a save being seen finished to its commit, over the whole run: count, mean, minimum, maximum, total."""
    restores: Timing
    """The same for each resume from a stored checkpoint."""
    went_back_from: Checkpoint | None = None
    """The higher checkpoint, if the step has gone backwards and nobody has rolled the run back."""


class Destination:
    """The stored side of a run: `Destination("s3://bucket/prefix")`.

    `settings` are the command line's, such as `endpoint_url="..."`, and beat the CKPTSYNC_ variables, which also give
    the default `url`. Every call reads the destination afresh, and blocks. It may be shared by threads, and pickled.
    """

    def __init__(self, url: Place | None = None, **settings: object) -> None:
        self._engine = Engine(settings_of(url, settings))

    @classmethod
    def _on(cls, engine: Engine) -> Self:
        destination = cls.__new__(cls)
        destination._engine = engine
        return destination

    def __repr__(self) -> str:
        return f"Destination({self.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End its thread and its worker processes now, and not when it is collected. A later call starts them anew."""
        self._engine.close()

    @property
    def url(self) -> str:
        return str(self._engine.location)

    def checkpoints(self) -> list[Checkpoint]:
        """All that are committed, oldest first, with those that a rollback has abandoned."""
        run = self._run()
        return [self._wrap(entry) for entry in (run.oldest_first if run else ())]

    @overload
    def latest(self, *, healthy: bool | None = None, missing_ok: Literal[False] = False) -> Checkpoint: ...
    @overload
    def latest(self, *, healthy: bool | None = None, missing_ok: bool) -> Checkpoint | None: ...
    def latest(self, *, healthy: bool | None = None, missing_ok: bool = False) -> Checkpoint | None:
        """The one that a trainer would resume from. `missing_ok` gives None for none, never for an outage.

        With `healthy`, by default the setting of that name, the newest whose save is not unhealthy.
        """
        return self._find(Ask(healthy=self._engine.settings.healthy if healthy is None else healthy), missing_ok)

    @overload
    def best(self, by: str, *, missing_ok: Literal[False] = False) -> Checkpoint: ...
    @overload
    def best(self, by: str, *, missing_ok: bool) -> Checkpoint | None: ...
    def best(self, by: str, *, missing_ok: bool = False) -> Checkpoint | None:
        """`by` is `METRIC:min` or `METRIC:max`. A tie goes to the earlier one. It is never an unhealthy one."""
        return self._find(Ask.of(best=by), missing_ok)

    @overload
    def get(
        self,
        step: int | None = None,
        *,
        name: str | None = None,
        tag: str | None = None,
        missing_ok: Literal[False] = False,
    ) -> Checkpoint: ...
    @overload
    def get(
        self, step: int | None = None, *, name: str | None = None, tag: str | None = None, missing_ok: bool
    ) -> Checkpoint | None: ...
    def get(
        self, step: int | None = None, *, name: str | None = None, tag: str | None = None, missing_ok: bool = False
    ) -> Checkpoint | None:
        """The newest of that step, or whose path or id is `name`; or the one that has `tag`."""
        return self._find(ask_of(step, name, tag), missing_ok)

    def restore(
        self,
        directory: Place,
        checkpoint: Checkpoint | None = None,
        *,
        everything: bool = False,
        only: str | Iterable[str] = (),
    ) -> Path | None:
        """Download the run as it was at `checkpoint`, by default the latest, with trainer pointers and loose files.

        Gives the checkpoint's local path, or None if the run has none yet. `everything` adds all other checkpoints.
        """
        if not isinstance(checkpoint, Checkpoint | None):  # Step 0 would pass for None, and give the latest.
            raise UsageError(f"`checkpoint` must be a Checkpoint, such as `get(step)` gives, not {checkpoint!r:.100}")
        place, ask = run_directory(directory), Ask(checkpoint=checkpoint.id if checkpoint else None)
        patterns, ask = several("only", only), replace(ask, healthy=self._engine.settings.healthy)
        entry = self._engine.run(lambda source: source.restore(place, ask, everything=everything, only=patterns))
        return place / entry.path if entry else None

    def follow(
        self,
        consumer: str | None = None,
        *,
        newest: bool = False,
        retry_failed: bool = False,
        timeout: float | None = None,
    ) -> Iterator[Checkpoint]:
        """Each checkpoint as it commits, earlier ones first, until the run has ended.

        It leaves out what `consumer` has marked with `Checkpoint.ack` or `fail`, so a restart carries on. `newest`
        skips all but each series' newest. After `timeout` seconds with nothing new it raises `NoCheckpoint`.
        """
        name, patience = None if consumer is None else evaluators.check_consumer(consumer), timeout_of(timeout)
        feed = evaluators.Feed(name, newest, retry_failed)
        call = self._engine.amend if name and newest else self._engine.run

        def deliver() -> Iterator[Checkpoint]:
            while entry := call(lambda source: feed.next(source.history, self._poll, patience)):
                yield self._wrap(entry, name)

        return deliver()

    def ack(
        self,
        consumer: str,
        step: int | None = None,
        *,
        name: str | None = None,
        tag: str | None = None,
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> None:
        """`Checkpoint.ack`, by step or by path or id. Raises `UsageError` if that could mean several."""
        ask = ask_of(step, name, tag)
        if not ask:
            raise UsageError("say which checkpoint is done: give its step, its path or id, or a tag")
        save = self._engine.run(lambda source: evaluators.to_acknowledge(source.history, ask, consumer))
        if isinstance(save, Entry):
            self._wrap(save).ack(metrics, consumer=consumer)
        elif consumer not in save.acks:
            self._engine.log.warning(evaluators.PRUNED_FIRST, checkpoint=save.path)

    def mark(
        self, verdict: Mark | None, step: int | None = None, *, name: str | None = None, tag: str | None = None
    ) -> list[Checkpoint]:
        """Call a checkpoint `"bad"` or `"good"`, whatever the scan found; or with None, go by the scan again.

        It marks all of that step, or the newest of that path or id, with the rest of their saves, and gives them.
        """
        if verdict not in ("good", "bad", None):
            raise UsageError(f'`verdict` must be "good", "bad" or None, not {verdict!r:.100}')
        if not (ask := ask_of(step, name, tag)):
            raise UsageError("say which checkpoint to mark: give its step, its path or id, or a tag")
        return list(map(self._wrap, self._engine.amend(lambda source: health.mark(source.history, ask, verdict))))

    def wait(
        self,
        step: int | None = None,
        consumers: str | Iterable[str] = (),
        *,
        tag: str | None = None,
        timeout: float | None = None,
    ) -> Checkpoint | None:
        """Block until `step` is committed, and acknowledged by all `consumers`. None if it has since been pruned.

        Raises `NoCheckpoint` after `timeout` seconds, or if the run ends without it. With `tag`, it waits for that.
        """
        if (step is None) == (tag is None):
            raise UsageError("say what to wait for: give a step or a tag")
        number = tags.check_tag(tag) if step is None else step_of(step)
        names = [evaluators.check_consumer(name) for name in several("consumers", consumers)]
        patience = timeout_of(timeout)
        save = self._engine.run(lambda source: evaluators.wait(source.history, number, names, self._poll, patience))
        return self._wrap(save) if isinstance(save, Entry) else None

    def finish(self, *, timeout: float | None = None) -> None:
        """Mark the run as ended, so that `follow` returns. It first waits for a running watcher to catch up."""
        self._engine.amend(lambda source: ending.finish(source.history, timeout_of(timeout)))

    def prune(
        self,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: str | Iterable[str] = (),
        wait_for: str | Iterable[str] = (),
        wait: bool = True,
        dry_run: bool = False,
    ) -> list[Checkpoint]:
        """Remove the checkpoints that no rule keeps, and give them. It is safe beside a running watcher.

        With `wait=False` it does not keep those that the watcher's own `wait_for` is holding.
        """
        given = {"keep_last": keep_last, "keep_every": keep_every, "keep_best": keep_best, "wait_for": wait_for}
        given = {name: value for name, value in given.items() if value not in (None, ())}
        checked = settings_of(None, given)
        policy = Policy.of(replace(self._engine.settings, **{name: getattr(checked, name) for name in given}))
        return self._prune(policy, wait=wait, dry_run=dry_run)[0]

    def _prune(self, policy: Policy, *, wait: bool, dry_run: bool) -> tuple[list[Checkpoint], Reasons]:
        call = self._engine.run if dry_run else self._engine.amend
        done = call(lambda source: pruning.prune(source.history, policy, heeds_writer=wait, dry_run=dry_run))
        return [self._wrap(entry) for entry in sorted(done.removed, key=lambda entry: entry.rank)], done.reasons

    def remove(
        self,
        step: int | None = None,
        *,
        name: str | None = None,
        tag: str | None = None,
        whole_save: bool = False,
        dry_run: bool = False,
    ) -> list[Checkpoint]:
        """Remove every checkpoint of that step, path or id, and give them. Never the latest, nor one that a tag keeps.

        `whole_save` adds the checkpoints that were saved with them.
        """
        if not (ask := ask_of(step, name, tag)):
            raise UsageError("say which checkpoint to remove: give its step, its path or id, or a tag")
        call = self._engine.run if dry_run else self._engine.amend
        return list(
            map(
                self._wrap,
                call(lambda source: pruning.remove(source.history, ask, whole_save=whole_save, dry_run=dry_run)),
            )
        )

    def _remove_these(self, shown: Iterable[Checkpoint]) -> list[Checkpoint]:
        """No more than a person has agreed to, whatever has been committed since."""
        ids = {each.id for each in shown}
        return list(map(self._wrap, self._engine.amend(lambda source: pruning.remove_by_id(source.history, ids))))

    def delete(self, *, dry_run: bool = False) -> "Deletion":
        """Delete the whole run, without asking. It refuses one that has a live writer or a tag."""
        from ckptsync.manage.removal import delete_run

        call = self._engine.run if dry_run else self._engine.amend
        return call(lambda source: delete_run(source.history, dry_run=dry_run))

    def tag(self, tag: str, step: int | None = None, *, name: str | None = None, move: bool = False) -> Checkpoint:
        """Keep the latest checkpoint, or that of a step, path or id, for ever, with the rest of its save.

        `move` takes the tag from another checkpoint that has it.
        """
        checked, ask = tags.check_tag(tag), ask_of(step, name)
        return self._wrap(self._engine.amend(lambda source: tags.tag(source.history, checked, ask, move=move)))

    def untag(self, tag: str) -> Checkpoint:
        """Gives the checkpoint that had it, which retention may now remove."""
        checked = tags.check_tag(tag)
        return self._wrap(self._engine.amend(lambda source: tags.untag(source.history, checked)))

    def tags(self) -> dict[str, Checkpoint]:
        run = self._engine.run(lambda source: require_run(source.history))
        return {tag: self._wrap(run.tagged[tag]) for tag in sorted(run.tagged)}

    def copy_to(
        self, target: "Place | Destination", step: int | None = None, *, name: str | None = None, tag: str | None = None
    ) -> "Copied":
        """Copy the whole run; or with a step, path, id or tag, make a new run that starts from that save.

        Give a `Destination` as `target` if it needs settings of its own.
        """
        from ckptsync.api import copying

        ours, ask = self._engine.settings, ask_of(step, name, tag)
        theirs = (
            target._engine.settings
            if isinstance(target, Destination)
            else copying.target_settings(ours, os.fspath(target))
        )
        return self._engine.run(lambda source: copying.copy_run(source.client, ours, theirs, ask))

    def runs(self, *, depth: int = survey.DEPTH) -> list[RunSummary]:
        """The runs at this destination or below it, by name, down to `depth` folders."""
        if not (isinstance(depth, int) and 0 <= depth <= _DEEPEST):
            raise UsageError(f"`depth` must be a whole number from 0 to {_DEEPEST}, not {depth!r:.100}")
        return self._engine.run(lambda source: survey.find_runs(source.client, depth))

    def usage(self) -> "Usage":
        """The bytes that the run holds in its bucket. It lists every object."""
        from ckptsync.manage.usage import usage_of

        return self._engine.run(lambda source: usage_of(source.history))

    def check(self, *, max_age: float | None = None) -> None:
        """Raise `NotSafe` if the writer is silent or stopped unsafe, or the last save is over `max_age` seconds old."""
        limit = timeout_of(max_age)

        async def look(source: Reader) -> list[str]:
            run = await require_run(source.history)
            return list(problems(run, await last_of(source.client, run.pointer), source.runtime.now(), limit))

        if found := self._engine.run(look):
            raise NotSafe(f"{self.url}: {'; '.join(found)}")

    def repair(self) -> bool:
        """Build a deleted or damaged pointer again from the manifests. False if it was sound."""

        async def rebuild(source: Reader) -> bool:
            await source.history.client.retrying("probe", source.history.client.runtime.probe)
            return await repair(source.history)

        return self._engine.run(rebuild)

    def clear_leftovers(self, *, dry_run: bool = False) -> dict[str, int]:
        """Delete all under `_epochs/`: unfinished saves, and loose files that were replaced. Gives each key's size."""
        return self._engine.run(lambda source: pruning.clear_leftovers(source.history.client, dry_run=dry_run))

    def status(self) -> Status:
        """Raises `NoCheckpoint` if nothing has been synced yet."""

        async def read(source: Reader) -> Status:
            client, run = source.history.client, await require_run(source.history)
            beat = await last_of(client, run.pointer)
            return Status(
                latest=self._wrap(run.latest) if run.latest else None,
                ended=run.has_ended,
                writer=ending.writer_state(beat, client.runtime.now()),
                lag_seconds=beat.lag_at_most(client.runtime.now()) if beat else 0.0,
                missing_nodes=beat.missing_nodes if beat else (),
                commits=run.pointer.commits,
                restores=run.pointer.restores,
                went_back_from=self._wrap(setback.higher) if (setback := Setback.of(run)) else None,
            )

        return self._engine.run(read)

    @property
    def _poll(self) -> float:
        settings = self._engine.settings
        return settings.poll if "poll" in settings.given else _POLL

    def _run(self) -> Run | None:
        return self._engine.run(lambda source: source.history.refresh())

    def _why_empty(self) -> str:
        run = self._engine.last_read
        hint = run.half_done if run else self._engine.run(lambda source: survey.parent_hint(source.client))
        return hint or f"{self.url} has no checkpoint yet"

    def _wrap(self, entry: Entry, consumer: str | None = None) -> Checkpoint:
        return Checkpoint._of(entry, self._engine, consumer)

    def _find(self, ask: Ask, missing_ok: bool) -> Checkpoint | None:
        try:
            return self._wrap(find(self._run(), ask, self._engine.location))
        except NoCheckpoint:
            if missing_ok:
                return None
            raise


def runs(prefix: Place | None = None, *, depth: int = survey.DEPTH, **settings: object) -> list[RunSummary]:
    """The runs below a bucket, a prefix or a directory. `settings` are as for `Destination`."""
    with Destination(prefix, **settings) as parent:
        return parent.runs(depth=depth)
