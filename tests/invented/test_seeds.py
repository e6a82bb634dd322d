import pytest

from tests.invented.story import Story
from tests.simulation.loop import Violation


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_no_invented_trainer_resumes_wrongly_once_two_saves_have_ended(first):
    judged = 0
    for seed in range(first, first + 20):
        story = Story(seed)
        try:
            story.run()
        except Violation as error:
            replay = f"python -m tests.invented --trace --seeds {seed}"
            assert story.case != Story.PROMISED and not error.__cause__, f"{error}; replay: {replay}"
        judged += story.cases.count(Story.PROMISED)
    assert judged >= 10
