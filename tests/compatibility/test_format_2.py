"""A release of format 2 takes a BLAKE3 checkpoint for damaged, misses tails, and takes a resting writer for dead."""

import json
from pathlib import Path

from tests.daemon.runs import save_file
from tests.support.cli import tree


def test_a_writer_locks_it_out_and_a_tag_does_not(cli, local_bucket, tmp_path):
    ckptsync, run, dest = cli.on(local_bucket), tmp_path / "run", Path(local_bucket.url)
    pointer, beat = dest / ".ckptsync/latest", dest / ".ckptsync/heartbeats/1"
    save_file(run, "step_1.pt")
    ckptsync.sync(run, "--hash", "sha256")
    pointer.write_text(json.dumps(json.loads(pointer.read_text()) | {"format": 2}))
    beat.write_text(json.dumps(json.loads(beat.read_text()) | {"format": 2, "verdict": None}))
    ckptsync.run("tag", dest, "paper")
    assert [json.loads(path.read_text())["format"] for path in (pointer, dest / ".ckptsync/tags/paper")] == [2, 2]
    ckptsync.sync(run)
    assert json.loads(pointer.read_text())["format"] == 3
    assert ckptsync.restored() == tree(run)
