"""Which files are judged, and the whole files that a careless check would call torn."""

import errno
import io
import json
import pickle
import random
import struct
import tarfile
import zipfile
from pathlib import Path

import pytest

from ckptsync.detect import formats
from tests.detect.formats.asking import state, verdict
from tests.support import files

pytestmark = pytest.mark.quick

GIB = 1 << 30


class Counting(io.FileIO):
    bytes_read = 0

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self.bytes_read += len(data)
        return data


def check_without_reading_much(path: Path) -> formats.Verdict:
    with Counting(path) as file:
        found = formats.check(path.name, file, path.stat().st_size)
        assert file.bytes_read < 1 << 20
    return found


@pytest.mark.parametrize("name", ["a.pt", "A.CKPT", "a.pth.tar", "a.safetensors", "a.npz", "scheduler.bin", "a.json"])
def test_an_empty_file_with_a_format_in_its_name_is_torn(name: str) -> None:
    assert state(name, b"") == "torn"


@pytest.mark.parametrize("name", ["DONE", "train.log", "tokens.bin", "a.jsonl", "__0_0.distcp", "a.pt/notes"])
def test_any_other_empty_file_is_opaque(name: str) -> None:
    assert state(name, b"") == "opaque"


@pytest.mark.parametrize("name", ["model.pt", "a.ckpt", "a.safetensors", "a.h5", "a.npy", "a.json", "a.nemo", "a"])
def test_unknown_bytes_are_opaque_under_any_name(name: str) -> None:
    assert {state(name, random.Random(seed).randbytes(2000)) for seed in range(100)} == {"opaque"}
    assert state(name, b"weights of step 3") == "opaque"


def test_a_torch_zip_is_known_by_its_bytes_alone() -> None:
    assert state("run.2024_0527.preempt", files.torch_zip(1)) == "whole"
    assert state("run.2024_0527.preempt", files.torch_zip(1)[:-1]) == "torn"


def test_a_shard_is_opaque_though_it_ends_like_a_zip() -> None:
    assert state("__0_0.distcp", files.torch_zip(1)) == "opaque"
    assert state("__0_0.distcp", files.torch_zip(1)[:-1]) == "opaque"


def test_raw_numbers_that_begin_like_a_pickle_are_opaque() -> None:
    assert state("tokens.bin", b"\x80\x02" + pickle.BINBYTES + b"\xff" * 40) == "opaque"


@pytest.mark.parametrize("missing", [1, 4])
def test_a_valid_zip_with_tensors_missing_is_torn(missing: int) -> None:
    found = verdict("a.pt", files.torch_zip(1, missing=missing))
    assert found == formats.Verdict("torn", f"zip: {missing} of 4 tensors are missing")


def test_a_valid_zip_with_half_a_pickle_is_torn() -> None:
    assert state("a.pt", files.zip_of({"a/data.pkl": files.torch_pickle([1])[:-9], "a/version": b"3"})) == "torn"


def test_a_zip_that_only_resembles_torchs_is_whole() -> None:
    assert state("a.zip", files.zip_of({"a/data.pkl": files.torch_pickle([1])})) == "whole"
    assert state("a.zip", files.zip_of({"a/version": b"1", "b/other": b""})) == "whole"


def test_a_zip_whose_comment_holds_the_end_magic_is_whole() -> None:
    buffer = io.BytesIO(files.torch_zip(1))
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = b"PK\x05\x06" + b"x" * 30 + b"PK\x05\x06"
    assert state("a.pt", buffer.getvalue()) == "whole"


