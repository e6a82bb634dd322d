from typing import TYPE_CHECKING

from ckptsync.cli.frame import command, conclude
from ckptsync.cli.options import STATE, RunDir, Timeout, duration

if TYPE_CHECKING:
    from ckptsync.settings import Settings


@command(*STATE)
def flush(settings: "Settings", run_dir: RunDir, timeout: Timeout = None) -> None:
    """Wait until the watcher has made all that is finished safe."""
    from ckptsync.daemon import flush_requests
    from ckptsync.workspace.state import run_directory, state_root

    directory = run_directory(run_dir)
    verdict = flush_requests.ask(state_root(directory, settings.state_dir), directory, duration("--timeout", timeout))
    conclude(settings.model_copy(update={"verdict_file": None}), verdict)
