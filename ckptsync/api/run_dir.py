"""Explicit saves. They are directories like any trainer's, so the watcher commits them by its one path."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import SupportsFloat

from ckptsync.api import staging
from ckptsync.api.arguments import Place, metrics_of, settings_of, step_of, timeout_of
from ckptsync.api.destination import Destination
from ckptsync.api.engine import Engine
from ckptsync.base import paths
from ckptsync.daemon import flush_requests
from ckptsync.disk.excludes import compile_excludes
from ckptsync.errors import NotSafe, UsageError
from ckptsync.format.pointer import Entry, Pruned
from ckptsync.format.verdict import Verdict
from ckptsync.workspace.state import default_destination, run_directory, state_root


class RunDir:
    """A run directory that a `ckptsync watch` or `ckptsync run` is syncing to `dest`. See also `Sidecar`.

    Give it the watcher's `state_dir`, if that has one. Only `Save.wait` reads the destination.
    """

    path: Path
    destination: Destination

    def __init__(self, path: Place, dest: Place | None = None, **settings: object) -> None:
        self.path = run_directory(path)
        self._settings = settings_of(dest, settings)
        where = self._settings.dest or str(default_destination(self.path))
        self._engine = Engine(replace(self._settings, dest=where))
        self.destination = Destination._on(self._engine)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r}, {self.destination.url!r})"

    @contextmanager
    def checkpoint(
        self, step: int | None = None, *, name: str | None = None, metrics: Mapping[str, SupportsFloat] | None = None
    ) -> Iterator["Save"]:
        """Write into `save.path`. If the block ends well that becomes `step-N`, or `name`; if not, nothing is left.

        It does not wait for the upload. A name that was saved in this way before is replaced.
        """
        number = None if step is None else step_of(step)
        name = self._checked(name, number)
        final, given = self.path / name, metrics_of(metrics)
        with staging.staged(final) as directory:
            save = Save(self, name, number, directory, given)
            yield save
            finished_ns = staging.seal(directory, name, number, metrics_of(save.metrics))
            staging.put_in_place(directory, final)
            save.path, save._finished_ns = final, finished_ns

    def hand_over(
        self,
        directory: Place,
        step: int | None = None,
        *,
        name: str | None = None,
        metrics: Mapping[str, SupportsFloat] | None = None,
        copy: bool = False,
    ) -> "Save":
        """Make a checkpoint of an existing directory, which may be deleted as soon as this returns.

        On one filesystem its files are hard-linked, so give `copy=True` if they will be written to again.
        """
        source = Path(os.path.realpath(os.path.expanduser(directory)))
        if not source.is_dir():
            raise UsageError(f"{source} is not a directory, so it cannot be handed over")
        with self.checkpoint(step, name=name, metrics=metrics) as save:
            if save.path.is_relative_to(source):
                raise UsageError(f"{source} holds the run directory, so it cannot be handed over to it")
            staging.take_tree(source, save.path, copy=copy)
        return save

    def flush(self, timeout: float | None = None) -> None:
        """Block until all that is finished now is safe, however it was written. Raises `NotSafe` otherwise."""
        require_safe(self._flush(timeout))

    def _flush(self, timeout: float | None) -> Verdict:
        return flush_requests.ask(state_root(self.path, self._settings.state_dir), self.path, timeout_of(timeout))

    def _checked(self, name: str | None, step: int | None) -> str:
        if name is None and step is None:
            raise UsageError("give the checkpoint a step, or a name")
        name = f"step-{step}" if name is None else os.fspath(name)
        if not paths.is_inside(name):
            raise UsageError(f"a checkpoint's name must be a plain path within the run directory, not {name!r}")
        if compile_excludes(self._settings.exclude)(f"{name}/"):
            raise UsageError(f"the name {name!r} is excluded from syncing, so it would never be stored; give another")
        return name


class Save:
    """One explicit save, and the way to wait for it."""

    path: Path
    """Inside the block, the directory to write into. After it, the checkpoint in the run directory."""
    step: int | None
    metrics: dict[str, SupportsFloat]
    """More may be added inside the block."""

    def __init__(self, run: RunDir, name: str, step: int | None, path: Path, metrics: Mapping[str, float]) -> None:
        self.path, self.step, self.metrics = path, step, dict(metrics)
        self._run = run
        self._name = name
        self._finished_ns: int | None = None

    def __repr__(self) -> str:
        return f"Save({str(self.path)!r}, step={self.step})"

    def wait(self, timeout: float | None = None) -> None:
        """Block until it is committed. Raises `NotSafe`, with the cause, if it will not be, or is not in time."""
        if self._finished_ns is None:
            raise UsageError("a save can be waited for only after its `with` block has ended well")
        if self._is_committed(self._finished_ns):
            return
        verdict = self._run._flush(timeout)
        if not self._is_committed(self._finished_ns, trusts_node_0=verdict.safe):
            why = next((each for each in verdict.findings if each.path == self._name and each.state != "safe"), None)
            other = f"it was replaced or deleted first, or the watcher does not sync to {self._run.destination.url}"
            raise NotSafe(f"NOT safe: {self.path} is not committed: {why or other}")

    def _is_committed(self, finished_ns: int, *, trusts_node_0: bool = False) -> bool:
        if (run := self._run._engine.run(lambda source: source.history.refresh())) is None:
            return False
        # A group's checkpoint is dated by node 0's part.
        is_undated = trusts_node_0 and len(run.pointer.members) > 1
        saves: list[Entry | Pruned] = [*run.entries, *run.pointer.pruned]
        return any(
            (save.path, save.step) == (self._name, self.step) and (is_undated or save.finished_ns >= finished_ns)
            for save in saves
        )


def require_safe(verdict: Verdict) -> None:
    if not verdict.safe:
        raise NotSafe("\n".join(verdict.unsafe_lines))
