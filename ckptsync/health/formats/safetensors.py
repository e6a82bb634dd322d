"""safetensors: a JSON header places each tensor."""

from typing import BinaryIO, Final

from ckptsync.detect.formats import Malformed, json_file
from ckptsync.detect.formats.reading import number, read_at
from ckptsync.health.formats.placing import placed, require_few, shape_of
from ckptsync.health.tensors import Contents

_DTYPES: Final = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3",
    "F6_E3M2": "float6_e3m2",
    "F4": "float4_e2m1",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"{sign}{bits}": f"{name}{bits}" for sign, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}


def contents(file: BinaryIO, size: int) -> Contents:
    data_at = 8 + number(read_at(file, size, 0, 8))
    header = json_file.load_at(file, size, 8, data_at - 8)
    if not isinstance(header, dict):
        raise Malformed("its header is not an object")
    require_few(len(header))
    tensors = []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": shape, "data_offsets": [int(start), int(end)]} if start >= 0:
                end = min(size, data_at + end)
                tensor = placed(name, _DTYPES.get(dtype, dtype), shape_of(shape), data_at + start, end)
                if tensor.span and tensor.span.offset + tensor.span.length != end:
                    raise Malformed(f"{tensor.name!r} does not fill its place")
                tensors.append(tensor)
            case _ if name != "__metadata__":
                raise Malformed("a tensor has no place")
    return Contents(tensors)
