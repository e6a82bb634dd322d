"""Uploads in parts."""

from contextlib import suppress
from typing import Final

from ckptsync.stores.base import MIN_PART_SIZE, Conflict, Expect, Stat, UploadGone
from ckptsync.stores.contract.trial import (
    METADATA,
    SMALL,
    Breach,
    Clause,
    Lacking,
    Trial,
    large,
    optional,
    refused,
    require_equal,
)

STAYS_BILLED: Final = "a dead writer's unfinished uploads stay billed, so add a lifecycle rule for them"
UNCOUNTED: Final = "`du` leaves out the parts of unfinished uploads"


@Clause
def parts_may_come_in_any_order_twice_and_from_any_client(trial: Trial) -> None:
    key, chunks = "a b/big", [large()[:MIN_PART_SIZE], large()[-MIN_PART_SIZE:], b"tail"]
    upload, other = trial.store.begin(key, METADATA), trial.another_client()
    receipts = {number: other.put_part(key, upload, number, trial.body(chunks[number - 1])) for number in (3, 1, 2, 3)}
    require_equal("an unfinished object", trial.stat(key), None)
    trial.require_listed("", [])
    version = trial.store.complete(key, upload, [receipts[number] for number in (1, 2, 3)], Expect.ABSENT, METADATA)
    data = b"".join(chunks)
    require_equal("what is said of the object", trial.stat(key), Stat(len(data), version, METADATA))
    trial.require_holds(key, data)
    trial.require_listed("", [key])


@Clause
def completion_honours_its_condition(trial: Trial) -> None:
    stale = trial.upload("key", b"1", Expect.ABSENT)
    current = trial.upload("key", b"2", stale)
    for condition in (Expect.ABSENT, stale):
        with refused("a completion whose condition did not hold, which only --single-writer makes up for,", Conflict):
            trial.upload("key", SMALL, condition)
    trial.require_holds("key", b"2", Stat(1, current))


@Clause
def a_completion_sent_twice_does_no_harm(trial: Trial) -> None:
    upload = trial.send_parts("key", SMALL)
    version = trial.store.complete("key", *upload, Expect.ABSENT, {})
    with suppress(UploadGone, Conflict):  # Some stores answer as they did the first time.
        trial.store.complete("key", *upload, Expect.ABSENT, {})
    trial.require_holds("key", SMALL, Stat(len(SMALL), version))


@Clause
def two_uploads_to_one_key_do_not_mix(trial: Trial) -> None:
    ours = trial.send_parts("key", b"ours")
    trial.send_parts("key", b"them")
    trial.store.complete("key", *ours, Expect.ABSENT, {})
    trial.require_holds("key", b"ours")


@optional(STAYS_BILLED)
def discard_ends_the_uploads_of_one_key_and_no_others(trial: Trial) -> None:
    doomed = [trial.send_parts("dir/key", SMALL) for _ in range(2)]
    neighbours = {key: trial.send_parts(key, SMALL) for key in ("dir/key2", "dir/ke", "dir/key.d/x")}
    successor = trial.another_client()
    for key in ("dir/key", "absent"):
        successor.discard(key)
    for key, upload in neighbours.items():
        trial.store.complete(key, *upload, Expect.ABSENT, {})
        trial.require_holds(key, SMALL)
    try:
        for upload in doomed:
            with refused("the completion of a discarded upload", UploadGone):
                trial.store.complete("dir/key", *upload, Expect.ANYTHING, {})
    except Breach as error:
        raise Lacking(f"{STAYS_BILLED}: {error}") from error


@optional(STAYS_BILLED)
def discard_leaves_the_object(trial: Trial) -> None:
    written = trial.put("key", SMALL, metadata=METADATA)
    trial.send_parts("key", b"unfinished")
    trial.store.discard("key")
    trial.require_holds("key", SMALL, written)


@optional(UNCOUNTED)
def the_unfinished_uploads_of_one_key_are_measured(trial: Trial) -> None:
    trial.send_parts("dir/key", SMALL)
    trial.send_parts("dir/key2", SMALL * 2)
    trial.upload("done", SMALL, Expect.ABSENT)
    sizes = [trial.another_client().unfinished_bytes(key) for key in ("dir/key", "done", "absent")]
    if sizes != [len(SMALL), 0, 0]:
        raise Lacking(f"{UNCOUNTED}: it gave the sizes {sizes}")
