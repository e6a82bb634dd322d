"""torch.save's zip, TorchScript archives, and other zips (`.npz`, `.keras`).

An exception inside torch.save closes the zip as it unwinds, so a valid zip proves nothing: the pickle must be there,
and every storage that it names.
"""

from collections.abc import Collection
from typing import BinaryIO, Final

from ckptsync.detect.formats import torch_pickle, zip_archive
from ckptsync.detect.formats.errors import CutShort, Malformed
from ckptsync.detect.formats.opcodes import Opcodes
from ckptsync.detect.formats.pickle_facts import Entries, Plain, facts
from ckptsync.detect.formats.verdict import Verdict
from ckptsync.detect.formats.zip_archive import Member

_VERSION_RECORDS: Final = frozenset({b"version", b".data/version"})
_BOOKKEEPING: Final = _VERSION_RECORDS | {
    b".data/serialization_id",
    b".format_version",
    b".storage_alignment",
    b"byteorder",
}


def check(file: BinaryIO, size: int) -> Verdict:
    records = _torch_records(zip_archive.members(file, size))
    if records and records.keys() <= _BOOKKEEPING:
        raise CutShort("torch.save stopped before data.pkl")
    if b"data.pkl" not in records:
        return Verdict("whole", "zip")
    step = _require_storages(file, size, records, b"data")
    if any(name.startswith(b"code/") for name in records):
        if b"constants.pkl" not in records:
            raise CutShort("TorchScript archive without constants.pkl")
        _require_storages(file, size, records, b"constants")
    return Verdict("whole", "torch zip", step)


def plain_values(file: BinaryIO, size: int, keys: Collection[str]) -> dict[str, Plain]:
    """The plain values stored under `keys` at any depth of data.pkl. Of a repeated key, a top-level value wins."""
    records = _torch_records(zip_archive.members(file, size))
    if b"data.pkl" not in records:
        raise Malformed("not a torch zip")
    found: dict[str, Plain] = {}
    for fact in facts(Opcodes(*zip_archive.locate(file, size, records[b"data.pkl"]))):
        if isinstance(fact, Entries):
            wanted = {key: value for key, value in fact.values.items() if key in keys}
            found = found | wanted if fact.top_level else wanted | found
    return found


def _torch_records(members: dict[bytes, Member]) -> dict[bytes, Member]:
    """The members without the one folder that torch puts them all in. Empty for a zip that torch did not write."""
    folder = next(iter(members), b"").partition(b"/")[0] + b"/"
    if not all(name.startswith(folder) for name in members):
        return {}
    records = {name.removeprefix(folder): member for name, member in members.items()}
    return records if records.keys() & _VERSION_RECORDS else {}


def _require_storages(file: BinaryIO, size: int, records: dict[bytes, Member], stem: bytes) -> int | None:
    """Raises unless each storage named in `<stem>.pkl` is in `<stem>/`. Returns the step that the pickle states."""
    contents = torch_pickle.read(Opcodes(*zip_archive.locate(file, size, records[stem + b".pkl"])))
    missing = sum(stem + b"/" + key.encode(errors="surrogateescape") not in records for key in contents.storages)
    if missing:
        raise CutShort(f"{missing} of {len(contents.storages)} tensors are missing")
    return contents.step
