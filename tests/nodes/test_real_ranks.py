"""Two torch.distributed ranks, with a directory and a sidecar each."""

import pytest

from tests.trainers.harness import Freeze, Outcome, Trainer, train, training

SHARDED = Trainer(
    "../../nodes/two_nodes.py",
    "torch",
    "step-6",
    Freeze("_write_item", rank=1, others_reach="node0/run/step-9/__0_0.distcp"),
)
NODE_0_SAVES = Trainer("../../nodes/two_nodes.py node-0-saves", "torch", "step-6.pt", Freeze("write_record", nth=8))


@pytest.mark.parametrize(
    ("trainer", "options"),
    [(SHARDED, ()), pytest.param(NODE_0_SAVES, ("--writers", "0"), marks=pytest.mark.slow)],
    ids=["all", "0"],
)
def test_a_node_is_killed_during_a_save_and_both_disks_are_wiped(nodes, s3_bucket, tmp_path, trainer, options):
    nodes = nodes.but(cli=nodes.cli.on(s3_bucket))
    uninterrupted = train(trainer, tmp_path / "reference")

    first, second = nodes.watch(*options)
    with training(trainer, nodes.disks, held=True) as running:
        running.wait_until_held()
        for step in (3, 6):  # The newer may go first, and the older would then wait for the node that is killed.
            first.wait_for("committed", step=step)
        running.release_until_frozen(trainer.freeze)
        second.kill()
    assert first.stop().events("unfinished: step-9")
    nodes.wipe()

    resumed = nodes.run("resume", *options)
    assert [each.stdout for each in resumed] == [f"{nodes.dir(rank) / trainer.resume_point}\n" for rank in (0, 1)]
    watchers = nodes.watch(*options)
    assert train(trainer, nodes.disks) == Outcome(6, uninterrupted.weights)
    for watcher in watchers:
        watcher.popen.terminate()
    for watcher in watchers:
        watcher.wait()
    assert nodes.cli.json("latest")["step"] == 12
    nodes.cli.run("verify", nodes.cli.dest, "--all")