@pytest.mark.parametrize(
    ("saved", "step"),
    [
        ({"epoch": 1, "step": 5, "global_step": 500}, 500),
        ({"iteration": 2**30}, 2**30),
        ({"step": 0}, 0),
        ({"a": {"step": None}, "step": 9}, 9),
        ({"scheduler": {"step": 5, "lr": 1}}, None),
        ({"step": True, "iteration": 1.5, "iter": -1, "global_step": "7"}, None),
        ({"epoch": 3, "name": "step", 4: 4}, None),
        ([{"step": 5}], None),
    ],
)
@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_the_step_is_a_plain_top_level_integer(saved: object, step: int | None, protocol: int) -> None:
    data = files.zip_of({"a/data.pkl": pickle.dumps(saved, protocol), "a/version": b"3"})
    assert verdict("a.pt", data) == formats.Verdict("whole", "torch zip", step)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b'{"loss": NaN, "best": -Infinity}\n', "whole"),
        (b'\xef\xbb\xbf{"a": 1}', "whole"),
        ('{"a": 1}'.encode("utf-16"), "whole"),
        (b'{"caf\xe9": 1}', "whole"),
        (b'{"step": 1}\n{"step": 2}\n', "opaque"),
        (b'{"step": 1}\n{"step"', "opaque"),
        (b"{'step': 1}", "opaque"),
        (b'{"step": 1,}', "opaque"),
        (b'{"loss": nan}', "opaque"),
        (b'[\n{"name": "step", "ph": "X"},\n', "opaque"),
        (b"12", "opaque"),
        (b"[" + b"9" * 5000 + b"]", "opaque"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_odd_json_is_not_torn(data: bytes, expected: str) -> None:
    assert state("a.json", data) == expected


def test_a_safetensors_header_whose_length_reads_as_a_pickle() -> None:
    data = b"\x80\x02" + bytes(6) + json.dumps({"w": {"data_offsets": [0, 4]}}).encode().ljust(640) + b"data"
    assert verdict("model.ckpt", data) == formats.Verdict("whole", "safetensors")


def test_a_safetensors_file_that_is_only_allocated_is_torn() -> None:
    assert state("model.safetensors", bytes(4096)) == "torn"


def test_raw_arrays_inside_a_joblib_pickle_are_not_read_as_opcodes() -> None:
    wrapper = b"\x80\x02cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81}b"
    assert state("model.pkl", wrapper + pickle.BINBYTES + b"\xff" * 40 + pickle.STOP) == "opaque"


def test_a_version_1_hdf5_superblock() -> None:
    old = files.hdf5(1)
    data = old[:8] + b"\x01" + old[9:24] + bytes(4) + old[24:-4]
    assert (state("a.h5", data), state("a.h5", data[:-1])) == ("whole", "torn")


def test_a_huge_torch_zip_is_judged_without_reading_its_tensors(tmp_path: Path) -> None:
    path = tmp_path / "huge.pt"
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a/version", "3")
        archive.start_dir += 100 * GIB  # A hole stands in for the tensors, and takes no disk.
        archive.writestr("a/data.pkl", files.torch_pickle([1], step=8))
        archive.writestr("a/data/0", "x")
    assert path.stat().st_size > 100 * GIB
    assert check_without_reading_much(path) == formats.Verdict("whole", "torch zip", 8)


def test_a_huge_pickle_is_judged_without_reading_its_arrays(tmp_path: Path) -> None:
    with (tmp_path / "huge.pkl").open("wb") as file:
        file.write(b"\x80\x05" + pickle.BINBYTES8 + struct.pack("<Q", 100 * GIB))
        file.seek(100 * GIB, io.SEEK_CUR)
        file.write(pickle.STOP)
    assert check_without_reading_much(tmp_path / "huge.pkl").state == "whole"


@pytest.mark.parametrize("flavour", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_huge_tar_member_is_stepped_over(tmp_path: Path, flavour: int) -> None:
    member = tarfile.TarInfo("weights")
    member.size = 100 * GIB
    path = tmp_path / "huge.nemo"
    with path.open("wb") as file:
        file.write(member.tobuf(flavour))
        end = file.tell() + member.size + 1024
        file.truncate(end - 1)
        assert check_without_reading_much(path).state == "torn"
        file.truncate(end)
        assert check_without_reading_much(path).state == "whole"


def test_a_file_that_shrinks_under_the_check_is_torn() -> None:
    data = files.torch_zip(1)
    assert formats.check("a.pt", io.BytesIO(data[:900]), len(data)).state == "torn"


def test_a_failing_disk_is_an_error_and_not_a_verdict() -> None:
    class Failing(io.BytesIO):
        def read(self, size: int | None = -1) -> bytes:
            raise OSError(errno.EIO, "bad sector")

    with pytest.raises(OSError, match="bad sector"):
        formats.check("a.pt", Failing(), 100)
