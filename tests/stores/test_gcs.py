"""What is particular to GCS, and that the tests' own server enforces what the others rely on."""

import gzip
import io
import json
import random
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
import pytest
from google.api_core import exceptions as google
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError
from google.cloud import storage

from ckptsync.errors import CkptsyncError
from ckptsync.stores.base import (
    MAX_PARTS,
    Body,
    Conflict,
    Denied,
    Expect,
    Listed,
    NoBucket,
    Stat,
    Store,
    Transient,
    UploadGone,
)
from ckptsync.stores.gcs.pieces import MAX_SOURCES, Piece, plan
from tests.support.gcs_objects import GcsBucket
from tests.support.gcs_server import GcsServer
from tests.support.local_http import Answer, Call, LocalHttp
from tests.support.objects import put, read, send_parts
from tests.support.relay import Relay, keep_to_loopback
from tests.support.servers import Bucket

DATA = random.Random(0).randbytes(700)
KMS_KEY = "projects/p/locations/l/keyRings/r/cryptoKeys/k"


@pytest.fixture
def relay(gcs_bucket: Bucket) -> Iterator[Relay]:
    with Relay(gcs_bucket.endpoint) as relay:
        yield relay


@pytest.fixture
def store(gcs_bucket: Bucket, relay: Relay) -> Store:
    return gcs_bucket.via(relay.endpoint).open()


def fail_once(relay: Relay, path_part: str, nth: int) -> None:
    """The server carries out the nth such request, and the client is told 503."""

    def intercept(call: Call) -> Answer | None:
        if path_part in call.path and next(countdown, None) == 1:
            relay.forward(call)
            return Answer(503)
        return None

    countdown = iter(range(nth, 0, -1))
    relay.intercept = intercept


@pytest.mark.quick
@pytest.mark.parametrize("count", [1, 32, 33, 1024, 1025, MAX_PARTS])
def test_the_plan_keeps_to_the_compose_limit_and_knows_the_checksum(count: int) -> None:
    def parts_in(piece: Piece) -> list[Piece]:
        assert len(piece.sources) <= MAX_SOURCES
        names.append(piece.name)
        return [part for source in piece.sources for part in parts_in(source)] or [piece]

    chance = random.Random(count)
    chunks = [chance.randbytes(37) for _ in range(count - 1)] + [b"tail"]
    parts = [Piece(n, n, len(chunk), google_crc32c.value(chunk)) for n, chunk in enumerate(chunks, 1)]
    whole, names = plan(parts), []
    assert parts_in(whole) == parts
    assert len(set(names[1:])) == len(names[1:])
    assert whole.crc32c == google_crc32c.value(b"".join(chunks))


@pytest.mark.parametrize("part_size", [400, 10, pytest.param(1, marks=pytest.mark.slow)])
def test_joining_uses_the_parts_up(gcs_bucket: Bucket, gcs_contents: GcsBucket, part_size: int) -> None:
    store, data = gcs_bucket.open(), DATA + DATA[::-1]
    store.complete("key", *send_parts(store, "key", data, part_size), Expect.ABSENT, {})
    assert read(store, "key") == data
    assert list(gcs_contents.objects) == ["runs/a/key"]
    assert gcs_contents.deleted == []


@pytest.mark.parametrize("nth", [1, 3])
def test_a_nested_join_carries_on_after_a_lost_reply(store: Store, relay: Relay, nth: int) -> None:
    upload = send_parts(store, "key", DATA, 10)
    fail_once(relay, "/compose", nth)
    with pytest.raises(Transient):
        store.complete("key", *upload, Expect.ABSENT, {})
    store.complete("key", *upload, Expect.ABSENT, {})
    assert read(store, "key") == DATA


def test_discard_removes_a_half_joined_upload(store: Store, gcs_contents: GcsBucket) -> None:
    put(store, "key", b"in the way")
    upload = send_parts(store, "key", DATA, 10)
    with pytest.raises(Conflict):
        store.complete("key", *upload, Expect.ABSENT, {})
    store.discard("key")
    assert list(gcs_contents.objects) == ["runs/a/key"]
    with pytest.raises(UploadGone):
        store.complete("key", *upload, Expect.ANYTHING, {})


