def test_a_drain_with_no_time_for_a_last_scan_never_reads_as_safe(cli, local_bucket, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    (run / "train.log").write_bytes(bytes(5_000_000))
    watcher = cli.on(local_bucket).watch(run, "--drain-timeout", "0", "--bwlimit", "1K").stop(code=5)
    assert watcher.events("NOT safe: file train.log")
    assert watcher.events("NOT safe: stopped before a last scan")
