"""A file that node 0 rewrites when it has work to give, so that idle nodes need not ask the bucket. Only a hint."""

import posixpath
from contextlib import suppress

from ckptsync.history.repository import Repository
from ckptsync.workspace.workspace import Workspace


def state_of_node_0(workspace: Workspace) -> str:
    """Where it is if the nodes' state is on the shared filesystem too, as it is by default."""
    return posixpath.dirname(workspace.state.root) if workspace.group.rank else workspace.state.root


class Bell:
    def __init__(self, repo: Repository, workspace: Workspace) -> None:
        self._runtime = repo.runtime
        self._path = f"{state_of_node_0(workspace)}/bell"
        pointer = repo.history.run.pointer
        self._heading = f"{pointer.run} {pointer.epoch} ".encode()

    async def ring(self) -> None:
        data = self._heading + self._runtime.token().encode()
        with suppress(OSError):
            await self._runtime.offload(lambda: self._runtime.disk.write_at(self._path, 0, data))

    async def last_ring(self) -> bytes | None:
        """None if node 0's bell is not to be seen from here. Read, since NFS answers a `stat` from its cache."""
        with suppress(OSError):
            data = await self._runtime.offload(lambda: self._runtime.disk.read(self._path))
            return data if data and data.startswith(self._heading) else None
        return None
