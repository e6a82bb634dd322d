"""What the watch loop asks of a node, be it node 0, which commits, or another, which stores its part."""

from abc import ABC, abstractmethod
from collections.abc import Collection


class NodeRole(ABC):
    @property
    @abstractmethod
    def is_idle(self) -> bool:
        """Whether the process may exit."""

    @abstractmethod
    async def take_stock(self, on_disk: Collection[str]) -> None:
        """Carry on the uploads of saves that are still here, by their signatures, and clear away all others."""

    @abstractmethod
    async def keep_committing(self) -> None: ...

    @abstractmethod
    def expect_no_more(self) -> None: ...

    async def hear_of_saves(self, patience: float) -> str | None:
        """Before a flush: returns once this node can tell its saves from loose files, or gives why it cannot."""
        return None

    def drain(self) -> None:
        self.expect_no_more()
