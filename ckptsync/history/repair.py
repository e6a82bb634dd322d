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
from ckptsync.history.pointer_store import Ledger, PointerLost
from ckptsync.transfer.client import Remote


async def repair(ledger: Ledger) -> bool:
    """False if the pointer was sound. Rollbacks and evaluators' acknowledgements are not recovered."""
    try:
        if await ledger.refresh() is None:
            raise NoCheckpoint(f"nothing has been synced to {ledger.remote.location} yet")
    except PointerLost:
        if await ledger.replace_lost(await _rebuilt(ledger)):
            log.warning("built the pointer again from the manifests", checkpoints=len(ledger.run.entries))
            return True
    return False


async def _rebuilt(ledger: Ledger) -> Run:
    remote = ledger.remote
    found = [pair for pair in await each(sorted(await ledger.stored_ids()), lambda each: _read(remote, each)) if pair]
    epoch = max([1, await ledger.last_epoch(), *(entry.order[0] for entry, _ in found)])
    beat = None
    with suppress(Damaged):
        beat = await remote.load(Heartbeat, keys.heartbeat(epoch))
    # With the last writer's names in it, that one's directory carries on, and no other can claim to be it.
    nonce, member = (beat.nonce, beat.member) if beat else (remote.world.token(), remote.world.token())
    run = Run(Pointer(run=remote.world.token(), epoch=epoch, nonce=nonce, members=(member,)), ())
    names = {entry.path for entry, _ in found}
    entries = [entry.but(links=linked(links, entry.path, names)) for entry, links in found]
    latest = max(entries, key=lambda entry: (entry.role == "resume", entry.rank), default=None)
    # Nothing says any more which names were pruned, and a delete for one of them may still be on its way.
    for entry in entries:
        run = run.retiring(entry.path, entry.series, entry.step)
    return run.but(sorted(entries, key=lambda entry: entry.rank), checkpoint=latest)


async def _read(remote: Remote, save_id: str) -> tuple[Entry, list[tuple[str, str]]] | None:
    """The entry, and the checkpoint's symlinks. One that a crash left half deleted is not listed again."""
    key = keys.manifest(save_id)
    try:
        if (fetched := await remote.read(key, Manifest.size_limit)) is None:
            return None
        manifest = Manifest.decode(fetched.data, remote.location.url(key))
        if manifest.id != save_id or not (epoch := save_id.partition("-")[0]).isdecimal():
            raise Damaged(f"{remote.location.url(key)} describes another checkpoint")
        if missing := await missing_files(remote, manifest, manifest.files):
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
        committed_at=fetched.stat.written_at or remote.world.now(),
        manifest=key,
        manifest_sha256=hashlib.sha256(fetched.data).hexdigest(),
        pointers=await _trainer_pointers(remote, save_id),
        **dict(listing),
    )
    return entry, manifest.symlinks


async def _trainer_pointers(remote: Remote, save_id: str) -> tuple[PointerRef, ...]:
    refs = []
    for item in await remote.list(keys.trainer_pointer(save_id, "")):
        with suppress(Damaged, ValueError):
            if found := await remote.load(StoredTrainerPointer, item.key, sha256 := paths.name(item.key)):
                refs.append(PointerRef(path=found.path, mtime_ns=found.mtime_ns, sha256=sha256))
    return tuple({ref.path: ref for ref in sorted(refs, key=lambda ref: ref.mtime_ns)}.values())
