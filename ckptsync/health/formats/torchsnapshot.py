"""torchsnapshot: its data files are bare values, and `.snapshot_metadata` says which lie where."""

from collections import defaultdict
from contextlib import suppress
from typing import BinaryIO

from ckptsync.detect.formats import Malformed, json_file
from ckptsync.format.blocks import MAX_FILE_SIZE
from ckptsync.health.formats.placing import MAX_NAME, placed, shape_of
from ckptsync.health.roles import role_of_number
from ckptsync.health.tensors import Contents, Tensor, number


def metadata(file: BinaryIO, size: int) -> Contents:
    document = json_file.load(file, size)
    if not isinstance(document, dict) or not isinstance(manifest := document.get("manifest"), dict):
        raise Malformed("no manifest")
    elsewhere, numbers = defaultdict[str, list[Tensor]](list), []
    entries = [(key.partition("/")[2].replace("/", ".")[-MAX_NAME:], entry) for key, entry in manifest.items()]
    for name, entry in entries:
        match entry:
            case {"serializer": "buffer_protocol", "location": str(location), "dtype": str(dtype), "shape": shape}:
                start, end = shape_of(entry.get("byte_range") or (0, MAX_FILE_SIZE))
                elsewhere[location].append(placed(name, dtype.removeprefix("torch."), shape_of(shape), start, end))
            case {"shards": list(pieces)} | {"chunks": list(pieces)}:
                entries += [(name, piece.get("tensor")) for piece in pieces if isinstance(piece, dict)]
            case {"type": "float", "readable": str(text)} if role_of_number(name):
                with suppress(ValueError):
                    numbers.append(number(name, float(text)))
    has_scaler = any(name.endswith("_growth_tracker") for name, _ in entries)
    return Contents(numbers=numbers, has_scaler=has_scaler, elsewhere=dict(elsewhere))
