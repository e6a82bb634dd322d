"""One training run on one bucket, killed over and over."""

import asyncio
import itertools
import os
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from ckptsync.daemon.reader import reader
from ckptsync.history.choose import Ask
from ckptsync.settings.loading import checked
from tests.campaign import trainer
from tests.campaign.processes import Child, ckptsync
from tests.support.servers import wait_until

_PATIENCE = 600.0
_SETTINGS = {
    "CKPTSYNC_LOG_FORMAT": "json",
    "CKPTSYNC_WORKERS": "1",
    "CKPTSYNC_SETTLE": "1",
    "CKPTSYNC_HEARTBEAT": "0.3",
    "CKPTSYNC_LOOSE_INTERVAL": "1",
    "CKPTSYNC_DRAIN_TIMEOUT": str(_PATIENCE),
}


class Run:
    def __init__(self, bucket, style, scratch: Path, rng, tally: Counter):
        self._bucket, self._style, self._scratch, self._rng, self._tally = bucket, style, scratch, rng, tally
        self._numbers = itertools.count(1)
        self._run_dir = self._new_disk()
        self._daemon = self._trainer = None
        self._is_resuming = False
        self._safe_step = 0
        """The highest step that is known to have been committed. Nothing may ever fall behind it."""
        self._events, self._safe_events = b"", 0
        """The event file as it last was on a disk; and how much of it is known to have been stored."""

    def play(self, kills, deadline, on_kill):
        os.environ.update(self._bucket.env)
        with asyncio.Runner() as runner, reader(checked(dest=self._bucket.url, workers=1)) as source:
            self._restore = lambda directory: runner.run(source.restore(directory, Ask()))
            try:
                for _ in range(kills):
                    if time.monotonic() < deadline:
                        on_kill(self._round())
                self._finish()
            finally:
                self._kill_pod()

    def _round(self):
        victim = self._rng.choice(("trainer", "daemon", "daemon", "worker", "worker", "all three"))
        if self._daemon is None:
            self._start_daemon()
        moment = self._wait_for_a_moment(victim)
        if victim in ("worker", "all three"):
            self._await(lambda: self._daemon.workers() or self._daemon.events("watching"), "a worker")
            if not self._daemon.workers():
                self._await_the_resume()  # A dead worker is replaced only when the trainer has made work for it.
                self._await(self._daemon.workers, "a worker")
            for pid in self._daemon.workers():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        if victim in ("daemon", "all three"):
            self._kill_daemon()
        if victim in ("trainer", "all three"):
            self._kill_trainer()
        self._verify_a_restore()

        disk = "in use"
        if victim == "all three" or self._rng.random() < (0.6 if victim == "daemon" else 0.25):
            self._kill_pod()
            disk = self._rng.choice(("kept", "wiped"))
            if disk == "wiped":
                shutil.rmtree(self._run_dir.parent, ignore_errors=True)
                self._run_dir = self._new_disk()
        elif victim == "trainer":
            self._start_trainer(max(self._first_step, trainer.last_logged(self._run_dir)))
        self._tally.update({"kills": 1, f"killed {victim}": 1, f"disk {disk}": 1, f"after {moment!r}": 1})
        return f"{victim} killed after {moment!r}, disk {disk}, step {self._safe_step} restored"

    def _wait_for_a_moment(self, victim):
        """Shortly after a line of the daemon's log. Drawn from the clock alone, most would fall into its imports."""
        if self._is_resuming and victim != "trainer" and self._rng.random() < 0.3:
            moment = "restoring" if self._safe_step and not self._run_dir.exists() else "starting"
            self._await(lambda: self._daemon.events(moment) or self._daemon.events("watching"), moment)
            time.sleep(self._rng.random() * 0.5)
            return moment
        self._await_the_resume()
        moment = self._rng.choice(("checkpoint finished", "committed", "committed"))
        if self._rng.random() < 0.3:
            self._await_the_events()
        # A commit comes first, which shows that the last kill has not stopped them.
        for awaited in dict.fromkeys(["committed", moment]):
            seen = len(self._daemon.events(awaited))
            self._await(lambda name=awaited, seen=seen: len(self._daemon.events(name)) > seen, awaited)
        time.sleep(self._rng.random() * self._rng.choice((0.03, 0.1, 1.5 * self._style.interval)))
        return moment

    def _await_the_events(self):
        """Until all that the trainer has logged by now is stored, so that the restore after the kill must have it."""
        path, store = self._run_dir / trainer.EVENTS, self._bucket.open()
        self._await(path.exists, "the event file")
        written = path.stat().st_size + 1

        def is_stored():
            plain = store.stat(trainer.EVENTS)
            tail = plain and store.stat(f".ckptsync/tails/{plain.metadata.get('ckptsync_tail')}/{trainer.EVENTS}")
            return plain and plain.size + (tail.size if tail else 0) >= written

        self._await(is_stored, "the event file's new bytes")
        self._safe_events = written

    def _await_the_resume(self):
        if not self._is_resuming:
            return
        self._await(lambda: self._daemon.events("watching"), "the resume")
        self._is_resuming = False
        points = self._daemon.events("ready to resume")
        self._first_step = self._checked(self._run_dir, points[0]["checkpoint"] if points else None)
        self._check_events(self._run_dir)
        self._start_trainer(self._first_step)

    def _finish(self):
        """One last save and a drain: then the bucket must hold just that save."""
        if self._daemon is None:
            self._start_daemon()
        self._await_the_resume()
        self._await(lambda: self._daemon.events("watching"), "the daemon")
        self._kill_trainer()
        done = max(self._first_step, trainer.last_logged(self._run_dir)) + 1
        self._start_trainer(done, saves=1)
        wait_until(lambda: self._trainer.exit_code == 0, "the last save", _PATIENCE)
        self._trainer = None
        self._daemon.terminate()
        wait_until(lambda: self._daemon.exit_code is not None, "the drain", _PATIENCE)
        assert self._daemon.exit_code == 0, f"the drain exits {self._daemon.exit_code}: see {self._daemon.log}"
        self._verify_a_restore()
        assert self._safe_step == done + 1, f"step {done + 1} was the last, and a restore gives {self._safe_step}"
        store = self._bucket.open()
        assert store.stat(trainer.EVENTS).size == len(self._events), "after the drain, the event file is not whole"
        assert not store.list(".ckptsync/tails/"), "the drain has left a tail"

    def _verify_a_restore(self):
        self._note_commits()
        directory = self._new_disk()
        entry = self._restore(directory)
        self._safe_step = self._checked(directory, entry and entry.path)
        self._safe_events = self._check_events(directory)
        self._tally["restores"] += entry is not None
        self._tally["restores with a tail"] += bool(self._bucket.open().list(".ckptsync/tails/"))
        shutil.rmtree(directory.parent, ignore_errors=True)

    def _check_events(self, directory):
        """Gives the size of the event file that has come back."""
        found = (directory / trainer.EVENTS).read_bytes() if (directory / trainer.EVENTS).exists() else b""
        with suppress(FileNotFoundError):
            self._events = (self._run_dir / trainer.EVENTS).read_bytes()
        assert self._events.startswith(found), f"the event file in {directory} is no prefix of the trainer's"
        assert len(found) >= self._safe_events, f"the event file in {directory} lacks bytes that had been stored"
        return len(found)

    def _checked(self, directory, path):
        """The step of the checkpoint that was announced. A trainer that looks for itself must find no other."""
        step = self._style.step_in(directory, path) if path else 0
        assert step >= self._safe_step, f"{directory} has step {step}, though {self._safe_step} had been committed"
        names = {found.name for found in directory.glob("step-*")}
        newest = max(names, key=lambda name: int(Path(name).stem.removeprefix("step-")), default=path)
        assert newest == path, f"{directory} is to resume from {path}, but holds {newest}"
        link = directory / "newest"
        assert link.exists() or not link.is_symlink(), f"{link} names a checkpoint that is not there"
        return step

    def _note_commits(self):
        if self._daemon:
            steps = [event["step"] or 0 for event in self._daemon.events("committed")]
            self._safe_step = max([self._safe_step, *steps])

    def _await(self, condition, what):
        children = [child for child in (self._daemon, self._trainer) if child]
        has_ended = lambda: [child for child in children if child.exit_code is not None]  # noqa: E731
        wait_until(lambda: has_ended() or condition(), f"{what!r} in {self._daemon.log}", _PATIENCE)
        for child in has_ended():
            raise AssertionError(f"a process ended by itself, with {child.exit_code}:\n{child.log.read_text()[-2000:]}")

    def _new_disk(self):
        return self._scratch / f"disk-{next(self._numbers)}" / "run"

    def _start(self, name, main, *arguments):
        return Child(
            self._scratch / f"{next(self._numbers)}-{name}.log", self._bucket.env | _SETTINGS, main, *arguments
        )

    def _start_daemon(self):
        self._is_resuming = self._trainer is None
        flags = ["--resume"] if self._is_resuming else []
        self._daemon = self._start("daemon", ckptsync, "watch", self._run_dir, self._bucket.url, *flags)

    def _start_trainer(self, done, saves=10**9):
        life = next(self._numbers)
        self._trainer = self._start("trainer", trainer.train, self._style, self._run_dir, done, life, saves)

    def _kill_daemon(self):
        if self._daemon:
            self._daemon.kill()
            self._note_commits()
            self._tally["commits"] += len(self._daemon.events("committed"))
            assert "Traceback" not in self._daemon.log.read_text(), f"a traceback is in {self._daemon.log}"
            self._daemon = None

    def _kill_trainer(self):
        if self._trainer:
            self._trainer.kill()
            self._trainer = None

    def _kill_pod(self):
        self._kill_trainer()
        self._kill_daemon()
