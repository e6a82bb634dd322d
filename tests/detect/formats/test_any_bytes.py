"""Properties that hold for every format: a cut is caught, and no bytes crash a check or make it grow."""

import contextlib
import io
import json
import pickle
import random
import struct
import tarfile
import tracemalloc
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptsync.detect import formats
from ckptsync.detect.formats import json_file, opcodes, pickle_facts, tar, torch_pickle, zip_archive
from tests.detect.formats.asking import state, states_of_cuts, verdict
from tests.support import files

pytestmark = pytest.mark.quick
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def npy(descr: str = "<f4", shape: str = "(3, 5)", data_bytes: int = 60) -> bytes:
    header = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + bytes(data_bytes)


def legacy_torch() -> bytes:
    preamble = b"".join(pickle.dumps(value, protocol=2) for value in (0x1950A86A20F9469CFC6C, 1001, {}))
    return preamble + files.torch_pickle([5], step=3) + pickle.dumps(["0"], protocol=2) + struct.pack("<Q5x", 5)


def tar_of(flavour: int = tarfile.PAX_FORMAT) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=flavour) as archive:
        for name, data in {"config.yaml": b"a: 1", "long" * 40: bytes(1024), "weights": files.torch_zip(1)}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        end = archive.offset + 1024
    return buffer.getvalue()[:end]


def torch_zip_holding(data_pkl: bytes, compression: int = zipfile.ZIP_STORED) -> bytes:
    return files.zip_of({"a/data.pkl": data_pkl, "a/version": b"3\n"}, compression)


WHOLE = {
    "model.pt": files.torch_zip(1, step=7),
    "optimizer.bin": files.torch_zip(2),
    "legacy.pth": legacy_torch(),
    "model.safetensors": files.safetensors(1),
    "model.weights.h5": files.hdf5(1),
    "model.keras": files.keras_zip(1),
    "nested.zip": files.zip_of({"inner.npz": files.zip_of({"a.npy": npy()}), "after": b"x"}),
    "array.npy": npy(),
    "dir/.metadata": files.dcp_metadata({"__0_0.distcp": 100, "__1_0.distcp": 7}),
    "state.json": json.dumps({"a": [1.5e-7, -2, True, None, float("-inf")], "é😀": 'q"\\'}, indent=1).encode(),
}
SAMPLES = WHOLE | {"model.nemo": tar_of(), "deflated.pt": torch_zip_holding(files.torch_pickle([]), 8)}

json_documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
).map(lambda value: {"value": value})


def put_to_every_reader(name: str, data: bytes) -> None:
    assert state(name, data) in ("whole", "torn", "opaque")
    for reader in (
        formats.purpose,
        formats.dcp.shard_sizes,
        json_file.load,
        lambda *file: formats.torch_zip.plain_values(*file, {"a"}),
    ):
        with contextlib.suppress(formats.Malformed):
            reader(io.BytesIO(data), len(data))


@pytest.mark.parametrize("name", WHOLE)
def test_a_file_is_whole_and_every_cut_of_it_is_torn(name: str) -> None:
    data = WHOLE[name]
    assert state(name, data) == "whole"
    assert {state(name, data[:cut]) for cut in range(len(data))} == {"torn"}


