"""Kills real processes at random, and verifies a restore after each kill: python -m tests.campaign --kills 1000"""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import structlog

from tests.campaign import own_disks, shared_disk
from tests.campaign.run import Run
from tests.campaign.trainer import STYLES
from tests.support.minio import Minio

_KILLS_OF_A_RUN = 25
_RUNS = [
    *((Run, style) for style in STYLES),
    (shared_disk.SharedDiskRun, shared_disk.STYLE),
    (own_disks.OwnDisksRun, own_disks.STYLE),
]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.campaign", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="fixes the choices, though not the timing")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="begin no round after this long")
    options = parser.parse_args()
    # Only the MinIO that is started here may be reached, whatever accounts and proxies this shell has.
    for name in [name for name in os.environ if name.upper().startswith(("AWS_", "CKPTSYNC_", "HTTP", "ALL_PROXY"))]:
        del os.environ[name]
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every worker would compile the package anew.
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))

    scratch, tally, began = Path(tempfile.mkdtemp(prefix="ckptsync-campaign-")), Counter(), time.monotonic()
    minio = Minio(scratch / "minio")
    try:
        number, deadline = options.seed, began + 60 * options.minutes
        while tally["kills"] < options.kills and time.monotonic() < deadline:
            (kind, style), place = _RUNS[number % len(_RUNS)], scratch / f"run-{number}"
            place.mkdir()
            print(f"run {number}: {kind.__name__}, {style}", flush=True)
            run = kind(minio.new_bucket(), style, place, random.Random(number), tally)
            try:
                kills = min(_KILLS_OF_A_RUN, options.kills - tally["kills"])
                run.play(kills, deadline, lambda outcome: print(f"{tally['kills']}: {outcome}", flush=True))
            except Exception:
                traceback.print_exc(file=sys.stdout)
                print(f"FAILED; the logs and the disks are in {place}", flush=True)
                tally.update(failures=1, kills=1)
            else:
                shutil.rmtree(place)
            number += 1
    finally:
        minio.stop()
    failures = tally.pop("failures", 0)
    print(f"{tally.pop('kills', 0)} kills, {failures} failures, in {(time.monotonic() - began) / 60:.1f} minutes")
    print(", ".join(f"{name}: {count}" for name, count in sorted(tally.items())))
    if not failures:
        shutil.rmtree(scratch)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
