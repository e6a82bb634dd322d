"""Deletes a whole run. One update empties the pointer and fences every writer; the pointer itself goes last.

So wherever this is killed, nothing lists a checkpoint that has lost bytes, and a second go carries on.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from ckptsync.base.tasks import each, each_despite
from ckptsync.errors import Damaged, NotOurs, UsageError
from ckptsync.format import keys
from ckptsync.format.labels import Label
from ckptsync.format.manifest import Manifest
from ckptsync.format.pointer import Pointer
from ckptsync.format.run import Run
from ckptsync.history import pending_work
from ckptsync.history.heartbeat import Heart, last_of
from ckptsync.history.nested_runs import without_other_runs
from ckptsync.history.pointer_store import History
from ckptsync.manage.finding import require_run
from ckptsync.stores.base import SCRATCH, StoreError
from ckptsync.transfer.client import GaveUp, StoreClient

_USUAL_HEARTBEAT: Final = 3.0


@dataclass(frozen=True)
class Deletion:
    """What deleting a run removes, and what it leaves."""

    checkpoints: int
    objects: Mapping[str, int]
    """Each key's size."""
    spared: Mapping[str, int]
    """Objects at the destination that ckptsync did not write. The runs inside it stay too, and are not listed."""

    @property
    def size(self) -> int:
        return sum(self.objects.values())


async def delete_run(shared: History, *, dry_run: bool = False) -> Deletion:
    client, history = shared.client, History(shared.client)  # Its own, as it becomes the writer.
    while True:
        run = await _deletable(history, dry_run)
        if dry_run or await history.take(_emptied(client, run)):
            break
    doomed, spared, markers = await _inventory(history)
    if not dry_run:
        await _delete(history, doomed, markers)
    return Deletion(len(run.entries), doomed, spared)


async def _deletable(history: History, dry_run: bool) -> Run:
    where, run = history.client.location, await require_run(history)
    if run.pointer.busy_with != "rm":
        _refuse_tags(run, history)
        beat = await last_of(history.client, run.pointer) if dry_run else None
        # A dry run writes nothing, so it cannot knock, and takes a resting writer at its word.
        if beat and beat.rest:
            beat = None if beat.is_overdue(history.client.runtime.now()) else beat
        else:
            beat = await Heart(history, _USUAL_HEARTBEAT).predecessor(None, wait=0)
        if beat:
            raise NotOurs(f"{beat.host!r} (pid {beat.pid}) is writing to {where}; stop that first")
    _refuse_tags(history.run, history)  # One may have come while we listened for a writer.
    return history.run


def _refuse_tags(run: Run, history: History) -> None:
    if names := sorted(run.tagged):
        where = history.client.location
        raise UsageError(
            f"{where} has tagged checkpoints ({', '.join(names[:10])}), so nothing is deleted; "
            f"`ckptsync tag {where} {names[0]} --delete` lets one go"
        )


def _emptied(client: StoreClient, run: Run) -> Run:
    token, epoch = client.runtime.token, run.pointer.epoch + 1
    return Run(
        Pointer(
            run=run.pointer.run, seq=run.pointer.seq, epoch=epoch, nonce=token(), members=(token(),), busy_with="rm"
        ),
        (),
    )


async def _inventory(history: History) -> tuple[dict[str, int], dict[str, int], set[str]]:
    """What goes, what stays, and the markers. A run may share its prefix with anybody's files."""
    client, members, markers = history.client, set[str](), set[str]()

    async def read_manifest(save_id: str) -> None:
        with suppress(Damaged):
            if manifest := await client.load(Manifest, keys.manifest(save_id)):
                members.update(member.mirrored_key for member in manifest.files if member.kind != "dir")
                markers.update(map(keys.mirrored, manifest.markers))

    async def is_ours(key: str) -> bool:
        if key in members or key.startswith((keys.OWN, keys.LEFTOVERS)):
            return True
        found = await client.stat(key)
        return found is None or Label.of(found.metadata).kind != "foreign"

    await each(await history.stored_ids(), read_manifest)
    listed = without_other_runs(await client.list(""))
    doomed: dict[str, int] = {}
    spared: dict[str, int] = {}
    for item, goes in zip(listed, await each((item.key for item in listed), is_ours), strict=True):
        (doomed if goes else spared)[item.key] = item.size
    return doomed, spared, markers


async def _delete(history: History, doomed: Mapping[str, int], markers: set[str]) -> None:
    """Markers go before the files that they vouch for, and manifests after the files that they show to be ours."""
    client = history.client
    await each({key for work in await pending_work.read_all(client) for key in work.uploads}, client.discard)

    def turn_of(key: str) -> int:
        return 0 if key in markers else 2 if key.startswith(keys.OWN) else 1

    for turn in range(3):
        due = [key for key in doomed if key != keys.POINTER and turn_of(key) == turn]
        await each_despite(StoreError, due, client.delete, client.link.slots, but=GaveUp)
    await history.refresh()  # Another `rm` may have finished, and a new run begun.
    await client.delete(keys.POINTER)
    if client.location.scheme == "file":
        root, disk = client.location.bucket, client.runtime.disk
        await client.runtime.offload(lambda: disk.remove(f"{root}/{SCRATCH}".rstrip("/")))
        disk.remove_if_empty(f"{root}/{keys.OWN}")
        disk.remove_if_empty(root)
