from typing import TYPE_CHECKING

from ckptsync.cli.frame import command, complete
from ckptsync.cli.options import READING, Dest, Json

if TYPE_CHECKING:
    from ckptsync.settings import Settings


@command(*READING)
def status(settings: "Settings", dest: Dest = None, as_json: Json = False) -> None:
    """Show what is safe, how old it is, and who is writing."""
    import json

    from ckptsync.cli.status_report import Report
    from ckptsync.daemon.reader import reader

    with reader(settings) as source:
        report = complete(Report.of(source.ledger))
    print(json.dumps(report.as_json()) if as_json else "\n".join(report.lines()))
