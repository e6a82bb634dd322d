"""What `Store` promises, on every store."""

import hashlib
import io
import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from ckptsync.stores.base import (
    MIN_PART_SIZE,
    SCRATCH,
    BadChecksum,
    Body,
    CannotCopy,
    Condition,
    Conflict,
    Expect,
    KeyRefused,
    Listed,
    NotFound,
    Span,
    Stat,
    Store,
    Transient,
    UploadGone,
)
from ckptsync.stores.probe import probe
from tests.support.objects import put, read, send_parts
from tests.support.servers import Bucket

SMALL = b"a few bytes"
LARGE = random.Random(0).randbytes(MIN_PART_SIZE + 12345)
METADATA = {"kind": "loose", "mtime_ns": "1700000000123456789", "note": 'a b=c;"d"%2F'}
WRITERS = 6

each_size = pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])


@pytest.fixture
def store(bucket: Bucket) -> Store:
    return bucket.open()


def winners(write: Callable[[int], object]) -> list[int]:
    barrier = threading.Barrier(WRITERS)

    def wins(writer: int) -> bool:
        barrier.wait()
        for _ in range(20):
            try:
                write(writer)
            except Conflict:
                return False
            except Transient:
                continue
            return True
        raise AssertionError("the store never gave an answer")

    with ThreadPoolExecutor(WRITERS) as pool:
        return [writer for writer, won in enumerate(pool.map(wins, range(WRITERS))) if won]


def test_a_new_destination_is_empty(store: Store) -> None:
    assert store.list("") == []
    assert store.stat("a/b") is None
    with pytest.raises(NotFound):
        store.get("a/b", 0, 1)
    store.delete("a/b")
    store.discard("a/b")


@pytest.mark.parametrize("data", [b"", SMALL, LARGE], ids=["empty", "small", "large"])
def test_an_object_comes_back_with_its_version_and_metadata(bucket: Bucket, data: bytes) -> None:
    expected = Stat(len(data), put(bucket.open(), "a/b", data, Expect.ABSENT, METADATA), METADATA)
    reader = bucket.open()
    assert reader.stat("a/b") == expected
    assert reader.get("a/b", 0, len(data) + 1) == (data, expected)
    assert reader.list("") == [Listed("a/b", len(data))]


def test_a_range_is_short_only_where_the_object_ends(store: Store) -> None:
    whole = Stat(10, put(store, "digits", b"0123456789", metadata=METADATA), METADATA)
    for offset, length, data in [
        (0, 1, b"0"),
        (3, 4, b"3456"),
        (9, 1, b"9"),
        (8, 9, b"89"),
        (10, 1, b""),
        (99, 5, b""),
    ]:
        assert store.get("digits", offset, length) == (data, whole)


def test_a_replacement_keeps_nothing_of_the_old_object(store: Store) -> None:
    old = put(store, "key", b"old and long", metadata=METADATA)
    new = put(store, "key", b"new")
    assert new != old
    assert store.get("key", 0, 99) == (b"new", Stat(3, new, {}))


def test_a_create_refuses_an_existing_key(store: Store) -> None:
    put(store, "key", b"first", Expect.ABSENT)
    for data in (b"second", b"first", LARGE):
        with pytest.raises(Conflict):
            put(store, "key", data, Expect.ABSENT)
    assert read(store, "key") == b"first"


def test_a_swap_needs_the_current_version(store: Store) -> None:
    first = put(store, "key", b"1")
    second = put(store, "key", b"2", first)
    with pytest.raises(Conflict):
        put(store, "key", b"3", first, METADATA)
    assert store.get("key", 0, 9) == (b"2", Stat(1, second, {}))


def test_a_swap_does_not_bring_a_deleted_object_back(store: Store) -> None:
    version = put(store, "key", b"1")
    store.delete("key")
    with pytest.raises(Conflict):
        put(store, "key", b"2", version)
    assert store.stat("key") is None


