"""What a watcher does to stay out of the trainer's way."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Final, NoReturn

from ckptsync.disk.files import Disk
from ckptsync.history.repository import Repository
from ckptsync.workspace.workspace import Workspace

_SMALLEST_DROPPED: Final = 8 << 20
_POLL: Final = 5.0
# By then the kernel has written the pages back, without which it keeps them, and the trainer has made its copies.
_SECONDS_LEFT_IN_CACHE: Final = 60.0


async def keep_dropping_from_cache(repo: Repository, workspace: Workspace) -> NoReturn:
    """A stored checkpoint is not read again, and its pages would push the trainer's data out."""
    loop = asyncio.get_running_loop()
    seen: set[tuple[str, int]] = set()
    due: list[tuple[float, list[str]]] = []
    while True:
        await asyncio.sleep(_POLL)
        newest = {(known.path, known.finished_ns): known for known in workspace.index.newest()}
        for files in (newest[save].files for save in newest.keys() - seen):
            large = [f"{workspace.root}/{path}" for path, stamp in files.items() if stamp.size >= _SMALLEST_DROPPED]
            due.append((loop.time() + _SECONDS_LEFT_IN_CACHE, large))
        seen = set(newest)
        # Not beside an upload: a name that is overwritten may by now be the file that is being sent.
        # Nor before the first commit: a trainer that is slow to start has yet to load what was restored.
        while due and due[0][0] <= loop.time() and repo.progress.commits and not repo.progress.waiting_checkpoints:
            await repo.runtime.offload(partial(_drop, repo.runtime.disk, due.pop(0)[1]))


def _drop(disk: Disk, paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(OSError, AttributeError), disk.open(path) as file:  # macOS has no such call.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
