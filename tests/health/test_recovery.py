"""A run that diverges, through the real commands."""

import os
import shutil
import signal
import sys

import pytest

from ckptsync import Destination, UsageError
from tests.health.scanning import INF, NAN, floats, safetensors
from tests.support.cli import tree

pytestmark = pytest.mark.quick


@pytest.fixture
def ckptsync(cli, local_bucket):
    return cli.on(local_bucket).with_env(CKPTSYNC_MARKER="DONE", CKPTSYNC_SETTLE="0.2")


@pytest.fixture
def run(tmp_path):
    (tmp_path / "disk/run").mkdir(parents=True)
    return tmp_path / "disk/run"


def save(run, step, value=None, name=None, shape=(4, 4)):
    directory = run / (name or f"step-{step}")
    directory.mkdir(exist_ok=True)
    tensors = {"fc.weight": floats(step, value or step, shape=shape), "attn.bias": floats(-INF)}
    (directory / "model.safetensors").write_bytes(safetensors(tensors))
    (directory / "DONE").write_text(str(step))
    return tree(directory)


def health(ckptsync):
    return {each["step"]: each["health"] for each in ckptsync.json("ls") if not each["abandoned"]}


def commit(watcher, run, step, value=None):
    saved = save(run, step, value)
    watcher.wait_for("committed", step=step)
    return saved


def test_the_last_good_ones_outlast_the_night(ckptsync, run):
    watcher = ckptsync.watch(run, "--keep-last", "2", "--metrics", "127.0.0.1:0")
    good = [commit(watcher, run, step) for step in (10, 20, 30)][-1]
    assert watcher.metric("unhealthy") == 0
    for step in (40, 50, 60, 70):
        commit(watcher, run, step, INF)
    watcher.wait_until(lambda: watcher.metric("unhealthy") == 1, "the metric")
    warning = watcher.stop().events("unhealthy", step=70)[0]
    assert warning["cause"] == "fc.weight in model.safetensors has 1 inf among 16 values"
    assert health(ckptsync) == {20: "healthy", 30: "healthy"} | dict.fromkeys((40, 60, 70), "unhealthy")
    assert "--healthy goes back to step-30" in ckptsync.run("status", ckptsync.dest).stdout
    assert ckptsync.run("latest", ckptsync.dest, "--healthy").stdout == "step-30\n"
    assert tree(ckptsync.restore("--healthy")) == {f"step-30/{name}": data for name, data in good.items()}
    ckptsync.resume(run, "--healthy", "--step", "40", code=3)

    assert "--healthy" in ckptsync.resume(run).events("resuming with an unhealthy")[0]["way_on"]
    assert ckptsync.resume(run, "--healthy").stdout == f"{run}/step-30\n"
    assert max(os.listdir(run)) == "step-30"
    shutil.rmtree(run.parent)
    assert ckptsync.resume(run).stdout == f"{run}/step-30\n"


def test_under_a_reused_name_with_no_flags(ckptsync, run):
    watcher, saves = ckptsync.watch(run), []
    for step in range(1, 7):
        saves.append(save(run, step, NAN if step > 1 else None, "last"))
        watcher.wait_until(lambda step=step: len(watcher.events("committed")) == step, "the commit")
    watcher.stop()
    ckptsync.resume(run, "--healthy")
    assert tree(run / "last") == saves[0]


def test_a_backlog_that_commits_its_newest_first(ckptsync, run):
    for step in (10, 20, 30, 40):
        save(run, step, INF if step > 20 else None)
    ckptsync.sync(run, "--keep-last", "1")
    assert health(ckptsync).items() >= {20: "healthy", 40: "unhealthy"}.items() and 10 not in health(ckptsync)


def test_healthy_keeps_a_good_unstored_save_and_passes_over_a_bad_one(ckptsync, run):
    assert ckptsync.resume(run, "--healthy").stdout == ""
    save(run, 10)
    ckptsync.sync(run)
    save(run, 20)
    assert ckptsync.resume(run, "--healthy").stdout == f"{run}/step-20\n"
    ckptsync.sync(run)
    save(run, 30, INF)
    assert ckptsync.resume(run, "--healthy").stdout == f"{run}/step-20\n"
    assert max(os.listdir(run)) == "step-20"


def test_healthy_never_starts_a_run_afresh(ckptsync, run):
    saved = save(run, 10, NAN)
    ckptsync.resume(run, "--healthy", code=3)
    ckptsync.sync(run)
    ckptsync.resume(run, "--healthy", code=3)
    ckptsync.restore("--healthy", code=3)
    assert tree(run / "step-10") == saved


def test_a_save_is_judged_as_a_whole(cli, local_bucket, run):
    ckptsync = cli.on(local_bucket)
    watcher = ckptsync.watch(run, "--keep-last", "1")
    for step in (100, 200, 300):
        for name in ("generator", "critic"):
            (run / name).mkdir(exist_ok=True)
            value = NAN if (name, step) == ("generator", 300) else step
            (run / name / f"step-{step}.safetensors").write_bytes(safetensors({"weight": floats(value)}))
        ckptsync.run("flush", run)
    watcher.stop()
    shutil.rmtree(run.parent)
    ckptsync.resume(run, "--healthy")
    assert sorted(tree(run)) == ["critic/step-200.safetensors", "generator/step-200.safetensors"]


