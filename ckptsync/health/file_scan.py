"""One file's scan, put together from those of its blocks, which the workers read in any order."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ckptsync.format.blocks import Block, block_size_for, cut
from ckptsync.health.tensors import Contents, Span, Tally


class FileScan:
    def __init__(self, contents: Contents, size: int) -> None:
        self._contents = contents
        self._size = size
        # Tied weights share a span, which is scanned once.
        self._tallies = {tensor.span: Tally() for tensor in contents.tensors if tensor.span}
        self._unscanned = defaultdict[int, list[Span]](list)
        step = block_size_for(size)
        for span in self._tallies:
            for index in range(span.offset // step, -(-(span.offset + span.length) // step)):
                self._unscanned[index + 1].append(span)

    def spans_in(self, block: Block) -> Sequence[Span]:
        """Empty once the block has been scanned."""
        return self._unscanned.get(block.number, ())

    def record(self, block: Block, tallies: Sequence[Tally]) -> None:
        """`tallies` are those of `spans_in`. A block that was read twice counts once."""
        for span, tally in zip(self._unscanned.pop(block.number, ()), tallies, strict=False):
            self._tallies[span] = self._tallies[span].plus(tally)

    @property
    def unscanned(self) -> list[Block]:
        return [block for block in cut(self._size) if block.number in self._unscanned]

    def result(self) -> Contents:
        assert not self._unscanned
        tensors = [
            tensor._replace(tally=self._tallies[tensor.span]) if tensor.span else tensor
            for tensor in self._contents.tensors
        ]
        return replace(self._contents, tensors=tensors)
