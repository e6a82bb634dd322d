"""The command line: arguments in, tables and exit codes out."""

import gc
import sys

from ckptsync.base import signals


def main() -> None:
    signals.hold()
    gc.set_threshold(50_000)  # At the default, much of the start-up goes on searching the imports for garbage.
    from ckptsync.cli.app import application

    try:
        application("".join(sys.argv[1:2]))(prog_name="ckptsync")
    finally:
        gc.freeze()  # Or Python would search all that was imported for garbage, several times, as it exits.
