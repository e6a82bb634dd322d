"""A run on two nodes, each with its own disk. Beside every other kill, node 1 dies while it sends a growing shard."""

import pickle
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from tests.campaign import trainer
from tests.campaign.processes import ckptsync
from tests.campaign.run import Run
from tests.support.servers import wait_until

_NOTES = ".ckptsync/notes/"
_SHARDS = ("__0_0.distcp", "__1_0.distcp")


@dataclass(frozen=True)
class _TwoLargeShards(trainer.Style):
    def files(self, step, life):
        path, stamp = self.name.format(step), trainer._STAMP.pack(step, life)
        weights = super().files(step, life)[f"{path}/{_SHARDS[0]}"]
        shards = {name: name.encode() + weights for name in _SHARDS}
        places = [{"relative_path": name, "offset": 0, "length": len(data)} for name, data in shards.items()]
        shards[".metadata"] = pickle.dumps({"storage_data": dict(enumerate(places)), "save": stamp}, protocol=4)
        return {f"{path}/{name}": data for name, data in shards.items()}


# Half a shard is the two blocks at which an early upload begins.
STYLE = _TwoLargeShards("step-{}", 33 << 20, 2.0, pause=0.5)


def _of_node_1(run_dir: Path) -> Path:
    return run_dir.parent / "node-1/run"


def _train(style, run_dir, *rest):
    write, there = trainer._write, _of_node_1(run_dir)

    def write_on_its_node(path, data, pause):
        if path.name != _SHARDS[1]:
            return write(path, data, pause if path.name in _SHARDS else 0)
        for old in (old for old in there.glob("step-*") if not (run_dir / old.name).exists()):
            shutil.rmtree(old)
        return write(there / path.relative_to(run_dir), data, pause)

    trainer._write = write_on_its_node
    trainer.train(style, run_dir, *rest)


class OwnDisksRun(Run):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._node_1 = None
        self._store = self._bucket.open()

    def _start_node(self, rank):
        run_dir = _of_node_1(self._run_dir) if rank else self._run_dir
        flags = ["--nodes", 2, "--node-rank", rank, *(["--resume"] if self._is_resuming else [])]
        return self._start(f"node-{rank}", ckptsync, "watch", run_dir, self._bucket.url, *flags)

    def _start_daemon(self):
        self._is_resuming = self._trainer is None
        if self._is_resuming:
            self._kill_node_1()
            self._node_1 = self._start_node(1)
        self._daemon = self._start_node(0)

    def _start_trainer(self, done, saves=10**9):
        self._trainer = self._start("trainer", _train, self._style, self._run_dir, done, next(self._numbers), saves)

    def _await_the_resume(self):
        if self._is_resuming:
            self._await(lambda: self._node_1.events("watching"), "node 1's resume")
            if points := self._node_1.events("ready to resume"):
                self._checked(_of_node_1(self._run_dir), points[0]["checkpoint"])
        super()._await_the_resume()

    def _wait_for_a_moment(self, victim):
        if self._rng.random() < 0.4:
            return super()._wait_for_a_moment(victim)
        self._await_the_resume()
        before = self._records_of_node_1()
        self._await(lambda: self._records_of_node_1() - before, "node 1 to send early")
        time.sleep(self._rng.random() * self._style.pause)
        if self._rng.random() < 0.6:
            self._kill_node_1()
            self._node_1 = self._start_node(1)
            self._tally["node 1 killed as it sent early"] += 1
        return "node 1 began to send early"

    def _records_of_node_1(self):
        """Their names are its id and a token. Those of saves begin with the writer epoch."""
        return {each.key for each in self._store.list(_NOTES) if each.key.removeprefix(_NOTES).find("-") == 16}

    def _finish(self):
        super()._finish()
        self._node_1.terminate()
        wait_until(lambda: self._node_1.exit_code is not None, "node 1's drain", 600)
        assert self._node_1.exit_code == 0, f"node 1 exits {self._node_1.exit_code}: see {self._node_1.log}"
        shards = [f"step-{step + 1}/{name}" for step in range(self._safe_step) for name in _SHARDS]
        left = [*self._records_of_node_1(), *filter(self._store.unfinished_bytes, shards)]
        assert not left, f"early uploads were not cleared: {left}"

    def _kill_node_1(self):
        if self._node_1:
            self._node_1.kill()
            assert "Traceback" not in self._node_1.log.read_text(), f"a traceback is in {self._node_1.log}"
            self._node_1 = None

    def _kill_pod(self):
        super()._kill_pod()
        self._kill_node_1()
