"""With no flags, each public trainer's own rule for loading finds one whole save, and the right one."""

import itertools
import random

import pytest

from tests.layouts.held_out import HELD_OUT
from tests.layouts.known import KNOWN
from tests.layouts.replay import Replay, calls_in

LAYOUTS = KNOWN | HELD_OUT
each_layout = pytest.mark.parametrize("name", LAYOUTS)
# Under which command, whether the watcher outlives the trainer, and whether the disk is kept.
DEATHS = list(itertools.product(("run", "watch"), (False, True), (False, True)))


def die_in_a_save(name, n, after, under, is_drained, keeps_disk, echo=None):
    replay = Replay(LAYOUTS[name], seed=after, under=under, echo=echo)

    async def story():
        await replay.start()
        await replay.train_to(n - 1)
        await replay.save(dies_after=after)
        least = replay.at if keeps_disk else n - 1
        await (replay.rig.kill_trainer() if is_drained else replay.rig.lose_machine())
        assert least <= await replay.start(keeps_disk=keeps_disk) <= n
        await replay.train_to(n + 1)
        await replay.rig.lose_machine()
        assert await replay.start() == n + 1

    try:
        replay.run(story)
    except AssertionError as error:
        error.add_note(f"die_in_a_save{(name, n, after, under, is_drained, keeps_disk)}")
        raise


@each_layout
def test_a_death_at_one_point_of_a_save(name):
    rng = random.Random(name)
    die_in_a_save(name, 4, rng.randint(1, calls_in(LAYOUTS[name], 4)), *rng.choice(DEATHS))


@pytest.mark.slow
@each_layout
def test_deaths_at_every_point_of_a_save(name):
    """Each point with a wiped and a kept disk."""
    rng = random.Random(name)
    for after, keeps_disk in itertools.product(range(1, calls_in(LAYOUTS[name], 4) + 1), (False, True)):
        die_in_a_save(name, 4, after, *rng.choice(DEATHS)[:2], keeps_disk)


@pytest.mark.slow
@each_layout
def test_a_trainer_that_is_killed_in_its_first_save_under_run(name):
    die_in_a_save(name, 1, calls_in(LAYOUTS[name], 1) // 2, "run", True, False)


@each_layout
@pytest.mark.parametrize("keeps_disk", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["wiped", "kept"])
def test_deaths_between_saves_and_a_rollback(name, keeps_disk, echo=None):
    replay = Replay(layout := LAYOUTS[name], under="watch" if keeps_disk else "run", echo=echo)

    async def story():
        await replay.start()
        ids = {}
        for n in (3, 6, 7):
            await replay.train_to(n)
            ids[n] = replay.rig.process.writer.repo.history.run.latest.id
            await replay.rig.lose_machine()
            assert await replay.start(keeps_disk=keeps_disk) == n
        await replay.rig.kill_trainer()
        back = {"step": layout.step(6)} if layout.step else {"checkpoint": ids[6]}
        assert await replay.start(keeps_disk=keeps_disk, **back) == 6
        await replay.rig.lose_machine()
        assert await replay.start(keeps_disk=keeps_disk) == 6, "the rollback is forgotten"
        await replay.train_to(8)
        await replay.rig.lose_machine()
        assert await replay.start() == 8

    replay.run(story)


@pytest.mark.parametrize(
    "death",
    [
        pytest.param(("OpenCLIP", 4, 2, "run", True, False), id="a file that is called just tmp"),
        pytest.param(("Sockeye", 4, 13, "watch", False, True), id="a folder of state that is swapped in"),
        pytest.param(("ESPnet", 4, 7, "run", True, False), id="bests of which none has been deleted yet"),
        pytest.param(("Composer", 4, 9, "run", True, False), id="one rank's pointer has moved, and not the other's"),
        pytest.param(("NeMo", 4, 13, "run", True, True), id="two that are called last"),
        pytest.param(("kohya", 1, 9, "run", True, False), id="first weights whose state has only begun"),
    ],
)
def test_deaths_that_once_went_wrong(death):
    die_in_a_save(*death)
