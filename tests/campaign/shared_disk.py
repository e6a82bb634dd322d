"""A run on three nodes with one filesystem. Beside every other kill, the nodes that help node 0 die at their work."""

import time
from contextlib import suppress

from ckptsync.sharing import crew
from ckptsync.stores.base import NotFound
from tests.campaign.processes import ckptsync
from tests.campaign.run import Run
from tests.campaign.trainer import Style

STYLE = Style("step-{}", 41 << 20, 2.0)
_NODES = 3


def _node(rank, *arguments):
    crew._FEWEST_BLOCKS, crew._FEWEST_SECONDS = 1, 0  # So that saves this small are shared.
    ckptsync(*arguments, "--nodes", _NODES, "--node-rank", rank, "--bwlimit", "24M")


class SharedDiskRun(Run):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._helpers = {}
        self._store = self._bucket.open()

    def _start_node(self, rank):
        flags = ["--resume"] if self._is_resuming else []
        return self._start(f"node-{rank}", _node, rank, "watch", self._run_dir, self._bucket.url, *flags)

    def _start_daemon(self):
        self._is_resuming = self._trainer is None
        if self._is_resuming:
            self._kill_helpers()
            self._helpers = {rank: self._start_node(rank) for rank in range(1, _NODES)}
        self._daemon = self._start_node(0)

    def _await_the_resume(self):
        if self._is_resuming and self._rng.random() < 0.8:
            # It is not started again: alone, it could only ask the whole job to.
            self._kill_a_helper_at_work("resume", unless=lambda: self._daemon.events("watching"))
        super()._await_the_resume()

    def _wait_for_a_moment(self, victim):
        if not self._is_resuming or self._rng.random() < 0.6:
            self._await_the_resume()
            commits = len(self._daemon.events("committed"))
            rank = self._kill_a_helper_at_work("upload", lambda: len(self._daemon.events("committed")) > commits + 1)
            if rank:
                self._helpers[rank] = self._start_node(rank)
        return super()._wait_for_a_moment(victim)

    def _kill_a_helper_at_work(self, during, unless):
        """Shortly after it has said that it holds a share. Gives its rank."""
        if not self._helpers:
            return None
        rank = self._rng.choice(sorted(self._helpers))

        def reports():
            found = set()
            for each in self._store.list(".ckptsync/group/shares/"):
                if each.key.endswith(f"/{rank}.report"):
                    with suppress(NotFound):  # Node 0 clears an earlier epoch's reports as it starts.
                        found.add(self._store.get(each.key, 0, 1 << 20)[0])
            return found

        before = reports()
        self._await(lambda: unless() or any(b'"busy":[]' not in each for each in reports() - before), "a share")
        if unless():
            return None
        time.sleep(self._rng.random() * 0.05)
        self._kill_helper(rank)
        self._tally[f"helpers killed in {during}s"] += 1
        return rank

    def _kill_helper(self, rank):
        (helper := self._helpers.pop(rank)).kill()
        assert "Traceback" not in helper.log.read_text(), f"a traceback is in {helper.log}"

    def _kill_helpers(self):
        for rank in list(self._helpers):
            self._kill_helper(rank)

    def _kill_daemon(self):
        if self._daemon:
            self._tally["shared transfers"] += len(self._daemon.events("other nodes took a share"))
        super()._kill_daemon()

    def _kill_pod(self):
        super()._kill_pod()
        self._kill_helpers()
