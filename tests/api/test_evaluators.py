"""`follow`, `ack`, `wait` and `finish`."""

import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import ckptsync
from ckptsync.stores.base import StoreError, Transient
from ckptsync.stores.local.store import LocalStore
from tests.api.rig import weights
from tests.support import layouts
from tests.support.objects import put
from tests.support.servers import wait_until


def steps(checkpoints):
    return [each.step for each in checkpoints]


def test_follow_gives_earlier_and_later_ones_and_outlasts_a_preemption(rig):
    seen = []
    with ThreadPoolExecutor() as threads, ckptsync.Destination(rig.bucket.url) as dest:
        rig.save(1, 2)
        rig.sync()
        following = threads.submit(lambda: [seen.append(each.step) for each in dest.follow(timeout=120)])
        (rig.run / "step-3").mkdir()
        (rig.run / "step-3/model.pt").write_bytes(weights(3)[:100])
        rig.sync()
        wait_until(lambda: seen == [1, 2], "the earlier ones")
        shutil.rmtree(rig.run)
        rig.resume()
        rig.save(4)
        rig.sync()
        wait_until(lambda: seen == [1, 2, 4], "the later one")
        assert not following.done()
        rig.dest.finish()
        following.result(120)


@pytest.mark.quick
def test_a_consumer_is_given_again_only_what_it_has_not_settled(rig):
    rig.save(1, 2, 3)
    rig.sync()
    rig.dest.finish()
    first, second, _ = rig.dest.follow("eval")
    first.ack()
    second.fail()
    assert steps(rig.dest.follow("eval")) == [3]
    assert steps(rig.dest.follow("eval", retry_failed=True)) == [2, 3]
    assert steps(rig.dest.follow("other")) == [1, 2, 3]
    with pytest.raises(ckptsync.CkptsyncError, match="failed on 'step-2'"):
        rig.dest.wait(2, "eval")


def test_newest_skips_a_backlog_and_lets_retention_have_it(rig):
    rig.save(1, 2, 3)
    rig.sync(keep_last=1, wait_for="eval")
    assert next(rig.dest.follow("eval", newest=True)).step == 3
    rig.sync(keep_last=1, wait_for="eval")
    assert rig.steps() == [3]


def test_a_new_epoch_clears_the_end_and_a_rollback_hides_what_it_abandons(rig):
    rig.save(1, 2)
    rig.sync()
    rig.dest.finish()
    rig.resume(step=1)
    following = rig.dest.follow(timeout=0)
    assert next(following).step == 1
    with pytest.raises(ckptsync.NoCheckpoint):
        next(following)


def test_finish_waits_for_what_the_watcher_still_has(rig, monkeypatch):
    real, release = LocalStore.put, threading.Event()

    def slow_put(store, key, *rest):
        assert not key.endswith("model.pt") or release.wait(120)
        return real(store, key, *rest)

    monkeypatch.setattr(LocalStore, "put", slow_put)
    with rig.watching() as progress:
        rig.save(1)
        wait_until(lambda: progress.waiting_checkpoints, "the watcher to see it")
        try:
            with pytest.raises(ckptsync.NotSafe):
                rig.dest.finish(timeout=1.5)
            assert not rig.dest.status().ended
        finally:
            release.set()
        rig.dest.finish()
        assert steps(rig.dest.follow()) == [1]


def test_wait_needs_every_consumer_and_answers_for_one_just_pruned(rig):
    rig.save(1, 2, 3)
    rig.sync()
    assert rig.dest.wait(1).step == 1
    rig.dest.ack("a", 1)
    with pytest.raises(ckptsync.NoCheckpoint, match="not acknowledged by 'b'"):
        rig.dest.wait(1, ["a", "b"], timeout=0.1)
    rig.dest.ack("b", 1, metrics={"score": 2})
    assert rig.dest.wait(1, ["a", "b"]).metrics == {"score": 2}
    rig.dest.prune(keep_last=1)
    assert rig.dest.wait(1, ["a", "b"]) is None
    with pytest.raises(ckptsync.NoCheckpoint, match="pruned before 'a'"):
        rig.dest.wait(2, "a")
    rig.dest.finish()
    with pytest.raises(ckptsync.NoCheckpoint, match="has ended"):
        rig.dest.wait(4)


def test_waiting_outlasts_an_outage_and_never_calls_one_no_checkpoint(rig, monkeypatch):
    rig.sync()
    dest, failures, real = ckptsync.Destination(rig.bucket.url, retry_for=0), [], LocalStore.stat
    dest.checkpoints()
    rig.save(1)
    rig.sync()

    def stat(store, key):
        if failures:
            raise failures.pop()
        return real(store, key)

    monkeypatch.setattr(LocalStore, "stat", stat)
    failures += [Transient("down")] * 1000
    with pytest.raises(StoreError):
        dest.wait(2, timeout=0.1)
    del failures[3:]
    assert dest.wait(1).step == 1 and not failures


