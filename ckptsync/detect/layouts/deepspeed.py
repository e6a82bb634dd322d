"""DeepSpeed: a directory of per-rank files, then its tag in the `latest` beside it."""

import re
from typing import Final

from ckptsync.detect.claim import Claim, pointer_file, some
from ckptsync.detect.layouts.tracker import tracked
from ckptsync.detect.names import base, join, parent
from ckptsync.detect.tree import Disk

TRACKER: Final = "latest"
_FILE: Final = re.compile(r"(?:.*zero_pp_rank_([0-9]+)_?)?mp_rank_([0-9]+)_(model|optim)_states\.pt")


def claim(disk: Disk, directory: str) -> Claim | None:
    files = [match for name in disk.files(directory) if (match := _FILE.fullmatch(name))]
    if not files or not directory:
        return None
    tracker, tag = join(parent(directory), TRACKER), base(directory)
    ranks = {int(match[1]) for match in files if match[1] and match[3] == "optim"}
    missing = [f"rank {rank}'s optimizer" for rank in range(len(ranks)) if rank not in ranks]
    if not any(match[3] == "model" for match in files):
        missing.append("the model states")
    # Older versions write the tracker once rank 0 is done, without waiting for the others.
    first = {join(directory, match[0]) for match in files if not int(match[1] or 0) and not int(match[2])}
    found = Claim(
        "deepspeed",
        lacks=f"lacks {some(missing)}" if missing else "",
        listed={join(directory, match[0]) for match in files},
        pointers=(pointer_file(tracker, tag),),
    )
    return tracked(
        disk,
        found,
        directory,
        tracker=tracker,
        named=(disk.text(tracker) or "").strip(),
        covers=first.__contains__,
        conclusive=False,
    )
