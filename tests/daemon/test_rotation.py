"""The trainer deletes and overwrites as it likes, and the link may be slower than it is."""

import hashlib
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.daemon.runs import METRICS, MIB, flush, is_part, mirrored, outage, pinned, save_file, save_shards, slow
from tests.support.cli import PATIENCE
from tests.support.proxy import Hold, first


def steps(process, event):
    return [each["step"] for each in process.events(event)]


def skips(process):
    return {each["checkpoint"]: each["reason"] for each in process.events("skipped a checkpoint")}


@pytest.mark.quick
def test_a_checkpoint_deleted_right_after_it_finished_still_commits(ckptsync, run):
    watcher = ckptsync.watch(run, "--bwlimit", "100k")
    saved = save_shards(run, "step-1", sizes=(10_000,) * 8)
    watcher.wait_for("checkpoint finished")
    shutil.rmtree(run / "step-1")
    watcher.stop()
    assert ckptsync.restored() == saved
    assert pinned(run) == 0


@pytest.mark.parametrize("way", ["in place", slow("by rename")])
def test_last_pt_overwritten_during_its_upload_commits_as_one_whole_save(proxied, s3_proxy, run, way):
    def save(number):
        data = save_file(run.parent, "staged", number, 9 * MIB)["staged"]
        (run / "last.pt").write_bytes(data) if way == "in place" else (run.parent / "staged").replace(run / "last.pt")
        return {"last.pt": data}

    # With one connection the second part has not been read when the first is held.
    watcher = proxied.watch(run, "--connections", 1, "--request-timeout", "1h")
    saves = []
    for number in (0, 2):
        s3_proxy.rule = first(hold := Hold(), is_part)
        saves.append(save(number))
        assert hold.reached.wait(PATIENCE)
        saves.append(save(number + 1))
        hold.release()
        flush(run)
    watcher.stop()
    assert skips(watcher) == {}
    history = proxied.json("ls")[-3:]
    assert len(watcher.events("committed")) == 4
    assert [proxied.restored("--checkpoint", entry["id"]) == saves[1 + n] for n, entry in enumerate(history)] == [
        True
    ] * 3


def test_a_name_rewritten_without_pause_only_ever_commits_whole_saves(ckptsync, run):
    watcher = ckptsync.watch(run, "--bwlimit", "4M")
    stored, written, seen = Path(ckptsync.dest, "last.pt"), [], set()

    def rewrite():
        written.append(hashlib.sha256(save_file(run, "last.pt", len(written), MIB)["last.pt"]).digest())
        time.sleep(0.02 * (len(written) % 12))  # So that some are overwritten before, during and after their pinning.
        seen.update([hashlib.sha256(stored.read_bytes()).digest()] if stored.exists() else [])
        return len(seen) >= 6

    watcher.wait_until(rewrite, "six commits")
    watcher.stop()
    assert seen <= set(written)
    assert hashlib.sha256(ckptsync.restored()["last.pt"]).digest() == written[-1]


def test_on_a_link_three_times_too_slow_commits_keep_coming_and_each_skip_is_counted(ckptsync, run):
    """The trainer saves three times for each commit, keeps one, and has room pinned for three."""
    watcher = ckptsync.watch(run, "--bwlimit", "200k", "--pin-budget", "650k", *METRICS)
    step = 0
    for commits in range(1, 5):
        for _ in range(3):
            step += 1
            saved = save_file(run, f"step_{step}.pt", size=200 << 10)
            watcher.wait_for("checkpoint finished", step=step)
            (run / f"step_{step - 1}.pt").unlink(missing_ok=True)
        watcher.wait_until(lambda commits=commits: len(watcher.events("committed")) >= commits, "the next commit")
    flush(run)
    counted = watcher.metric("checkpoints_skipped_total", reason="pin_budget")
    watcher.stop()
    skipped = skips(watcher)
    assert counted == len(skipped) > 0
    assert sorted([*skipped, *ckptsync.listed()]) == sorted(f"step_{each + 1}.pt" for each in range(step))
    assert ckptsync.restored() == saved


@pytest.mark.slow
def test_a_trainer_that_outruns_the_link_has_its_final_checkpoint_committed_at_the_drain(ckptsync, run):
    watcher = ckptsync.watch(run, "--bwlimit", "1M", "--pin-budget", "4M")
    toy = (sys.executable, "-m", "ckptsync.toy", run, "--steps", 15, "--save-every", 1, "--step-seconds", 0.33)
    ckptsync.spawn(*toy).wait()
    watcher.stop()
    assert steps(watcher, "committed").count(15) == 1
    found = Counter(each["checkpoint"] for each in watcher.events("checkpoint finished"))
    assert found.keys() <= {*skips(watcher), *ckptsync.listed()} and set(found.values()) == {1}
    assert ckptsync.restored()["step-15.safetensors"] == (run / "step-15.safetensors").read_bytes()


def test_during_an_outage_pins_keep_to_their_budget_and_the_oldest_are_let_go(proxied, s3_proxy, run):
    budget = 350_000
    watcher = proxied.watch(run, "--pin-budget", budget, *METRICS)
    flush(run)
    with outage(s3_proxy):
        for step in range(1, 11):
            saved = save_file(run, f"step_{step}.pt", size=100_000)
            watcher.wait_for("checkpoint finished", step=step)
            (run / f"step_{step - 1}.pt").unlink(missing_ok=True)
            watcher.wait_until(lambda: 0 < pinned(run) <= budget, "the pins to be within their budget")
            assert watcher.metric("pinned_bytes") <= budget
        # The first was already on its way.
        assert skips(watcher) == {f"step_{step}.pt": "pin_budget" for step in range(2, 9)}
    flush(run)
    assert steps(watcher, "committed") == [1, 10, 9]
    watcher.wait_until(lambda: pinned(run) == 0, "the pins to go")
    assert proxied.restored() == saved


def test_pins_that_a_killed_watcher_left_are_cleared_by_the_next(ckptsync, run):
    watcher = ckptsync.watch(run, "--bwlimit", 1)
    save_file(run, "step_1.pt")
    watcher.wait_for("checkpoint finished")
    watcher.kill()
    assert pinned(run) > 0
    (run / "step_1.pt").unlink()
    ckptsync.watch(run)
    assert pinned(run) == 0


def test_a_last_checkpoint_lost_for_want_of_a_pin_is_not_safe_and_never_commits_in_part(ckptsync, run):
    watcher = ckptsync.watch(run, "--pin-budget", 0, "--bwlimit", "20k")
    old = save_shards(run, "step-1", sizes=(9,) * 8)
    flush(run)
    save_shards(run, "step-2", sizes=(20_000,) * 8)
    watcher.wait_until(lambda: list(Path(ckptsync.dest).glob("step-2/*")), "a first shard to be stored")
    shutil.rmtree(run / "step-2")
    watcher.wait_for("skipped a checkpoint", checkpoint="step-2", reason="pin_budget")
    assert watcher.stop(5).events()[-1]["event"].startswith("NOT safe: checkpoint step-2: it was deleted")
    assert mirrored(ckptsync) == old
