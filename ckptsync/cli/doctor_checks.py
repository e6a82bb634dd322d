"""Tries each thing that a writer or a reader will ask of a store, on scratch objects, and says what fails."""

import os
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Final, Literal, TypeVar

from ckptsync.base.tasks import each, wait_at_most
from ckptsync.base.units import shown_size
from ckptsync.cli.doctor_contract import Scratch, versions
from ckptsync.errors import CkptsyncError, Damaged
from ckptsync.format import keys
from ckptsync.format.blocks import Block, cut
from ckptsync.history.pointer_store import History
from ckptsync.stores import open_store
from ckptsync.stores.base import (
    MIN_PART_SIZE,
    SCRATCH,
    Body,
    Denied,
    Expect,
    Garbled,
    NotFound,
    Stat,
    Store,
    StoreError,
    UploadGone,
)
from ckptsync.stores.contract import CLAUSES, copies, uploads
from ckptsync.stores.contract.trial import Clause, Lacking
from ckptsync.stores.probe import UNVERIFIED, examine
from ckptsync.stores.spec import Scheme, StoreSpec
from ckptsync.transfer.client import StoreClient

T = TypeVar("T")
Outcome = Literal["ok", "warning", "failed", "skipped"]

_TOLERABLE_SKEW: Final = 5.0
_TIME_TO_CLEAR_UP: Final = 60.0
_CLAUSES_AT_ONCE: Final = 4
_METADATA: Final = {"ckptsync_kind": "doctor"}
_PROXIES: Final = "HTTPS_PROXY https_proxy HTTP_PROXY http_proxy NO_PROXY no_proxy"
# Only their names are ever shown.
_VARIABLES: Final[dict[Scheme, str]] = {
    "s3": "AWS_ACCESS_KEY_ID AWS_SESSION_TOKEN AWS_PROFILE AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE "
    f"AWS_CONTAINER_CREDENTIALS_FULL_URI AWS_ENDPOINT_URL AWS_ENDPOINT_URL_S3 AWS_REGION AWS_DEFAULT_REGION "
    f"AWS_CONFIG_FILE AWS_USE_FIPS_ENDPOINT AWS_USE_DUALSTACK_ENDPOINT AWS_CA_BUNDLE {_PROXIES}",
    "gs": f"STORAGE_EMULATOR_HOST GOOGLE_APPLICATION_CREDENTIALS REQUESTS_CA_BUNDLE {_PROXIES}",
    "az": "AZURE_STORAGE_CONNECTION_STRING AZURE_STORAGE_ACCOUNT AZURE_STORAGE_KEY AZURE_STORAGE_SAS_TOKEN "
    f"AZURE_CLIENT_ID AZURE_FEDERATED_TOKEN_FILE REQUESTS_CA_BUNDLE {_PROXIES}",
    "file": "",
}
_PERMISSIONS: Final[dict[str, dict[Scheme, str]]] = {
    "read": {"s3": "s3:GetObject and s3:ListBucket", "gs": "storage.objects.get", "az": "read (r)"},
    "list": {"s3": "s3:ListBucket", "gs": "storage.objects.list", "az": "list (l)"},
    "write": {"s3": "s3:PutObject", "gs": "storage.objects.create", "az": "create and write (cw)"},
    "conditional writes": {"s3": "s3:PutObject and s3:GetObject", "gs": "storage.objects.delete", "az": "write (w)"},
    "abort": {
        "s3": "s3:ListBucketMultipartUploads and s3:AbortMultipartUpload",
        "gs": "storage.objects.delete",
        "az": "delete (d)",
    },
    "delete": {"s3": "s3:DeleteObject", "gs": "storage.objects.delete", "az": "delete (d)"},
}


@dataclass(frozen=True)
class Finding:
    check: str
    outcome: Outcome
    detail: str
    exit_code: int = 0


class _Concern(Exception):
    """ckptsync would work, but not as well as it should."""


