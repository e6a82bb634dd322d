"""Invents trainers: python -m tests.invented --seeds 0:10000"""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter

from tests.invented.story import Story
from tests.simulation.__main__ import seed_range
from tests.simulation.loop import Violation


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.invented", description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default=range(100), metavar="A:B", help="from A up to B; or just A")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    options = parser.parse_args()
    resumes, wrong = Counter(), Counter()
    gc.freeze()
    gc.set_threshold(50_000)
    for seed in options.seeds:
        story = Story(seed, print if options.trace else None)
        try:
            story.run()
        except Exception as error:
            wrong[story.case] += 1
            if not isinstance(error, Violation) or error.__cause__:
                traceback.print_exception(error, file=sys.stdout)
            if options.trace or story.seen >= 2:
                print(f"seed {seed}, {story.case}: {error}", flush=True)
        resumes.update(story.cases)
    print(f"{len(options.seeds)} trainers, in {time.process_time():.0f} s of CPU")
    for case in sorted(resumes):
        print(f"{case}: {wrong[case]} wrong of {resumes[case]} resumes")
    return 1 if wrong[Story.PROMISED] else 0


if __name__ == "__main__":
    sys.exit(main())
