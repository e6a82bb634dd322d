"""A resume onto a disk that is too small for the loose files."""

from tests.faults.rig import MARKED, save
from tests.faults.test_full_disk import SmallDisk
from tests.support.cli import tree


def test_a_loose_file_that_does_not_fit_does_not_stop_a_resume(cli, local_bucket, tmp_path):
    ckptsync, disk = cli.on(local_bucket).with_env(**MARKED), SmallDisk(cli, tmp_path / "small")
    files = save(tmp_path / "run", "step-1", 1000)
    (tmp_path / "run/train.log").write_bytes(b"log")
    (tmp_path / "run/video.mp4").write_bytes(bytes(4 << 20))
    ckptsync.sync(tmp_path / "run")
    disk.fill(29 << 20)
    resumed = ckptsync.under(*disk.entrance).resume(disk.path / "run")
    assert resumed.events("no room", largest="video.mp4")
    assert tree(disk.seen_from_here / "run") == files | {"train.log": b"log"}
