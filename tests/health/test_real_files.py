"""The scan of files that the real libraries write, against what those libraries make of them."""

import importlib
import io
import pickle
import random

import numpy
import pytest

from ckptsync.health import formats
from ckptsync.health.scan import tally
from ckptsync.health.tensors import FLOATS
from tests.health.scanning import INF, NAN, findings_of, floats, health, scanned, tallies
from tests.trainers.installed import require

REAL = [name for name in FLOATS if not name.startswith("complex")]


def library(name):
    require(name.partition(".")[0])
    return importlib.import_module(name)


@pytest.fixture
def torch():
    return library("torch")


def expected(tensor):
    values = tensor.detach().double()
    finite = values[values.isfinite()].abs()
    return int(values.isnan().sum()), int(values.isinf().sum()), float(finite.max()) if len(finite) else 0.0


def noise(torch, dtype):
    data = bytearray(random.Random(dtype).randbytes(1 << 16))
    return torch.frombuffer(data, dtype=torch.uint8).view(getattr(torch, dtype))


@pytest.mark.parametrize("dtype", [name for name in REAL if FLOATS[name].width == 1] + ["bfloat16"])
def test_every_top_byte(torch, dtype):
    for byte in range(256):
        for data in {bytearray([low, byte])[-FLOATS[dtype].width :].hex() for low in (0, 0x80, 0x81)}:
            value = torch.frombuffer(bytearray.fromhex(data), dtype=torch.uint8).view(getattr(torch, dtype))
            assert tally(memoryview(bytes.fromhex(data)), FLOATS[dtype]) == expected(value), data


def test_every_type_in_torch_save_and_safetensors(torch, tmp_path):
    tensors = {dtype: noise(torch, dtype) for dtype in REAL}
    torch.save(tensors, tmp_path / "a.pt")
    library("safetensors.torch").save_file(tensors, tmp_path / "a.safetensors")
    for name in ("a.pt", "a.safetensors"):
        assert tallies(tmp_path / name) == {dtype: expected(tensor) for dtype, tensor in tensors.items()}


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_views_modules_and_numbers(torch, tmp_path, zipped, protocol):
    flat = torch.tensor([NAN, 1, 2, 3, 4, -5, 6, INF])
    module = torch.nn.Sequential(torch.nn.Linear(2, 2))
    tagged = torch.ones(2)
    tagged.note = "one with attributes is rebuilt by another function"
    views = {"slice": flat[1:7], "turned": flat[1:5].view(2, 2).T, "wide": flat[5].expand(3, 3), "none": flat[:0]}
    state = {"views": views, "module": module, "list": [(flat, tagged)], "ids": torch.arange(3), "order": [*range(999)]}
    state |= {"loss": NAN, "best_loss": INF, "losses": [NAN], "itself": state}
    torch.save(state, tmp_path / "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert tallies(tmp_path / "a.pt") == {
        **{f"views.{name}": expected(view) for name, view in views.items()},
        **{f"module.{name}": expected(tensor) for name, tensor in module.state_dict().items()},
        "list.0.0": (1, 1, 6),
        "list.0.1": (0, 0, 1),
        "ids": None,
        "loss": (1, 0, 0),
    }


def test_a_view_with_gaps_stands_for_its_whole_storage(torch, tmp_path):
    torch.save({"column": torch.tensor([[1.0, 2], [3, NAN]])[:, 1]}, tmp_path / "a.pt")
    assert tallies(tmp_path / "a.pt") == {"column": (1, 0, 3)}


def test_a_loss_that_numpy_computed(torch, tmp_path):
    torch.save({"model": torch.nn.Linear(2, 2).state_dict(), "loss": numpy.mean([NAN])}, tmp_path / "a.pt")
    assert health(tmp_path / "a.pt").why == "loss in a.pt is NaN"


