"""Commands that run beside a trainer."""

import sys
from dataclasses import replace
from typing import Annotated

import typer

from ckptsync.cli.frame import command, conclude, print_path, shown_progress
from ckptsync.cli.options import SYNCING, WRITER, BestBy, Named, OptionalDest, RunDir, Step, Tagged, Timeout, duration
from ckptsync.errors import UsageError
from ckptsync.settings import JobSettings, Settings, names_in

_Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="[DEST] -- CMD", help="The destination, as for `watch`, then the trainer's command line."),
]
_Finished = Annotated[
    bool, typer.Option("--finished", help="Training has ended by itself, so its last save is whole as it is.")
]


@command(*names_in(JobSettings), *(name for name in SYNCING if name not in ("resume", "take_over")), drains=True)
def run(settings: Settings, run_dir: RunDir, words: _Words = None) -> None:
    """Resume, run a command with a watcher beside it, then drain.

    CMD finds its checkpoint in CKPTSYNC_RESUME_FROM, which is unset on a first start. Each signal reaches CMD once.
    The exit code is CMD's; if that is 0 but something finished is not safe, it is 5.
    """
    import asyncio
    import os
    import resource
    import signal

    from ckptsync.base import signals
    from ckptsync.daemon.notices import summary, telling
    from ckptsync.daemon.report import report
    from ckptsync.daemon.watcher import attached
    from ckptsync.format.verdict import Verdict
    from ckptsync.job.command import require_runnable
    from ckptsync.job.orphans import reap_as_init
    from ckptsync.job.schedulers import requeue_command
    from ckptsync.job.supervisor import Job, Supervisor
    from ckptsync.workspace.state import run_directory

    dest, argv = _split(words or [])
    settings = replace(settings, dest=settings.dest if dest is None else dest, take_over=None)
    if settings.stop_if_unhealthy and settings.no_health:
        raise UsageError("--stop-if-unhealthy needs the scan that --no-health turns off; leave one of them out")
    directory = run_directory(run_dir)
    require_runnable(argv[0], directory)
    requeue = requeue_command(os.environ) if settings.requeue else None
    job = Job(argv, resource.getrlimit(resource.RLIMIT_NOFILE)[0], requeue)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If our parent left it ignored, no exit status could be had.

    verdicts: list[Verdict] = []

    def conclude_attempt(verdict: Verdict) -> None:
        verdicts.append(verdict)
        report(settings, verdict)

    def end(code: int) -> tuple[int, str]:
        return code, " ".join([f"the job has ended with exit code {code}.", *map(summary, verdicts[-1:])])

    async def main() -> int:
        loop, reaping = asyncio.get_running_loop(), asyncio.ensure_future(reap_as_init())
        with shown_progress(settings, live=False) as progress:
            async with attached(directory, settings, progress, for_ever=True) as (repo, workspace, placed):
                supervisor = Supervisor(repo, workspace, placed, job, conclude_attempt)

                def on_signal(number: int) -> None:
                    loop.call_soon_threadsafe(supervisor.on_signal, number)

                signals.handle(on_signal)
                try:
                    return await telling(repo, placed, supervisor.run(), end)
                finally:
                    signals.ignore()
                    reaping.cancel()

    raise typer.Exit(asyncio.run(main()))


def _split(words: list[str]) -> tuple[str | None, list[str]]:
    """The parser drops the `--`, which alone tells a destination from the command's first word."""
    argv = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    if not argv or len(words) - len(argv) not in (0, 1):
        raise UsageError("give RUN_DIR, then the destination, then `--` and the command: run out s3://b/p -- ./train")
    return words[0] if len(words) > len(argv) else None, argv


@command(*SYNCING, "fence_file", drains=True)
def watch(settings: Settings, run_dir: RunDir, dest: OptionalDest = None) -> None:
    """Sync a run directory until SIGTERM or SIGINT, then drain."""
    from ckptsync.cli.fence import staying_if_fenced
    from ckptsync.cli.writer import live
    from ckptsync.daemon import watcher
    from ckptsync.daemon.notices import end_of_syncing
    from ckptsync.format.verdict import Verdict
    from ckptsync.sync.writer import Writer

    async def task(writer: Writer) -> Verdict:
        if settings.resume:
            await writer.resume_unless_running()
        return await watcher.watch(writer)

    verdict = live(
        run_dir, settings, lambda writer: staying_if_fenced(writer, task(writer)), for_ever=True, end=end_of_syncing
    )
    conclude(settings, verdict)


@command(*SYNCING, drains=True, moves=True)
def sync(settings: Settings, run_dir: RunDir, dest: OptionalDest = None, finished: _Finished = False) -> None:
    """Sync a run directory once."""
    from ckptsync.cli.writer import live
    from ckptsync.daemon.notices import end_of_syncing
    from ckptsync.format.verdict import Verdict
    from ckptsync.history.choose import Ask
    from ckptsync.sync.writer import Writer
    from ckptsync.workspace.state import run_directory

    # To `watch` an absent directory is a trainer that has yet to start. Here it is a typo, which must not read as safe.
    if not settings.resume and not run_directory(run_dir).exists():
        raise UsageError(f"there is no directory {run_directory(run_dir)} to sync")

    async def task(writer: Writer) -> Verdict:
        if settings.resume:
            await writer.resume(Ask())
        return await writer.sync(is_finished=finished)

    # From cron, a message for each sync that went well would bury the one that did not.
    conclude(settings, live(run_dir, settings, task, end=lambda done: None if done.safe else end_of_syncing(done)))


@command(*WRITER, drains=True, moves=True, healthy="The newest checkpoint that is not unhealthy.")
def resume(
    settings: Settings,
    run_dir: RunDir,
    dest: OptionalDest = None,
    step: Step = None,
    checkpoint: Named = None,
    tag: Tagged = None,
    best: BestBy = None,
    everything: Annotated[bool, typer.Option("--all", help="Bring back the older checkpoints too.")] = False,
) -> None:
    """Make a run directory ready for the trainer; take the run over.

    Prints the checkpoint's local path, or nothing on a first start. Naming one rolls the run back.
    """
    from pathlib import Path

    from ckptsync.cli.writer import live
    from ckptsync.history.choose import Ask
    from ckptsync.sync.writer import Writer

    ask = Ask.of(step, checkpoint, best, tag)

    async def task(writer: Writer) -> Path | None:
        point = await writer.resume(ask, everything=everything)
        await writer.hand_over()
        return Path(writer.workspace.root, point.path) if point else None

    if path := live(run_dir, replace(settings, metrics=None, notify=None), task):
        print_path(path)


@command("state_dir")
def flush(settings: Settings, run_dir: RunDir, timeout: Timeout = None) -> None:
    """Wait until the watcher has made all that is finished safe."""
    from ckptsync.daemon import flush_requests
    from ckptsync.workspace.state import run_directory, state_root

    directory = run_directory(run_dir)
    verdict = flush_requests.ask(state_root(directory, settings.state_dir), directory, duration("--timeout", timeout))
    conclude(replace(settings, verdict_file=None), verdict)
