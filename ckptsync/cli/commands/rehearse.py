from typing import Annotated, Final

import typer

from ckptsync.cli.frame import command, complete
from ckptsync.cli.options import Json, RunDir, duration
from ckptsync.errors import UsageError
from ckptsync.settings import DetectionSettings, Settings, names_in

_EXAMPLE: Final = "rehearse out -- python train.py"


@command(*names_in(DetectionSettings), "state_dir")
def rehearse(
    settings: Settings,
    run_dir: RunDir,
    words: Annotated[list[str] | None, typer.Argument(metavar="-- CMD", help="The trainer's command line.")] = None,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="Give up after this long.")] = "30m",
    keep: Annotated[bool, typer.Option("--keep", help="Leave the command's files in RUN_DIR at the end.")] = False,
    as_json: Json = False,
) -> None:
    """Find out whether your trainer resumes. It needs no bucket.

    RUN_DIR must be new or empty, and CMD must save there, best every few steps. CMD is killed in its third save or
    soon after, and started again on a wiped directory. The exit code is 0 if it goes on from its checkpoint, 1 if it
    does not, and 3 if that cannot be told.
    """
    import json
    import signal
    import sys
    from dataclasses import asdict

    from ckptsync.job.command import require_runnable
    from ckptsync.rehearse import rehearsal
    from ckptsync.workspace.state import run_directory

    # The parser drops the `--`.
    argv = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    if not argv or argv != words:
        raise UsageError(f"give RUN_DIR, then `--` and the command, with no destination: {_EXAMPLE}")
    directory, seconds = run_directory(run_dir), duration("--timeout", timeout) or 0.0
    require_runnable(argv[0], directory)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If our parent left it ignored, no exit status could be had.
    outcome = complete(rehearsal.rehearse(directory, argv, settings, seconds, keep=keep))
    lines = (f"{outcome.result}: {outcome.reason}", *outcome.advice)
    print(json.dumps(asdict(outcome)) if as_json else "\n".join(lines), flush=True)
    raise typer.Exit(outcome.exit_code)
