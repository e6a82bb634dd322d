import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.simulation.chaos import Chaos
from tests.simulation.guards import GUARDS, without
from tests.simulation.loop import Violation
from tests.simulation.miniature import shrunk
from tests.support.servers import REPO

_FINGERPRINTS = """
import hashlib
from tests.simulation.chaos import Chaos
for seed, nodes in enumerate([1] * 8 + [3] * 4):
    trace = []
    Chaos(seed, trace.append, nodes).run()
    print(seed, hashlib.sha256(repr(trace).encode()).hexdigest())
"""


def _run(seeds):
    """Gives the ways in which blocks moved."""
    parts = Counter()
    with shrunk():
        for seed in seeds:
            try:
                (chaos := Chaos(seed)).run()
            except Violation as violation:
                violation.add_note(f"replay: python -m tests.simulation --trace --seeds {seed}")
                raise
            parts += chaos.sim.bucket.parts
    return parts


@pytest.mark.parametrize("first", range(0, 200, 100))
def test_seeds(first):
    assert _run(range(first, first + 100)).keys() == {
        "reused",
        "sent during the write",
        "sent during the write by another node than 0",
        "sent after the write",
        "sent by a helper",
        "sent as a tail",
        "fetched in a long request",
        "sought in an earlier save on the disk",
    }


@pytest.mark.parametrize("guard", ["a-fenced-watcher-exits", "a-mirrored-object-is-copied-before-it-is-replaced"])
def test_the_seeds_have_teeth(guard):
    with without(GUARDS[guard]), pytest.raises(Violation, match=r"^P[12]"):
        _run(range(250))


def test_a_seed_replays_whatever_the_order_of_sets():
    def fingerprints(hash_seed):
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "-c", _FINGERPRINTS], cwd=REPO, env=env, text=True).splitlines()

    first = fingerprints("1")
    assert len({line.split()[1] for line in first}) == 12
    assert fingerprints("2") == first
