"""Which check a file gets. A long magic number is enough; a short one, or none, needs the name to agree."""

import re
from collections.abc import Callable
from typing import BinaryIO, Final

from ckptsync.detect.formats import (
    hdf5,
    json_file,
    npy,
    pickle_file,
    safetensors,
    tar,
    torch_legacy,
    torch_zip,
    zip_archive,
)
from ckptsync.detect.formats.errors import CutShort, Malformed
from ckptsync.detect.formats.reading import read_at
from ckptsync.detect.formats.verdict import Verdict

Check = Callable[[BinaryIO, int], Verdict]

_HEAD_BYTES: Final = 512
_PICKLE_NAMES: Final = (".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar", ".pkl", ".pickle", ".joblib", ".metadata")
_HDF5_NAMES: Final = (".h5", ".hdf5")
_JSON_NAMES: Final = (".json", ".snapshot_metadata")
_OTHER_BINARY_NAMES: Final = (".safetensors", ".npy", ".npz", ".keras", ".zip", ".nemo", ".tar")
# Any other `.bin` may be raw numbers, which can be empty or begin like anything.
_TORCH_BIN: Final = re.compile(r"(pytorch_model|adapter_model|optimizer|scheduler|sampler|training_args).*\.bin")
_MAGICS: Final = (zip_archive.MAGIC, npy.MAGIC, hdf5.MAGIC, *pickle_file.MAGICS)


def check(name: str, file: BinaryIO, size: int) -> Verdict:
    """Checks the first `size` bytes of a seekable file by their own structure. Raises only the file's OSError."""
    kind = "file"
    try:
        chosen = _choose(name.rpartition("/")[2].lower(), read_at(file, size, 0, min(size, _HEAD_BYTES)))
        if chosen is None:
            return Verdict("opaque", "no structure to check")
        kind, check_format = chosen
        return check_format(file, size)
    except CutShort as error:
        return Verdict("torn", f"{kind}: {error}")
    except Malformed as error:
        # Not understood is not torn: a whole file that is called torn holds its run's commits back for ever.
        return Verdict("opaque", f"{kind}: {error}")


def _choose(name: str, head: bytes) -> tuple[str, Check] | None:
    if name.endswith(".distcp"):
        return None  # Several zips end to end. Only the size in `.metadata` shows that the last one is there.
    if head.startswith(zip_archive.MAGIC):
        return "zip", torch_zip.check
    if head.startswith(npy.MAGIC):
        return "npy", npy.check
    if head.startswith(hdf5.MAGIC):
        return "HDF5", hdf5.check
    if safetensors.matches(head):  # Before pickles: a header of 640 bytes begins with their magic.
        return "safetensors", safetensors.check
    if torch_legacy.matches(head):
        return "legacy torch file", torch_legacy.check
    if tar.matches(head):
        return "tar", tar.check
    return _choose_by_name(name, head)


def _choose_by_name(name: str, head: bytes) -> tuple[str, Check] | None:
    if name.endswith(_JSON_NAMES):
        return "JSON", json_file.check
    may_be_pickle = name.endswith(_PICKLE_NAMES) or _TORCH_BIN.fullmatch(name)
    if may_be_pickle and head.startswith(pickle_file.MAGICS):
        return "pickle", pickle_file.check
    is_never_tiny = may_be_pickle or name.endswith(_HDF5_NAMES + _OTHER_BINARY_NAMES)
    if is_never_tiny and any(magic.startswith(head) for magic in _MAGICS):
        raise CutShort("it ends inside its first bytes" if head else "it is empty")
    if name.endswith(".safetensors") and safetensors.may_be_unstarted(head):
        raise CutShort("it has no header yet")
    if name.endswith(".safetensors") and safetensors.may_have_a_huge_header(head):
        return "safetensors", safetensors.check
    if name.endswith(_HDF5_NAMES):
        return "HDF5", hdf5.check
    return None
