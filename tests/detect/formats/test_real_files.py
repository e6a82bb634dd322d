"""The checks against files that the real libraries write."""

import importlib
import io
import itertools
import signal
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import FrameType, ModuleType

import pytest

from ckptsync.detect import formats
from tests.detect.formats.asking import state, states_of_cuts, verdict
from tests.support import files
from tests.trainers.installed import require


def library(name: str) -> ModuleType:
    require(name.partition(".")[0])
    return importlib.import_module(name)


@pytest.fixture
def torch() -> ModuleType:
    return library("torch")


def assert_whole_and_every_cut_torn(path: Path) -> None:
    assert state(path.name, path.read_bytes()) == "whole"
    assert states_of_cuts(path.name, path.read_bytes()) == {"torn"}


def training_state(torch: ModuleType) -> dict[str, object]:
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    types = "bool int8 uint8 int16 int32 int64 float16 bfloat16 float64 complex64 complex128 uint16 float8_e5m2"
    odd = [torch.zeros(0), torch.eye(3).to_sparse(), torch.empty(2, device="meta"), model.weight[1:], model]
    typed = [torch.ones(3).to(getattr(torch, name)) for name in types.split()]
    return OrderedDict(optimizer=optimizer.state_dict(), model=model.state_dict(), odd=odd + typed, global_step=70_000)


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_torch_save(torch: ModuleType, tmp_path: Path, zipped: bool, protocol: int) -> None:
    path = tmp_path / "modèle.pt"
    torch.save(training_state(torch), path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_whole_and_every_cut_torn(path)
    assert verdict(path.name, path.read_bytes()).step == 70_000


def test_torch_save_interrupted_at_each_line_is_torn_exactly_when_it_does_not_load(
    torch: ModuleType, tmp_path: Path
) -> None:
    path = tmp_path / "last.pt"
    saved = {"a": torch.ones(2), "b": torch.ones(3)}
    lines_left = 0

    def interrupt(frame: FrameType, event: str, _: object) -> object:
        nonlocal lines_left
        if frame.f_code.co_name not in ("_save", "persistent_id"):
            return None
        lines_left -= event == "line"
        if lines_left == 0:
            signal.default_int_handler(signal.SIGINT, frame)
        return interrupt

    torn_though_valid = set()
    tracer = sys.gettrace()
    for line in itertools.count(1):
        lines_left = line
        sys.settrace(interrupt)
        try:
            torch.save(saved, path)
            break
        except KeyboardInterrupt:
            found = verdict(path.name, path.read_bytes())
        finally:
            sys.settrace(tracer)
        try:
            torch.load(path)
            assert found.state == "whole"
        except (RuntimeError, ValueError):
            assert found.state == "torn"
            assert zipfile.ZipFile(path).testzip() is None
            torn_though_valid.add(found.detail)
    assert torn_though_valid == {
        "zip: torch.save stopped before data.pkl",
        "zip: 2 of 2 tensors are missing",
        "zip: 1 of 2 tensors are missing",
    }


@pytest.mark.slow
def test_a_hundred_thousand_tensors(torch: ModuleType, tmp_path: Path) -> None:
    torch.save({f"layers.{index}.weight": torch.ones(1) for index in range(100_000)} | {"step": 5}, tmp_path / "a.pt")
    assert verdict("a.pt", (tmp_path / "a.pt").read_bytes()) == formats.Verdict("whole", "torch zip", 5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript(torch: ModuleType, tmp_path: Path) -> None:
    constant, path = torch.ones(3), tmp_path / "traced.pt"
    torch.jit.trace(lambda x: x + constant, torch.ones(3)).save(str(path))
    assert_whole_and_every_cut_torn(path)
    with zipfile.ZipFile(path) as archive:
        kept = {name: archive.read(name) for name in archive.namelist() if name != "traced/constants/0"}
    assert state(path.name, files.zip_of(kept)) == "torn"
    torch.jit.script(torch.nn.Linear(2, 2)).save(path)
    assert_whole_and_every_cut_torn(path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint(torch: ModuleType, tmp_path: Path) -> None:
    dcp = library("torch.distributed.checkpoint")
    saved = {f"w{index}": torch.ones(index + 1) for index in range(9)} | {"step": 3}
    dcp.save(saved, storage_writer=dcp.FileSystemWriter(tmp_path, thread_count=3))
    metadata = (tmp_path / ".metadata").read_bytes()
    shards = {path.name: path.stat().st_size for path in tmp_path.glob("*.distcp")}
    assert len(shards) == 3
    assert formats.dcp.shard_sizes(io.BytesIO(metadata), len(metadata)) == shards
    assert_whole_and_every_cut_torn(tmp_path / ".metadata")


def test_safetensors(tmp_path: Path) -> None:
    numpy, path = library("numpy"), tmp_path / "model.safetensors"
    for tensors, metadata in [({"b": numpy.ones(3), "a": numpy.ones(0)}, {"format": "pt"}), ({}, None)]:
        library("safetensors.numpy").save_file(tensors, path, metadata)
        assert_whole_and_every_cut_torn(path)


def test_numpy(tmp_path: Path) -> None:
    numpy = library("numpy")
    for array in [numpy.ones((2, 3)), numpy.int8(1), numpy.ones((0, 2)), ["ab", "c"], numpy.zeros(2, "M8[ns]")]:
        numpy.save(tmp_path / "a.npy", array)
        assert_whole_and_every_cut_torn(tmp_path / "a.npy")
    for save in (numpy.savez, numpy.savez_compressed):
        save(tmp_path / "a.npz", a=numpy.ones(9), b=numpy.ones(2))
        assert_whole_and_every_cut_torn(tmp_path / "a.npz")
    for array in [numpy.array([{}, 1]), numpy.zeros(2, [("descr", "<f4")])]:
        numpy.save(tmp_path / "a.npy", array)
        assert state("a.npy", (tmp_path / "a.npy").read_bytes()) == "opaque"


@pytest.mark.parametrize("user_block", [0, 1024])
@pytest.mark.parametrize(("libver", "superblock"), [("earliest", 0), ("v108", 2), ("latest", 3)])
def test_hdf5(tmp_path: Path, libver: str, superblock: int, user_block: int) -> None:
    path = tmp_path / "a.h5"
    with library("h5py").File(path, "w", libver=(libver, "latest"), userblock_size=user_block) as file:
        file["weights"] = list(range(20_000))
        while_open = path.read_bytes()
    data = path.read_bytes()
    assert data[user_block + 8] == superblock
    assert state(path.name, data) == "whole"
    assert states_of_cuts(path.name, data, start=user_block and user_block + 8) == {"torn"}
    assert state(path.name, while_open) == "torn"


def test_the_built_files_load_in_the_real_libraries(torch: ModuleType) -> None:
    loaded = torch.load(io.BytesIO(files.torch_zip(1, size=100, step=4)))
    assert (loaded["step"], len(loaded["3.weight"])) == (4, 25)
    with pytest.raises(RuntimeError, match="data/3"):
        torch.load(io.BytesIO(files.torch_zip(1, missing=1)))
    assert len(library("safetensors.numpy").load(files.safetensors(1, size=9))["weight"]) == 9
