"""The tensors and the numbers in a pickle, each named by the keys that lead to it."""

import math
import struct
from collections.abc import Callable, Iterator
from typing import Final

from ckptsync.detect.formats import Malformed
from ckptsync.detect.formats.pickle_facts import ClassName
from ckptsync.health.formats import npy
from ckptsync.health.formats.pickle_tree import Reference, Thing
from ckptsync.health.formats.placing import MAX_NAME, placed, require_few, shape_of
from ckptsync.health.roles import role_of, role_of_number
from ckptsync.health.tensors import FLOATS, Contents, Tensor, element_bytes, is_always_finite, number

Locate = Callable[[str], tuple[int, int]]
"""Where the storage of a key starts and ends."""

STORAGES: Final = {
    "DoubleStorage": ("float64", 8),
    "FloatStorage": ("float32", 4),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "ComplexDoubleStorage": ("complex128", 16),
    "ComplexFloatStorage": ("complex64", 8),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "UntypedStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
    "QInt32Storage": ("qint32", 4),
    "QInt8Storage": ("qint8", 1),
    "QUInt8Storage": ("quint8", 1),
    "QUInt4x2Storage": ("quint4x2", 1),
    "QUInt2x4Storage": ("quint2x4", 1),
}
"""The type of each one's elements, and their width."""
_FEW_VALUES: Final = 4096
# With these left out, a whole module's names are those of its state dict.
_UNNAMED: Final = frozenset({"_modules", "_parameters", "_buffers"})
_SCALER_KEYS: Final = frozenset({"_growth_tracker", "loss_scaler", "grad_scaler"})
_SCALARS: Final = {"float64": "<d", "float32": "<f", "float16": "<e"}


def contents(root: object, locate: Locate) -> Contents:
    tensors: list[Tensor] = []
    numbers: list[Tensor] = []
    unread, has_scaler = "", False
    seen: set[int] = set()
    pending: list[tuple[str, object]] = [("", root)]
    while pending:
        name, value = pending.pop()
        key = name.rpartition(".")[2]
        has_scaler |= (key in _SCALER_KEYS and value is not None) or (key == "fp16" and value is True)
        if (plain := _as_float(value)) is not None:
            # A DCP item that is a bare number gets its name later.
            numbers += [number(name, plain)] if not name or role_of_number(name) else []
        elif isinstance(value, Reference):
            tensors.append(_tensor(name, (value,), locate))
        elif isinstance(value, Thing | tuple) and id(value) not in seen:
            seen.add(id(value))  # It may hold itself, or be referred to a million times.
            if isinstance(value, Thing) and _is_view(value.arguments):
                tensors.append(_tensor(name, value.arguments, locate))
            elif isinstance(value, tuple) and _is_view(value):  # A subclass's.
                tensors.append(_tensor(name, value, locate))
            else:
                unread = unread or (isinstance(value, Thing) and _why_unread(name, value)) or ""
                pending += reversed(list(_children(name, value)))
        require_few(len(tensors) + len(numbers))
    return Contents(tensors, numbers, unread, has_scaler)


def _children(name: str, value: Thing | tuple[object, ...]) -> Iterator[tuple[str, object]]:
    if isinstance(value, Thing):
        for argument in (*value.arguments, value.state):
            if isinstance(argument, Thing | Reference | tuple):
                yield name, argument
    for key, item in value.items if isinstance(value, Thing) else enumerate(value):
        if isinstance(item, Thing | Reference | tuple | float | bool) or key == "_growth_tracker":
            part = str(key) if isinstance(key, str | int) else "?"
            yield (name if part in _UNNAMED else f"{name}.{part}"[-MAX_NAME:] if name else part), item


def _is_view(arguments: tuple[object, ...]) -> bool:
    """Each of torch's `_rebuild` functions begins with a storage, an offset, a shape and strides."""
    return len(arguments) >= 4 and isinstance(arguments[0], Reference) and isinstance(arguments[2], tuple)


def _tensor(name: str, arguments: tuple[object, ...], locate: Locate) -> Tensor:
    match arguments:
        case (Reference(("storage", ClassName(kind), str(key), _, int(elements), *_)), *view) if elements >= 0:
            dtype = STORAGES.get(kind.rpartition(".")[2], (kind, 0))[0]
        case _:
            raise Malformed(f"{name!r} is stored in a way that torch.save does not")
    start, end = locate(key)
    if not view:
        return placed(name, dtype, (elements,), start, end)
    if len(view) > 5 and isinstance(view[5], ClassName):  # Types such as float8 have no storage class of their own.
        dtype = view[5].dotted.removeprefix("torch.")
    (offset,), shape, strides = shape_of(view[:1]), shape_of(view[1]), shape_of(view[2])
    width = element_bytes(dtype) if dtype in FLOATS else 1
    count = _side_by_side(shape, strides)
    if count is None:
        return placed(name, dtype, shape, start, end, (end - start) // width)
    return placed(name, dtype, shape, start + offset * width if count else start, end, count)


def _side_by_side(shape: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """How many elements a view has in its storage, in whatever order; None if there are gaps between them."""
    count = 1
    for stride, length in sorted(zip(strides, shape, strict=False)):
        if length > 1 and stride:
            if stride != count:
                return None if all(shape) else 0
            count *= length
    return count if all(shape) else 0


def _numpy_dtype(value: object) -> str:
    match value:
        case Thing("numpy.dtype", (str(description), *_)):
            return npy.dtype_of(description)
    return "bfloat16"  # The types that NumPy lacks are all floats.


def _as_float(value: object) -> float | None:
    """Python's own, or NumPy's scalar, whose bytes torch.save writes as text."""
    match value:
        case float():
            return value
        case Thing(called, (dtype, Thing("_codecs.encode", (str(text), _)))) if called.endswith("multiarray.scalar"):
            form, data = _SCALARS.get(_numpy_dtype(dtype)), text.encode("latin-1", errors="replace")
            if form and len(data) == struct.calcsize(form):
                return float(struct.unpack(form, data)[0])
    return None


def _why_unread(name: str, value: Thing) -> str:
    """Values that lie among the opcodes are not scanned. A few, such as an image's mean, hide no weights."""
    match value:
        case Thing("torch.storage._load_from_bytes"):
            return "it has tensors inside a plain pickle"
        case Thing(called, _, _, _, (_, shape, dtype, *_)) if called.endswith("multiarray._reconstruct"):
            pass
        case Thing(called, (_, dtype, shape, *_)) if called.endswith("numeric._frombuffer"):
            pass
        case _:
            return ""
    lengths = shape_of(shape)
    matters = math.prod(lengths) > _FEW_VALUES or role_of("", name, lengths) == "weights"
    return f"{name!r} is a pickled NumPy array" if matters and not is_always_finite(_numpy_dtype(dtype)) else ""
