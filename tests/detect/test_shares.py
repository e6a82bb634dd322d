"""Nodes with a disk each: node 0 has the marker and lacks the others' files, and they lack the marker."""

from functools import partial
from itertools import islice

import pytest

from ckptsync.detect import counterpart
from tests.detect.bench import SETTLE, Bench
from tests.support import files, layouts

pytestmark = pytest.mark.quick

NODE_0, FOLLOWER = {"share": "node_0"}, {"share": "follower"}
TWO_SHARDS = {"__0_0.distcp": 900, "__1_0.distcp": 901}

# The writer, the save, what node 1 writes of it, the list that node 0 gives, and whether its marker speaks for all.
CASES = {
    "dcp": (layouts.dcp, "step-200", "__1_0.distcp", TWO_SHARDS, True),
    "dcp parts": (
        lambda root, step: (_ for part in ("model", "optimizer") for _ in layouts.dcp_into(root / "step_200" / part)),
        "step_200",
        "*/__1_0.distcp",
        {f"{part}/{name}": size for part in ("model", "optimizer") for name, size in TWO_SHARDS.items()},
        False,
    ),
    "huggingface": (
        partial(layouts.huggingface, ranks=2),
        "checkpoint-200",
        "rng_state_1.pth",
        {"rng_state_0.pth": None, "rng_state_1.pth": None},
        False,
    ),
    "accelerate": (layouts.accelerate, "checkpoints/checkpoint_200", "random_states_1.pkl", None, False),
    "deepspeed": (layouts.deepspeed, "global_step200", "zero_pp_rank_1*", None, False),
    "megatron": (layouts.megatron, "iter_0000200", "mp_rank_01/*", None, True),
    "megatron sharded": (layouts.megatron_sharded, "iter_0000200", "__1_0.distcp", TWO_SHARDS, True),
    "home-made": (layouts.plain_directory, "step_200", "optimizer.pt", None, False),
}


@pytest.fixture
def nodes(tmp_path):
    for name in "01":
        (tmp_path / name).mkdir()
    return Bench(tmp_path / "0"), Bench(tmp_path / "1")


def deal(nodes, operations, to_node_1):
    """Saves on node 0, then moves what matches the glob to node 1."""
    lead, follower = nodes
    layouts.finish(operations)
    for path in list(lead.root.glob(to_node_1)):
        follower.put(str(path.relative_to(lead.root)), path.read_bytes())
        path.unlink()
    lead.tick()


@pytest.mark.parametrize(("writer", "path", "theirs", "expects", "vouches"), CASES.values(), ids=CASES)
def test_each_node_finishes_its_own_part(nodes, writer, path, theirs, expects, vouches):
    lead, follower = nodes
    deal(nodes, writer(lead.root, 200), f"{path}/{theirs}")

    save = lead.save(path, after=SETTLE, **NODE_0)
    assert (save.state, save.vouches) == ("finished", vouches)
    assert save.expects == (expects and {f"{path}/{name}": size for name, size in expects.items()})
    if expects:
        assert [save.state for save in lead.cold_detect().saves] == ["unfinished"]

    assert follower.states(**FOLLOWER) == {path: "settling"}
    assert follower.states(offered={path: vouches}, **FOLLOWER) == {path: "finished" if vouches else "settling"}
    detected = follower.detect(after=SETTLE, **FOLLOWER)
    assert ([(save.state, save.pointers) for save in detected.saves], detected.loose) == ([("finished", ())], ())


def test_torchsnapshots_list_names_objects_of_other_nodes(nodes):
    lead, follower = nodes
    deal(nodes, layouts.torchsnapshot(lead.root, 200), "200/batched/*")
    save, theirs = lead.save("200", **NODE_0), follower.save("200", offered={"200": True}, **FOLLOWER)
    assert (save.state, theirs.state, save.vouches) == ("finished", "finished", True)
    assert [path for path in save.expects if path not in save.files] == [theirs.files[-1]]


def test_node_0_still_needs_its_marker_and_its_own_shard_whole(nodes):
    lead, _ = nodes
    saving = layouts.dcp(lead.root, 200)
    lead.do(islice(saving, 4))
    assert lead.save("step-200", after=SETTLE, **NODE_0).reason == ".metadata is missing"
    lead.do(saving)
    lead.put("step-200/__0_0.distcp", "cut")
    assert lead.save("step-200", after=SETTLE, **NODE_0).reason == "__0_0.distcp has 3 of 900 bytes"


def test_node_0_waits_for_its_own_late_ranks(nodes):
    lead, _ = nodes
    deal(nodes, layouts.huggingface(lead.root, 100, ranks=4), "*/rng_state_[23].pth")
    lead.commit(**NODE_0)
    deal(nodes, layouts.huggingface(lead.root, 200, ranks=4), "checkpoint-200/rng_state_[123].pth")
    assert "lacks rng_state_1.pth" in lead.save("checkpoint-200", after=SETTLE, **NODE_0).reason


@pytest.mark.parametrize("second", [None, files.torch_zip(1)[:500]], ids=["absent", "torn"])
def test_an_offer_does_not_make_up_for_a_followers_flaw(nodes, second):
    _, follower = nodes
    for rank in (2, 3):
        follower.put(f"step_1/model_rank{rank}.pt", files.torch_zip(rank))
    follower.commit(**FOLLOWER)
    follower.put("step_2/model_rank2.pt", files.torch_zip(2))
    if second:
        follower.put("step_2/model_rank3.pt", second)
    save = follower.save("step_2", after=SETTLE, offered={"step_2": True}, **FOLLOWER)
    assert (save.state, "model_rank3.pt" in save.reason) == ("unfinished", True)


def test_a_part_that_looks_like_the_last_must_still_settle(nodes):
    """A slower rank may be about to add a file, or to replace one that an earlier try left."""
    _, follower = nodes
    follower.put("step_1/model_rank2.pt", files.torch_zip(1))
    follower.commit(**FOLLOWER)
    follower.put("step_2/model_rank2.pt", files.torch_zip(2))
    assert follower.save("step_2", offered={"step_2": False}, **FOLLOWER).state == "settling"


def test_an_offered_directory_is_a_save_whatever_it_holds(nodes):
    _, follower = nodes
    follower.put("100/odd/notes.raw")
    assert follower.states(**FOLLOWER) == {}
    assert follower.states(offered={"100/odd": True}, **FOLLOWER) == {"100/odd": "finished"}


def test_a_follower_lists_a_marker_that_it_has(nodes):
    _, follower = nodes
    follower.put("checkpoint-5/rng_state_1.pth", files.torch_zip(1))
    follower.put("checkpoint-5/trainer_state.json", '{"global_step": 5}')
    save = follower.save("checkpoint-5", after=SETTLE, **FOLLOWER)
    assert (save.state, save.markers) == ("finished", ("checkpoint-5/trainer_state.json",))


def test_files_side_by_side_are_matched_across_nodes(nodes):
    lead, follower = nodes
    for step in (100, 200):
        deal(nodes, layouts.composer(lead.root, step), "ep*-rank1.pt")
    saves = follower.detect(after=SETTLE, **FOLLOWER).saves
    assert counterpart("ep0-ba200-rank0.pt", saves).path == "ep0-ba200-rank1.pt"
    assert counterpart("ep0-ba100-rank1.pt", saves).state == "finished"
    assert counterpart("ep0-ba300-rank0.pt", saves) is None
