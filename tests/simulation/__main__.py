"""Runs seeds of the simulation: python -m tests.simulation --seeds 0:1000"""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter

from tests.simulation.chaos import Chaos
from tests.simulation.guards import GUARDS, without
from tests.simulation.loop import Violation
from tests.simulation.miniature import shrunk


def seed_range(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default=range(100), metavar="A:B", help="from A up to B; or just A")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="begin no seed after this long")
    parser.add_argument("--without", choices=GUARDS, metavar="GUARD", help=f"take out one of: {', '.join(GUARDS)}")
    parser.add_argument("--first-failure", action="store_true", help="stop there")
    parser.add_argument("--nodes", type=int, help="in place of the number that each seed draws")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    same = f" --without {options.without}" if options.without else ""
    same += f" --nodes {options.nodes}" if options.nodes else ""
    totals, faults, parts = Counter(), Counter(), Counter()
    gc.freeze()
    gc.set_threshold(50_000)
    with shrunk(), without(GUARDS.get(options.without, list)):
        for seed in options.seeds:
            if time.monotonic() > deadline or (options.first_failure and totals["failed"]):
                break
            chaos = Chaos(seed, print if options.trace else None, options.nodes)
            try:
                chaos.run()
            except Exception as error:
                totals["failed"] += 1
                if options.trace or not isinstance(error, Violation):
                    traceback.print_exception(error, file=sys.stdout)
                print(f"seed {seed}: {error}")
                print(f"    replay: python -m tests.simulation --trace --seeds {seed}{same}", flush=True)
            sim = chaos.sim
            faults.update(chaos.faults + sim.network.faults)
            parts.update(sim.bucket.parts)
            totals.update(
                seeds=1, commits=sim.oracle.commits, requests=sim.network.requests.total(), jobs=len(sim.jobs)
            )
    print(f"{totals['seeds']} seeds, {totals['failed']} failed, in {time.process_time():.1f} s of CPU")
    print(f"{totals['jobs']} jobs, {totals['commits']} commits, {totals['requests']} requests")
    for title, counts in (("parts:", parts), ("faults:", faults)):
        print(title, ", ".join(f"{count} {name}" for name, count in sorted(counts.items())))
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
