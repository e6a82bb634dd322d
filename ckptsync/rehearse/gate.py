"""Holds the command back until the rehearsal is listening. It is run as a script, with the standard library alone.

gate.py GATE CMD...   writes CKPTSYNC_RESUME_FROM into GATE, and becomes CMD once that file is gone
"""

import os
import signal
import sys
import time


def _main(gate: str, *argv: str) -> None:
    with open(f"{gate}.tmp", "wb") as file:
        file.write(os.fsencode(os.environ.get("CKPTSYNC_RESUME_FROM", "")))
    os.rename(f"{gate}.tmp", gate)
    while os.path.exists(gate):
        time.sleep(0.02)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.dup2(2, 1)  # Stdout is for the verdict.
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        print(f"cannot run {argv[0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(126)


if __name__ == "__main__":
    _main(*sys.argv[1:])
