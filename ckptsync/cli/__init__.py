"""The command line. A command imports what it needs only when it runs, so that `--help` is quick."""

from ckptsync import signals


def main() -> None:
    signals.hold()
    from ckptsync.cli.app import app

    app(prog_name="ckptsync")
