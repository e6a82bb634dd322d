"""The example trainer and its evaluator, through a preemption, with retention on."""

import re
import shutil
import signal
import sys

from tests.support.servers import REPO
from tests.trainers.installed import require

# The worst is kept too, since the best is often the newest, which would stay in any case.
RULES = ("--keep-last", 1, "--keep-best", "val_loss:min", "--keep-best", "val_loss:max")


def test_every_checkpoint_is_evaluated_before_it_is_pruned_and_the_best_survives(cli, s3_bucket, tmp_path):
    require("torch")
    ckptsync, run = cli.on(s3_bucket), tmp_path / "run"

    def train(steps, pause):
        trainer = (sys.executable, REPO / "examples/train.py", run, "--steps", steps, "--pause", pause)
        return ckptsync.start(
            "run", run, ckptsync.dest, *RULES, "--wait-for", "eval", "--", *trainer, "--width", 16, "--keep", 1000
        )

    evaluator = ckptsync.spawn(sys.executable, REPO / "examples/evaluate.py", ckptsync.dest)
    first = train(10**6, 0.1)
    first.wait_for("pruned")
    first.stop(128 + signal.SIGTERM)
    shutil.rmtree(run)
    reached = max(event["step"] for event in first.events("committed"))
    evaluator.wait_until(lambda: f"step {reached} " in evaluator.stdout, "the evaluator to catch up")

    # It falls behind, for the whole of the second life.
    evaluator.signal(signal.SIGSTOP)
    second = train(reached + 40, 0).wait()
    assert f"resumed from step {reached}" in second.stdout
    assert evaluator.popen.poll() is None
    evaluator.signal(signal.SIGCONT)
    evaluator.wait()

    scores = [(int(step), float(loss)) for step, loss in re.findall(r"step (\d+) val_loss (\S+)", evaluator.stdout)]
    assert sorted(step for step, _ in scores) == list(range(10, reached + 41, 10))
    best, worst = (pick(scores, key=lambda score: score[1])[0] for pick in (min, max))
    assert evaluator.stdout.endswith(f"best step_{best}.pt\n")
    ckptsync.run("prune", ckptsync.dest, *RULES)
    left = {item.key for item in s3_bucket.open().list("") if item.key.endswith(".pt")}
    assert left == {f"step_{step}.pt" for step in (best, worst, reached, reached + 40)}
    assert f"step_{best}.pt" in ckptsync.restored("--best", "val_loss:min")
