"""The one commit path: files, then the manifest, then the swap. Until the swap it only ever creates objects."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from ckptsync.detect.model import TrainerPointer
from ckptsync.errors import CkptsyncError
from ckptsync.protocol import keys, notes
from ckptsync.protocol.labels import Label
from ckptsync.protocol.ledger import Ledger
from ckptsync.protocol.manifest import MAX_FILES, Manifest, Member
from ckptsync.protocol.notes import Note, NotedSave
from ckptsync.protocol.pointer import Entry, PointerRef, StoredTrainerPointer
from ckptsync.protocol.run import Run
from ckptsync.session import Session
from ckptsync.state import State
from ckptsync.stores.base import MIN_PART_SIZE, Conflict, Expect, KeyRefused, StoreError
from ckptsync.transfer.backlog import Waiting
from ckptsync.transfer.blocks import MAX_FILE_SIZE, block_size_for
from ckptsync.transfer.jobs import Source
from ckptsync.transfer.journal import Journal
from ckptsync.transfer.mover import Upload
from ckptsync.world import each


class StartOver(Exception):
    """What this attempt has stored cannot be committed. The save is still good, for an attempt with a new id."""


class TooLarge(CkptsyncError):
    """The save is past a limit, and no retry will help."""


class Attempts:
    """Which id each save is being uploaded under, so that a restart finds what it has already sent."""

    def __init__(self, state: State) -> None:
        self._state = state
        names = (name.partition(".") for name in state.disk.names(state.attempts))
        self.ids = {signature: save_id for signature, _, save_id in names}

    def begin(self, signature: str, save_id: str) -> None:
        self.ids[signature] = save_id
        with suppress(OSError):
            self._state.disk.append(self._path(signature), b"")

    def journal(self, signature: str) -> Journal:
        return Journal(self._state.disk, self._path(signature))

    def forget(self, signature: str) -> str | None:
        """Must come before anything of the attempt is deleted, so that its id is never taken up again."""
        if signature in self.ids:
            self._state.disk.remove(self._path(signature))
        return self.ids.pop(signature, None)

    def _path(self, signature: str) -> str:
        return f"{self._state.attempts}/{signature}.{self.ids[signature]}"


@dataclass(frozen=True)
class Committed:
    entry: Entry
    manifest: Manifest


class Attempt:
    def __init__(self, session: Session, attempts: Attempts, waiting: Waiting) -> None:
        self._session = session
        self._remote = session.remote
        self._waiting = waiting
        self._save = save = waiting.save
        if len(save.files) > MAX_FILES or any(node.size > MAX_FILE_SIZE for node in waiting.nodes.values()):
            raise TooLarge(f"a checkpoint may have {MAX_FILES} files, of at most 5 TiB each")
        self._is_resumed = waiting.signature in attempts.ids
        if not self._is_resumed:
            attempts.begin(waiting.signature, f"{session.ledger.run.pointer.epoch}-{session.world.token()}")
        self.id = attempts.ids[waiting.signature]
        self._journal = attempts.journal(waiting.signature)
        files = {path: keys.plain(path) for path, node in waiting.nodes.items() if node.kind == "file"}
        large = [key for path, key in files.items() if waiting.nodes[path].size > MIN_PART_SIZE]
        self.note = Note(
            id=self.id,
            save=NotedSave(path=save.path, series=save.series, step=save.step, plain_keys=tuple(files.values())),
            uploads=(*large, *(keys.home(self.id, 0, key) for key in large)),
        )

    async def upload(self, sources: Mapping[str, Source]) -> list[Member]:
        """May be cancelled at any point, and taken up again."""
        await notes.write(self._remote, self.note)
        # Largest first, so that the link is not left with one long file at the end.
        paths = sorted(self._save.files, key=lambda path: -self._waiting.nodes[path].size)
        members = await each(paths, lambda path: self._member(path, sources), self._session.mover.width)
        return sorted(members, key=lambda member: member.path)

    async def commit(self, members: list[Member]) -> Committed:
        """`latest` only ever names a manifest whose files are all stored."""
        save = self._save
        manifest = Manifest(
            id=self.id,
            path=save.path,
            step=save.step,
            layout=save.layout,
            evidence=save.reason,
            markers=save.markers,
            files=tuple(members),
        )
        manifest, sha256 = await self._store_manifest(manifest)
        pointers = await each(
            list(self._waiting.pointers.values()), lambda found: store_pointer(self._session.ledger, self.id, found)
        )
        entry = Entry(
            id=self.id,
            path=save.path,
            step=save.step,
            series=save.series,
            role=save.role,
            order=self._waiting.order,
            size=manifest.size,
            finished_ns=save.finished_ns,
            committed_at=self._session.world.now(),
            manifest=keys.manifest(self.id),
            manifest_sha256=sha256,
            pointers=tuple(pointers),
            needs=tuple(dict.fromkeys([*save.needs, *self._named_with_it()[:8]])),
            metrics=dict(save.metrics),
        )

        def add(run: Run) -> Run:
            # The name was retired while we uploaded, so a delete of its plain objects may be on its way.
            if self.id not in run.by_id and not self._is_fresh(run) and any(each.took_plain_name for each in members):
                raise StartOver
            return run.with_commit(entry)

        self._session.ledger.remember(manifest)
        await self._session.ledger.swap(add)
        return Committed(entry, manifest)

    def _named_with_it(self) -> list[str]:
        return [name for pointer in self._waiting.pointers.values() for name in reversed(pointer.names[1:])]

    def _is_fresh(self, run: Run) -> bool:
        return run.is_fresh_name(self._save.path, self._save.series, self._save.step)

    async def _member(self, path: str, sources: Mapping[str, Source]) -> Member:
        node = self._waiting.nodes[path]
        key, hashes = await self._store_file(path, sources[path]) if node.kind == "file" else (None, [])
        return Member(
            path=path,
            kind=node.kind,
            size=node.size,
            mode=node.mode,
            mtime_ns=node.mtime_ns,
            target=node.target,
            key=key,
            block_size=block_size_for(node.size),
            sha256=tuple(hashes),
        )

    async def _store_file(self, path: str, source: Source) -> tuple[str, list[str]]:
        plain = keys.plain(path)
        # A marker under its plain name would vouch for a save that may never commit.
        if path not in self._save.markers and self._is_fresh(self._session.ledger.run):
            with suppress(Conflict, KeyRefused):
                return plain, await self._create(plain, source)
        home = keys.home(self.id, 0, plain)
        try:
            return home, await self._create(home, source)
        except KeyRefused as error:
            raise TooLarge(f"the store cannot hold the name {path!r}: {error}") from error
        except Conflict as error:
            raise StoreError(f"{self._remote.location} does not keep the metadata that objects are given") from error

    async def _create(self, key: str, source: Source) -> list[str]:
        upload = Upload(source, key, Expect.ABSENT, Label("checkpoint", save=self.id, node=0).metadata())
        # Asking first is cheaper than sending a large file only to be refused.
        if (self._is_resumed or source.stamp.size > MIN_PART_SIZE) and (found := await self._remote.stat(key)):
            if not upload.made(found):
                raise Conflict(key)
            return await self._session.mover.recall(upload, found, self._journal)
        return await self._session.mover.send(upload, self._journal)

    async def _store_manifest(self, manifest: Manifest) -> tuple[Manifest, str]:
        key, data = keys.manifest(self.id), manifest.encode()
        if len(data) > Manifest.size_limit:
            raise TooLarge(f"its manifest would have {len(data)} bytes, and the limit is {Manifest.size_limit}")
        try:
            await self._remote.write(key, data, Expect.ABSENT)
        except Conflict:
            # Our own, from before a lost reply or a restart. Its evidence may be worded otherwise.
            stored = await self._remote.read(key, Manifest.size_limit)
            earlier = stored and Manifest.decode(stored.data, key)
            if not stored or not earlier or earlier.files != manifest.files:
                raise StartOver from None
            manifest, data = earlier, stored.data
        return manifest, hashlib.sha256(data).hexdigest()


async def store_pointer(ledger: Ledger, save_id: str, found: TrainerPointer) -> PointerRef:
    data = StoredTrainerPointer.of(found).encode()
    ref = PointerRef(path=found.path, mtime_ns=found.mtime_ns, sha256=hashlib.sha256(data).hexdigest())
    await ledger.remote.write(keys.trainer_pointer(save_id, ref.sha256), data, Expect.ANYTHING)
    return ref


async def record_pointer(ledger: Ledger, save_id: str, found: TrainerPointer) -> None:
    """For a trainer pointer that came to name a checkpoint after its commit."""
    ref = await store_pointer(ledger, save_id, found)
    await ledger.swap(lambda run: run.with_pointer(save_id, ref))