def test_values_among_a_pickles_opcodes_are_never_called_healthy(torch, tmp_path):
    beside = {"bias": torch.ones(2), "rng": numpy.random.get_state(), "mean": numpy.ones(3)}
    torch.save(beside, tmp_path / "fine.pt")
    assert health(tmp_path / "fine.pt").state == "healthy"
    torch.save(beside | {"weight": floats(NAN)}, tmp_path / "a.pt")
    torch.save(beside | {"weight": floats(NAN)}, tmp_path / "b.pt", pickle_protocol=5)
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(beside))
    for name in ("a.pt", "b.pt", "model.pkl"):
        assert scanned(tmp_path / name).unread


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_dcp_is_named_by_its_metadata(torch, tmp_path):
    dcp = library("torch.distributed.checkpoint")
    for step, value in ((1, 0.0), (2, INF)):
        state = {"model": {"a": torch.ones(3), "b": torch.tensor([1, value])}, "mask": torch.full((2,), -INF)}
        dcp.save(state | {"best": INF, "note": "x" * 100 * step}, checkpoint_id=tmp_path / f"step-{step}")
    assert health(tmp_path / "step-1").state == "healthy"
    assert health(tmp_path / "step-2", tmp_path / "step-1").why == "model.b in __0_0.distcp has 1 inf among 2 values"
    (tmp_path / "step-1/.metadata").unlink()
    assert health(tmp_path / "step-1").state == "unchecked"


def test_torchsnapshot(torch, tmp_path):
    snapshot = library("torchsnapshot")
    state = snapshot.StateDict(a=torch.ones(3), b=torch.tensor([NAN, 2]).bfloat16(), loss=INF)
    snapshot.Snapshot.take(str(tmp_path), {"s": state})
    index = scanned(tmp_path / ".snapshot_metadata")
    found = [each for name, listed in index.elsewhere.items() for each in scanned(tmp_path / name, listed).tensors]
    assert {each.name: each.tally for each in (*found, *index.numbers)} == {
        "s.a": (0, 0, 1),
        "s.b": (1, 0, 2),
        "s.loss": (0, 1, 0),
    }


def write_hdf5(path, layers):
    with library("h5py").File(path, "w") as file:
        for number in range(layers):
            file[f"layers/dense_{number}/vars/0"] = floats(number + 1).astype(("f2", "f4", "f8")[number % 3])
            file[f"layers/dense_{number}"].attrs["name"] = "x" * 300
        file["bad"], file["step"], file["name"], file["again"] = floats(NAN), 7, "text", file["layers"]


def test_hdf5(tmp_path):
    write_hdf5(tmp_path / "a.h5", 300)
    layers = {f"again/dense_{number}/vars/0": (0, 0, number + 1) for number in range(300)}
    assert tallies(tmp_path / "a.h5") == layers | {"bad": (1, 0, 0.5), "step": None, "name": None}


@pytest.mark.parametrize(("opening", "creating"), [({"libver": "latest"}, {}), ({}, {"compression": "gzip"})])
def test_other_hdf5_is_unchecked(tmp_path, opening, creating):
    with library("h5py").File(tmp_path / "a.h5", "w", **opening) as file:
        file["fine"] = floats()
        file.create_dataset("w", data=floats(NAN), **creating)
    assert health(tmp_path / "a.h5").state == "unchecked"


def test_a_gradient_scaler_in_the_checkpoint_excuses_an_overflow(torch, tmp_path):
    state = {"model": torch.nn.Linear(2, 2).state_dict(), "grad_norm": torch.tensor(INF)}
    torch.save(state, tmp_path / "a.pt")
    torch.save(state | {"amp": torch.amp.GradScaler("cpu").state_dict()}, tmp_path / "b.pt")
    assert (health(tmp_path / "a.pt").state, health(tmp_path / "b.pt").state) == ("unhealthy", "healthy")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_any_damage_gives_tensors_inside_the_file_or_a_reason(torch, tmp_path):
    state = {"model": torch.nn.Linear(2, 2).state_dict(), "loss": 1.0}
    torch.save(state, tmp_path / "a.pt")
    torch.save(state, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    library("safetensors.torch").save_file(state["model"], tmp_path / "a.safetensors")
    library("torch.distributed.checkpoint").save(state, checkpoint_id=tmp_path)
    numpy.savez(tmp_path / "a.npz", w=floats())
    write_hdf5(tmp_path / "a.h5", 2)
    assert not findings_of(tmp_path).unread
    chance = random.Random(0)
    for path in sorted(tmp_path.iterdir()):
        for _ in range(300):
            data = bytearray(path.read_bytes())
            for _ in range(chance.randint(1, 4)):
                data[chance.randrange(len(data))] = chance.choice([0, 1, 0xFF, chance.randrange(256)])
            found = formats.contents_of(path.name, io.BytesIO(data), len(data))
            assert not found.unread.startswith("it is malformed ("), "a reader raised what it did not mean to"
            spans = [each.span for each in found.tensors if each.span]
            assert all(0 <= span.offset <= span.offset + span.length <= len(data) for span in spans)
