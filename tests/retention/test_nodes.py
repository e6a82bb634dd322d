"""Retention in a group, where each node's disk still holds its part of what was pruned."""

from tests.nodes.conftest import Nodes


def test_every_nodes_objects_go_and_no_node_sends_its_part_again(rig, cli):
    nodes = Nodes(cli.on(rig.bucket), rig.scratch / "disks")
    for step in (1, 2):
        nodes.save(f"step-{step}")
    (nodes.dir(1) / "step-1/eval.log").write_text("added on node 1")
    nodes.run("sync")
    assert "_nodes/1/step-1/eval.log" in rig.objects()
    rig.dest.prune(keep_last=1)
    for process in nodes.run("sync"):
        assert not process.events("checkpoint finished") and not process.events("skipped")
    assert rig.steps() == [2]
    assert not [key for key in rig.objects() if "step-1" in key]
