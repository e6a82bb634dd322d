"""Small, valid checkpoint files, built without their libraries. The same arguments always give the same bytes."""

import io
import json
import pickle
import pickletools
import random
import struct
import zipfile
from collections.abc import Iterable, Mapping

TENSORS = 4


def torch_zip(seed: object, size: int = 1024, step: int | None = None, missing: int = 0, key: str = "weight") -> bytes:
    """What torch.save writes, with `size` bytes in four tensors. An interrupt left the last `missing` ones out."""
    data = _noise(seed, size)
    storages = [data[size * index // TENSORS : size * (index + 1) // TENSORS] for index in range(TENSORS)]
    members = {"archive/data.pkl": torch_pickle([len(storage) for storage in storages], step, key)}
    members["archive/byteorder"] = b"little"
    members |= {f"archive/data/{key}": storage for key, storage in enumerate(storages[: max(0, TENSORS - missing)])}
    return zip_of(members | {"archive/version": b"3\n"})


def torch_pickle(lengths: list[int], step: int | None = None, name: str = "weight") -> bytes:
    """The pickle of a dictionary with one byte tensor of each length, whose storages are named 0, 1, 2 and so on."""
    items = [] if step is None else [_pickled("step"), _pickled(step)]
    for key, length in enumerate(lengths):
        storage = _tuple(_pickled("storage"), _class("torch", "ByteStorage"), *map(_pickled, (str(key), "cpu", length)))
        hooks = _class("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
        view = _pickled(0), _tuple(_pickled(length)), _tuple(_pickled(1)), pickle.NEWFALSE
        arguments = _tuple(storage + pickle.BINPERSID, *view, hooks)
        items += [_pickled(f"{key}.{name}"), _class("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE]
    return b"\x80\x02" + _dict(*items) + pickle.STOP


def safetensors(seed: object, size: int = 1024) -> bytes:
    header = json.dumps({"weight": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header + _noise(seed, size)


def hdf5(seed: object, size: int = 1024) -> bytes:
    """A version 0 superblock that gives the right length, then noise: whole, though it holds no dataset."""
    nowhere = 2**64 - 1
    superblock = b"\x89HDF\r\n\x1a\n" + struct.pack("<5xBBxHHI4Q40x", 8, 8, 4, 16, 0, 0, nowhere, 96 + size, nowhere)
    return superblock + _noise(seed, size)


def keras_zip(seed: object) -> bytes:
    return zip_of({"metadata.json": b'{"keras_version": "3"}', "config.json": b"{}", "model.weights.h5": hdf5(seed)})


def dcp_metadata(shards: Mapping[str, int], keys: Iterable[str] = ()) -> bytes:
    """The `.metadata` of a distributed checkpoint whose shards have these sizes. Each holds two tensors."""
    places = [
        {"relative_path": path, "offset": offset, "length": length}
        for path, size in shards.items()
        for offset, length in ((size // 2, size - size // 2), (0, size // 2))
    ]
    storage_data = {f"weight{index}": place for index, place in enumerate(places)}
    return pickle.dumps({"state_dict_metadata": dict.fromkeys(keys), "storage_data": storage_data}, protocol=4)


def zip_of(members: Mapping[str, bytes], compression: int = zipfile.ZIP_STORED) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return buffer.getvalue()


def _noise(seed: object, size: int) -> bytes:
    return random.Random(repr(seed)).randbytes(size)


def _pickled(value: int | str) -> bytes:
    return pickletools.optimize(pickle.dumps(value, protocol=2))[2:-1]


def _class(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _dict(*items: bytes) -> bytes:
    return pickle.EMPTY_DICT + pickle.MARK + b"".join(items) + pickle.SETITEMS
