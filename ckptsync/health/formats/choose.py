"""Which reader a file gets, by its first bytes and its name."""

import re
from collections.abc import Sequence
from typing import BinaryIO, Final

from ckptsync.base import paths
from ckptsync.detect import names
from ckptsync.detect.formats import Malformed, PastLimit, pickle_file, torch_legacy, zip_archive
from ckptsync.detect.formats.hdf5 import MAGIC as HDF5_MAGIC
from ckptsync.detect.formats.npy import MAGIC as NPY_MAGIC
from ckptsync.detect.formats.reading import read_at
from ckptsync.detect.formats.safetensors import matches as is_safetensors
from ckptsync.health.formats import archive, hdf5, npy, safetensors, torch_files, torchsnapshot, trainer_numbers
from ckptsync.health.tensors import Contents, Tensor

_DCP_INDEX: Final = re.compile(r"(?:__[0-9]+)?\.metadata")
_SNAPSHOT_INDEX: Final = ".snapshot_metadata"
_TENSOR_SUFFIXES: Final = (".pt", ".pth", ".ckpt", ".safetensors", ".npy", ".npz", ".distcp", ".h5", ".hdf5", ".keras")
_NO_WEIGHTS: Final = frozenset({"rng", "random", "sampler", "dataloader", "loader", "scheduler"})
_SMALL: Final = 4096
_MOST_OVERLAP: Final = 4


def is_index(path: str) -> bool:
    """Whether it has to be read before the files that it describes."""
    return paths.name(path) == _SNAPSHOT_INDEX


def describes_others(path: str) -> bool:
    return is_index(path) or _DCP_INDEX.fullmatch(paths.name(path)) is not None


def may_hold_numbers(path: str) -> bool:
    name = paths.name(path)
    return name.lower().endswith(_TENSOR_SUFFIXES) or names.is_payload(name) or trainer_numbers.is_state_file(name)


def contents_of(path: str, file: BinaryIO, size: int, listed: Sequence[Tensor] | None = None) -> Contents:
    """`listed` is what an index says of the file. Raises only the file's `OSError`."""
    try:
        found = _read(paths.name(path), file, size) if listed is None else Contents(listed)
        spans = {tensor.span for tensor in found.tensors if tensor.span}
        if any(span.offset + span.length > size for span in spans):
            raise Malformed("a tensor lies past its end")
        if sum(span.length for span in spans) > _MOST_OVERLAP * size:
            raise PastLimit("its tensors overlap too much")
    except OSError:
        raise
    except Exception as error:  # Not even a mistake in a reader may keep a checkpoint from being stored.
        found = Contents(unread=str(error) if isinstance(error, Malformed) else f"it is malformed ({error!r})")
    return Contents() if found.unread and _holds_no_weights(paths.name(path)) else found


def _holds_no_weights(name: str) -> bool:
    is_helper = names.is_helper(name) and names.stem_words(name) & names.HELPER_WORDS <= _NO_WEIGHTS
    return is_helper or trainer_numbers.is_state_file(name)


def _read(name: str, file: BinaryIO, size: int) -> Contents:
    if name.endswith(".distcp"):
        return torch_files.shard(file, size)
    if _DCP_INDEX.fullmatch(name):
        return torch_files.dcp_metadata(file, size)
    if name == _SNAPSHOT_INDEX:
        return torchsnapshot.metadata(file, size)
    if trainer_numbers.is_state_file(name):
        return trainer_numbers.in_json(file, size, name)
    head = read_at(file, size, 0, min(size, 32))
    if head.startswith(zip_archive.MAGIC):
        members = zip_archive.members(file, size)
        records = torch_files.records_of(members)
        return torch_files.zipped(file, size, records) if records else archive.contents(file, size, members, _plain)
    if torch_legacy.matches(head):
        return torch_files.legacy(file, size)
    if head.startswith(pickle_file.MAGICS) and not is_safetensors(head):
        return torch_files.plain_pickle(file, size)
    return _plain(name, file, size)


def _plain(name: str, file: BinaryIO, size: int) -> Contents:
    """The formats that are found inside a zip too."""
    head = read_at(file, size, 0, min(size, 32))
    if head.startswith(NPY_MAGIC):
        return npy.contents(file, size, name.removesuffix(".npy"))
    if head.startswith(HDF5_MAGIC):
        return hdf5.contents(file, size)
    if is_safetensors(head):
        return safetensors.contents(file, size)
    # Not a marker, or a file with a step in it.
    is_large = size > _SMALL and names.is_payload(name)
    is_named = name.lower().endswith(_TENSOR_SUFFIXES) or names.kind_of(paths.name(name)) == "weights"
    return Contents(unread="its format is not one that ckptsync reads" if is_large or is_named else "")
