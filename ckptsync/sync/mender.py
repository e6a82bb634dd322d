"""Checks that the latest checkpoint is still in the destination, and sends again from the disk what is not."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.paths import shown
from ckptsync.base.tasks import steady_now, wait_at_most
from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.format.labels import Label
from ckptsync.format.manifest import Manifest, Member
from ckptsync.format.pointer import Entry
from ckptsync.format.run import Run
from ckptsync.format.verdict import Finding, unsafe
from ckptsync.history import pending_work
from ckptsync.history.audit import MOST_ASKED_FOR_SINGLY, RollCall, absent_of, still_missing
from ckptsync.history.choose import with_linked
from ckptsync.history.ordering import Setback
from ckptsync.history.repository import Repository
from ckptsync.stores.base import Conflict, Expect, Metadata, NotFound
from ckptsync.sync.mirror import Mirror
from ckptsync.transfer.jobs import Source, SourceChanged
from ckptsync.transfer.journal import Journal
from ckptsync.transfer.mover import Upload
from ckptsync.upload.admission import Admission
from ckptsync.upload.recorder import Recorder
from ckptsync.workspace.workspace import Workspace

_SECONDS_BETWEEN_CHECKS: Final = 60.0
_PATIENCE_AT_THE_END: Final = 5.0
_FRESH_POINTER: Final = 10.0
_OTHERS_REQUESTS_A_SECOND: Final = 3


class Mender:
    def __init__(
        self,
        repo: Repository,
        workspace: Workspace,
        admission: Admission,
        recorder: Recorder,
        mirror: Mirror,
        republish: Callable[[Entry], None] | None,
    ) -> None:
        """Only node 0 can `republish`."""
        self._repo = repo
        self._workspace = workspace
        self._client = repo.client
        self._history = repo.history
        self._admission = admission
        self._recorder = recorder
        self._mirror = mirror
        self._times_put_back = 0
        self._republish = republish
        self._roll_call = RollCall(repo.client)
        self._turn = asyncio.Lock()
        self._has_found_damage = False
        self._damage: tuple[str, float, list[Finding]] | None = None

    @property
    def damage(self) -> tuple[float, list[Finding]] | None:
        """Since when, and what, of the latest checkpoint could not be mended."""
        latest = self._history.run.latest
        return self._damage[1:] if self._damage and latest and latest.id == self._damage[0] else None

    async def keep_checking(self) -> NoReturn:
        while True:
            pause = self._workspace.group.pace(_SECONDS_BETWEEN_CHECKS, 1)
            await asyncio.sleep(pause)
            # Node 0 finds any damage on time. The others ask for each of their files, and only in order to mend it.
            spaced = self._workspace.group.pace(pause, _OTHERS_REQUESTS_A_SECOND / max(1, await self._own_requests()))
            await asyncio.sleep(spaced - pause)
            await self._check(is_routine=True)

    async def _own_requests(self) -> int:
        latest = self._history.run.latest
        files = await self._workspace.comparer.files(latest.id) if latest and self._workspace.group.rank else None
        return min(len(files or ()), MOST_ASKED_FOR_SINGLY)

    async def check_now(self) -> bool:
        """Whether it found damage. A store that is down shows none, and must not hold up a drain that is done."""
        checking = asyncio.ensure_future(self._check())
        try:
            await wait_at_most(_PATIENCE_AT_THE_END, asyncio.shield(checking))
            if checking.done() or self._has_found_damage:
                await checking
            else:
                log.warning("the store is slow to answer, so what was committed earlier has not been checked again")
        finally:
            checking.cancel()
        return self._has_found_damage

    async def _check(self, *, is_routine: bool = False) -> None:
        """A routine check makes do with the heartbeat's reading of the pointer, and with a roll call that finds all."""
        async with self._turn:
            self._has_found_damage = False
            if not is_routine or steady_now() - self._history.refreshed_at >= _FRESH_POINTER:
                await self._history.refresh()
            if self._times_put_back != self._history.times_put_back:
                self._has_found_damage, self._times_put_back = True, self._history.times_put_back
            await self._check_latest(self._history.run, is_routine)
            if self._has_found_damage:
                self._mirror.doubt()

    async def _check_latest(self, run: Run, is_routine: bool) -> None:
        if run.latest is None:
            return
        began, flaws = self._repo.runtime.now(), []
        setback = Setback.of(run)
        entries = await with_linked(
            self._client, run, [*run.whole_save(run.latest), *([setback.higher] if setback else [])]
        )
        # Were every node to list the checkpoint, the bytes would grow with their square.
        is_whole = is_routine and self._workspace.group.rank == 0 and await self._is_all_there(run, entries)
        for entry in entries:
            found = ([] if is_whole else await self._mend(entry)) + [
                f"it links to {shown(path)}, which is not stored"
                for path in entry.links or ()
                if path not in run.newest_by_name and not self._admission.is_waiting(path)
            ]
            if found and await self._history.still_lists(entry):
                flaws += [unsafe(flaw, entry.path, "checkpoint") for flaw in found]
        since, known = self.damage or (began, [])
        for flaw in (flaw for flaw in flaws if flaw not in known):
            log.error(
                "a stored checkpoint is damaged, and cannot be mended from this disk",
                checkpoint=flaw.path,
                cause=flaw.cause,
            )
        self._damage = (run.latest.id, since, flaws) if flaws else None

    async def _is_all_there(self, run: Run, entries: list[Entry]) -> bool:
        wanted: dict[str, int | None] = {}
        for entry in entries:
            try:
                manifest = await self._history.manifest(entry)
            except Damaged:
                return False
            wanted[keys.manifest(entry.id)] = None
            for ref in (*entry.pointers, *(entry.point.files if entry.point else ())):
                wanted[keys.trainer_pointer(entry.id, ref.sha256)] = None
            wanted |= {key: each.size for each, key in _keyed(manifest, is_node_0=True) if each.kind == "file"}
        on_disk = len(scan.nodes) if (scan := self._admission.scan) else 0
        objects = on_disk * self._workspace.group.nodes + len(run.entries) * len(wanted) // len(entries)
        return await self._roll_call.finds_all(wanted, objects)

    async def _mend(self, entry: Entry) -> list[str]:
        """Gives what is still wrong."""
        is_node_0 = self._workspace.group.rank == 0
        try:
            manifest = await self._history.manifest(entry) if is_node_0 else await self._own_part(entry)
            if manifest is None:
                return []
            if is_node_0:
                await self._mend_documents(entry, manifest)
                if lost := await self._mend_state_files(entry):
                    return lost
        except Damaged as error:
            self._has_found_damage = True
            return [] if self._admission.is_waiting(entry.path) or self._admission.store_again(entry) else [str(error)]
        absent = await absent_of(self._client, manifest, _keyed(manifest, is_node_0=is_node_0))
        if not absent or not await self._history.still_lists(entry):
            return []
        lacking = [member for member, key in absent if key == member.places(entry.id)[0]]
        missing = await still_missing(self._client, manifest, lacking)
        self._has_found_damage |= bool(missing)
        unmended = [member for member in missing if not await self._send_again(entry, member)]
        # A published copy alone is not enough: the next save of its name replaces that.
        for member in (each for each in lacking if not each.took_mirrored_key and each not in missing):
            await self._copy_to_versioned_key(entry, member)
        if self._republish and not unmended:
            self._republish(entry)
        return [f"{shown(member.path)} was deleted from the destination" for member in unmended]

    async def _own_part(self, entry: Entry) -> Manifest | None:
        """Were all nodes to read the manifest, the bytes would grow with their square."""
        files = await self._workspace.comparer.files(entry.id)
        return (
            Manifest.model_construct(id=entry.id, path=entry.path, step=None, layout="", evidence="", files=files)
            if files
            else None
        )

    async def _mend_documents(self, entry: Entry, manifest: Manifest) -> None:
        if await self._client.stat(keys.manifest(entry.id)) is None and await self._history.still_lists(entry):
            data = manifest.encode()
            if hashlib.sha256(data).hexdigest() != entry.manifest_sha256:
                raise Damaged("its manifest was deleted from the destination")
            log.error("a manifest was deleted from the destination; sending it again", checkpoint=entry.path)
            await self._client.write(keys.manifest(entry.id), data, Expect.ANYTHING)
        for ref in entry.pointers:
            if await self._client.stat(keys.trainer_pointer(entry.id, ref.sha256)) is None:
                self._admission.record_again(entry, ref.path)

    async def _mend_state_files(self, entry: Entry) -> list[str]:
        lost = []
        for ref in (ref for ref in (entry.point.files if entry.point else ()) if ref not in entry.pointers):
            is_gone = await self._client.stat(keys.trainer_pointer(entry.id, ref.sha256)) is None
            if is_gone and await self._history.still_lists(entry) and not await self._recorder.store_again(entry, ref):
                lost.append(f"the state of {shown(ref.path)} was deleted from the destination")
        return lost

    async def _send_again(self, entry: Entry, member: Member) -> bool:
        """To its versioned key, which no other save can be using, and only if it still has the manifest's hashes."""
        scan = self._admission.scan
        node = scan.nodes.get(member.path) if scan else None
        if node is None or (node.kind, node.size) != ("file", member.size):
            return False
        versioned = keys.versioned(entry.id, member.node, member.mirrored_key)
        source = Source(f"{self._workspace.root}/{member.path}", node.stamp_on_disk)
        upload = Upload(source, versioned, Expect.ANYTHING, _label(entry, member), member.hashes)
        try:
            async with pending_work.covering(self._client, versioned, member.size):
                await self._repo.mover.send(upload, Journal(self._repo.runtime.disk))
        except (SourceChanged, OSError):
            return False
        log.error("an object was deleted from the destination, and has been sent again", path=member.path)
        return True

    async def _copy_to_versioned_key(self, entry: Entry, member: Member) -> None:
        versioned = keys.versioned(entry.id, member.node, member.mirrored_key)
        seen = await self._client.stat(member.mirrored_key)
        if seen and Label.of(seen.metadata).save == entry.id and member in (await self._history.manifest(entry)).view():
            with suppress(Conflict, NotFound):
                await pending_work.copy(
                    self._client, member.mirrored_key, seen, versioned, Expect.ABSENT, _label(entry, member)
                )
                log.error("an object was deleted from the destination, and has been copied again", path=member.path)


def _keyed(manifest: Manifest, *, is_node_0: bool) -> list[tuple[Member, str]]:
    """Each member with its own key, and again with that of its published copy."""
    own = [(member, member.places(manifest.id)[0]) for member in manifest.files]
    return own + [(each, each.mirrored_key) for each in manifest.view() if is_node_0 and not each.took_mirrored_key]


def _label(entry: Entry, member: Member) -> Metadata:
    return Label("checkpoint", save=entry.id, node=member.node).metadata()
