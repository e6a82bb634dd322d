from typing import TYPE_CHECKING

from ckptsync.cli.frame import command, print_path
from ckptsync.cli.options import WRITER, BestBy, Named, OptionalDest, RunDir, Step

if TYPE_CHECKING:
    from ckptsync.settings import Settings


@command(*WRITER, drains=True)
def resume(
    settings: "Settings",
    run_dir: RunDir,
    dest: OptionalDest = None,
    step: Step = None,
    checkpoint: Named = None,
    best: BestBy = None,
) -> None:
    """Make a run directory ready for the trainer; take the run over.

    Prints the checkpoint's local path, or nothing on a first start. Naming one rolls the run back.
    """
    from pathlib import Path

    from ckptsync.cli.writer import live
    from ckptsync.history.choose import Ask
    from ckptsync.sync.writer import Life

    ask = Ask.of(step, checkpoint, best)

    async def task(life: Life) -> Path | None:
        point = await life.resume(ask)
        await life.hand_over()
        return Path(life.session.root, point.path) if point else None

    if path := live(run_dir, settings.model_copy(update={"metrics": None}), task):
        print_path(path)
