"""Copies on the server, of objects and of parts. A store may refuse them, but must not make them wrongly."""

import hashlib
import io
from dataclasses import replace
from typing import Final

from ckptsync.stores.base import MIN_PART_SIZE, BadChecksum, CannotCopy, Conflict, Expect, NotFound, Span, Stat
from ckptsync.stores.contract.trial import (
    METADATA,
    OLD_METADATA,
    SMALL,
    Lacking,
    Trial,
    large,
    optional,
    refused,
    require_equal,
)

SENT_AGAIN: Final = "the store does not copy, so the bytes will pass through this machine"
_ODD_KEY: Final = "a +%é?&#/source"


def _first_block(seen: Stat) -> Span:
    return Span("source", seen, 0, MIN_PART_SIZE, hashlib.sha256(large()[:MIN_PART_SIZE]).hexdigest())


@optional(SENT_AGAIN)
def a_copy_has_the_bytes_and_its_own_metadata(trial: Trial) -> None:
    merges = False
    for number, data in enumerate((b"", SMALL, large())):
        source, target = f"{_ODD_KEY}{number}", f"b/{_ODD_KEY}{number}"
        seen = trial.put(source, data, metadata=OLD_METADATA)
        version = trial.store.copy(source, seen, target, Expect.ABSENT, METADATA)
        merges = trial.stat(target) == Stat(len(data), version, OLD_METADATA | METADATA)
        trial.require_holds(target, data, None if merges else Stat(len(data), version, METADATA))
        require_equal("what is said of the source", trial.stat(source), seen)
    if merges:
        raise Lacking("a copy keeps its source's metadata beside its own; ckptsync goes by its own")


@optional(SENT_AGAIN)
def a_copy_of_an_upload_honours_the_condition_on_its_target(trial: Trial) -> None:
    for size, data in {"small": SMALL, "large": large()}.items():
        source, target = f"{size}-source", f"{size}-target"
        seen = Stat(len(data), trial.upload(source, data, Expect.ABSENT))
        stale, current = trial.put(target, b"1"), trial.put(target, b"2")
        for condition in (Expect.ABSENT, stale.version):
            with refused("a copy whose condition did not hold", Conflict):
                trial.store.copy(source, seen, target, condition, {})
        trial.require_holds(target, b"2")
        trial.store.copy(source, seen, target, current.version, {})
        trial.require_holds(target, data)


@optional(SENT_AGAIN)
def a_copy_may_come_from_another_destination(trial: Trial) -> None:
    origin = trial.spec.location.below("other")
    for number, data in enumerate((SMALL, large())):
        trial.put(f"other/{number}", data)
        seen = trial.another_client(location=origin).stat(str(number)) or Stat(0, "")
        trial.store.copy(str(number), seen, f"copy-{number}", Expect.ABSENT, METADATA, origin)
        trial.require_holds(f"copy-{number}", data)


@optional(SENT_AGAIN)
def a_copy_refuses_a_source_that_changed_or_went(trial: Trial) -> None:
    for data in (SMALL, large()):
        seen = trial.put("source", data)
        for replacement in (data[::-1], b"x"):
            trial.put("source", replacement)
            with refused("a copy of a changed source", Conflict):
                trial.store.copy("source", seen, "target", Expect.ANYTHING, {})
        trial.store.delete("source")
        with refused("a copy of a deleted source", NotFound, Conflict):
            trial.store.copy("source", seen, "target", Expect.ANYTHING, {})
        require_equal("the target", trial.stat("target"), None)


@optional(SENT_AGAIN)
def copied_and_sent_parts_join_into_one_object(trial: Trial) -> None:
    store, seen = trial.store, Stat(len(large()), trial.upload("source", large(), Expect.ABSENT))
    for target, condition in (("target", Expect.ABSENT), ("source", seen.version)):
        upload = store.begin(target, METADATA, copying=True)
        if not store.copies_parts:
            with refused("a copied part", CannotCopy):
                store.copy_part(target, upload, 1, _first_block(seen))
            return
        receipts = [store.copy_part(target, upload, 1, _first_block(seen))]
        with refused("a part with a wrong checksum", BadChecksum):
            store.put_part(target, upload, 2, replace(trial.body(SMALL), open=lambda: io.BytesIO(SMALL[::-1])))
        receipts.append(store.put_part(target, upload, 2, trial.body(SMALL)))
        version = store.complete(target, upload, receipts, condition, METADATA)
        data = large()[:MIN_PART_SIZE] + SMALL
        trial.require_holds(target, data, Stat(len(data), version, METADATA))


@optional(SENT_AGAIN)
def a_part_is_not_copied_from_a_source_that_changed_or_went(trial: Trial) -> None:
    store, span = trial.store, _first_block(trial.put("source", large()))
    upload, refusals = store.begin("target", {}, copying=True), (Conflict, NotFound)
    for change in (lambda: trial.put("source", large()[::-1]), lambda: store.delete("source")):
        change()
        with refused("a part of a source that is no more", *(refusals if store.copies_parts else [CannotCopy])):
            store.copy_part("target", upload, 1, span)