def test_a_part_with_other_bytes_is_never_joined(store: Store, gcs_contents: GcsBucket) -> None:
    upload = send_parts(store, "key", DATA, 350)
    gcs_contents.write(min(gcs_contents.objects), bytes(350), {}, {})
    with pytest.raises(Transient):
        store.complete("key", *upload, Expect.ABSENT, {})
    assert store.stat("key") is None


def test_a_late_part_does_not_replace_the_one_sent_after_it(store: Store) -> None:
    upload = store.begin("key", {})
    receipt = store.put_part("key", upload, 1, Body.of(b"new", "crc32c"))
    store.put_part("key", upload, 1, Body.of(b"old", "crc32c"))
    store.complete("key", upload, [receipt], Expect.ABSENT, {})
    assert read(store, "key") == b"new"


def test_replacements_keep_to_one_a_second(gcs_bucket: Bucket, gcs_contents: GcsBucket, store: Store) -> None:
    gcs_contents.seconds_between_writes = 1
    stranger = gcs_bucket.open()
    assert stranger.stat("latest") is None
    first = put(store, "latest", b"1")
    gcs_contents.seconds_between_writes = 60
    with pytest.raises(Transient, match="429"):
        put(stranger, "latest", b"2", first)
    gcs_contents.seconds_between_writes = 1
    put(store, "latest", b"2", first)


def test_an_interrupted_copy_carries_on(store: Store, relay: Relay, gcs_contents: GcsBucket) -> None:
    gcs_contents.bytes_per_rewrite = 100
    seen = Stat(len(DATA), put(store, "source", DATA, metadata={"old": "1"}))
    fail_once(relay, "/rewriteTo", 6)
    with pytest.raises(Transient):
        store.copy("source", seen, "target", Expect.ABSENT, {})
    relay.calls.clear()
    version = store.copy("source", seen, "target", Expect.ABSENT, {})
    assert len(relay.calls) == 2
    assert store.get("target", 0, 999) == (DATA, Stat(len(DATA), version, {}))


def test_a_read_never_pairs_one_versions_bytes_with_anothers_stat(
    store: Store, relay: Relay, gcs_contents: GcsBucket
) -> None:
    def replace_after(call: Call) -> Answer:
        answer = relay.forward(call)
        gcs_contents.write("runs/a/key", b"new bytes", {}, {})
        return answer

    put(store, "key", b"old bytes")
    relay.intercept = replace_after
    with pytest.raises(Transient):
        store.get("key", 0, 3)


def test_an_objects_metadata_is_asked_for_once_and_not_for_each_block(store: Store, relay: Relay) -> None:
    for note in ("first", "second"):
        expected = Stat(len(DATA), put(store, "key", DATA, metadata={"note": note}), {"note": note})
        relay.calls.clear()
        assert [store.get("key", at, 1) for at in range(5)] == [(DATA[at : at + 1], expected) for at in range(5)]
        assert [call.query.get("alt") for call in relay.calls] == ["media", None, *["media"] * 4]


@pytest.mark.parametrize(
    "answer",
    [
        Answer.json({"error": {"code": 404, "message": "Not Found"}}, 404),
        Answer(404, b"Not Found", {"X-GUploader-UploadID": "ABC"}),
        Answer(404, b"No such object: my-bucket/the bucket does not exist"),
    ],
)
def test_an_object_is_absent_whatever_the_words_but_a_listing_never_is(store: Store, relay: Relay, answer) -> None:
    relay.intercept = lambda _: answer
    assert store.stat("key") is None
    store.delete("key")
    with pytest.raises(NoBucket):
        store.list("")


def test_a_rate_limit_under_a_403_is_no_refusal(store: Store, relay: Relay) -> None:
    error = {"code": 403, "message": "Slow down", "errors": [{"reason": "userRateLimitExceeded"}]}
    relay.intercept = lambda _: Answer.json({"error": error}, 403)
    with pytest.raises(Transient):
        store.stat("key")


def test_every_request_names_the_project_that_pays(gcs_bucket: Bucket, relay: Relay) -> None:
    refusal = {"code": 400, "message": "Bucket is a requester pays bucket but no user project provided."}
    relay.intercept = lambda call: call.query.get("userProject") != "lab" and Answer.json({"error": refusal}, 400)
    bucket = gcs_bucket.via(relay.endpoint)
    for settings in ({}, {"requester_pays": True}):
        with pytest.raises(CkptsyncError, match="--billing-project"):
            bucket.open(**settings).stat("key")
    store = bucket.open(billing_project="lab")
    seen = Stat(len(DATA), store.complete("key", *send_parts(store, "key", DATA, 350), Expect.ABSENT, {}))
    store.copy("key", seen, "copy", Expect.ABSENT, {})
    store.delete("key")
    assert (store.list(""), read(store, "copy")) == ([Listed("copy", len(DATA))], DATA)


