"""Whole objects: reads, conditions, names and listings."""

import io
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Final

from ckptsync.stores.base import SCRATCH, BadChecksum, Condition, Conflict, Expect, KeyRefused, Listed, NotFound, Stat
from ckptsync.stores.contract.trial import (
    METADATA,
    SMALL,
    Breach,
    Clause,
    Lacking,
    Trial,
    large,
    refused,
    require_equal,
)
from ckptsync.stores.probe import UNVERIFIED

_WRITERS: Final = 6
_ODD_KEYS: Final = (
    "a b",
    "a+b",
    "a%20b",
    "a%2Fb",
    "q?x=1&y#z",
    " edge /edge ",
    "é/模型/🙂",
    "<&>\"'",
    "~!$()*,;:@[]",
    ".x/..y",
)


def only_winner(write: Callable[[bytes], object]) -> bytes:
    """Races writers, each with bytes of its own, and gives those of the one that met no `Conflict`."""
    barrier = threading.Barrier(_WRITERS)

    def wins(data: bytes) -> bool:
        barrier.wait()
        try:
            write(data)
        except Conflict:
            return False
        return True

    rivals = [b"%d" % writer for writer in range(_WRITERS)]
    with ThreadPoolExecutor(_WRITERS) as pool:
        winners = [data for data, won in zip(rivals, pool.map(wins, rivals), strict=True) if won]
    require_equal("the number of winners", len(winners), 1)
    return winners[0]


@Clause
def a_new_destination_is_empty(trial: Trial) -> None:
    trial.require_listed("", [])
    require_equal("an absent key", trial.stat("a/b"), None)
    with refused("a read of an absent key", NotFound):
        trial.store.get("a/b", 0, 1)
    with refused("a stream of an absent key", NotFound):
        list(trial.store.stream("a/b", 0, 1))
    trial.store.delete("a/b")


@Clause
def an_object_comes_back_with_its_version_and_metadata(trial: Trial) -> None:
    writer = trial.another_client()
    for key, data in {"empty/a": b"", "small/a": SMALL, "large/a": large()}.items():
        written = Stat(len(data), writer.put(key, trial.body(data), Expect.ABSENT, METADATA), METADATA)
        require_equal(f"what is said of {key!r}", trial.stat(key), written)
        require_equal("the listing", list(trial.store.list(key.removesuffix("a"))), [Listed(key, len(data))])
        trial.require_holds(key, data, written)


@Clause
def a_range_is_short_only_where_the_object_ends(trial: Trial) -> None:
    written = trial.put("digits", digits := b"0123456789", metadata=METADATA)
    for offset, length in ((0, 1), (3, 4), (9, 1), (8, 9), (10, 1), (99, 5)):
        found = trial.get("digits", offset, length)
        require_equal(f"{length} bytes from {offset}", found, (digits[offset : offset + length], written))
        require_equal("the same, streamed", b"".join(trial.store.stream("digits", offset, length)), found[0])


@Clause
def a_replacement_keeps_nothing_of_the_old_object(trial: Trial) -> None:
    old = trial.put("key", b"old and long", metadata=METADATA)
    new = trial.put("key", b"new")
    if new.version == old.version:
        raise Breach("other bytes were given the same version")
    trial.require_holds("key", b"new", new)


@Clause
def a_create_refuses_an_existing_key(trial: Trial) -> None:
    trial.put("key", b"first", Expect.ABSENT)
    for data in (b"second", b"first", large()):
        with refused("a second create", Conflict):
            trial.put("key", data, Expect.ABSENT)
    trial.require_holds("key", b"first")


@Clause
def a_swap_needs_the_current_version(trial: Trial) -> None:
    first = trial.put("key", b"1")
    second = trial.put("key", b"2", first.version)
    with refused("a stale swap", Conflict):
        trial.put("key", b"3", first.version, METADATA)
    trial.require_holds("key", b"2", second)


@Clause
def a_swap_does_not_bring_a_deleted_object_back(trial: Trial) -> None:
    written = trial.put("key", b"1")
    trial.store.delete("key")
    with refused("a swap of a deleted object", Conflict):
        trial.put("key", b"2", written.version)
    require_equal("the deleted object", trial.stat("key"), None)