@pytest.mark.parametrize("swap", [False, True], ids=["create", "swap"])
def test_a_race_has_one_winner(store: Store, swap: bool) -> None:
    for key in "abc":
        condition: Condition = put(store, key, b"start") if swap else Expect.ABSENT
        [winner] = winners(lambda writer: put(store, key, b"%d" % writer, condition))  # noqa: B023
        assert read(store, key) == b"%d" % winner


@each_size
def test_a_wrong_checksum_stores_nothing(store: Store, data: bytes) -> None:
    put(store, "key", b"old")
    changed = replace(Body.of(data, store.checksum_kind), open=lambda: io.BytesIO(data[:-1] + b"!"))
    with pytest.raises(BadChecksum):
        store.put("key", changed, Expect.ANYTHING, {})
    with pytest.raises(BadChecksum):
        store.put_part("key", store.begin("key", {}), 1, changed)
    assert read(store, "key") == b"old"


def test_a_source_that_fails_is_not_blamed_on_the_store(store: Store) -> None:
    class Vanishing(io.BytesIO):
        def read(self, size: int | None = -1) -> bytes:
            raise FileNotFoundError("rotated away")

    body = replace(Body.of(SMALL, store.checksum_kind), open=lambda: Vanishing(SMALL))
    with pytest.raises((FileNotFoundError, Transient)):
        store.put("key", body, Expect.ANYTHING, {})
    assert store.stat("key") is None


def test_odd_keys_are_kept_apart_and_listed_as_they_were_given(store: Store) -> None:
    keys = [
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
    ]
    for key in keys:
        seen = Stat(len(key.encode()), put(store, key, key.encode(), Expect.ABSENT))
        store.copy(key, seen, f"copies/{key}", Expect.ABSENT, {})
    assert [listed.key for listed in store.list("")] == sorted(keys + [f"copies/{key}" for key in keys])
    assert [read(store, f"copies/{key}").decode() for key in keys] == keys
    assert [listed.key for listed in store.list("é/模型/")] == ["é/模型/🙂"]


def test_a_key_that_is_too_long_is_refused_and_reads_as_absent(store: Store) -> None:
    key = "x" * 1100
    with pytest.raises(KeyRefused):
        put(store, key, SMALL)
    assert store.stat(key) is None
    with pytest.raises(NotFound):
        store.get(key, 0, 1)
    store.delete(key)


def test_a_listing_is_sorted_and_keeps_to_its_prefix(store: Store) -> None:
    for key in ["a/z", "a-b", "a/b/c", "a0", "ab/c", ".ckptsync/latest", f"{SCRATCH}own"]:
        put(store, key, b"x")
    assert [listed.key for listed in store.list("")] == [".ckptsync/latest", "a-b", "a/b/c", "a/z", "a0", "ab/c"]
    assert [listed.key for listed in store.list("a/")] == ["a/b/c", "a/z"]
    assert [listed.key for listed in store.list(".ckptsync/")] == [".ckptsync/latest"]
    assert store.list("a0/") == store.list("none/") == store.list(SCRATCH) == []
    assert store.stat("a") is None


def test_a_destination_does_not_see_one_whose_name_extends_its_own(bucket: Bucket, store: Store) -> None:
    put(replace(bucket, url=f"{bucket.url}/run-2").open(), "key", SMALL)
    assert replace(bucket, url=f"{bucket.url}/run").open().list("") == []
    assert read(store, "run-2/key") == SMALL


@pytest.mark.slow
def test_a_listing_has_every_page(store: Store) -> None:
    keys = [f"many/{number:04}" for number in range(1010)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: put(store, key, b""), keys))
    assert [listed.key for listed in store.list("many/")] == keys


def test_delete_removes_that_object_alone(store: Store) -> None:
    put(store, "a/b", b"1")
    put(store, "a/bc", b"2")
    for key in ("a/b", "a/b", "a"):
        store.delete(key)
    assert store.list("") == [Listed("a/bc", 1)]


