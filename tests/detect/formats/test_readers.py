"""The readers that give a layout its file list and its numbers."""

import io
import os
import pickle
from pathlib import Path

import pytest

from ckptsync.detect import formats
from tests.support import files

pytestmark = pytest.mark.quick


def opened(data: bytes) -> tuple[io.BytesIO, int]:
    return io.BytesIO(data), len(data)


def saved(value: object) -> tuple[io.BytesIO, int]:
    return opened(files.zip_of({"a/data.pkl": pickle.dumps(value, protocol=2), "a/version": b"3"}))


def test_shard_sizes_are_where_the_last_tensors_end() -> None:
    shards = {f"__{rank}_0.distcp": rank * 2**30 for rank in range(3000)}
    assert formats.dcp.shard_sizes(*opened(files.dcp_metadata(shards))) == shards


def test_cut_metadata_gives_no_shards() -> None:
    data = files.dcp_metadata({"a": 1, "b": 2})
    for cut in range(len(data)):
        with pytest.raises(formats.CutShort):
            formats.dcp.shard_sizes(*opened(data[:cut]))


@pytest.mark.parametrize("shards", [{"../a": 1}, {"/a": 1}, {"a\0": 1}, {"a": -2}, {}])
def test_metadata_that_makes_no_sense_is_refused(shards: dict[str, int]) -> None:
    with pytest.raises(formats.Malformed):
        formats.dcp.shard_sizes(*opened(files.dcp_metadata(shards)))


def test_json_is_loaded_or_refused() -> None:
    assert formats.json_file.load(*opened(b'\xef\xbb\xbf{"global_step": 4}')) == {"global_step": 4}
    for data in (b"", b'{"global_step": 4', b"{}\n{}"):
        with pytest.raises(formats.Malformed):
            formats.json_file.load(*opened(data))


@pytest.mark.parametrize(("key", "purpose"), [("param_groups", "state"), ("bias", "model"), ("w", "data")])
def test_a_torch_file_shows_its_purpose_and_no_cut_of_it_passes_for_data(key: str, purpose: str) -> None:
    data = files.torch_zip(1, key=key)
    assert formats.purpose(*opened(data)) == purpose
    found = {formats.purpose(*opened(data[:length])) for length in range(len(data))}
    assert found <= {None, "unclear", purpose}


def test_plain_values_come_from_any_depth() -> None:
    plain = {"ranks": 2, "rate": 0.5, "name": "é", "on": False}
    value = {"deep": [{"name": "inner", "list": [1]}, {"ranks": 2, "rate": 0.5}, {"on": False}], "name": "é", "x": 1}
    assert formats.torch_zip.plain_values(*saved(value), [*plain, "list", "absent"]) == plain


def test_plain_values_refuses_another_zip() -> None:
    with pytest.raises(formats.Malformed):
        formats.torch_zip.plain_values(*opened(files.keras_zip(1)), ["ranks"])


def test_nothing_in_a_pickle_is_run(tmp_path: Path) -> None:
    class MakesDirectory:
        def __reduce__(self) -> tuple[object, ...]:
            return os.mkdir, (str(tmp_path / "ran"),)

    value = {"hook": MakesDirectory(), "step": 3}
    assert formats.check("a.pt", *saved(value)).step == 3
    assert formats.check("a.pkl", *opened(pickle.dumps(value))).state == "whole"
    assert not (tmp_path / "ran").exists()
