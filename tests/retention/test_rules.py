"""What the rules keep, on histories made in memory."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptsync.format.pointer import Entry, Pointer
from ckptsync.format.run import Run
from ckptsync.retention.policy import Policy, expired, reasons_to_keep
from ckptsync.settings.values import best

pytestmark = pytest.mark.quick

EMPTY = Run(Pointer(run="r", epoch=1, nonce="n", members=("m",)), ())


def commit(run, *steps, name="step-{}", **fields):
    for step in steps:
        number = run.pointer.commits.count + 1
        entry = {"id": f"e{number}", "path": name.format(step), "series": name, "step": step, "role": "resume"}
        times = {"order": (1, number), "finished_ns": number, "committed_at": number}
        run = run.with_commit(Entry(**entry | times | fields, size=1, manifest="m", manifest_sha256="0" * 64))
    return run


def kept(run, **rules):
    policy = Policy(**rules | {"keep_best": tuple(map(best, rules.get("keep_best", ())))})
    gone = expired(run, reasons_to_keep(run, policy))
    return [entry.step for entry in run.oldest_first if entry not in gone]


def scored(**losses):
    run = EMPTY
    for name, loss in losses.items():
        run = commit(run, int(name[1:]), metrics={} if loss is None else {"loss": loss})
    return run


def test_with_no_rule_only_an_overwritten_name_loses_saves():
    assert kept(commit(EMPTY, 1, 2, 3, 4, 5)) == [1, 2, 3, 4, 5]
    assert kept(commit(EMPTY, 1, 2, 3, 4, 5, name="last.pt")) == [3, 4, 5]
    assert kept(commit(EMPTY, 1, 2, 3, 4, 5, name="last.pt"), keep_last=4) == [2, 3, 4, 5]


def test_a_checkpoint_stays_if_any_rule_keeps_it():
    run = scored(s10=5, s20=1, s30=4, s40=2, s50=None, s60=9, s70=8)
    assert kept(run, keep_last=2) == [60, 70]
    assert kept(run, keep_every=30) == [30, 60, 70]
    assert kept(run, keep_best=["loss:min:2"]) == [20, 40, 70]
    assert kept(run, keep_best=["loss:min", "loss:max"], keep_every=50) == [20, 50, 60, 70]


def test_of_equal_scores_the_earlier_is_the_best():
    assert kept(scored(s1=3, s2=1, s3=1, s4=2), keep_best=["loss:min"]) == [2, 4]


def test_a_misspelt_metric_prunes_nothing():
    assert kept(scored(s1=1, s2=2, s3=3), keep_last=1, keep_best=["los:min"]) == [1, 2, 3]


def test_each_series_is_judged_alone_and_only_by_rules_that_can():
    run = commit(commit(scored(s1=1, s2=2, s3=3), 11, 12, name="ema-{}"), None, None, name="last.pt")
    assert kept(run, keep_last=1) == [3, 12, None]
    assert kept(run, keep_best=["loss:min"]) == [1, 3, 11, 12, None, None]
    assert kept(run, keep_every=2) == [2, 3, 12, None, None]


def test_every_named_evaluator_holds_what_it_has_not_acknowledged():
    run = commit(EMPTY, 1, 2, 3, 4, 5).with_acks(["e1", "e2", "e3", "e4"], "a", "done", {})
    run = run.with_acks(["e1"], "b", "done", {}).with_acks(["e2"], "b", "skipped", {})
    run = run.with_acks(["e3"], "b", "failed", {})
    assert kept(run, keep_last=1, wait_for=("a", "b")) == [3, 4, 5]


def test_what_a_rollback_left_goes_only_as_new_saves_take_its_place():
    run = commit(EMPTY, 100, 600, 700)
    run = run.rolled_back(run.by_id["e1"], run.cutoff(run.by_id["e1"]))
    assert kept(run, keep_last=2) == [100, 600, 700]
    assert kept(commit(run, 200), keep_last=2) == [100, 700, 200]
    assert kept(commit(run, 200, 300), keep_last=2) == [200, 300]


def test_a_stripped_copy_takes_no_place_among_the_last():
    run = commit(commit(EMPTY, 1, 2, 3), 1, 2, role="archive")
    assert kept(run, keep_last=2) == [2, 3, 2]


def test_a_rollback_cuts_where_the_pruned_successor_was():
    run = commit(commit(commit(EMPTY, 100, 200), 250, name="last.pt"), 300)
    run = run.without([run.by_id["e2"]])
    assert [each.step for each in run.rolled_back(run.by_id["e1"], run.cutoff(run.by_id["e1"])).live] == [100]


def test_a_resent_commit_does_not_list_again_what_was_pruned_meanwhile():
    run = commit(EMPTY, 1, 2)
    pruned = run.without([run.by_id["e1"]])
    assert pruned.with_commit(run.by_id["e1"]) is pruned


def test_a_name_stays_retired_when_its_record_is_forgotten_whatever_step_it_next_holds():
    run = commit(commit(EMPTY, 100, name="slot-*", path="slot-0"), 200, name="slot-*", path="slot-1")
    run = run.without([run.by_id["e1"]]).but(pruned=())
    assert not run.is_fresh_name("slot-0", "slot-*", 300)
    assert run.is_fresh_name("slot-2", "slot-*", 300)


def test_higher_steps_stay_until_a_rollback_abandons_them_or_the_run_passes_them():
    run = commit(commit(EMPTY, 8000, 9000, 10000), 100, 200, 300, behind="e3")
    assert kept(run, keep_last=2) == [9000, 10000, 200, 300]
    assert "it has the highest step of its series" in reasons_to_keep(run, Policy(1))["e3"]
    assert kept(commit(run, 10100, 10200), keep_last=2) == [10100, 10200]
    assert kept(commit(run.rolled_back(run.by_id["e6"], None), 400), keep_last=1) == [400]
    assert [each.step for each in run.rolled_back(run.by_id["e3"], None).live] == [8000, 9000, 10000]


def test_a_fallback_from_damage_abandons_no_higher_step():
    run = commit(commit(EMPTY, 9000), 10, 20, behind="e1")
    fallen = run.rolled_back(run.by_id["e2"], run.cutoff(run.by_id["e2"]), damaged=["e3"])
    assert [each.step for each in fallen.live] == [9000, 10]


def test_steps_that_start_again_in_each_epoch_have_not_gone_back():
    run = commit(commit(EMPTY, 100, 900, name="e", path="epoch1_step9.pt"), 100, name="e", path="epoch2_step1.pt")
    assert [each.path for each in run.entries if each.id in reasons_to_keep(run, Policy(1))] == ["epoch2_step1.pt"]


def test_a_guessed_step_deletes_nothing_that_another_reading_of_the_name_would_keep():
    run = EMPTY
    for epoch, step in ((10, 100), (9, 200), (9, 300)):
        run = commit(run, step, name="s", path=f"ckpt_{epoch}_{step}.pt")
    assert kept(run, keep_last=1) == [100, 300]
    assert kept(commit(EMPTY, 0, 1, 2, name="teacher_{}.pt"), keep_last=1) == [0, 1, 2]
    assert kept(commit(EMPTY, 128, 256, name="bert_len_{}.pt"), keep_last=1) == [128, 256]
    assert kept(commit(EMPTY, 500, 1000, name="sac_{}.zip"), keep_last=1) == [1000]


def test_links_keep_a_whole_chain_and_state_only_what_it_names():
    linked = named = commit(EMPTY, 1)
    for step in (2, 3, 4):
        linked = commit(linked, step, links=(f"step-{step - 1}",) if step > 2 else ())
        named = commit(named, step, needs=(f"step-{step - 1}",))
    assert kept(linked, keep_last=1) == [2, 3, 4]
    assert kept(named, keep_last=1) == [3, 4]
    assert kept(named, keep_last=2) == [2, 3, 4]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    saves=st.lists(st.tuples(st.sampled_from(["step-{}", "last"]), st.integers(0, 6), st.integers(0, 3)), min_size=1),
    last=st.none() | st.integers(1, 3),
    every=st.none() | st.integers(1, 4),
)
def test_pruning_as_it_goes_never_loses_the_best_nor_lets_a_name_fall_back(saves, last, every):
    run, policy = EMPTY, Policy(last, every, (best("loss:min"),))
    for name, step, loss in saves:
        before = commit(run, step, name=name, metrics={"loss": loss})
        run = before.without(expired(before, reasons_to_keep(before, policy)))
        assert all(before.newest_by_name[path].id == entry.id for path, entry in run.newest_by_name.items())
    assert min(entry.metrics["loss"] for entry in run.entries) == min(loss for _, _, loss in saves)
