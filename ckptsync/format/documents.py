"""What ckptsync's JSON objects share. They come from the bucket, so nothing in them is trusted until validated."""

import json
from typing import Annotated, Any, ClassVar, Final, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, GetCoreSchemaHandler, ValidationError

from ckptsync.base import paths
from ckptsync.errors import CkptsyncError, Damaged

FORMAT: Final = 2
# Parsed, `[{},{},...]` takes 25 times its size in memory. A long document of ours has far more bytes for each value.
_BYTES_PER_VALUE: Final = 6
_FEW_VALUES: Final = 100_000


def _inside(path: str) -> str:
    if not paths.is_inside(path):
        raise ValueError(f"the path {path[:200]!r} leaves the run directory")
    return path


RelativePath = Annotated[str, AfterValidator(_inside)]
CheckpointPath = Annotated[str, AfterValidator(lambda path: path if path == "." else _inside(path))]
Id = Annotated[str, Field(pattern=r"^[0-9a-z][0-9a-z-]{0,63}$")]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0, le=2**63)]
Mode = Annotated[int, Field(ge=0, le=0o777)]
Nanoseconds = Annotated[int, Field(gt=-(2**63), lt=2**63)]
Seconds = Annotated[float, Field(ge=0, lt=2**36)]


class NewerFormat(CkptsyncError):
    """A later release wrote this."""


class TooLarge(CkptsyncError):
    """Something is past a limit, and no retry will help."""


def _least_size(data: bytes) -> int:
    return (sum(map(data.count, (b",", b"{", b"["))) - _FEW_VALUES) * _BYTES_PER_VALUE


def _stop_at_first_error(schema: object) -> None:
    if isinstance(schema, dict) and schema.get("type") in ("list", "tuple", "dict"):
        schema["fail_fast"] = True
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        _stop_at_first_error(inner)


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> Any:
        """pydantic would collect every error of a list with a million bad items, which takes gigabytes."""
        schema = handler(source)
        _stop_at_first_error(handler.resolve_ref_schema(schema))
        return schema

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Amendable(Model):
    """A part of the pointer. Whoever rewrites that keeps the fields that a later release has added."""

    model_config = ConfigDict(extra="allow")


class Document(Model):
    """A model that is an object of its own."""

    size_limit: ClassVar[int] = 16 << 20
    format: Annotated[int, Field(ge=1)] = FORMAT

    def encode(self) -> bytes:
        # The standard library's JSON, because pydantic's refuses a file name that is not UTF-8.
        data = json.dumps(self.model_dump(), separators=(",", ":"), allow_nan=False).encode()
        return data.ljust(_least_size(data)) + b"\n"  # Commas in file names must not make it unreadable.

    def encode_within_limit(self, what: str) -> bytes:
        """The writer never writes what a reader would refuse."""
        try:
            data = self.encode()
        except (ValueError, RecursionError) as error:
            raise Damaged(f"{what} holds a value that cannot be written again: {error}") from error
        if len(data) > self.size_limit:
            raise TooLarge(f"{what} would have {len(data)} bytes, and the limit is {self.size_limit}")
        return data

    @classmethod
    def decode(cls, data: bytes, where: str) -> Self:
        if len(data) < _least_size(data):
            raise Damaged(f"{where} is not valid: it holds too many values for its size")
        try:
            fields = json.loads(data)
            found = fields.get("format") if isinstance(fields, dict) else None
            if isinstance(found, int) and found > FORMAT:
                raise NewerFormat(
                    f"{where} has format {found}, and this ckptsync knows formats up to {FORMAT}: upgrade ckptsync"
                )
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))[:200]
            raise Damaged(f"{where} is not valid: {paths.shown(place)}: {first['msg']}") from error
        except (ValueError, RecursionError) as error:
            raise Damaged(f"{where} is not JSON: {error}") from error
