"""A run of format 1 can be copied, measured and deleted."""

from ckptsync import Destination
from tests.compatibility.test_format_1 import run
from tests.manage.runs import mirror, restored
from tests.support.cli import tree

__all__ = ["run"]


def test_it_is_copied_whole_and_deleted_whole(run, local_bucket, tmp_path):
    with Destination(local_bucket.url) as dest:
        assert dest.usage().size == sum(item.size for item in local_bucket.open().list(""))
        dest.copy_to(tmp_path / "copy")
        assert not dest.delete().spared
    assert mirror(local_bucket.open()) == {}
    assert restored(tmp_path / "copy", tmp_path, everything=True) == tree(run)
