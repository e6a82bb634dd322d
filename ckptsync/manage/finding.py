"""What a command on a whole run does first."""

from ckptsync.errors import NoCheckpoint
from ckptsync.format.run import Run
from ckptsync.history.pointer_store import History
from ckptsync.manage.survey import parent_hint


async def require_run(history: History) -> Run:
    if run := await history.refresh():
        return run
    raise NoCheckpoint(await parent_hint(history.client) or f"nothing has been synced to {history.client.location} yet")
