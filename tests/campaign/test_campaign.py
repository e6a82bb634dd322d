import subprocess
import sys

import pytest

from tests.campaign.trainer import STYLES, train
from tests.support.servers import REPO


@pytest.mark.usefixtures("minio")  # For its verdict on a machine that has no MinIO.
def test_a_few_real_kills_lose_nothing():
    command = [sys.executable, "-m", "tests.campaign", "--kills", "8", "--seed", "1"]
    done = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "8 kills, 0 failures" in done.stdout


@pytest.mark.quick
def test_its_check_refuses_a_torn_or_mixed_save(tmp_path):
    style = STYLES[1]
    train(style, tmp_path, done=6, life=1, saves=1)
    assert style.step_in(tmp_path, "last") == 7
    shard = "last/__1_0.distcp"
    for wrong in (style.files(7, life=2)[shard], style.files(7, life=1)[shard][:-1]):
        (tmp_path / shard).write_bytes(wrong)
        with pytest.raises(AssertionError, match="not a save that the trainer finished"):
            style.step_in(tmp_path, "last")