def test_best_and_marks_beside_a_live_writer(ckptsync, run):
    watcher = ckptsync.watch(run, "--keep-last", "1", "--wait-for", "eval")
    for step, value in ((10, None), (20, None), (30, INF)):
        commit(watcher, run, step, value)
        ckptsync.run("ack", ckptsync.dest, "--consumer", "x", "--step", step, "--metric", f"loss={3 - step / 10}")
    assert ckptsync.json("latest", "--best", "loss:min")["step"] == 20
    assert ckptsync.run("ls", ckptsync.dest).stdout.split()[-3:] == ["latest", "unhealthy", "loss=0"]
    assert ckptsync.run("mark", ckptsync.dest, "--step", "20", "--bad").stdout == "step-20\n"
    assert ckptsync.json("latest", "--healthy")["step"] == 10
    ckptsync.run("mark", ckptsync.dest, "--step", "20", code=2)
    ckptsync.run("mark", ckptsync.dest, "--step", "25", "--bad", code=3)

    with Destination(ckptsync.dest) as stored:
        assert [each.health for each in stored.mark("good", 30)] == ["healthy"]
        with pytest.raises(UsageError):
            stored.mark("fine", 30)
        ckptsync.run("flush", run)
        commit(watcher, run, 40, INF)
        commit(watcher, run, 50, NAN)
        watcher.stop()
        assert stored.latest(healthy=True).step == 40
        assert [each.step for each in stored.prune(keep_last=1, wait=False)] == [30]
        assert stored.mark(None, 20)[0].health == "healthy"


def test_it_can_be_turned_off_and_what_is_not_read_commits_unchecked(ckptsync, run):
    save(run, 10, NAN)
    ckptsync.sync(run, "--no-health")
    save(run, 20)
    (run / "step-20/optimizer.pt").write_bytes(b"\1" * 100)
    ckptsync.sync(run)
    assert health(ckptsync) == {10: "unchecked", 20: "unchecked"}
    assert ckptsync.json("latest", "--healthy")["health_reason"].startswith("optimizer.pt: ")


def test_blocks_that_the_store_copies_are_scanned_too_and_a_repair_keeps_the_verdict(ckptsync, run):
    for step in (10, 20):
        (run / f"step-{step}").mkdir()
        (run / f"step-{step}/model.safetensors").write_bytes(safetensors({"weight": floats(NAN, shape=(5_000_000,))}))
        (run / f"step-{step}/DONE").touch()
        ckptsync.sync(run)
    os.remove(f"{ckptsync.dest}/.ckptsync/latest")
    ckptsync.run("repair", ckptsync.dest)
    reasons = [each["health_reason"] for each in ckptsync.json("ls")]
    assert reasons == ["weight in model.safetensors has 1 NaN among 5,000,000 values"] * 2


TRAINER = """
import os, pathlib, shutil, sys, time
run, saves, is_first = *map(pathlib.Path, sys.argv[1:3]), os.environ["CKPTSYNC_RESTART_COUNT"] == "0"
print("from", os.environ.get("CKPTSYNC_RESUME_STEP"), flush=True)
for name in ("step-10", "step-20") if is_first else ("step-30",):
    (run / name).mkdir()
    for file in ("model.safetensors", "DONE"):
        shutil.copyfile(saves / name / file, run / name / file)
time.sleep(float(sys.argv[3]) * is_first)
"""


@pytest.mark.parametrize(
    ("options", "seconds", "code", "starts"),
    [((), 600, 7, ["None"]), ((), 0, 7, ["None"]), (("--healthy",), 600, 0, ["None", "10"])],
    ids=["stops", "has ended", "goes back"],
)
def test_stop_if_unhealthy(ckptsync, run, tmp_path, options, seconds, code, starts):
    for step in (10, 20, 30):
        save(tmp_path, step, NAN if step == 20 else None)
    line = ["run", run, ckptsync.dest, "--stop-if-unhealthy", "--restarts", "1", *options, "--"]
    line += [sys.executable, "-c", TRAINER, run, tmp_path, seconds]
    assert ckptsync.run(*line, code=code).stdout.split()[1::2] == starts
    if code:
        assert ckptsync.run(*line, code=7).stdout == ""
    else:
        assert health(ckptsync) == {10: "healthy", 30: "healthy"}


def test_blocks_that_went_up_during_the_save_are_scanned_as_they_ended(ckptsync, run):
    watcher = ckptsync.with_env(CKPTSYNC_MARKER="").watch(run, "--metrics", "127.0.0.1:0")
    data = safetensors({"weight": floats(shape=(7_000_000,))})
    with (run / "step-1.safetensors").open("wb", buffering=0) as file:
        file.write(data[:1000] + b"\xff" * 8 + data[1008:-100])
        watcher.wait_until(lambda: watcher.metric("uploaded_bytes_total") >= 24 << 20, "three blocks to be sent")
        os.pwrite(file.fileno(), data[1000:1008], 1000)
        os.pwrite(file.fileno(), b"\xff" * 4, 9 << 20)
        file.write(data[-100:])
    assert watcher.wait_for("unhealthy")["cause"] == "weight in step-1.safetensors has 1 NaN among 7,000,000 values"


def test_on_a_slow_link_the_last_good_save_goes_before_more_nan(ckptsync, run):
    watcher = ckptsync.watch(run, "--bwlimit", "100k")
    watcher.signal(signal.SIGSTOP)
    for step, value in ((10, None), (20, NAN)):
        save(run, step, value, shape=(40_000,))
    watcher.signal(signal.SIGCONT)
    watcher.wait_for("checkpoint finished", step=20)
    watcher.wait_for("committed", step=20)
    save(run, 30, NAN, shape=(40_000,))
    watcher.wait_for("committed", step=30)
    assert [each["step"] for each in watcher.events("committed")] == [20, 10, 30]
