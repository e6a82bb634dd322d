"""The metadata on an object, which says what it is and who wrote it."""

from dataclasses import dataclass, fields
from typing import Final, Literal

from pydantic import TypeAdapter, ValidationError

from ckptsync.format.documents import Count, Id, Mode, Nanoseconds, Sha256
from ckptsync.stores.base import Metadata

_PREFIX: Final = "ckptsync_"


@dataclass(frozen=True)
class Label:
    kind: Literal["checkpoint", "published", "loose", "tail", "foreign"] = "foreign"
    """`checkpoint` is the copy that a manifest relies on; `published` can be made again from one; `foreign` is
    another tool's, or lost its metadata when the bucket was copied."""
    epoch: Count = 0
    save: Id | None = None
    node: Count | None = None
    mode: Mode | None = None
    mtime_ns: Nanoseconds | None = None
    sha256: Sha256 | None = None
    ctime_ns: Nanoseconds | None = None
    rewritten: bool | None = None
    """An earlier version of this loose file was kept aside, and the file has only been rewritten since, never grown."""
    tail: Id | None = None
    """On a loose file: names the key at which a tail may extend this very object."""
    extends: Sha256 | None = None
    """On a tail: the plain object's hash."""
    whole: Sha256 | None = None
    """On a tail: the hash of the two together."""

    @classmethod
    def of(cls, metadata: Metadata) -> "Label":
        ours = {name.removeprefix(_PREFIX): value for name, value in metadata.items() if name.startswith(_PREFIX)}
        try:
            return _VALIDATOR.validate_python(ours)
        except ValidationError:
            return cls()

    def metadata(self) -> Metadata:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {_PREFIX + name: str(value) for name, value in values.items() if value is not None}


_VALIDATOR: Final = TypeAdapter(Label)
