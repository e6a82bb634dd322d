"""The bench still runs. Its figures are not judged here."""

import shutil
import subprocess
import sys

import pytest

from bench.report import Row, table, within
from tests.support.servers import REPO, missing


def bench(tmp_path, *arguments):
    namespace = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "true"]
    if not all(map(shutil.which, ("unshare", "tc"))) or subprocess.run(namespace).returncode:
        pytest.skip("it takes iproute2 and user namespaces")
    if not (REPO / ".tools/minio/bin/minio").exists() and not shutil.which("minio"):
        missing("MinIO")
    command = [sys.executable, "-m", "bench", *arguments, "--shrink", "200", "--chart", tmp_path / "chart.svg"]
    done = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, (tmp_path / "chart.svg").read_text()


def test_it_measures_ckptsync_on_a_shaped_link(tmp_path):
    for output in bench(tmp_path, "safe", "far", "--peers"):
        assert "Time to safe" in output and "Far link" in output


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_every_case_runs_with_every_peer(tmp_path):
    assert "| ckptsync | s5cmd | rclone | aws |" in bench(tmp_path)[0]


@pytest.mark.quick
def test_a_target_is_judged_against_the_best_peer():
    rows = [Row("sync", "s", {"ckptsync": ours, "fast": 10, "slow": 20}, within(1.1)) for ours in (11, 12)]
    assert [line.split("|")[-2].strip() for line in table(rows).splitlines()[2:]] == ["met", "**missed**"]