def test_parts_may_come_in_any_order_twice_and_from_any_client(bucket: Bucket, store: Store) -> None:
    chunks = [LARGE[:MIN_PART_SIZE], LARGE[-MIN_PART_SIZE:], b"tail"]
    upload = store.begin("a b/big", METADATA)
    other = bucket.open()
    receipts = {
        number: other.put_part("a b/big", upload, number, Body.of(chunks[number - 1], store.checksum_kind))
        for number in (3, 1, 2, 3)
    }
    assert store.stat("a b/big") is None
    assert store.list("") == []
    version = store.complete("a b/big", upload, [receipts[number] for number in (1, 2, 3)], Expect.ABSENT, METADATA)
    assert store.stat("a b/big") == Stat(2 * MIN_PART_SIZE + 4, version, METADATA)
    assert read(store, "a b/big") == b"".join(chunks)
    assert store.list("") == [Listed("a b/big", 2 * MIN_PART_SIZE + 4)]


def first_block(key: str, seen: Stat) -> Span:
    return Span(key, seen, 0, MIN_PART_SIZE, hashlib.sha256(LARGE[:MIN_PART_SIZE]).hexdigest())


@pytest.mark.parametrize("target", ["source", "target"])
def test_copied_and_sent_parts_join_into_one_object(store: Store, target: str) -> None:
    seen = Stat(len(LARGE), store.complete("source", *send_parts(store, "source", LARGE), Expect.ABSENT, {}))
    upload = store.begin(target, METADATA, copying=True)
    if not store.copies_parts:
        with pytest.raises(CannotCopy):
            store.copy_part(target, upload, 1, first_block("source", seen))
        return
    tail = Body.of(SMALL, store.checksum_kind)
    with pytest.raises(BadChecksum):
        store.put_part(target, upload, 2, replace(tail, open=lambda: io.BytesIO(SMALL[::-1])))
    receipts = [
        store.copy_part(target, upload, 1, first_block("source", seen)),
        store.put_part(target, upload, 2, tail),
    ]
    store.complete(target, upload, receipts, seen.version if target == "source" else Expect.ABSENT, METADATA)
    assert read(store, target) == LARGE[:MIN_PART_SIZE] + SMALL
    assert store.stat(target).metadata == METADATA


def test_a_part_is_not_copied_from_a_source_that_changed_or_went(store: Store) -> None:
    span = first_block("source", Stat(len(LARGE), put(store, "source", LARGE)))
    upload = store.begin("target", {}, copying=True)
    for change in (lambda: put(store, "source", LARGE[::-1]), lambda: store.delete("source")):
        change()
        with pytest.raises((Conflict, NotFound) if store.copies_parts else CannotCopy):
            store.copy_part("target", upload, 1, span)


def test_completion_honours_its_condition(store: Store) -> None:
    stale = put(store, "key", b"1")
    current = put(store, "key", b"2")
    for condition in (Expect.ABSENT, stale):
        with pytest.raises(Conflict):
            store.complete("key", *send_parts(store, "key", SMALL), condition, {})
    assert read(store, "key") == b"2"
    store.complete("key", *send_parts(store, "key", SMALL), current, {})
    assert read(store, "key") == SMALL


def test_a_completion_sent_twice_does_no_harm(store: Store) -> None:
    upload, receipts = send_parts(store, "key", SMALL)
    store.complete("key", upload, receipts, Expect.ABSENT, {})
    with pytest.raises((UploadGone, Conflict)):
        store.complete("key", upload, receipts, Expect.ABSENT, {})
    assert read(store, "key") == SMALL


def test_two_uploads_to_one_key_do_not_mix(store: Store) -> None:
    ours = send_parts(store, "key", b"ours")
    send_parts(store, "key", b"them")
    store.complete("key", *ours, Expect.ABSENT, {})
    assert read(store, "key") == b"ours"


