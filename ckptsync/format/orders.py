"""What node 0 asks of a node that shares its filesystem, and what that node answers.

Each is one object that its writer replaces, and says how all things stand, so a lost or a late write is mended by the
next.
"""

from typing import Annotated, Final, Literal

from pydantic import Field

from ckptsync.format import keys
from ckptsync.format.blocks import MAX_FILE_SIZE, Block
from ckptsync.format.documents import Count, Document, Id, Model, RelativePath
from ckptsync.stores.base import MAX_PARTS

MOST_TASKS: Final = 1024
LONGEST_BLOCK: Final = 1 << 30


def order_key(epoch: int, rank: int) -> str:
    return f"{keys.shares(epoch)}{rank}.order"


def report_key(epoch: int, rank: int) -> str:
    return f"{keys.shares(epoch)}{rank}.report"


class _OneBlock(Model):
    number: Annotated[int, Field(ge=1, le=MAX_PARTS)]
    offset: Annotated[int, Field(ge=0, le=MAX_FILE_SIZE)]
    length: Annotated[int, Field(ge=1, le=LONGEST_BLOCK)]
    digest: Annotated[str, Field(pattern=r"^(blake3:)?[0-9a-f]{64}$")]
    """No other bytes will do."""

    @property
    def block(self) -> Block:
        return Block(self.number, self.offset, self.length)


class Send(_OneBlock):
    """Make the block a part of an upload that node 0 has begun."""

    kind: Literal["send"] = "send"
    path: RelativePath
    pin: RelativePath | None
    """The same bytes, among node 0's pins."""
    key: RelativePath
    upload: RelativePath


class Fetch(_OneBlock):
    """Write the block into a file that node 0 has lent."""

    kind: Literal["fetch"] = "fetch"
    keys: Annotated[tuple[RelativePath, ...], Field(min_length=1, max_length=2)]
    loan: Id


Task = Send | Fetch


class Order(Document):
    writer: Id
    """Drawn anew whenever the numbers start again."""
    seq: Count
    tasks: Annotated[dict[Count, Annotated[Task, Field(discriminator="kind")]], Field(max_length=MOST_TASKS)]
    """By number. A task that is left out has been heard to be done, or is taken back."""


class Report(Document):
    writer: Id
    seq: Count
    """Of the newest order that the node has read."""
    busy: tuple[Count, ...]
    """Any other task of the orders up to `seq` has ended, or will never begin."""
    done: dict[Count, Annotated[str, Field(pattern=r"^[ -~]{0,1024}$")] | None]
    """A part's receipt, or empty for a fetch. None where the node could not do the task."""