@pytest.mark.parametrize("flavour", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_tar_is_torn_at_every_cut_after_its_magic(flavour: int) -> None:
    assert state("model.nemo", tar_of(flavour)) == "whole"
    assert states_of_cuts("model.nemo", tar_of(flavour), start=265) == {"torn"}


@pytest.mark.parametrize("name", SAMPLES)
def test_data_after_a_whole_file_does_not_make_it_torn(name: str) -> None:
    assert state(name, SAMPLES[name] + b"signature") != "torn"
    assert state(name, SAMPLES[name] * 2) != "torn"


@settings(seeded, max_examples=60)
@given(json_documents, st.booleans(), st.sampled_from([None, 1]))
def test_every_cut_of_any_json_is_torn(document: object, ascii_only: bool, indent: int | None) -> None:
    data = json.dumps(document, ensure_ascii=ascii_only, indent=indent).encode()
    assert state("a.json", data) == "whole"
    assert states_of_cuts("a.json", data) == {"torn"}


@settings(seeded, max_examples=60)
@given(json_documents, st.binary(max_size=9), st.integers(2, 5))
def test_every_cut_of_any_pickle_is_torn(document: object, blob: bytes, protocol: int) -> None:
    data = pickle.dumps((document, blob, {1}, frozenset(), bytearray(blob), range(2), 2**99), protocol)
    assert state("a.pkl", data) == "whole"
    assert states_of_cuts("a.pkl", data) == {"torn"}
    assert state("a.pt", torch_zip_holding(data)) == "whole"


@seeded
@given(st.sampled_from(list(SAMPLES)), st.integers(0, 30), st.binary(max_size=200))
def test_arbitrary_bytes_after_any_magic_crash_nothing(name: str, kept: int, rest: bytes) -> None:
    put_to_every_reader(name, SAMPLES[name][:kept] + rest)
    put_to_every_reader(name, torch_zip_holding(rest))


@pytest.mark.parametrize("name", SAMPLES)
def test_mutated_files_crash_nothing(name: str) -> None:
    chance = random.Random(name)
    for _ in range(400):
        data = bytearray(SAMPLES[name])
        for _ in range(chance.randint(1, 3)):
            at = chance.choice([chance.randrange(len(data)), chance.randrange(64), len(data) - chance.randrange(1, 64)])
            patch = chance.choice([chance.randbytes(1), b"\xff" * 4, b"\xff" * 8, bytes(4)])
            data[at : at + len(patch)] = patch
        put_to_every_reader(name, bytes(data))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("bytes.pkl", b"\x80\x04" + pickle.BINBYTES8 + b"\xff" * 8),
        ("integer.pkl", b"\x80\x04" + pickle.LONG4 + b"\xff\xff\xff\x7f"),
        ("memo.pt", torch_zip_holding(b"\x80\x04\x8c\x01a" + pickle.LONG_BINPUT + b"\xff" * 4)),
        ("header.safetensors", b'\xff\xff\xff\xff\0\0\0\0{"a"'),
        ("header.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff"),
        ("shape.npy", npy(shape="(" + "9999999999999999999, " * 64 + ")")),
        ("deep.json", b"[" * 100_000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_length_in_the_file_allocates_nothing(name: str, data: bytes) -> None:
    tracemalloc.start()
    try:
        assert state(name, data) != "whole"
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("module", "limit", "name"),
    [
        (opcodes, "MAX_OPCODES", "model.pt"),
        (opcodes, "MAX_OPCODES", "dir/.metadata"),
        (pickle_facts, "MAX_STACK_DEPTH", "model.pt"),
        (pickle_facts, "MAX_TEXT_MEMORY", "model.pt"),
        (torch_pickle, "MAX_STORAGES", "model.pt"),
        (zip_archive, "MAX_MEMBERS", "model.keras"),
        (zip_archive, "MAX_DIRECTORY_BYTES", "model.keras"),
        (json_file, "MAX_BYTES", "state.json"),
        (json_file, "MAX_BYTES", "model.safetensors"),
        (json_file, "MAX_VALUES", "state.json"),
        (tar, "MAX_HEADERS", "model.nemo"),
        (tar, "MAX_EXTENDED_HEADER_BYTES", "model.nemo"),
    ],
)
def test_a_file_past_a_limit_is_opaque(module: object, limit: str, name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(module, limit, 2)
    assert state(name, SAMPLES[name]) == "opaque"


def test_a_zip_bomb_is_not_unpacked(monkeypatch: pytest.MonkeyPatch) -> None:
    bomb = torch_zip_holding(pickle.dumps(bytes(1 << 20)), zipfile.ZIP_DEFLATED)
    assert state("a.pt", bomb) == "whole"
    monkeypatch.setattr(zip_archive, "MAX_INFLATED_BYTES", 1 << 16)
    assert verdict("a.pt", bomb) == formats.Verdict("opaque", "zip: a member is too costly to unpack")
