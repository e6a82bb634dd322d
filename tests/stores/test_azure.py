"""What is particular to Azure Blob Storage."""

import base64
import random
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from azure.storage.blob import ContainerClient, generate_container_sas

from ckptsync.errors import UsageError
from ckptsync.stores.azure import store as azure
from ckptsync.stores.base import (
    MAX_PARTS,
    MIN_PART_SIZE,
    Body,
    Conflict,
    Denied,
    Expect,
    Listed,
    NotFound,
    Stat,
    Store,
    Transient,
)
from tests.support.azurite import ACCOUNT, KEY
from tests.support.local_http import Answer, Call, LocalHttp
from tests.support.objects import put, read, send_parts
from tests.support.relay import Relay, keep_to_loopback, private_tls
from tests.support.servers import Bucket

LARGE = random.Random(0).randbytes(MIN_PART_SIZE + 1)


@pytest.fixture
def relay(azure_bucket: Bucket) -> Iterator[Relay]:
    with Relay(azure_bucket.endpoint) as relay:
        yield relay


@pytest.fixture
def bucket(azure_bucket: Bucket, relay: Relay) -> Bucket:
    return azure_bucket.via(relay.endpoint)


@pytest.fixture
def store(bucket: Bucket) -> Store:
    return bucket.open()


def with_settings(bucket: Bucket, **settings: str) -> Bucket:
    env = {f"AZURE_STORAGE_{name.upper()}": value for name, value in {"account": ACCOUNT, **settings}.items()}
    return replace(bucket, env=env | {"CKPTSYNC_ENDPOINT_URL": f"{bucket.endpoint}/{ACCOUNT}"})


def sas_token(container: ContainerClient, permission: str) -> str:
    expiry = datetime.now(UTC) + timedelta(hours=1)
    return generate_container_sas(ACCOUNT, container.container_name, KEY, permission=permission, expiry=expiry)


def block_copies(relay: Relay) -> list[Call]:
    return [call for call in relay.calls if "x-ms-copy-source" in call.headers]


def test_block_ids_have_one_length_and_keep_uploads_and_contents_apart(store: Store, relay: Relay) -> None:
    ours, theirs = store.begin("key", {}), store.begin("key", {})
    receipt = store.put_part("key", ours, 1, Body.of(b"new", "md5"))
    for upload, number, data in [(ours, 1, b"old"), (theirs, 1, b"new"), (ours, MAX_PARTS, b"new")]:
        store.put_part("key", upload, number, Body.of(data, "md5"))
    ids = {base64.b64decode(call.query["blockid"]) for call in relay.calls}
    [length] = {len(block) for block in ids}
    assert len(ids) == 4 and length <= 64
    store.complete("key", ours, [receipt], Expect.ABSENT, {})
    assert read(store, "key") == b"new"


def test_discard_removes_the_staged_blocks(store: Store, azure_container: ContainerClient) -> None:
    for key in ("key", "key2"):
        send_parts(store, key, b"unfinished")
    store.discard("key")
    assert [blob.name for blob in azure_container.list_blobs(include=["uncommittedblobs"])] == ["runs/a/key2"]


def test_discard_spares_an_object_that_lands_just_before_it(azure_bucket: Bucket, store: Store, relay: Relay) -> None:
    def commit_first(call: Call) -> None:
        if call.method == "DELETE":
            azure_bucket.open().complete("key", *upload, Expect.ABSENT, {})

    upload = send_parts(store, "key", b"committed")
    relay.intercept = commit_first
    store.discard("key")
    assert read(store, "key") == b"committed"


