"""The command line. A command imports what it needs only when it runs, so that `--help` is quick."""

import gc

from ckptsync.base import signals


def main() -> None:
    signals.hold()
    gc.set_threshold(50_000)  # At the default, much of the start-up goes on searching the imports for garbage.
    from ckptsync.cli.app import app

    try:
        app(prog_name="ckptsync")
    finally:
        gc.freeze()  # Or Python would search all that was imported for garbage, several times, as it exits.
