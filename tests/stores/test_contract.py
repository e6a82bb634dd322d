"""The product's own contract on every server, and what else `Store` promises that is no business of a user's bucket."""

import io
from dataclasses import replace

import pytest

from ckptsync.stores.base import Body, Conflict, Expect, Stat, Transient
from ckptsync.stores.contract import CLAUSES
from ckptsync.stores.contract.copies import a_copy_has_the_bytes_and_its_own_metadata
from ckptsync.stores.contract.objects import a_listing_has_every_page, only_winner
from ckptsync.stores.contract.trial import SMALL, Lacking, Trial
from ckptsync.stores.contract.uploads import the_unfinished_uploads_of_one_key_are_measured
from ckptsync.stores.probe import probe
from ckptsync.stores.spec import Quirks
from tests.conftest import STORES
from tests.support.objects import put, read, send_parts
from tests.support.seaweedfs import seaweedfs, seaweedfs_bucket  # noqa: F401
from tests.support.testbench import testbench, testbench_bucket  # noqa: F401

_TESTBENCH_DIFFERS = {
    a_copy_has_the_bytes_and_its_own_metadata: "it merges a rewrite's metadata into its source's",
    the_unfinished_uploads_of_one_key_are_measured: "its compose does not read deleteSourceObjects from the body",
}
OTHERS = [
    pytest.param("seaweedfs", marks=pytest.mark.xdist_group("seaweedfs")),
    pytest.param("testbench", marks=[pytest.mark.slow, pytest.mark.xdist_group("testbench")]),
]


@pytest.fixture(params=[*STORES, *OTHERS])
def bucket(request):
    return request.getfixturevalue(f"{request.param}_bucket")


@pytest.fixture
def quirks(request, bucket):
    """SeaweedFS checks no CRC32C."""
    return Quirks("md5") if request.node.callspec.params["bucket"] == "seaweedfs" else Quirks()


@pytest.mark.parametrize(
    "clause",
    [
        pytest.param(each, id=each.check.__name__, marks=[pytest.mark.slow] * (each is a_listing_has_every_page))
        for each in CLAUSES
    ],
)
def test_clause(request, bucket, quirks, clause):
    if "testbench" in request.node.callspec.id and (reason := _TESTBENCH_DIFFERS.get(clause)):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=Lacking, strict=True))
    trial = Trial(bucket.spec(quirks=quirks))
    clause(trial)
    trial.clear()
    assert bucket.open().list("") == []


def test_a_source_that_fails_is_not_blamed_on_the_store(bucket, quirks):
    class Vanishing(io.BytesIO):
        def read(self, size=-1):
            raise FileNotFoundError("rotated away")

    store = bucket.open(quirks=quirks)
    body = replace(Body.of(SMALL, store.checksum_kind), open=lambda: Vanishing(SMALL))
    with pytest.raises((FileNotFoundError, Transient)):
        store.put("key", body, Expect.ANYTHING, {})
    assert store.stat("key") is None


def test_a_single_writer_keeps_the_same_conditions(bucket):
    store = bucket.open(single_writer=True)
    winner = only_winner(lambda data: put(store, "key", data, Expect.ABSENT))
    first = store.stat("key")
    seen = Stat(len(SMALL), put(store, "source", SMALL))
    for condition in (Expect.ABSENT, seen.version):
        with pytest.raises(Conflict):
            store.copy("source", seen, "key", condition, {})
        with pytest.raises(Conflict):
            store.complete("key", *send_parts(store, "key", SMALL), condition, {})
    assert read(store, "key") == winner
    put(store, "key", b"swapped", first.version)
    assert read(store, "key") == b"swapped"


def test_the_probe_finds_only_the_known_quirks(bucket, quirks):
    assert probe(bucket.spec()) == bucket.spec(quirks=quirks)
