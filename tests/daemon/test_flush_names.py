"""A name that is not UTF-8 passes through the answer to a flush."""

import os


def test_a_flush_survives_an_unfinished_file_whose_name_is_not_utf_8(cli, local_bucket, tmp_path):
    (tmp_path / "run/step_1").mkdir(parents=True)
    (tmp_path / "run/step_1" / os.fsdecode(b"m\xff.safetensors")).write_bytes(b'\xff\0\0\0\0\0\0\0{"a"')
    watcher = cli.on(local_bucket).watch(tmp_path / "run")
    assert cli.run("flush", tmp_path / "run").events("unfinished: step_1")
    watcher.stop()
