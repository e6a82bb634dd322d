"""The manifest: every file of one checkpoint, with its hashes. It never changes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Final, Self

from pydantic import Field, model_validator

from ckptsync.base import paths
from ckptsync.base.digests import Algorithm, Digest, algorithm_of, digits_of, named
from ckptsync.detect.model import Role
from ckptsync.disk.scan import Kind, Stamp
from ckptsync.format import keys
from ckptsync.format.blocks import MAX_FILE_SIZE, Block, cut
from ckptsync.format.documents import (
    CheckpointPath,
    Count,
    Document,
    Id,
    Mode,
    Model,
    Nanoseconds,
    RelativePath,
    Sha256,
)
from ckptsync.format.health import Findings, Health
from ckptsync.stores.base import MIN_PART_SIZE

MAX_FILES: Final = 500_000


class Member(Model):
    """A file, symlink or directory of a checkpoint. Only a file has an object."""

    path: RelativePath
    kind: Kind
    node: Count = 0
    size: Annotated[int, Field(ge=0, le=MAX_FILE_SIZE)] = 0
    mode: Mode
    mtime_ns: Nanoseconds
    target: str | None = None
    key: str | None = None
    """Its mirrored or its versioned key, where it was stored. For people with jq: ckptsync works both out itself."""
    block_size: Annotated[int, Field(ge=MIN_PART_SIZE, le=MAX_FILE_SIZE)] = MIN_PART_SIZE
    sha256: tuple[Sha256, ...] = ()
    blake3: tuple[Sha256, ...] = ()
    """A file has one of these two, with the hash of each block."""

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.sha256 and self.blake3:
            raise ValueError(f"{self.path!r} has hashes of two kinds")
        count = len(self.sha256 or self.blake3)
        if self.kind == "file" and count != max(1, -(-self.size // self.block_size)):
            raise ValueError(f"{self.path!r} has {self.size} bytes but {count} hashes")
        if self.kind == "symlink" and not paths.link_stays_inside(self.path, self.target or ""):
            raise ValueError(f"the link {self.path!r} leaves the run directory")
        return self

    @property
    def algorithm(self) -> Algorithm:
        return "blake3" if self.blake3 else "sha256"

    @cached_property
    def hashes(self) -> tuple[Digest, ...]:
        return self.sha256 or tuple(named("blake3", digits) for digits in self.blake3)

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.size, self.mtime_ns)

    @property
    def blocks(self) -> list[Block]:
        return cut(self.size, self.block_size)

    @property
    def mirrored_key(self) -> str:
        key = keys.mirrored(self.path, self.kind)
        if self.key and self.key.endswith(f"/{keys.POINTER}"):  # Format 1 did not escape this name.
            return key.removesuffix(keys.mirrored(f"x/{keys.POINTER}")[1:]) + f"/{keys.POINTER}"
        return key

    @property
    def took_mirrored_key(self) -> bool:
        return self.key == self.mirrored_key

    def places(self, save_id: str) -> list[str]:
        """Where its bytes may be, likeliest first. A file gets a versioned copy before its mirrored key is reused."""
        versioned = keys.versioned(save_id, self.node, self.mirrored_key)
        return [self.mirrored_key, versioned] if self.took_mirrored_key else [versioned, self.mirrored_key]


def hash_fields(hashes: Sequence[Digest]) -> dict[str, Any]:
    """For a `Member`."""
    return {algorithm_of(hashes[0]): tuple(map(digits_of, hashes))} if hashes else {}


class LocalName(Model):
    """What a node calls its part of a save, where that is not the save's own path: `rank1.pt` beside `rank0.pt`."""

    node: Count
    path: CheckpointPath
    series: str


class Listing(Model):
    """What else the pointer says of a checkpoint, so that a lost pointer can be built again."""

    series: str
    role: Role
    order: tuple[int, int]
    needs: tuple[CheckpointPath, ...] = ()
    metrics: dict[str, float] = Field(default_factory=dict)
    health: Health | None = None


class Manifest(Document):
    size_limit = 256 << 20

    id: Id
    path: CheckpointPath
    step: Count | None
    layout: str
    evidence: str
    """Why the save counted as finished."""
    markers: tuple[RelativePath, ...] = ()
    nodes: Annotated[int, Field(ge=1)] = 1
    """How many were asked for a part."""
    local_names: tuple[LocalName, ...] = ()
    listing: Listing | None = None
    findings: Findings | None = None
    files: Annotated[tuple[Member, ...], Field(min_length=1, max_length=MAX_FILES)]

    @model_validator(mode="after")
    def _is_a_tree(self) -> Self:
        leaves = {member.path for member in self.files if member.kind != "dir"}
        if len({(member.node, member.path) for member in self.files}) < len(self.files):
            raise ValueError("a path is listed twice")
        for path in (self.path, *(member.path for member in self.files)):
            # A file below a link would be written wherever the link leads.
            if not leaves.isdisjoint(paths.parents(path)):
                raise ValueError(f"{path!r} lies below a file or a link")
        return self

    def local_name(self, node: int) -> LocalName | None:
        return next((name for name in self.local_names if name.node == node), None)

    @property
    def size(self) -> int:
        return sum(member.size for member in self.files)

    @property
    def symlinks(self) -> list[tuple[str, str]]:
        return [(member.path, member.target) for member in self.files if member.target]

    def view(self, rank: int = 0) -> list[Member]:
        """One member for each path: that node's own where paths clash, and otherwise the lowest node's."""
        ranked = sorted(self.files, key=lambda member: (member.node == rank, -member.node))
        return sorted({member.path: member for member in ranked}.values(), key=lambda member: member.path)