def test_discard_ends_that_keys_uploads_and_no_neighbours(store: Store) -> None:
    doomed = [send_parts(store, "dir/key", SMALL) for _ in range(2)]
    neighbours = {key: send_parts(store, key, SMALL) for key in ("dir/key2", "dir/ke", "dir/key.d/x")}
    store.discard("dir/key")
    for upload in doomed:
        with pytest.raises(UploadGone):
            store.complete("dir/key", *upload, Expect.ANYTHING, {})
    for key, upload in neighbours.items():
        store.complete(key, *upload, Expect.ABSENT, {})
    assert [listed.key for listed in store.list("")] == sorted(neighbours)


def test_discard_leaves_the_object(store: Store) -> None:
    expected = Stat(len(SMALL), put(store, "key", SMALL, metadata=METADATA), METADATA)
    send_parts(store, "key", b"unfinished")
    store.discard("key")
    assert store.get("key", 0, 99) == (SMALL, expected)


@pytest.mark.parametrize("data", [b"", SMALL, LARGE], ids=["empty", "small", "large"])
def test_a_copy_has_the_bytes_and_its_own_metadata(store: Store, data: bytes) -> None:
    seen = Stat(len(data), put(store, "a +%é?/source", data, metadata={"old": "1"}), {"old": "1"})
    version = store.copy("a +%é?/source", seen, "b/target", Expect.ABSENT, METADATA)
    assert store.get("b/target", 0, len(data) + 1) == (data, Stat(len(data), version, METADATA))
    assert store.stat("a +%é?/source") == seen


@each_size
def test_an_object_made_of_parts_can_be_copied(store: Store, data: bytes) -> None:
    seen = Stat(len(data), store.complete("source", *send_parts(store, "source", data), Expect.ABSENT, {}))
    store.copy("source", seen, "target", Expect.ABSENT, {})
    assert read(store, "target") == data


@each_size
def test_a_copy_honours_the_condition_on_its_target(store: Store, data: bytes) -> None:
    seen = Stat(len(data), put(store, "source", data))
    stale = put(store, "target", b"1")
    current = put(store, "target", b"2")
    for condition in (Expect.ABSENT, stale):
        with pytest.raises(Conflict):
            store.copy("source", seen, "target", condition, {})
    assert read(store, "target") == b"2"
    store.copy("source", seen, "target", current, {})
    assert read(store, "target") == data


@each_size
def test_a_copy_refuses_a_source_that_changed_or_went(store: Store, data: bytes) -> None:
    seen = Stat(len(data), put(store, "source", data))
    for replacement in (data[::-1], b"x"):
        put(store, "source", replacement)
        with pytest.raises(Conflict):
            store.copy("source", seen, "target", Expect.ANYTHING, {})
    store.delete("source")
    with pytest.raises((NotFound, Conflict)):
        store.copy("source", seen, "target", Expect.ANYTHING, {})
    assert store.stat("target") is None


def test_a_single_writer_keeps_the_same_conditions(bucket: Bucket) -> None:
    store = bucket.open(single_writer=True)
    [winner] = winners(lambda writer: put(store, "key", b"%d" % writer, Expect.ABSENT))
    first = store.stat("key")
    assert first is not None
    seen = Stat(len(SMALL), put(store, "source", SMALL))
    for condition in (Expect.ABSENT, seen.version):
        with pytest.raises(Conflict):
            store.copy("source", seen, "key", condition, {})
        with pytest.raises(Conflict):
            store.complete("key", *send_parts(store, "key", SMALL), condition, {})
    assert read(store, "key") == b"%d" % winner
    put(store, "key", b"swapped", first.version)
    assert read(store, "key") == b"swapped"


def test_the_probe_finds_nothing_amiss(bucket: Bucket) -> None:
    assert probe(bucket.spec()) == bucket.spec()
