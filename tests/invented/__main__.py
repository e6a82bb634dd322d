"""Invents trainers: python -m tests.invented --seeds 0:10000"""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter

from tests.invented.story import EarlyFault, Story
from tests.simulation.__main__ import seed_range
from tests.simulation.loop import Violation


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.invented", description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default=range(100), metavar="A:B", help="from A up to B; or just A")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    options = parser.parse_args()
    totals = Counter()
    gc.freeze()
    gc.set_threshold(50_000)
    for seed in options.seeds:
        story = Story(seed, print if options.trace else None)
        try:
            story.run()
        except EarlyFault as error:
            totals["early"] += 1
            totals[f"early, under {story.rig.under}"] += 1
            if options.trace:
                print(f"seed {seed}, before two saves had ended: {error}")
        except Exception as error:
            totals["wrong"] += 1
            if not isinstance(error, Violation) or error.__cause__:
                traceback.print_exception(error, file=sys.stdout)
            print(f"seed {seed}{' fast' * (story.trainer.interval < 25)}: {error}", flush=True)
        totals.update(resumes=story.resumes, early_resumes=story.early_resumes)
    print(f"{len(options.seeds)} trainers, in {time.process_time():.0f} s of CPU")
    print(f"once two saves had ended: {totals['wrong']} wrong of {totals['resumes']} resumes")
    early, under_run = totals["early"], totals["early, under run"]
    print(f"before that: {early} wrong of {totals['early_resumes']}, {under_run} of them under `run`")
    return 1 if totals["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
