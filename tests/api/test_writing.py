"""`RunDir` and `Sidecar`."""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

import ckptsync
from tests.api.rig import weights
from tests.support.cli import tree
from tests.support.servers import wait_until


@pytest.mark.quick
def test_a_block_that_ends_well_commits_at_once_whatever_it_holds(rig):
    with rig.watching(settle=600, marker="DONE", checkpoint_glob="other-*"):
        for step, names in ((1, ["notes.txt", "eval.log", "samples/a.png"]), (2, ["global_step9/only.csv"])):
            with rig.explicit.checkpoint(step, name="last", metrics={"loss": 2}) as save:
                for name in names:
                    (save.path / name).parent.mkdir(exist_ok=True)
                    (save.path / name).write_text(name)
                save.metrics["accuracy"] = 0.5
            save.wait(60)
            found = rig.dest.latest()
            assert (found.path, found.step, found.metrics) == ("last", step, {"loss": 2, "accuracy": 0.5})
            assert tree(found.download(rig.scratch / str(step))) == tree(save.path)
    assert os.listdir(rig.run) == ["last"]


@pytest.mark.quick
def test_a_block_that_fails_leaves_nothing_and_spares_the_earlier_save(rig):
    rig.save(1, name="last")
    before = tree(rig.run)
    with pytest.raises(ZeroDivisionError), rig.explicit.checkpoint(2, name="last") as save:
        (save.path / "model.pt").write_bytes(weights(2))
        rig.sync()
        raise ZeroDivisionError
    assert tree(rig.run) == before
    rig.assert_tidy()
    assert rig.steps() == [1]
    with pytest.raises(ckptsync.UsageError):
        save.wait()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "fill", "cause"),
    [
        ("../out", Path.touch, "within the run directory"),
        ("last.tmp", Path.touch, "excluded"),
        ("theirs", Path.touch, "not saved through ckptsync"),
        ("last", Path.mkdir, "has no files"),
        ("last", os.mkfifo, "not a file"),
        ("last", lambda path: path.symlink_to("/elsewhere"), "link out of the run"),
    ],
)
def test_what_could_not_be_stored_is_refused(rig, name, fill, cause):
    (rig.run / "theirs").mkdir()
    with pytest.raises(ckptsync.UsageError, match=cause), rig.explicit.checkpoint(1, name=name) as save:
        fill(save.path / "model")
    assert os.listdir(rig.run) == ["theirs"]


@pytest.mark.quick
def test_two_ranks_cannot_save_one_name_at_once(rig):
    with rig.explicit.checkpoint(1) as save:
        (save.path / "model.pt").write_bytes(weights(1))
        with pytest.raises(ckptsync.UsageError, match="one process only"):
            rig.save(1)
    assert (save.path / "model.pt").exists()


@pytest.mark.parametrize("copy", [False, True])
def test_a_directory_that_is_handed_over_may_go_at_once(rig, copy):
    with tempfile.TemporaryDirectory(dir=rig.scratch) as directory:
        Path(directory, "model.pt").write_bytes(weights(1))
        save = rig.explicit.hand_over(directory, 1, copy=copy)
        if copy:
            Path(directory, "model.pt").write_bytes(weights(2))
    with rig.watching():
        save.wait(60)
        assert rig.dest.get(1).open("model.pt").read() == weights(1)
    with pytest.raises(ckptsync.UsageError, match="holds the run directory"):
        rig.explicit.hand_over(rig.run, 2)


def test_wait_says_why_a_save_is_not_safe(rig):
    saves = []
    for step, data in ((1, weights(1)), (2, weights(2)), (3, weights(3)[:-30])):
        with rig.explicit.checkpoint(step) as save:
            (save.path / "model.pt").write_bytes(data)
        saves.append(save)
    shutil.rmtree(saves[0].path)
    (saves[1].path / "model.pt").unlink()
    with rig.watching():
        for save, cause in zip(saves, ("deleted first", "model.pt is missing", "not whole"), strict=True):
            with pytest.raises(ckptsync.NotSafe, match=cause):
                save.wait(60)


def test_a_sidecar_syncs_resumes_and_reports_a_refusal(rig):
    with ckptsync.Sidecar(rig.run, rig.bucket.url, resume=True, keep_last=1) as sidecar:
        assert sidecar.resume_from is None
        rig.save(1)
        (rig.run / "step_2.pt").write_bytes(weights(2))
    assert rig.dest.latest().step == 2
    shutil.rmtree(rig.run)
    with pytest.raises(ckptsync.NotOurs, match="wiped"):
        ckptsync.Sidecar(rig.run, rig.bucket.url).start()
    with pytest.raises(ZeroDivisionError), sidecar:
        assert (sidecar.resume_step, sidecar.resume_from.read_bytes()) == (2, weights(2))
        rig.save(3)
        raise ZeroDivisionError
    assert rig.dest.latest().step == 3


def test_a_sidecar_that_cannot_drain_says_what_is_not_safe(rig):
    sidecar = ckptsync.Sidecar(rig.run, rig.bucket.url, bwlimit=1, drain_timeout=3)
    with pytest.raises(ckptsync.NotSafe, match="step-1"), sidecar:
        rig.save(1)


SCRIPT = """
import ckptsync, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
run = ckptsync.Sidecar(*sys.argv[1:]).start()
print("started", flush=True)
signal.sigwait([signal.SIGTERM])
for step in (1, 2):
    with run.checkpoint(step) as save:
        (save.path / "state.txt").write_text(str(step))
        if step == 2:
            signal.raise_signal(signal.SIGKILL)
"""


def test_a_sidecar_ignores_the_schedulers_signal_and_drains_after_its_program_is_killed(rig, cli):
    program = cli.spawn(sys.executable, "-c", SCRIPT, rig.run, rig.bucket.url)
    program.wait_until(lambda: program.stdout, "the sidecar")
    for pid in (*program.children(), program.pid):
        os.kill(pid, signal.SIGTERM)
    program.wait(-signal.SIGKILL)
    wait_until(lambda: program.events("safe: step-1"), "the drain", 120)
    assert rig.steps() == [1]
    (left,) = set(rig.run.iterdir()) - {rig.run / "step-1"}
    os.utime(left, (0, 0))
    rig.save(3)
    assert sorted(os.listdir(rig.run)) == ["step-1", "step-3"]
