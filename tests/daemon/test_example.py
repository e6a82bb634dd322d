"""The whole story, with real PyTorch and a real S3 server."""

import sys

import pytest

from tests.daemon.runs import is_part, wipe
from tests.support.proxy import Hang
from tests.support.servers import REPO
from tests.trainers.installed import require

pytestmark = pytest.mark.unforked

# A checkpoint of this width has 13 MB, and so two parts.
TRAIN = (sys.executable, REPO / "examples/train.py", "--save-every", 10, "--width", 1024)


@pytest.mark.timeout(900)
def test_a_run_killed_in_mid_upload_and_wiped_ends_with_the_weights_of_an_uninterrupted_one(
    cli, proxied, s3_proxy, run, tmp_path
):
    require("torch")
    uploads = []

    def hang_half_way_through_the_second_checkpoint(request):
        if is_part(request) and request.query["partNumber"] == "2":
            uploads.extend({request.key} - set(uploads))
            return Hang() if request.key != uploads[0] else None
        return None

    s3_proxy.rule = hang_half_way_through_the_second_checkpoint
    watcher = proxied.watch(run)
    trainer = cli.spawn(*TRAIN, run, "--steps", 10**6, "--pause", 0.1)
    stored = watcher.wait_for("committed")["step"]
    watcher.wait_until(lambda: len(uploads) > 1, "the next upload to be half done")
    assert trainer.popen.poll() is None
    trainer.kill()
    watcher.kill()
    wipe(run)
    s3_proxy.heal()

    steps = stored + 20
    assert proxied.resume(run).stdout == f"{run}/step_{stored}.pt\n"
    watcher = proxied.watch(run)
    resumed = cli.spawn(*TRAIN, run, "--steps", steps).wait().stdout.splitlines()
    watcher.stop()
    uninterrupted = cli.spawn(*TRAIN, tmp_path / "reference", "--steps", steps).wait().stdout.splitlines()
    assert resumed[0] == f"resumed from step {stored}"
    assert resumed[-1].startswith("weights ") and resumed[-1] == uninterrupted[-1]
    assert proxied.restored()[f"step_{steps}.pt"] == (run / f"step_{steps}.pt").read_bytes()
