"""Too large to check is not torn, a length that the file cannot hold is, and what is called safe comes back."""

import errno
import io
import json
import os
import zipfile
from collections.abc import Callable
from pathlib import Path

import pytest

from ckptsync.detect import formats
from ckptsync.detect.formats import json_file, opcodes
from ckptsync.disk.files import Disk
from ckptsync.format.manifest import Member
from tests.detect.bench import SETTLE, Bench
from tests.support import layouts

pytestmark = pytest.mark.quick
HUGE = (100 << 30).to_bytes(8, "little")


def test_a_trainer_state_past_the_limit_commits_unless_it_is_cut_short(tmp_path: Path) -> None:
    bench = Bench(tmp_path)
    bench.do(layouts.huggingface(tmp_path, 100))
    bench.do(layouts.huggingface(tmp_path, 200))
    history = [{"note": "x" * json_file.MAX_BYTES, "step": 1}, {"eval_loss": 0.5, "step": 201}]
    state = {"best_model_checkpoint": "out/checkpoint-100", "global_step": 201, "log_history": history, "max_steps": 9}
    text = json.dumps(state, indent=2) + "\n"
    bench.put("checkpoint-200/trainer_state.json", text)
    save = bench.save("checkpoint-200")
    assert (save.state, save.step, save.metrics) == ("finished", 201, {"eval_loss": 0.5})
    assert save.needs == ("checkpoint-100",)
    bench.put("checkpoint-200/trainer_state.json", text[: text.rindex("    }") + 5])
    assert bench.save("checkpoint-200").reason == "trainer_state.json is not whole"


@pytest.mark.parametrize(
    "trainer",
    [
        layouts.dcp,
        layouts.torchsnapshot,
        layouts.orbax,
        layouts.ray,
        layouts.keras_backup,
        lambda root, step: layouts.save_pretrained(root / "final", step, shards=3),
    ],
)
def test_no_marker_is_too_large(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, trainer: Callable) -> None:
    bench = Bench(tmp_path)
    bench.do(trainer(tmp_path, 100))
    (usual,) = bench.cold_detect(2 * SETTLE).saves
    monkeypatch.setattr(json_file, "MAX_BYTES", 1)
    monkeypatch.setattr(opcodes, "MAX_OPCODES", 1)
    (save,) = bench.cold_detect(2 * SETTLE).saves
    assert (save.state, save.layout, save.files) == ("finished", usual.layout, usual.files)


def zip_with_a_long_member() -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.npy", "x")
        archive.infolist()[0].compress_size = 1 << 30
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("model.safetensors", HUGE + b'{"a":{}}'),
        ("model.safetensors", HUGE + b"x" * 100),
        ("model.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{'descr'"),
        ("model.npz", zip_with_a_long_member()),
    ],
    ids=["header", "no header", "npy", "zip"],
)
def test_a_length_that_the_file_cannot_hold_is_torn(name: str, data: bytes) -> None:
    assert formats.check(name, io.BytesIO(data), len(data)).state == "torn"


def test_a_path_that_a_restore_would_refuse_is_not_safe(tmp_path: Path) -> None:
    bench = Bench(tmp_path)
    bench.do(layouts.plain_directory(tmp_path, 1))
    (tmp_path / "step_1" / ("d/" * 512)).mkdir(parents=True)
    bench.tick()
    save = bench.save("step_1", 2 * SETTLE)
    assert save.state == "unreadable"
    assert "a path may have 512 names" in save.reason


def test_a_tree_of_any_depth_is_moved_to_another_mount_and_removed(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def rename(source: str, path: str) -> None:
        raise OSError(errno.EXDEV, "another mount")

    for depth in range(1101):
        (tmp_path / "here" / ("d/" * depth)).mkdir()
    (tmp_path / "here" / ("d/" * 1100) / "file").write_text("x")
    monkeypatch.setattr(os, "rename", rename)
    Disk().move(f"{tmp_path}/here", f"{tmp_path}/there")
    assert (tmp_path / "there" / ("d/" * 1100) / "file").read_text() == "x"
    Disk().remove(f"{tmp_path}/there")
    assert not any(tmp_path.iterdir())


def test_any_mtime_fits_a_manifest(tmp_path: Path) -> None:
    (path := tmp_path / "last.pt").touch()
    os.utime(path, (10**10, 10**10))
    node = Disk().node(str(path))
    with path.open("rb") as file:
        assert Member(path="a", kind="dir", mode=0, mtime_ns=node.mtime_ns).stamp == Disk().stamp(file)