def test_evaluators_that_ack_at_once_lose_no_ack_and_cost_the_watcher_no_commit(any_rig):
    rig = any_rig

    def evaluate(name):
        with ckptsync.Destination(rig.bucket.url) as dest:
            for each in dest.follow(name, timeout=120):
                each.ack({name: each.step})

    with ThreadPoolExecutor() as threads, rig.watching():
        evaluating = [threads.submit(evaluate, name) for name in "ab"]
        rig.save(1, 2, 3)
        rig.explicit.flush()
        rig.dest.finish()
        for each in evaluating:
            each.result()
    assert [each.metrics for each in rig.dest.checkpoints()] == [{"a": step, "b": step} for step in (1, 2, 3)]


def test_ack_does_not_guess_between_trials_nor_take_what_would_swell_the_pointer(rig):
    rig.save(1, name="trial-a/step-1")
    rig.save(1, name="trial-b/step-1")
    rig.sync()
    with pytest.raises(ckptsync.UsageError, match="2 checkpoints match"):
        rig.dest.ack("eval", 1)
    with pytest.raises(ckptsync.UsageError, match="the limit is"):
        rig.dest.latest().ack({f"metric-{n}": n for n in range(5000)}, consumer="eval")
    with pytest.raises(ckptsync.UsageError, match="one number"):
        rig.dest.latest().ack({"loss": "low"}, consumer="eval")
    assert [each.acks for each in rig.dest.checkpoints()] == [{}, {}]


def test_without_conditional_writes_nothing_swaps_beside_a_live_watcher(rig):
    rig.save(1)
    dest = ckptsync.Destination(rig.bucket.url, single_writer=True)
    with rig.watching(single_writer=True):
        rig.explicit.flush()
        with pytest.raises(ckptsync.UsageError, match="single-writer"):
            dest.ack("eval", 1)
    dest.ack("eval", 1)


def test_exec_carries_on_after_a_kill_and_past_what_keeps_failing(rig, cli):
    for step in (1, 2, 3, 4, 5):
        rig.save(step, name=f"it's $(exit 1) {step}")
    rig.sync(keep_last=1, wait_for="eval")
    put(rig.store, "it's $(exit 1) 4/model.pt", b"damaged")
    runs, hung = rig.scratch / "runs", rig.scratch / "hung"
    script = f"""
        test -f "$1/model.pt" && test "$1" = "$CKPTSYNC_CHECKPOINT" && echo $CKPTSYNC_STEP >> {runs} || exit
        test $CKPTSYNC_STEP = 2 && exit 7
        test $CKPTSYNC_STEP = 3 && mkdir {hung} && sleep 300
        echo '{{"score": '$CKPTSYNC_STEP', "harness": "v1"}}' > "$CKPTSYNC_METRICS_FILE"
    """
    command = ("follow", rig.bucket.url, "--consumer", "eval", "--tries", 2, "--exec", script)
    cli = cli.with_env(TMPDIR=str(rig.scratch))
    follower = cli.start(*command)
    follower.wait_until(hung.exists, "the third")
    follower.kill()
    rig.dest.finish()
    assert "could not be evaluated" in cli.run(*command, code=1).stderr
    assert runs.read_text().split() == ["1", "2", "2", "3", "3", "5"]
    assert [each.acks["eval"] for each in rig.dest.checkpoints()] == ["done", "failed", "done", "failed", "done"]
    assert rig.dest.best("score:min").step == 1
    assert steps(rig.dest.prune(keep_last=1)) == [1, 3]


def test_a_signal_stops_the_command_and_marks_nothing(rig, cli):
    rig.save(1)
    rig.sync()
    script = "trap 'echo stopped; exit 1' TERM; echo begun; while :; do sleep 0.1; done"
    follower = cli.start("follow", rig.bucket.url, "--consumer", "eval", "--tries", 1, "--exec", script)
    follower.wait_until(lambda: "begun" in follower.stdout, "the command")
    assert "stopped" in follower.stop(143).stdout
    assert rig.dest.latest().acks == {}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_that_the_command_started_outlives_the_follower(rig, cli, number):
    rig.save(1)
    rig.sync()
    follower = cli.start("follow", rig.bucket.url, "--exec", "sleep 300 & echo pid $! end; wait")
    follower.wait_until(lambda: "end" in follower.stdout, "the command")
    evaluator = psutil.Process(int(follower.stdout.split()[-2]))
    follower.signal(number)
    wait_until(lambda: not evaluator.is_running(), "the evaluator's end")


def test_the_commands_with_no_exec(rig, cli):
    rig.train(layouts.torch_by_rename, 1, 2)
    rig.sync()
    dest = rig.bucket.url
    cli.run("ack", dest, "--step", 1, "--consumer", "eval", "--metric", "eval/acc=0.5")
    assert rig.dest.get(1).metrics == {"eval/acc": 0.5}
    assert cli.run("wait", dest, "--step", 1, "--consumer", "eval").stdout == "step_000001.pt\n"
    cli.run("wait", dest, "--step", 3, "--timeout", "0.1", code=3)
    follower = cli.start("follow", dest, "--consumer", "eval", "--json")
    follower.wait_until(lambda: follower.stdout, "the second")
    cli.run("finish", dest)
    assert json.loads(follower.wait().stdout)["step"] == 2
    assert rig.dest.get(2).acks == {}
