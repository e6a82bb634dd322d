from typing import TYPE_CHECKING, Annotated, Final

import typer

from ckptsync.cli.frame import command, complete
from ckptsync.cli.options import MOVING, READING, WRITING, Dest, Json
from ckptsync.errors import UsageError

if TYPE_CHECKING:
    from ckptsync.settings import Settings

# Someone is waiting for the answer, and a store that is down is one.
_IMPATIENT: Final = {"retry_for": 3.0, "request_timeout": 10.0}
_LARGEST_SIZE: Final = 64 << 30


@command(*(flag for flag in MOVING if flag.name == "connections"), *READING, *WRITING)
def doctor(
    settings: "Settings",
    dest: Dest = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Try only what a restore needs.")] = False,
    size: Annotated[str, typer.Option("--size", metavar="SIZE", help="How much to send to measure the speed.")] = "64M",
    as_json: Json = False,
) -> None:
    """Try a destination, and say how to mend what fails.

    It tries the credentials, each permission, conditional writes, the clock and the speed.

    It leaves a run and its writer undisturbed. Unless they are set, --retry-for is 3s here, and --request-timeout 10s.
    """
    import json

    from ckptsync.base.paths import shown
    from ckptsync.base.progress import Progress
    from ckptsync.cli.doctor_checks import Doctor, Finding
    from ckptsync.daemon.machine import connected
    from ckptsync.disk.files import Disk

    amount = _bytes_in(size)
    defaults = {name: value for name, value in _IMPATIENT.items() if name not in settings.model_fields_set}
    settings = settings.model_copy(update=defaults)
    findings: list[Finding] = []

    def tell(finding: Finding) -> None:
        findings.append(finding)
        if not as_json:
            outcome = finding.outcome.upper() if finding.outcome == "failed" else finding.outcome
            print(f"{outcome:9}{finding.check:20}{shown(finding.detail)}", flush=True)

    with connected(settings.location, settings, Progress(), Disk()) as remote:
        complete(Doctor(remote, settings.store_spec(settings.location), tell).examine(amount, read_only=read_only))
    if as_json:
        print(json.dumps([{"check": each.check, "outcome": each.outcome, "detail": each.detail} for each in findings]))
    if code := max(finding.exit_code for finding in findings):
        raise typer.Exit(code)


def _bytes_in(text: str) -> int:
    from pydantic import TypeAdapter, ValidationError

    from ckptsync.base.units import Size

    try:
        if (size := int(TypeAdapter(Size).validate_python(text))) <= _LARGEST_SIZE:
            return size
    except ValidationError:
        pass
    raise UsageError("--size: it takes a size such as 500M, up to 64G")
