"""Which of a node's saves is the one that node 0 has offered. No I/O."""

from typing import Final

from ckptsync.detect import counterpart
from ckptsync.detect.model import Save
from ckptsync.format.messages import Offer
from ckptsync.upload.backlog import Waiting

_CLOCK_SKEW_NS: Final = 2 * 10**9


def offer_of(
    waiting: Waiting, *, began_ns: int | None, previous_ns: int | None, is_reused: bool, slack: float
) -> Offer:
    """`began_ns` is None for a save that was there before we were; `previous_ns` is when this name was last saved."""
    save = waiting.save
    finished, reach = save.finished_ns, int(slack * 1e9)
    # Half way to the save before, a node's files are nearer to that one than to this.
    half = reach if previous_ns is None else (finished - previous_ns) // 2
    not_before = not_after = None
    # A marker that vouches was written after every node's files, and the nodes look again after reading of it.
    if not save.vouches and (began_ns is not None or is_reused):
        not_before = (finished if began_ns is None else began_ns) - reach
        not_before = not_before if previous_ns is None else max(not_before, finished - half)
    if is_reused:
        not_after = finished + min(half, _CLOCK_SKEW_NS if save.vouches else reach)
    return Offer(
        path=save.path,
        step=save.step,
        is_file=save.path in waiting.nodes and waiting.nodes[save.path].kind != "dir",
        series=save.series,
        vouches=save.vouches,
        # A best or final model is usually written by one rank alone.
        may_be_without=save.expects is not None or save.role == "export",
        is_reused=is_reused,
        not_before_ns=not_before,
        not_after_ns=not_after,
    )


def has_its_name(save: Save, offer: Offer) -> bool:
    """Files side by side differ by the rank in their names."""
    return save.path == offer.path or (offer.is_file and counterpart(offer.path, [save]) is not None)


def is_too_early(save: Save, offer: Offer) -> bool:
    return offer.not_before_ns is not None and save.finished_ns < offer.not_before_ns


def is_too_late(save: Save, offer: Offer) -> bool:
    return offer.not_after_ns is not None and save.finished_ns > offer.not_after_ns


def matches(save: Save, offer: Offer) -> bool:
    steps_agree = save.step is None or offer.step is None or save.step == offer.step or not offer.is_reused
    return has_its_name(save, offer) and steps_agree and not is_too_early(save, offer) and not is_too_late(save, offer)