@pytest.fixture
def interrupted_copy(bucket: Bucket, relay: Relay, monkeypatch: pytest.MonkeyPatch) -> Stat:
    """Of three blocks, the first two have been copied."""
    monkeypatch.setattr(azure, "COPY_BLOCK_SIZE", MIN_PART_SIZE // 2)
    store = bucket.open(connections=1)
    seen = Stat(len(LARGE), put(store, "source", LARGE))
    relay.intercept = lambda call: Answer(503) if len(block_copies(relay)) == 3 else None
    with pytest.raises(Transient):
        store.copy("source", seen, "target", Expect.ABSENT, {})
    relay.intercept = lambda call: None
    relay.calls.clear()
    return seen


def test_an_interrupted_copy_carries_on(store: Store, relay: Relay, interrupted_copy: Stat) -> None:
    assert store.stat("target") is None
    store.copy("source", interrupted_copy, "target", Expect.ABSENT, {})
    assert [call.headers["x-ms-source-if-match"] for call in block_copies(relay)] == [interrupted_copy.version]
    assert read(store, "target") == LARGE


def test_a_copy_does_not_take_up_the_blocks_of_an_older_source(store: Store, interrupted_copy: Stat) -> None:
    seen = Stat(len(LARGE), put(store, "source", LARGE[::-1]))
    with pytest.raises(Conflict):
        store.copy("source", interrupted_copy, "target", Expect.ABSENT, {})
    store.copy("source", seen, "target", Expect.ABSENT, {})
    assert read(store, "target") == LARGE[::-1]


def test_a_small_copy_does_not_store_what_was_damaged_on_its_way_down(store: Store, relay: Relay) -> None:
    def flip_first(call: Call) -> Answer | None:
        return replace(relay.forward(call), body=b"bad!") if len(relay.calls) == 1 else None

    seen = Stat(4, store.complete("source", *send_parts(store, "source", b"good"), Expect.ABSENT, {}))
    relay.calls.clear()
    relay.intercept = flip_first
    with pytest.raises(Transient):
        store.copy("source", seen, "target", Expect.ABSENT, {})
    assert store.stat("target") is None


def test_a_directory_placeholder_is_not_an_object(store: Store, azure_container: ContainerClient) -> None:
    azure_container.upload_blob("runs/a/dir", b"", metadata={"hdi_isfolder": "true"})
    put(store, "dir/empty", b"")
    assert store.list("") == [Listed("dir/empty", 0)]
    assert store.stat("dir") is None
    with pytest.raises(NotFound):
        store.get("dir", 0, 1)


def test_the_tier_and_the_scope_reach_every_write(bucket: Bucket, relay: Relay, azure_container) -> None:
    store = bucket.open(storage_class="cool", kms_key="scope")
    seen = Stat(len(LARGE), put(store, ".ckptsync/latest", LARGE))
    store.copy(".ckptsync/latest", seen, "copied", Expect.ABSENT, {})
    store.complete("joined", *send_parts(store, "joined", b"x"), Expect.ABSENT, {})
    put(store, ".ckptsync/data/home", b"x")
    assert {call.headers["x-ms-encryption-scope"] for call in relay.calls if call.method == "PUT"} == {"scope"}
    assert {blob.name.removeprefix("runs/a/"): blob.blob_tier for blob in azure_container.list_blobs()} == {
        ".ckptsync/latest": "Hot",
        ".ckptsync/data/home": "Cool",
        "copied": "Cool",
        "joined": "Cool",
    }


def test_a_tier_that_cannot_be_read_back_is_refused(bucket: Bucket) -> None:
    with pytest.raises(UsageError, match="--storage-class"):
        bucket.open(storage_class="Archive")


@pytest.mark.parametrize("kind", ["key", "sas_token"])
def test_an_account_with_a_key_or_a_sas_token(bucket: Bucket, azure_container: ContainerClient, kind: str) -> None:
    secret = KEY if kind == "key" else f"?{sas_token(azure_container, 'racwdl')}"
    store = with_settings(bucket, **{kind: f"{secret}\n"}).open()
    store.copy("source", Stat(len(LARGE), put(store, "source", LARGE)), "target", Expect.ABSENT, {})
    store.delete("source")
    assert store.list("") == [Listed("target", len(LARGE))]


def test_no_error_shows_the_sas_token(bucket: Bucket, relay: Relay, azure_container: ContainerClient) -> None:
    store = with_settings(bucket, sas_token=sas_token(azure_container, "rl")).open()
    with pytest.raises(Denied) as denied:
        put(store, "key", b"x")
    relay.stop()
    with pytest.raises(Transient) as unreachable:
        store.stat("key")
    for raised in (denied, unreachable):
        assert "sig=" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "settings",
    [
        {"key": base64.b64encode(b"top-secret").decode()},
        {"key": "top-secret!"},
        {"connection_string": "AccountKey=top-secret;and more"},
        {},
    ],
    ids=["wrong key", "malformed key", "malformed string", "nothing"],
)
def test_wrong_credentials_are_looked_up_again(
    bucket: Bucket, settings: dict[str, str], monkeypatch: pytest.MonkeyPatch
) -> None:
    keep_to_loopback(monkeypatch)
    store = with_settings(bucket, **settings).open()
    with pytest.raises(Denied) as raised:
        store.list("")
    assert "top-secret" not in str(raised.value)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", bucket.env["AZURE_STORAGE_CONNECTION_STRING"])
    assert store.list("") == []