@Clause
def a_race_to_create_has_one_winner(trial: Trial) -> None:
    for key in "abc":
        trial.require_holds(key, only_winner(partial(trial.put, key, condition=Expect.ABSENT)))


@Clause
def a_race_to_swap_has_one_winner(trial: Trial) -> None:
    for key in "abc":
        condition: Condition = trial.put(key, b"start").version
        trial.require_holds(key, only_winner(partial(trial.put, key, condition=condition)))


@Clause
def a_wrong_checksum_stores_nothing(trial: Trial) -> None:
    store = trial.store
    trial.put("key", b"old")
    for data in (SMALL, large()):
        changed = replace(trial.body(data), open=partial(io.BytesIO, data[:-1] + b"!"))
        try:
            with refused("an object with a wrong checksum", BadChecksum):
                store.put("key", changed, Expect.ANYTHING, {})
            with refused("a part with a wrong checksum", BadChecksum):
                store.put_part("key", store.begin("key", {}), 1, changed)
        except Breach as error:
            raise Lacking(f"{UNVERIFIED}: {error}") from error
    trial.require_holds("key", b"old")


@Clause
def odd_keys_are_kept_apart_and_listed_as_they_were_given(trial: Trial) -> None:
    for key in _ODD_KEYS:
        trial.put(key, key.encode(), Expect.ABSENT)
    trial.require_listed("", sorted(_ODD_KEYS))
    trial.require_listed("é/模型/", ["é/模型/🙂"])
    for key in _ODD_KEYS:
        trial.require_holds(key, key.encode())


@Clause
def a_key_that_is_too_long_is_refused_and_reads_as_absent(trial: Trial) -> None:
    key = "x" * 1100
    with refused("a write to it", KeyRefused):
        trial.put(key, SMALL)
    require_equal("what is said of it", trial.stat(key), None)
    with refused("a read of it", NotFound):
        trial.store.get(key, 0, 1)
    trial.store.delete(key)


@Clause
def a_listing_is_sorted_and_keeps_to_its_prefix(trial: Trial) -> None:
    for key in ("a/z", "a-b", "a/b/c", "a0", "ab/c", ".ckptsync/own", f"{SCRATCH}own"):
        trial.put(key, b"x")
    trial.require_listed("", [".ckptsync/own", "a-b", "a/b/c", "a/z", "a0", "ab/c"])
    trial.require_listed("a/", ["a/b/c", "a/z"])
    trial.require_listed(".ckptsync/", [".ckptsync/own"])
    for prefix in ("a0/", "none/", SCRATCH):
        trial.require_listed(prefix, [])
    require_equal("what is said of a directory", trial.stat("a"), None)


@Clause
def folders_are_listed_one_level_at_a_time(trial: Trial) -> None:
    for key in ("runs/a/x", "runs/a/y/z", "runs/a-b/x", "runs/é +%/x", "runs/file", "runs-2/c/x"):
        trial.put(key, b"x")
    for prefix, names in {"runs/": ["a", "a-b", "é +%"], "runs/a/": ["y"], "runs/a-b/": [], "none/": []}.items():
        require_equal(f"the folders in {prefix!r}", list(trial.store.folders(prefix)), names)


@Clause
def a_destination_does_not_see_one_whose_name_extends_its_own(trial: Trial) -> None:
    trial.put("run-2/key", SMALL)
    for name, expected in {"run": [], "run-2": [Listed("key", len(SMALL))]}.items():
        inner = trial.another_client(location=trial.spec.location.below(name))
        require_equal(f"the listing of {name!r}", list(inner.list("")), expected)


@Clause
def a_listing_has_every_page(trial: Trial) -> None:
    keys = [f"many/{number:04}" for number in range(1010)]
    with ThreadPoolExecutor(trial.spec.connections) as pool:
        list(pool.map(partial(trial.put, data=b""), keys))
    trial.require_listed("many/", keys)


@Clause
def delete_removes_that_object_alone(trial: Trial) -> None:
    trial.put("a/b", b"1")
    trial.put("a/bc", b"2")
    for key in ("a/b", "a/b", "a"):
        trial.store.delete(key)
    trial.require_listed("", ["a/bc"])
