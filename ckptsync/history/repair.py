"""Builds a lost pointer again, from the manifests."""

import hashlib
from contextlib import suppress

from ckptsync.base import paths
from ckptsync.base.log import log
from ckptsync.base.tasks import each
from ckptsync.detect.links import linked
from ckptsync.detect.names import is_export
from ckptsync.detect.numbers import series_of
from ckptsync.errors import Damaged, NoCheckpoint
from ckptsync.format import keys
from ckptsync.format.manifest import Listing, Manifest
from ckptsync.format.pointer import Entry, Pointer, PointerRef, StoredTrainerPointer
from ckptsync.format.run import Run
from ckptsync.history.audit import missing_files
from ckptsync.history.heartbeat import Heartbeat
from ckptsync.history.point_notes import with_noted_points
from ckptsync.history.pointer_store import History, PointerLost
from ckptsync.history.tags import with_noted_tags
from ckptsync.transfer.client import StoreClient


async def repair(history: History) -> bool:
    """False if the pointer was sound. Rollbacks and evaluators' acknowledgements are not recovered."""
    try:
        if await history.refresh() is None:
            raise NoCheckpoint(f"nothing has been synced to {history.client.location} yet")
    except PointerLost:
        if await history.replace_lost(await _rebuilt(history)):
            log.warning("built the pointer again from the manifests", checkpoints=len(history.run.entries))
            return True
    return False


async def _rebuilt(history: History) -> Run:
    client = history.client
    found = [pair for pair in await each(sorted(await history.stored_ids()), lambda each: _read(client, each)) if pair]
    epoch = max([1, await history.last_epoch(), *(entry.order[0] for entry, _ in found)])
    beat = None
    with suppress(Damaged):
        beat = await client.load(Heartbeat, keys.heartbeat(epoch))
    # With the last writer's names in it, that one's directory carries on, and no other can claim to be it.
    nonce, member = (beat.nonce, beat.member) if beat else (client.runtime.token(), client.runtime.token())
    run = Run(Pointer(run=client.runtime.token(), epoch=epoch, nonce=nonce, members=(member,)), ())
    names = {entry.path for entry, _ in found}
    entries = [entry.but(links=linked(links, entry.path, names)) for entry, links in found]
    latest = max(entries, key=lambda entry: (entry.role == "resume", entry.rank), default=None)
    # Nothing says any more which names were pruned, and a delete for one of them may still be on its way.
    for entry in entries:
        run = run.retiring(entry.path, entry.series, entry.step)
    run = run.but(sorted(entries, key=lambda entry: entry.rank), checkpoint=latest)
    return await with_noted_tags(client, await with_noted_points(client, run))


async def _read(client: StoreClient, save_id: str) -> tuple[Entry, list[tuple[str, str]]] | None:
    """The entry, and the checkpoint's symlinks. One that a crash left half deleted is not listed again."""
    key = keys.manifest(save_id)
    try:
        if (fetched := await client.read(key, Manifest.size_limit)) is None:
            return None
        manifest = Manifest.decode(fetched.data, client.location.url(key))
        if manifest.id != save_id or not (epoch := save_id.partition("-")[0]).isdecimal():
            raise Damaged(f"{client.location.url(key)} describes another checkpoint")
        if missing := await missing_files(client, manifest, manifest.files):
            raise Damaged(f"{paths.shown(missing[0].path)} is missing")
    except Damaged as error:
        log.error("passing over a checkpoint that is damaged", id=save_id, cause=str(error))
        return None
    finished_ns = max((member.mtime_ns for member in manifest.files if member.kind == "file"), default=0)
    listing = manifest.listing or Listing(
        series=series_of(manifest.path),
        role="export" if is_export(paths.name(manifest.path)) or manifest.layout.endswith("export") else "resume",
        order=(int(epoch), finished_ns),
    )
    entry = Entry(
        id=save_id,
        path=manifest.path,
        step=manifest.step,
        size=manifest.size,
        finished_ns=finished_ns,
        committed_at=fetched.stat.written_at or client.runtime.now(),
        manifest=key,
        manifest_sha256=hashlib.sha256(fetched.data).hexdigest(),
        pointers=await _trainer_pointers(client, save_id),
        **dict(listing),
    )
    return entry, manifest.symlinks


async def _trainer_pointers(client: StoreClient, save_id: str) -> tuple[PointerRef, ...]:
    refs = []
    for item in await client.list(keys.trainer_pointer(save_id, "")):
        with suppress(Damaged, ValueError):
            if found := await client.load(StoredTrainerPointer, item.key, sha256 := paths.name(item.key)):
                refs.append(PointerRef(path=found.path, mtime_ns=found.mtime_ns, sha256=sha256))
    return tuple({ref.path: ref for ref in sorted(refs, key=lambda ref: ref.mtime_ns)}.values())