def test_a_public_bucket_needs_no_credentials(gcs_bucket: Bucket, monkeypatch: pytest.MonkeyPatch) -> None:
    keep_to_loopback(monkeypatch)
    put(gcs_bucket.open(), "key", DATA)
    stores = gcs_bucket.open(), gcs_bucket.open(no_sign_request=True)
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "/no/such/file")
    with pytest.raises(Denied, match="--no-sign-request"):
        read(stores[0], "key")
    assert read(stores[1], "key") == DATA


@pytest.mark.parametrize(("machine", "meaning"), [("Google Compute Engine", Transient), ("ThinkPad", Denied)])
def test_a_metadata_server_that_is_late_is_awaited_on_google_cloud(
    gcs_bucket: Bucket, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, machine: str, meaning: type
) -> None:
    def search(scopes, request):
        """Ends as the SDK's own does, after asking a server of ours."""
        request(late.endpoint)
        raise DefaultCredentialsError("Your default credentials were not found.")

    (tmp_path / "product_name").write_text(machine)
    monkeypatch.setattr("ckptsync.stores.wire.FIRMWARE", str(tmp_path))
    monkeypatch.setattr("google.auth.default", search)
    store = gcs_bucket.open()
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    with LocalHttp(lambda _: Answer(503)) as late, pytest.raises(meaning):
        store.stat("key")


def test_another_tools_objects(store: Store, gcs_contents: GcsBucket) -> None:
    packed = gzip.compress(DATA)
    gcs_contents.write("runs/a/packed", packed, {"contentEncoding": "gzip"}, {})
    for folder in ("runs/a/", "runs/a/folder/"):
        gcs_contents.write(folder, b"", {}, {})
    assert store.list("") == [Listed("packed", len(packed))]
    assert read(store, "packed") == packed


def test_a_version_of_zero_does_not_mean_absent(store: Store) -> None:
    with pytest.raises(Conflict):
        put(store, "key", DATA, "0")


def test_the_class_and_the_key_reach_every_write(gcs_bucket: Bucket, gcs_contents: GcsBucket) -> None:
    store = gcs_bucket.open(storage_class="nearline", kms_key=KMS_KEY)
    seen = Stat(len(DATA), put(store, ".ckptsync/latest", DATA))
    store.copy(".ckptsync/latest", seen, "copied", Expect.ABSENT, {})
    store.complete("joined", *send_parts(store, "joined", DATA, 20), Expect.ABSENT, {})
    put(store, ".ckptsync/data/home", DATA)
    resources = {name.removeprefix("runs/a/"): found.resource for name, found in gcs_contents.objects.items()}
    assert {key: (resource["storageClass"], resource["kmsKeyName"]) for key, resource in resources.items()} == {
        ".ckptsync/latest": ("STANDARD", KMS_KEY),
        ".ckptsync/data/home": ("NEARLINE", KMS_KEY),
        "copied": ("NEARLINE", KMS_KEY),
        "joined": ("NEARLINE", KMS_KEY),
    }


def test_the_bucket_itself_is_never_asked_about(store: Store, relay: Relay) -> None:
    put(store, "key", DATA)
    for _ in range(10):  # The SDK would ask from a thread of its own.
        read(store, "key")
    assert [call.path for call in relay.calls if "/o" not in call.path] == []


class Account:
    """A credentials file, and a server that wants the tokens that it buys."""

    def __init__(self, server: GcsServer, token_endpoint: Relay, path: Path) -> None:
        self.server, self.token_endpoint, self.path = server, token_endpoint, path
        self.store = Bucket(f"gs://{server.new_bucket().name}", {}, "").open(endpoint_url=server.endpoint)

    def issue(self, secret: str) -> None:
        """Revokes all that came before."""
        self.server.refresh_tokens, self.server.access_tokens = {secret}, set()
        fields = {"type": "external_account_authorized_user", "client_id": "id", "client_secret": "made-up"}
        fields |= {"refresh_token": secret, "token_url": f"{self.token_endpoint.endpoint}/token", "audience": "a"}
        self.path.write_text(json.dumps(fields))


