"""What the nodes of a group tell each other, through the store."""

from typing import Annotated, Literal

from pydantic import Field

from ckptsync.format import keys
from ckptsync.format.documents import CheckpointPath, Count, Document, Id, Model, Nanoseconds, RelativePath
from ckptsync.format.health import Findings
from ckptsync.format.manifest import MAX_FILES, Manifest, Member
from ckptsync.format.pointer import StoredTrainerPointer

AnswerKind = Literal["note", "last.note", "busy", "none", "part", "cannot"]
"""Each has a key of its own, so that one listing tells how all nodes stand and no late write can undo a later one."""


def answer_key(save_id: str, rank: int, kind: AnswerKind) -> str:
    return f"{keys.answers(save_id)}{rank}.{kind}"


class Announcement(Document):
    """A node that waits to be listed in an epoch, or for the others to have restored its base."""

    member: Id
    nodes: Count
    all_write: bool
    is_resuming: bool
    beat: Count = 0
    restored: Count | None = None
    """The epoch whose base it has."""
    damaged: Count | None = None
    """The epoch whose base it cannot get."""


class Offer(Model):
    """A save that node 0 has found finished."""

    path: CheckpointPath
    step: Count | None
    is_file: bool
    series: str
    vouches: bool
    """Its marker was written after every rank had finished."""
    may_be_without: bool
    """A node may answer that it has no files of it."""
    is_reused: bool
    not_before_ns: Nanoseconds | None
    not_after_ns: Nanoseconds | None
    """A node's files that were finished outside this window are another save's."""


class Call(Model):
    """The offer that all nodes are to upload now."""

    id: Id
    offer: Offer
    may_take_plain_names: bool
    taken: tuple[RelativePath, ...]
    """Node 0's markers and largest files. Another node's file of such a name goes to its versioned key."""


class Coming(Model):
    """A save that node 0 has seen begun. The call for it will have this id, so all nodes can send as they write."""

    id: Id
    path: CheckpointPath
    taken: tuple[RelativePath, ...] = ()
    """Node 0's large files so far, as in a `Call`."""


class Offers(Document):
    """The one object that the other nodes poll. That it exists says that every node has restored the epoch's base."""

    beat: Id
    state: Literal["open", "draining", "closed"] = "open"
    call: Call | None = None
    waiting: tuple[Offer, ...] = ()
    coming: tuple[Coming, ...] = ()
    lists_all: bool = False
    seq: Count = 0
    """The pointer's, so that nodes read the pointer only when it has moved."""


class Part(Document):
    """One node's files of one save, all stored."""

    size_limit = Manifest.size_limit

    path: CheckpointPath
    series: str
    markers: tuple[RelativePath, ...]
    files: Annotated[tuple[Member, ...], Field(max_length=MAX_FILES)]
    pointers: tuple[StoredTrainerPointer, ...]
    findings: Findings | None = None


class Cannot(Document):
    why: Literal["changed", "gone"]
    """After `changed` the node has other files for the offer, which it can store under a new id."""
