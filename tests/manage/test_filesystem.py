"""`ckptsync://` through fsspec."""

import pickle
import sys
import tomllib
from pathlib import Path

import fsspec
import pytest

import ckptsync
from tests.api.rig import Rig
from tests.manage.runs import address, numbered, save_in_parts, save_large
from tests.support import layouts
from tests.support.cli import tree
from tests.support.proxy import Refuse
from tests.support.servers import REPO


@pytest.mark.unforked
def test_the_entry_point_is_enough_for_a_program_that_never_imports_us(rig, cli, tmp_path):
    rig.train(numbered, 1)
    rig.sync()
    ((name, target),) = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["entry-points"][
        "fsspec.specs"
    ].items()
    (installed := tmp_path / "site/ckptsync-0.dist-info").mkdir(parents=True)
    (installed / "METADATA").write_text("Name: ckptsync\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(f"[fsspec.specs]\n{name} = {target}\n")
    script = f"import fsspec\nwith fsspec.open('{address(rig.bucket.url)}@latest') as file: print(len(file.read()))"
    reader = cli.with_env(PYTHONPATH=f"{installed.parent}:{REPO}").spawn(sys.executable, "-c", script).wait()
    assert int(reader.stdout) == (rig.run / "step_1.pt").stat().st_size


def test_a_save_is_named_by_latest_a_step_a_tag_or_an_id(any_rig, filesystem, tmp_path):
    rig, run = any_rig, address(any_rig.bucket.url)
    rig.train(layouts.plain_directory, 1, 2)
    rig.sync()
    old = rig.dest.tag("v1", 1)
    for number, (ref, step) in enumerate({"latest": 2, "1": 1, "v1": 1, old.id: 1}.items()):
        filesystem.get(f"{run}@{ref}/", str(place := tmp_path / f"got-{number}"), recursive=True)
        assert tree(place) == tree(rig.run / f"step_{step}")
    for absent in ("@3", "@v2", "@1/none", "@1/../step_2", "-other@latest"):
        assert not filesystem.exists(run + absent)
        with pytest.raises(FileNotFoundError):
            filesystem.open(run + absent)


def test_an_open_file_and_a_filesystem_stay_on_one_save(rig, filesystem):
    url = f"{address(rig.bucket.url)}@latest/last.pt"
    save_large(rig, 1, "last.pt")
    first = (rig.run / "last.pt").read_bytes()
    with filesystem.open(url) as file:
        start = file.read(100)
        save_large(rig, 2, "last.pt")
        assert start + file.read() == first
    assert filesystem.cat_file(url, -5000) == first[-5000:]
    second = (rig.run / "last.pt").read_bytes()
    with fsspec.open(url) as file:
        assert file.read() == second
    assert pickle.loads(pickle.dumps(filesystem)).cat_file(url, 0, 5000) == second[:5000]
    filesystem.invalidate_cache()
    assert filesystem.cat_file(url, 0, 5000) == second[:5000] != first[:5000]


def test_the_rest_of_a_save_is_there_and_nothing_can_be_written(rig, filesystem):
    save_in_parts(rig, 10, 20, 30)
    root = f"{address(rig.bucket.url)}@30"
    stored = filesystem.cat(filesystem.find(root)).values()
    assert sorted(stored) == sorted(path.read_bytes() for path in rig.run.glob("*/step_30/*"))
    name = filesystem.find(root)[0]
    for change in (
        lambda: filesystem.open(name, "wb"),
        lambda: filesystem.rm(name),
        lambda: filesystem.pipe(name, b""),
    ):
        with pytest.raises(OSError, match="read-only"):
            change()
    with pytest.raises(IsADirectoryError):
        filesystem.open(root)
    with pytest.raises(ckptsync.UsageError, match="@latest"):
        filesystem.ls(address(rig.bucket.url))


def test_damage_is_raised(rig, filesystem):
    rig.train(numbered, 1)
    rig.sync()
    stored = Path(rig.bucket.url, "step_1.pt")
    stored.write_bytes(stored.read_bytes()[::-1])
    with pytest.raises(ckptsync.Damaged):
        filesystem.cat_file(f"{address(rig.bucket.url)}@1")


def test_a_read_fetches_one_block_and_a_refusal_is_not_absence(s3_proxy, filesystem, tmp_path, threads_for_workers):
    save_large(rig := Rig(s3_proxy.bucket, tmp_path), 1)
    run, before = address(rig.bucket.url), len(s3_proxy.requests)
    assert (
        filesystem.cat_file(f"{run}@1", 9 << 20, 10 << 20) == (rig.run / "step_1.pt").read_bytes()[9 << 20 : 10 << 20]
    )
    ranges = [each.headers["range"] for each in s3_proxy.requests[before:] if each.key == "step_1.pt"]
    assert ranges == [f"bytes={8 << 20}-{(16 << 20) - 1}"]
    s3_proxy.rule = lambda _: Refuse(403)
    with pytest.raises(ckptsync.CkptsyncError):
        filesystem.exists(f"{run}@latest")