@pytest.fixture
def account(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Account]:
    keep_to_loopback(monkeypatch)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
    with GcsServer() as server, Relay(server.endpoint) as token_endpoint:
        account = Account(server, token_endpoint, tmp_path / "credentials.json")
        account.issue("first-secret")
        yield account


def test_a_token_that_expires_during_an_upload_is_renewed(account: Account) -> None:
    store, receipts = account.store, []
    upload = store.begin("key", {})
    for number, chunk in enumerate((b"one", b"two"), 1):
        receipts.append(store.put_part("key", upload, number, Body.of(chunk, "crc32c")))
        account.server.access_tokens.clear()
    store.complete("key", upload, receipts, Expect.ABSENT, {})
    assert read(store, "key") == b"onetwo"
    assert len(account.token_endpoint.calls) == 3


def test_a_rewritten_credentials_file_is_read_after_a_refusal(account: Account) -> None:
    put(account.store, "key", DATA)
    account.issue("second-secret")
    with pytest.raises(Denied) as raised:
        account.store.stat("key")
    assert "secret" not in str(raised.value)
    assert read(account.store, "key") == DATA


def test_a_token_endpoint_that_is_down_is_not_a_refusal(account: Account) -> None:
    account.token_endpoint.stop()
    with pytest.raises(Transient):
        account.store.list("")
    account.token_endpoint.start()
    account.token_endpoint.intercept = lambda call: Answer(503, b"unavailable")
    with pytest.raises(Transient):
        account.store.list("")
    account.token_endpoint.intercept = lambda call: None
    assert account.store.list("") == []


@pytest.mark.parametrize("content", [None, "", "[]", '{"type": "service_account", "private_key": "top-secret"}'])
def test_an_unusable_credentials_file_is_a_refusal(account: Account, content: str | None) -> None:
    account.path.unlink() if content is None else account.path.write_text(content)
    with pytest.raises(Denied, match="credentials") as raised:
        account.store.list("")
    assert "top-secret" not in str(raised.value)


def test_a_netrc_file_does_not_replace_the_token(account: Account, monkeypatch: pytest.MonkeyPatch) -> None:
    (netrc := account.path.with_name("netrc")).write_text("default login someone password else")
    monkeypatch.setenv("NETRC", str(netrc))
    assert account.store.list("") == []


@pytest.fixture
def sdk(gcs_bucket: Bucket, gcs_contents: GcsBucket, relay: Relay) -> storage.Bucket:
    client = storage.Client(None, AnonymousCredentials(), client_options={"api_endpoint": relay.endpoint})
    return client.bucket(gcs_contents.name)


def test_the_server_refuses_what_the_service_refuses(sdk: storage.Bucket) -> None:
    source, target = sdk.blob("source"), sdk.blob("target")
    source.upload_from_string(DATA)
    stale = source.generation - 1
    for call in (
        lambda: sdk.blob("source").upload_from_string(b"", if_generation_match=0),
        lambda: sdk.blob("source").download_as_bytes(if_generation_match=stale),
        lambda: sdk.blob("source").delete(if_generation_match=stale),
        lambda: target.compose([source], if_source_generation_match=[stale]),
        lambda: target.rewrite(source, if_source_generation_match=stale),
    ):
        with pytest.raises(google.PreconditionFailed):
            call()
    with pytest.raises(google.BadRequest):
        target.compose([source] * 33)
    target.compose([source] * 32)
    assert (target.md5_hash, target.component_count) == (None, 32)
    target = sdk.blob("target")
    target.md5_hash = source.md5_hash
    with pytest.raises(google.BadRequest):
        target.upload_from_string(b"other bytes", checksum=None)


def test_the_server_checks_a_resumable_uploads_condition_at_its_end(
    sdk: storage.Bucket, relay: Relay, gcs_contents: GcsBucket
) -> None:
    def rival(call: Call) -> None:
        if call.method == "PUT":
            gcs_contents.write("contested", b"rival", {}, {})

    data = DATA * 1000
    sdk.blob("key", chunk_size=256 << 10).upload_from_file(io.BytesIO(data), if_generation_match=0)
    assert sdk.blob("key").download_as_bytes() == data
    relay.intercept = rival
    with pytest.raises(google.PreconditionFailed):
        sdk.blob("contested").upload_from_file(io.BytesIO(data), if_generation_match=0)