class Doctor:
    def __init__(self, client: StoreClient, spec: StoreSpec, tell: Callable[[Finding], None]) -> None:
        self._client = client
        self._spec = spec
        self._store = open_store(spec)
        self._tell = tell
        self._passed: set[str] = set()
        self._may_not_read = False
        name = f"doctor-{client.runtime.token()}"
        # Among the versioned keys, so that it is listed, and is given the storage class.
        self._small = f"{keys.versioned_prefix(name)}small"
        self._large = f"{SCRATCH}{name}-large"
        self._scratch = Scratch(client, spec)
        self._part = os.urandom(MIN_PART_SIZE)

    async def examine(self, size: int, *, read_only: bool, full: bool = False) -> None:
        """`size` bytes go up and come down, to measure the speed. `full` adds the whole of the store contract."""
        if full:
            self._tell(Finding("versions", "ok", versions(self._spec.location.scheme)))
        await self._check("environment", self._environment)
        await self._check("read", self._read)
        await self._check("run", self._run, after="read")
        # A store that is down would fail every check, but one missing permission says nothing of the others.
        await self._check("list", self._list, after=None if self._may_not_read else "read")
        if not read_only:
            await self._examine_writing(cut(max(size, MIN_PART_SIZE + 1), MIN_PART_SIZE), full)
        await self._check("steadiness", self._steadiness, after="read")

    async def _examine_writing(self, blocks: list[Block], full: bool) -> None:
        try:
            await self._check("write", self._write, after=None if self._may_not_read else "read")
            await self._check("conditional writes", self._conditions, after="write")
            await self._check("metadata", self._metadata, after="write")
            await self._check("clock", self._clock, after="metadata")
            await self._check("upload", lambda: self._upload(blocks), after="write")
            await self._check("download", lambda: self._download(blocks), after="upload")
            await self._check("conditional upload", self._conditional_upload, after="conditional writes")
            await self._check("copy", self._copy, after="conditional upload")
            await self._check("abort", self._abort, after="conditional upload")
            await self._check("delete", self._delete, after="write")
            if full:
                await self._examine_contract()
        finally:
            if "write" in self._passed:
                await wait_at_most(_TIME_TO_CLEAR_UP, self._clear_up())

    async def _examine_contract(self) -> None:
        async def kept(clause: Clause) -> str:
            await self._scratch.hold_to(clause, self._spec)
            return ""

        if "delete" not in self._passed:  # Or a thousand objects would stay.
            return await self._check("contract", self._delete, after="delete")
        await each(
            CLAUSES,
            lambda clause: self._check("contract", partial(kept, clause), about=clause.promise),
            _CLAUSES_AT_ONCE,
        )
        return await self._check("clean-up", self._clear_scratch)

    async def _clear_scratch(self) -> str:
        await self._scratch.clear()
        return f"removed all under {self._scratch.location}"

    async def _check(
        self, name: str, trial: Callable[[], Awaitable[str]], after: str | None = None, about: str = ""
    ) -> None:
        if after and after not in self._passed:
            return self._tell(Finding(name, "skipped", f"it needs the check {after!r} to pass"))
        try:
            finding = Finding(name, "ok", await trial())
        except (_Concern, Lacking) as concern:
            finding = Finding(name, "warning", self._with_permission(name, concern))
        except CkptsyncError as error:
            finding = Finding(name, "failed", self._with_permission(name, error), error.exit_code)
        if finding.outcome != "failed":
            self._passed.add(name)
        return self._tell(replace(finding, detail=": ".join(filter(None, (about, finding.detail)))))

    def _with_permission(self, name: str, error: Exception) -> str:
        is_denied = isinstance(error, Denied) or isinstance(error.__cause__, Denied)
        needed = is_denied and _PERMISSIONS.get(name, {}).get(self._spec.location.scheme)
        return f"{error}; this takes {needed}" if needed else str(error)

    async def _call(self, call: Callable[[Store], T]) -> T:
        """On a store of our own, since the runtime's learns the quirks only from a probe that passes in full."""
        return await self._client.retrying("doctor", lambda: self._client.runtime.offload(lambda: call(self._store)))

    async def _environment(self) -> str:
        present = [name for name in _VARIABLES[self._spec.location.scheme].split() if os.environ.get(name)]
        return f"these are set: {', '.join(present)}" if present else "no variable names credentials or a proxy"

    async def _read(self) -> str:
        try:
            with suppress(NotFound):  # Not `stat`, to which a missing bucket can look like a missing key.
                await self._call(lambda store: store.get(keys.POINTER, 0, 1))
        except Denied:
            self._may_not_read = True
            raise
        times = [await self._call(_round_trip) for _ in range(3)]
        return f"the store accepts the credentials; a request takes {statistics.median(times) * 1000:.0f} ms"

    async def _run(self) -> str:
        history = History(self._client)
        run = await history.refresh()
        if run is None or run.latest is None:
            return "there is no checkpoint yet"
        await history.manifest(run.latest)
        return f"{len(run.entries)} committed, and the latest is {run.latest.path!r}; `ckptsync verify` reads it back"

    async def _list(self) -> str:
        await self._call(lambda store: store.list(keys.PENDING_WORK))
        return "allowed"

    async def _write(self) -> str:
        found, verifies_checksums = await self._call(lambda _: examine(replace(self._spec, single_writer=True)))
        self._adopt(replace(self._spec, quirks=found.quirks))
        await self._put_small()
        if not verifies_checksums:
            raise _Concern(UNVERIFIED)
        return f"allowed; the store verifies {self._store.checksum_kind.upper()} checksums"

    async def _conditions(self) -> str:
        if self._spec.single_writer:
            raise _Concern("not tried, because of --single-writer: nothing stops a second writer")
        self._adopt((await self._call(lambda _: examine(self._spec)))[0])
        return "honoured" + (", with unquoted ETags" if self._spec.quirks.unquoted_etags else "")

    async def _metadata(self) -> str:
        if not _METADATA.items() <= (await self._stat(self._small)).metadata.items():
            raise StoreError("an object came back without its metadata: look for a proxy that drops headers")
        return "kept"

    async def _clock(self) -> str:
        before = time.time()
        await self._put_small()
        after = time.time()
        written_at = (await self._stat(self._small)).written_at
        if written_at is None:
            return "the store has no clock of its own"
        # The store's time lies somewhere within our request, and may have been rounded down to a second.
        ahead, behind = before - (written_at + 1), written_at - after
        if max(ahead, behind) > _TOLERABLE_SKEW:
            raise _Concern(
                f"this machine is {max(ahead, behind):.0f} s {'ahead of' if ahead > 0 else 'behind'} the store: "
                "set its clock, since the ages in `status` rely on it, and a store refuses a request 15 minutes off"
            )
        return f"within {_TOLERABLE_SKEW:g} s of the store's"

    async def _upload(self, blocks: list[Block]) -> str:
        began = time.monotonic()
        upload = await self._call(lambda store: store.begin(self._large, {}))
        receipts = await each(blocks, lambda block: self._put_part(self._large, upload, block), self._spec.connections)
        try:
            await self._call(lambda store: store.complete(self._large, upload, receipts, Expect.ANYTHING, {}))
        except UploadGone:
            await self._stat(self._large)  # The reply to an earlier sending may have been lost.
        return self._speed(blocks, began)

    async def _download(self, blocks: list[Block]) -> str:
        def fetch(store: Store, block: Block) -> None:
            if store.get(self._large, block.offset, block.length)[0] != self._part[: block.length]:
                raise Garbled("the bytes that came back are not the ones that were sent: look at any proxy on the way")

        began = time.monotonic()
        try:
            await each(blocks, lambda block: self._call(lambda store: fetch(store, block)), self._spec.connections)
        except Damaged as error:
            raise StoreError(str(error)) from error  # Exit code 6 would say that the run is damaged.
        return self._speed(blocks, began)

    async def _conditional_upload(self) -> str:
        await self._scratch.hold_to(uploads.completion_honours_its_condition, self._spec)
        return "checked by a read, because of --single-writer" if self._spec.single_writer else "honoured"

    async def _copy(self) -> str:
        await self._scratch.hold_to(copies.a_copy_has_the_bytes_and_its_own_metadata, self._spec)
        await self._scratch.hold_to(copies.copied_and_sent_parts_join_into_one_object, self._spec)
        return f"the store copies a large object by itself{', and parts of one' if self._store.copies_parts else ''}"

    async def _abort(self) -> str:
        await self._scratch.hold_to(uploads.discard_ends_the_uploads_of_one_key_and_no_others, self._spec)
        return "an abandoned upload can be cleared"

    async def _delete(self) -> str:
        await self._call(lambda store: store.delete(self._small))
        return "allowed"

    async def _steadiness(self) -> str:
        if self._client.resent:
            raise _Concern(f"{self._client.resent} requests had to be sent again: the store or the network is unsteady")
        return "no request had to be sent again"

    async def _clear_up(self) -> None:
        async def clear(key: str) -> None:
            with suppress(StoreError):
                await self._call(lambda store: store.discard(key))
            with suppress(StoreError):
                await self._call(lambda store: store.delete(key))

        await each((self._small, self._large), clear)
        with suppress(StoreError):
            await self._scratch.clear()

    def _adopt(self, spec: StoreSpec) -> None:
        self._spec, self._store = spec, open_store(spec)

    async def _put_small(self) -> None:
        body = Body.of(b"ckptsync doctor", self._store.checksum_kind)
        await self._call(lambda store: store.put(self._small, body, Expect.ANYTHING, _METADATA))

    async def _put_part(self, key: str, upload: str, block: Block) -> str:
        return await self._call(
            lambda store: store.put_part(
                key, upload, block.number, Body.of(self._part[: block.length], store.checksum_kind)
            )
        )

    async def _stat(self, key: str) -> Stat:
        found = await self._call(lambda store: store.stat(key))
        if found is None:
            raise StoreError(f"{self._spec.location.url(key)} was stored and is not there: look for a cache on the way")
        return found

    def _speed(self, blocks: list[Block], began: float) -> str:
        size = sum(block.length for block in blocks)
        rate, amount = (shown_size(each) for each in (size / (time.monotonic() - began), size))
        return f"{rate}/s ({amount}, {min(len(blocks), self._spec.connections)} parts at a time)"


def _round_trip(store: Store) -> float:
    began = time.monotonic()
    store.stat(keys.POINTER)
    return time.monotonic() - began
