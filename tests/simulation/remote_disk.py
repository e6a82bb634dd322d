"""Node 0's filesystem as another host has it."""

import copy
from contextlib import nullcontext

from tests.simulation.disk import Disk, _File
from tests.simulation.loop import Violation

_NODE_0S_OWN = ("/scratch/.run.ckptsync/pins/", "/scratch/.run.ckptsync/bell")


class RemoteDisk(Disk):
    def __init__(self, sim, volume, before_write):
        super().__init__(volume, before_write)
        self._sim = sim
        self._lent = {}
        """A lent file that it has looked up stays within its reach, as through a descriptor or NFS's cache of names."""

    def _is_hidden(self, path):
        return self._volume.hides_state and path.startswith(_NODE_0S_OWN)

    def _is_stale(self):
        return self._volume.staleness and self._sim.rng.random() < self._volume.staleness

    def node(self, path):
        node = None if self._is_hidden(path) else super().node(path)
        if node and path.endswith(".lent"):
            self._lent[path] = self._volume.get(path)
        return node

    def read(self, path):
        return None if self._is_hidden(path) else super().read(path)

    def open_for_a_worker(self, path):
        """Its bytes may be others, under the same size and mtime."""
        with super().open(path) as file:
            if self._is_stale():
                file = _File(self._volume, copy.copy(file.inode))
                file.inode.data = file.inode.data[::-1]
        return nullcontext(file)

    def write_at(self, path, offset, data):
        inode = self._lent.get(path)
        if inode and self._volume.inodes.get(path) is not inode:
            for name in (name for name, each in self._writing(path).inodes.items() if each is inode):
                self._sim.clock.fail(Violation(f"P2: another node writes into {name}, which node 0 has verified"))
        elif not (inode and self._is_stale()):  # Or the write never leaves this host.
            super().write_at(path, offset, data)

    def for_a_worker(self):
        return _WorkersDisk(self)


class _WorkersDisk:
    def __init__(self, disk):
        self._disk, self.open = disk, disk.open_for_a_worker

    def __getattr__(self, name):
        return getattr(self._disk, name)
