"""What torch.save writes: a zip, the format before it, and the DCP shard, which is several zips end to end."""

import struct
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import BinaryIO, Final

from ckptsync.detect.formats import Malformed, torch_pickle, zip_archive
from ckptsync.detect.formats.opcodes import Opcodes
from ckptsync.detect.formats.pickle_facts import Entries, facts
from ckptsync.detect.formats.reading import read_at, require
from ckptsync.detect.formats.zip_archive import Member
from ckptsync.health.formats import pickle_tree, pickled
from ckptsync.health.formats.placing import MAX_NAME, moved, part, require_few
from ckptsync.health.tensors import Contents, Tensor

_MOST_ITEMS: Final = 1_000_000
# torch always writes the zip64 end record, then its locator and the plain end record.
_ZIP_END: Final = struct.Struct("<4s36xQQ42x")  # magic, directory length, directory offset


def records_of(members: Mapping[bytes, Member]) -> dict[bytes, Member] | None:
    """The members without the one folder that torch puts them all in. None for a zip that torch did not write."""
    records = {name.partition(b"/")[2]: member for name, member in members.items()}
    return records if b"data.pkl" in records and len(records) == len(members) else None


def zipped(file: BinaryIO, size: int, records: Mapping[bytes, Member]) -> Contents:
    @cache
    def locate(key: str) -> tuple[int, int]:
        member = records.get(b"data/" + key.encode(errors="surrogateescape"))
        if member is None or member.method:
            raise Malformed("a storage is missing, or compressed")
        return zip_archive.locate(file, size, member)[1:]

    if b"byteorder" in records:
        holder, start, end = zip_archive.locate(file, size, records[b"byteorder"])
        if read_at(holder, end, start, min(end - start, 8)) != b"little":
            raise Malformed("it is big-endian")
    return pickled.contents(pickle_tree.build(Opcodes(*zip_archive.locate(file, size, records[b"data.pkl"]))), locate)


def legacy(file: BinaryIO, size: int) -> Contents:
    """Five pickles, of which the fourth is the state. Then each storage, as an 8-byte count and its elements."""
    opcodes = Opcodes(file, 0, size)
    for _ in range(3):
        pickle_tree.build(opcodes)
    storages = torch_pickle.read(Opcodes(file, opcodes.position, size)).storages
    root = pickle_tree.build(opcodes)
    order = [key for _, key in opcodes if isinstance(key, str)]
    places, at = {}, opcodes.position
    for key in order:
        kind = pickled.STORAGES.get(storages[key].type_name.rpartition(".")[2]) if key in storages else None
        if kind is None or storages[key].elements < 0:
            raise Malformed("a storage of unknown type")
        places[key] = (at + 8, at := at + 8 + storages[key].elements * kind[1])
    require(size, at)
    return pickled.contents(root, lambda key: places.get(key, (0, 0)))


def plain_pickle(file: BinaryIO, size: int) -> Contents:
    opcodes = Opcodes(file, 0, size)
    found = pickled.contents(pickle_tree.build(opcodes), lambda key: (0, 0))
    return found if opcodes.position == size else replace(found, unread="other data follows its pickle")


def shard(file: BinaryIO, size: int) -> Contents:
    """Read from its end, since only node 0 has the `.metadata` that says where each zip starts."""
    items: list[tuple[int, Contents]] = []
    end, count = size, 0
    while end:
        record_at = max(0, end - _ZIP_END.size)
        magic, length, offset = _ZIP_END.unpack(read_at(file, end, record_at, _ZIP_END.size))
        start = record_at - length - offset
        if magic != b"PK\x06\x06" or start < 0:
            raise Malformed("an item is not what torch.save writes")
        if (records := records_of(zip_archive.members(part(file, start), end - start))) is None:
            raise Malformed("an item is not what torch.save writes")
        items.append((start, found := zipped(part(file, start), end - start, records)))
        require_few(count := count + max(1, len(found.tensors) + len(found.numbers)))
        end = start
    items.reverse()

    def located(tensor: Tensor, start: int) -> Tensor:
        return moved(tensor, start)._replace(item=start)

    return Contents(
        [located(tensor, start) for start, found in items for tensor in found.tensors],
        [located(tensor, start) for start, found in items for tensor in found.numbers],
        next((found.unread for _, found in items if found.unread), ""),
        any(found.has_scaler for _, found in items),
    )


def dcp_metadata(file: BinaryIO, size: int) -> Contents:
    names: dict[tuple[str, int], str] = {}
    name = ""
    for fact in facts(Opcodes(file, 0, size)):
        match fact:
            case Entries({"fqn": str(key)}):
                name = key[-MAX_NAME:]
            case Entries({"relative_path": str(path), "offset": int(offset)}) if len(names) < _MOST_ITEMS:
                names[path, offset] = name
    return Contents(item_names=names, has_scaler=any(name.endswith("_growth_tracker") for name in names.values()))
