"""python -m bench [CASE ...]"""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from bench import tools
from bench.cases import CASES, Bench
from bench.report import draw, table
from bench.rig import rigged

_INSIDE = "BENCH_HAS_OWN_NETWORK"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Measure ckptsync beside other copy tools.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Any of {', '.join(CASES)}; by default all.")
    parser.add_argument("--peers", nargs="*", choices=tools.PEERS, default=list(tools.PEERS))
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="Divide all sizes by N, to try the bench.")
    parser.add_argument("--chart", type=Path, default=tools.REPO / ".tools/bench.svg", metavar="FILE")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    if arguments.shrink < 1:
        parser.error("--shrink takes a number from 1")
    return arguments


def main() -> None:
    arguments = _arguments()
    if _INSIDE not in os.environ:
        tools.install(arguments.peers)
        # In its own PID namespace too, so that however the bench ends, nothing that it started stays.
        unshare = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        os.execvpe(unshare[0], [*unshare, *sys.orig_argv], {**os.environ, _INSIDE: "1"})
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # As process 1 it would otherwise ignore this.
    rows = []
    with tempfile.TemporaryDirectory(prefix="ckptsync-bench-") as scratch, rigged(Path(scratch)) as rig:
        bench = Bench(
            rig, [tools.Ckptsync(rig), *(tools.PEERS[name](rig) for name in arguments.peers)], arguments.shrink
        )
        for name in arguments.cases or CASES:
            print(f"{name}...", file=sys.stderr)
            for row in CASES[name](bench):
                print(f"  {row.title}: {row.figures}", file=sys.stderr)
                rows.append(row)
    print(table(rows))
    draw(rows, arguments.chart)
    print(f"the chart is {arguments.chart}", file=sys.stderr)


if __name__ == "__main__":
    main()
