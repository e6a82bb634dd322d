import sys
from typing import TYPE_CHECKING, Annotated, Final

import typer

from ckptsync.cli.frame import command, report, shown_progress
from ckptsync.cli.options import RETENTION, SYNCING, WRITER, Flag, RunDir
from ckptsync.errors import UsageError

if TYPE_CHECKING:
    from ckptsync.settings import Settings

_JOB: Final = (
    Flag("requeue", None, "On SIGUSR1 or SIGUSR2: let CMD save, make that safe, and requeue the SLURM or LSF job."),
    Flag("restarts", "N", "If CMD fails, resume and start it again, up to N times."),
    Flag("stall-timeout", "DURATION", "Take CMD for failed once it has written nothing to RUN_DIR for this long."),
    Flag("grace", "DURATION", "CMD's time to save after a warning, and to exit after ckptsync has told it to (2m)."),
)
_Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="[DEST] -- CMD", help="The destination, as for `watch`, then the trainer's command line."),
]


@command(*_JOB, *(flag for flag in SYNCING if flag.name != "take-over"), *RETENTION, *WRITER, drains=True)
def run(settings: "Settings", run_dir: RunDir, words: _Words = None) -> None:
    """Resume, run a command with a watcher beside it, then drain.

    CMD finds its checkpoint in CKPTSYNC_RESUME_FROM, which is unset on a first start. Each signal reaches CMD once.
    The exit code is CMD's; if that is 0 but something finished is not safe, it is 5.
    """
    import asyncio
    import os
    import resource
    import signal
    from functools import partial

    from ckptsync.base import signals
    from ckptsync.daemon.watcher import attached
    from ckptsync.job.command import require_runnable
    from ckptsync.job.orphans import reap_as_init
    from ckptsync.job.schedulers import requeue_command
    from ckptsync.job.supervisor import Job, Supervisor
    from ckptsync.workspace.state import run_directory

    dest, argv = _split(words or [])
    settings = settings.model_copy(update={"dest": settings.dest if dest is None else dest, "take_over": None})
    directory = run_directory(run_dir)
    require_runnable(argv[0], directory)
    requeue = requeue_command(os.environ) if settings.requeue else None
    job = Job(argv, resource.getrlimit(resource.RLIMIT_NOFILE)[0], requeue)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If our parent left it ignored, no exit status could be had.

    async def main() -> int:
        loop, reaping = asyncio.get_running_loop(), asyncio.ensure_future(reap_as_init())
        with shown_progress(settings, live=False) as progress:
            async with attached(directory, settings, progress, for_ever=True) as session:
                supervisor = Supervisor(session, job, partial(report, settings))

                def on_signal(number: int) -> None:
                    loop.call_soon_threadsafe(supervisor.on_signal, number)

                signals.handle(on_signal)
                try:
                    return await supervisor.run()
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
