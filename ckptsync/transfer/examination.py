"""The scan of one checkpoint's files. It rides on whatever hashes them, and reads only the blocks that nothing did."""

import posixpath
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Final

from ckptsync.format.health import Findings
from ckptsync.health import findings, formats
from ckptsync.health.file_scan import FileScan
from ckptsync.health.tensors import Contents, Tensor
from ckptsync.transfer import jobs
from ckptsync.transfer.jobs import Source
from ckptsync.transfer.mover import Mover
from ckptsync.transfer.runtime import Runtime

# Sixteen headers at once would take no less time, and sixteen times the memory.
_ONE_AT_A_TIME: Final = threading.Lock()


class Examination:
    def __init__(self, runtime: Runtime, mover: Mover, save: str) -> None:
        self._runtime = runtime
        self._mover = mover
        self._save = save
        self._listed: dict[str, Sequence[Tensor]] = {}
        self._indexes: dict[str, Contents] = {}
        self._files: dict[str, Contents] = {}

    @property
    def files(self) -> Mapping[str, Contents]:
        """Those that are finished, by their paths within the checkpoint."""
        return {findings.within(self._save, path): self._files[path] for path in sorted(self._files)}

    def own(self, node: int) -> Findings:
        return findings.of_node(self._save, self.files, node)

    def with_others(self, others: Mapping[int, Findings | None]) -> Findings:
        """On node 0, given the other nodes' by rank."""
        return findings.of_all({0: self.own(0), **others}, findings.item_names(self.files))

    def for_another_node(self) -> "Examination":
        """It knows what the indexes here say, and may have other files under the same names."""
        other = Examination(self._runtime, self._mover, self._save)
        other._listed = self._listed
        return other

    async def read_indexes(self, sources: Mapping[str, Source]) -> None:
        """Comes first. `sources` are by their paths in the run directory."""
        for path in filter(formats.is_index, sources):
            self._indexes[path] = found = await self._contents(path, sources[path])
            directory = posixpath.dirname(path)
            self._listed |= {posixpath.join(directory, name): each for name, each in found.elsewhere.items()}

    def wants(self, path: str) -> bool:
        return path in self._listed or formats.may_hold_numbers(path)

    async def begin(self, path: str, source: Source) -> Source:
        """The source to hash or to send."""
        if not self.wants(path):
            return source
        contents = self._indexes.get(path) or await self._contents(path, source)
        return replace(source, scan=FileScan(contents, source.stamp.size))

    async def finish(self, path: str, source: Source) -> None:
        """`source` is the one that `begin` gave. Blocks are left if they were sent before a restart."""
        if source.scan:
            if left := source.scan.unscanned:
                await self._mover.hashes(replace(source, algorithm="blake3"), left)
            self._files[path] = source.scan.result()

    async def _contents(self, path: str, source: Source) -> Contents:
        def read(listed: Sequence[Tensor] | None) -> Contents:
            with _ONE_AT_A_TIME, jobs.opened(self._runtime.disk, source) as file:
                return formats.contents_of(path, file, source.stamp.size, listed)

        return await self._runtime.offload(partial(read, self._listed.get(path)))
