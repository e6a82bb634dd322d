"""This node's place in its group. No I/O."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Final, Literal, Self

from ckptsync.format.manifest import Manifest, Member
from ckptsync.settings import NodeSettings

_MOST_NAMED: Final = 20


@dataclass(frozen=True)
class Group:
    """A single node is a group of one."""

    rank: int = 0
    nodes: int = 1
    all_write: bool = True
    sharing: tuple[int, ...] = ()
    """The ranks whose run directory is node 0's own."""

    @classmethod
    def of(cls, settings: NodeSettings) -> Self:
        return cls(settings.node_rank or 0, settings.nodes or 1, settings.writers == "all")

    @property
    def others(self) -> list[int]:
        """The ranks, besides 0, that are asked for a part of each save."""
        return sorted(set(range(1, self.nodes)) - set(self.sharing)) if self.all_write else []

    @property
    def share(self) -> Literal["whole", "node_0", "follower"]:
        """How much of each save this node's disk holds."""
        return (
            "follower" if self.rank else "node_0" if self.all_write and self.nodes > len(self.sharing) + 1 else "whole"
        )

    def own(self, manifest: Manifest) -> list[Member]:
        """The members that this node's trainer wrote, or will write again. None, if the nodes were cut otherwise."""
        if self.share == "whole" and manifest.nodes == 1:
            return manifest.view()
        if manifest.nodes != self.nodes - len(self.sharing) or not self.all_write:
            return []
        return [member for member in manifest.files if member.node == self.rank]

    def pace(self, seconds: float, requests_per_second: float) -> float:
        """`seconds` between one node's polls, or more if the whole group would exceed that rate."""
        return max(seconds, self.nodes / requests_per_second)


def named(ranks: Collection[int]) -> str:
    listed = ", ".join(map(str, sorted(ranks)[:_MOST_NAMED]))
    rest = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return f"node{'s' if len(ranks) > 1 else ''} {listed}{rest}"
