"""The scan's counts, against NumPy's own arithmetic."""

import io
import itertools
import random
import subprocess
import sys

import numpy
import pytest

from ckptsync.health import formats
from ckptsync.health.scan import Scanner
from ckptsync.health.tensors import Span
from tests.health.scanning import INF, NAN, floats, safetensors, scanned, tallies

pytestmark = pytest.mark.quick


def expected(array):
    finite = numpy.abs(array[numpy.isfinite(array)])
    return numpy.isnan(array).sum(), numpy.isinf(array).sum(), float(finite.max(initial=0))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_any_bits_cut_into_any_chunks(dtype):
    chance, width = random.Random(dtype), numpy.dtype(dtype).itemsize
    for _ in range(200):
        array = numpy.frombuffer(chance.randbytes(40 * width), dtype).copy()
        for _ in range(chance.randrange(3)):
            array[chance.randrange(40)] = chance.choice([NAN, -NAN, INF, -INF, -0.0])
        offset = chance.randrange(9)
        data = b"\xff" * offset + array.tobytes() + b"\xff" * 9
        scanner = Scanner([Span(offset, array.nbytes, dtype)])
        for start, end in itertools.pairwise([0, *sorted(chance.sample(range(1, len(data)), 20)), len(data)]):
            scanner.update(data[start:end])
        assert scanner.tallies == [expected(array)]


@pytest.mark.parametrize("padding", [0, 1, 3])
def test_a_value_at_the_edge_of_two_blocks_counts_once(tmp_path, padding):
    path, array = tmp_path / "model.safetensors", floats(shape=(2_200_000,))
    data_at = len(safetensors({"w": array}, padding)) - array.nbytes
    edge = ((8 << 20) - data_at) // 4
    array[edge - 1 : edge + 2] = INF, NAN, -7.0
    path.write_bytes(safetensors({"w": array}, padding))
    assert tallies(path) == {"w": (1, 1, 7.0)}


@pytest.mark.parametrize("save", [numpy.savez, numpy.savez_compressed])
def test_npz(tmp_path, save):
    arrays = {
        "w": numpy.asfortranarray(floats(NAN, -3, shape=(2, 5))),
        "z": numpy.array([complex(INF, 2)]),
        "none": numpy.zeros(0),
        "step": numpy.array(7),
        "label": numpy.array(["a"]),
    }
    save(tmp_path / "a.npz", **arrays)
    assert tallies(tmp_path / "a.npz") == {
        "w": (1, 0, 3),
        "z": (0, 1, 2),
        "none": (0, 0, 0),
        "step": None,
        "label": None,
    }


@pytest.mark.parametrize(
    ("array", "why"),
    [
        (floats().astype(">f4"), "big-endian"),
        (floats().astype(numpy.longdouble), "float128"),
        (numpy.array({"w": floats()}), "objects or records"),
        (numpy.zeros(2, [("w", "f4")]), "objects or records"),
    ],
)
def test_an_array_that_cannot_be_scanned_says_so(tmp_path, array, why):
    numpy.save(tmp_path / "a.npy", array)
    assert why in scanned(tmp_path / "a.npy").unread


def test_a_large_compressed_npz_is_not_inflated(tmp_path):
    numpy.savez_compressed(tmp_path / "a.npz", w=numpy.zeros(17 << 17))
    assert "compressed" in scanned(tmp_path / "a.npz").unread


@pytest.mark.parametrize(
    ("old", "new"), [(b"[0, 64]", b"[0, 68]"), (b"[4, 4]", b"[4, 3]"), (b"[4, 4]", b"[-4,4]"), (b"F32", b"F33")]
)
def test_a_header_that_does_not_add_up_is_not_trusted(old, new):
    data = safetensors({"w": floats(), "b": floats()}).replace(old, new, 1)
    assert formats.contents_of("model.safetensors", io.BytesIO(data), len(data)).unread


def test_only_a_scan_imports_numpy():
    modules = "ckptsync.cli.app, ckptsync.transfer.worker, ckptsync.api.destination, ckptsync.sync.writer"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'numpy' not in sys.modules"], check=True)
