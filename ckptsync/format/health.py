"""What is stored of a checkpoint's health: the facts in its manifest, and the verdict in its entry."""

from typing import Annotated, Final, Literal

from pydantic import Field

from ckptsync.format.documents import Amendable, Count, Model

HealthState = Literal["healthy", "unhealthy", "unchecked"]
Mark = Literal["good", "bad"]

MAX_SUSPECTS: Final = 1000
MAX_WHY: Final = 400


class Suspect(Model):
    """A tensor, or one of the trainer's numbers, that is not all finite. That alone need not be wrong."""

    file: str
    """Within the checkpoint."""
    name: str
    node: Count = 0
    shape: tuple[Count, ...] = ()
    nan: Count
    inf: Count
    item: Count | None = None
    """Its offset in a DCP shard, until node 0 has put a name to that."""


class Findings(Model):
    """What a scan found on one node, or on all."""

    values: Count = 0
    """How many floating-point values of tensors were scanned."""
    names: Annotated[str, Field(pattern=r"^[0-9a-f]*$")] = ""
    """Ten hex digits of the hash of each name that was scanned. They tell a new tensor from one that was finite."""
    suspects: Annotated[tuple[Suspect, ...], Field(max_length=MAX_SUSPECTS)] = ()
    unlisted: Count = 0
    """How many more suspects there are."""
    unread: str = ""
    """The first thing that could not be scanned, and why."""
    has_scaler: bool = False


class Health(Amendable):
    """ckptsync's own verdict."""

    state: HealthState
    why: Annotated[str, Field(max_length=MAX_WHY)] = ""
    has_suspects: bool = False
    """Only then can an earlier save, stored later, change the verdict."""