class Identity:
    """A managed identity's endpoint, and a store that takes any block. Azurite cannot check such tokens."""

    def __init__(self, ca_bundle: Path) -> None:
        self.endpoint = LocalHttp(self._token)
        self.service = LocalHttp(self._blob, private_tls(ca_bundle))
        self.failure: Answer | None = None
        self.issued = 0
        self.calls: list[Call] = []

    def _token(self, call: Call) -> Answer:
        if self.failure:
            return self.failure
        self.issued += 1
        # So near its end that it is renewed for each request.
        token = {"access_token": f"token-{self.issued}", "expires_on": int(time.time()) + 10}
        return Answer.json(token | {"token_type": "Bearer", "resource": call.query["resource"]})

    def _blob(self, call: Call) -> Answer:
        self.calls.append(call)
        return Answer(201) if call.method == "PUT" else Answer(404, headers={"x-ms-error-code": "BlobNotFound"})


@pytest.fixture
def identity(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Identity]:
    keep_to_loopback(monkeypatch)
    identity = Identity(tmp_path / "ca.pem")
    with identity.endpoint, identity.service:
        monkeypatch.setenv("IDENTITY_ENDPOINT", f"{identity.endpoint.endpoint}/metadata/identity/oauth2/token")
        monkeypatch.setenv("IDENTITY_HEADER", "made-up")
        monkeypatch.setattr("ckptsync.stores.wire.FIRMWARE", str(tmp_path))  # This may really be Azure's machine.
        monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "prod")
        yield identity


@pytest.fixture
def identified(identity: Identity, tmp_path: Path) -> Store:
    return with_settings(Bucket("az://container", {}, identity.service.endpoint)).open(ca_bundle=f"{tmp_path}/ca.pem")


def test_a_token_is_renewed_during_an_upload(identity: Identity, identified: Store) -> None:
    send_parts(identified, "key", b"ab", 1)
    assert [call.headers["Authorization"] for call in identity.calls] == ["Bearer token-1", "Bearer token-2"]


def test_a_copy_shows_the_identity_to_its_source(identity: Identity, identified: Store) -> None:
    with pytest.raises(Conflict):  # The mock has no source.
        identified.copy("source", Stat(len(LARGE), '"1"'), "target", Expect.ABSENT, {})
    [copy] = [call for call in identity.calls if call.method == "PUT"]
    assert copy.headers["x-ms-copy-source-authorization"].startswith("Bearer token-")


def test_a_metadata_server_that_is_late_is_awaited_on_azure(
    identity: Identity, identified: Store, tmp_path: Path
) -> None:
    (tmp_path / "chassis_asset_tag").write_text("7783-7084-3265-9085-8269-3286-77\n")
    identity.endpoint.stop()
    with pytest.raises(Transient):
        identified.list("")


def test_an_outage_of_the_token_endpoint_is_told_from_a_refusal(identity: Identity, identified: Store) -> None:
    identity.endpoint.stop()
    with pytest.raises(Denied):  # It has never answered, so this may be a laptop.
        identified.stat("key")
    identity.endpoint.start()
    assert identified.stat("key") is None
    for status, kind in [(400, Denied), (503, Transient), (503, Transient)]:
        identity.failure = Answer.json({"statusCode": status, "message": "no"}, status)
        with pytest.raises(kind):
            identified.stat("key")


def test_a_metadata_service_that_has_worked_is_waited_for(identity: Identity, identified: Store) -> None:
    assert identified.stat("key") is None
    identity.endpoint.stop()
    with pytest.raises(Transient):
        identified.stat("key")
