import pytest

from tests.simulation import group_races, races, sharing_races
from tests.simulation.guards import GUARDS, without
from tests.simulation.loop import Violation

RACES = [
    each
    for module in (races, group_races, sharing_races)
    for each in vars(module).values()
    if isinstance(each, races.Race)
]
each_race = pytest.mark.parametrize("race", RACES, ids=lambda race: race.scenario.__name__)


@each_race
@pytest.mark.quick
def test_it_does_no_harm(race):
    race.run(echo=print)


@each_race
def test_without_its_guard_it_does(race):
    with without(race.guard), pytest.raises(Violation, match=race.harm):
        race.run(echo=print)


@pytest.mark.quick
def test_every_guard_has_a_race():
    assert {race.guard for race in RACES} == set(GUARDS.values())
