"""The verdict on a checkpoint, from what was found in it and in the last sound one before it. No I/O."""

import math
from collections.abc import Collection

from ckptsync.base.paths import shown
from ckptsync.format.health import MAX_WHY, Findings, Health, HealthState, Suspect
from ckptsync.health.findings import fingerprint, fingerprints, role


def judge(findings: Findings, before: Findings | None = None) -> Health:
    def verdict(state: HealthState, why: str = "") -> Health:
        text = shown(why)
        return Health(state=state, why=text[:MAX_WHY], has_suspects=bool(findings.suspects))

    if faults := _faults(findings, _finite_in(before)):
        # The first tensor says more than the loss does.
        first = min(faults, key=lambda fault: not fault.shape)
        more = f", and {len(faults) - 1 + findings.unlisted} more are not finite" if faults[1:] else ""
        return verdict("unhealthy", f"{_described(first)}{more}")
    if findings.unread:
        return verdict("unchecked", findings.unread)
    if findings.unlisted or any(each.item is not None for each in findings.suspects):
        return verdict("unchecked", "some values are not finite, and it is not known whether they should be")
    return verdict("healthy") if findings.values else verdict("unchecked", "it has no floating-point tensors")


def _finite_in(findings: Findings | None) -> Collection[str]:
    if findings is None or findings.unlisted:
        return ()
    return fingerprints(findings) - {fingerprint(each.file, each.name) for each in findings.suspects}


def _faults(findings: Findings, were_finite: Collection[str]) -> list[Suspect]:
    # Whatever their names, no masks or metrics make up most of a checkpoint.
    is_mostly_nan = 2 * sum(each.nan for each in findings.suspects if each.shape) > findings.values

    def is_fault(suspect: Suspect) -> bool:
        match role(suspect):
            case "loss":
                return True
            case "grad_norm":
                return not findings.has_scaler  # A scaler overflows now and then by design, and skips that step.
            case found if suspect.nan and (found == "weights" or is_mostly_nan):
                return True
        return fingerprint(suspect.file, suspect.name) in were_finite

    return list(filter(is_fault, findings.suspects))


def _described(fault: Suspect) -> str:
    name = fault.name or ("a tensor" if fault.item is None else f"the item at {fault.item}")
    where = f"{name[-150:]} in {fault.file[-100:]}" + (f" on node {fault.node}" if fault.node else "")
    if not fault.shape:
        return f"{where} is {'NaN' if fault.nan else 'infinite'}"
    counts = " and ".join(f"{count:,} {kind}" for count, kind in ((fault.nan, "NaN"), (fault.inf, "inf")) if count)
    return f"{where} has {counts} among {math.prod(fault.shape[:64]):,} values"
