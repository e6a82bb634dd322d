"""Commands that look after a destination, and the demo."""

import json
from dataclasses import replace
from typing import Annotated, Any, Final

import typer

from ckptsync.cli.frame import command, complete
from ckptsync.cli.options import WRITING, Dest, Json, Named, Step, Tagged
from ckptsync.errors import UsageError
from ckptsync.settings import RetentionSettings, Settings, names_in


@command(*names_in(RetentionSettings), *WRITING)
def prune(
    settings: Settings,
    dest: Dest = None,
    step: Step = None,
    checkpoint: Named = None,
    tag: Tagged = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would go, and why each other stays.")
    ] = False,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Disregard the watcher's own --wait-for.")] = False,
    leftovers: Annotated[
        bool, typer.Option("--leftovers", help="Also delete all under _epochs/: unfinished saves and replaced logs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Remove the checkpoints that no rule keeps.

    It lists them, and is safe beside a running watcher.
    With --step or --checkpoint it removes just what they name, unless a tag keeps that.
    """

    from ckptsync.base.log import log
    from ckptsync.base.paths import shown
    from ckptsync.cli import listing
    from ckptsync.retention.policy import Policy, Reasons

    policy, is_named = Policy.of(settings), (step, checkpoint, tag) != (None, None, None)
    with listing.destination(settings) as stored:
        if is_named:
            gone, reasons = stored.remove(step, name=checkpoint, tag=tag, dry_run=dry_run), Reasons()
        else:
            gone, reasons = stored._prune(policy, wait=not no_wait, dry_run=dry_run)
        kept = [each for each in stored.checkpoints() if each.id in reasons]
        cleared = stored.clear_leftovers(dry_run=dry_run) if leftovers else {}
    if as_json:
        checkpoints = [listing.as_json(each, settings.location) for each in gone]
        staying = [listing.as_json(each, settings.location) | {"reasons": reasons[each.id]} for each in kept]
        print(json.dumps({"dry_run": dry_run, "checkpoints": checkpoints, "kept": staying, "leftovers": cleared}))
    else:
        listing.print_table(gone)
        print("".join(f"{shown(key)}\n" for key in cleared), end="")
        # In the log, since a script reads stdout as the list of what goes.
        for each in kept if dry_run else ():
            log.info(f"keeps {shown(each.path)}: {'; '.join(reasons[each.id])}", step=each.step, id=each.id)
    if not policy.has_rules and not leftovers and not is_named:
        log.warning("every checkpoint is kept; give --keep-last, --keep-every or --keep-best")
    size = sum(each.size for each in gone) + sum(cleared.values())
    said = "dry run; without it, this would be removed:" if dry_run else "removed"
    log.info(said, checkpoints=len(gone), leftovers=len(cleared) if leftovers else None, bytes=size)


@command(*WRITING)
def repair(settings: Settings, dest: Dest = None) -> None:
    """Rebuild a deleted or damaged pointer. It goes by the manifests, lists the checkpoints, and deletes nothing."""
    from ckptsync.base.log import log
    from ckptsync.cli import listing

    with listing.destination(settings) as stored:
        if not stored.repair():
            log.info("the pointer is sound; `ckptsync verify` checks the files, and `ckptsync sync` mends them")
        listing.print_table(stored.checkpoints(), stored.latest(missing_ok=True))


# Someone is waiting for the answer, and a store that is down is one.
_IMPATIENT: Final[dict[str, Any]] = {"retry_for": 3.0, "request_timeout": 10.0}
_LARGEST_SIZE: Final = 64 << 30


@command("connections", *WRITING)
def doctor(
    settings: Settings,
    dest: Dest = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Try only what a restore needs.")] = False,
    full: Annotated[
        bool, typer.Option("--full", help="Also try all that ckptsync relies on in a store. Do this on a new kind.")
    ] = False,
    size: Annotated[str, typer.Option("--size", metavar="SIZE", help="How much to send to measure the speed.")] = "64M",
    as_json: Json = False,
) -> None:
    """Try a destination, and say how to mend what fails.

    It tries the credentials, each permission, conditional writes, the clock and the speed.

    It leaves a run and its writer undisturbed. Unless they are set, --retry-for is 3s here, and --request-timeout 10s.
    """

    from ckptsync.base.paths import shown
    from ckptsync.base.progress import Progress
    from ckptsync.cli.doctor_checks import Doctor, Finding
    from ckptsync.daemon.machine import connected
    from ckptsync.disk.files import Disk

    if full and read_only:
        raise UsageError("--full writes scratch objects, so it cannot go with --read-only")
    amount = _bytes_in(size)
    defaults = {name: value for name, value in _IMPATIENT.items() if name not in settings.given}
    settings = replace(settings, **defaults)
    findings: list[Finding] = []

    def tell(finding: Finding) -> None:
        if not as_json and not findings:
            print(f"{'RESULT':9}{'CHECK':20}DETAIL")
        findings.append(finding)
        if not as_json:
            outcome = finding.outcome.upper() if finding.outcome == "failed" else finding.outcome
            print(f"{outcome:9}{finding.check:20}{shown(finding.detail)}", flush=True)

    with connected(settings.location, settings, Progress(), Disk()) as client:
        examiner = Doctor(client, settings.store_spec(settings.location), tell)
        complete(examiner.examine(amount, read_only=read_only, full=full))
    if as_json:
        print(json.dumps([{"check": each.check, "outcome": each.outcome, "detail": each.detail} for each in findings]))
    if code := max(finding.exit_code for finding in findings):
        raise typer.Exit(code)


def _bytes_in(text: str) -> int:
    from pydantic import TypeAdapter, ValidationError

    from ckptsync.settings.values import Size

    try:
        if (size := int(TypeAdapter(Size).validate_python(text))) <= _LARGEST_SIZE:
            return size
    except ValidationError:
        pass
    raise UsageError("--size: it takes a size such as 500M, up to 64G")


@command()
def demo(settings: Settings) -> None:
    """With no set-up: a toy run is synced, killed, wiped and resumed."""
    from ckptsync.cli.demo_script import play

    play()
