"""Seeded histories of each layout after its first commit: saves, rewrites, kills, pauses, watcher restarts."""

import random

import pytest

from tests.detect.bench import SETTLE, Bench
from tests.detect.test_layouts import every_case
from tests.support.cli import tree


def newly_committed(bench, after):
    """Each as its path, and its files' bytes."""
    before = dict(bench.committed)
    bench.commit(after=after)
    new = [known for path, known in bench.committed.items() if known != before.get(path)]
    return [(known.path, {path: (bench.root / path).read_bytes() for path in known.files}) for known in new]


def is_all_of(save, path, files):
    inside = {name for name in save if name.startswith(f"{path}/")}
    # torchsnapshot leaves a killed try's batch behind, which nothing lists.
    return inside <= files.keys() and all(
        save.get(name, "batched" in name and data) == data for name, data in files.items()
    )


@every_case
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 40), marks=pytest.mark.slow)], ids=["few", "many"])
def test_every_commit_is_one_whole_save_and_every_whole_save_commits(case, seeds, tmp_path_factory):
    for seed in seeds:
        chance, bench = random.Random(seed), Bench(tmp_path_factory.mktemp("run"), **case.rules)
        watchfulness, step, is_killed, whole = chance.choice([0.1, 0.5, 1]), 100, False, []
        bench.do(case.write(bench.root, step))
        bench.commit()
        for attempt in range(1, 7):
            step += 100 * (not is_killed and chance.random() < 0.8)
            rehearsal = tmp_path_factory.mktemp("whole")
            operations = sum(1 for _ in case.write(rehearsal, step, attempt))
            whole.append(tree(rehearsal))
            # A kill, and a kill or a long pause at the same point, pass for a trainer that saves less: a stated limit.
            pauses = [0, 0, 0, 1, 1 if is_killed else 2 * SETTLE]
            is_killed = not is_killed and chance.random() < 0.5
            last, commits = chance.randint(1, operations) if is_killed else None, []
            for done, _ in enumerate(case.write(bench.root, step, attempt), 1):
                bench.tick()
                if done == last:
                    break
                if chance.random() < 0.1:
                    bench.restart()
                if chance.random() < watchfulness:
                    commits += newly_committed(bench, chance.choice(pauses))
            commits += newly_committed(bench, 3 * SETTLE)

            assert commits or is_killed, f"seed {seed}, save {attempt}"
            for path, files in commits:
                assert any(is_all_of(save, path, files) for save in whole), f"seed {seed}, save {attempt}"
