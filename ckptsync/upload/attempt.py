"""The one commit path: files, then the manifest, then the pointer. Until that last step it only creates objects."""

import hashlib
import json
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ckptsync.base.log import log
from ckptsync.base.tasks import each
from ckptsync.detect.links import linked
from ckptsync.detect.model import TrainerPointer
from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.format.blocks import MAX_FILE_SIZE, block_size_for
from ckptsync.format.documents import TooLarge
from ckptsync.format.health import Findings
from ckptsync.format.labels import Label
from ckptsync.format.manifest import MAX_FILES, Listing, LocalName, Manifest, Member, hash_fields
from ckptsync.format.messages import Call, Part, answer_key
from ckptsync.format.pointer import Entry, StoredTrainerPointer
from ckptsync.format.run import Run
from ckptsync.history import pending_work
from ckptsync.history.evaluators import MOST_METRIC_BYTES
from ckptsync.history.health import assess, reassess_later, warn_of
from ckptsync.history.pending_work import PendingSave, PendingWork
from ckptsync.history.pointer_store import History
from ckptsync.history.repository import Repository
from ckptsync.history.trainer_pointers import store_pointer
from ckptsync.stores.base import MIN_PART_SIZE, Conflict, Expect, KeyRefused, StoreError
from ckptsync.transfer.examination import Examination
from ckptsync.transfer.jobs import Source
from ckptsync.transfer.journal import Journal
from ckptsync.transfer.mover import Upload
from ckptsync.upload.backlog import Waiting
from ckptsync.upload.early.sender import EarlySender
from ckptsync.upload.recorder import Recorder
from ckptsync.upload.reuse import Bases
from ckptsync.workspace.group import Group
from ckptsync.workspace.state import State


class StartOver(Exception):
    """What this attempt has stored cannot be committed. The save is still good, for an attempt with a new id."""


class StaleCopy(Exception):
    """A node's part has another node's file of an earlier save, which a restore could choose over the new one."""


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
class Stored:
    own: list[Member]
    parts: Mapping[int, Part]
    """The other nodes', by rank."""


@dataclass(frozen=True)
class Committed:
    entry: Entry
    manifest: Manifest


class Attempt:
    def __init__(
        self,
        repo: Repository,
        group: Group,
        attempts: Attempts,
        bases: Bases,
        waiting: Waiting,
        call: Call | None = None,
        early: EarlySender | None = None,
        ruled_metrics: Container[str] = (),
    ) -> None:
        """A node other than 0 only uploads, under the id of node 0's `call`."""
        self._bases = bases
        self._call = call
        self._early = early
        self._ruled_metrics = ruled_metrics
        self._rank = group.rank
        self._repo = repo
        self._group = group
        self._client = repo.client
        self._waiting = waiting
        self._save = save = waiting.save
        if len(save.files) > MAX_FILES or any(node.size > MAX_FILE_SIZE for node in waiting.nodes.values()):
            raise TooLarge(f"a checkpoint may have {MAX_FILES} files, of at most 5 TiB each")
        if call and attempts.ids.get(waiting.signature) != call.id:
            attempts.forget(waiting.signature)
        self._is_resumed = waiting.signature in attempts.ids
        if not self._is_resumed:
            given = call.id if call else early.id_for(waiting) if early else None
            attempts.begin(waiting.signature, given or f"{repo.history.run.pointer.epoch}-{repo.runtime.token()}")
        self.id = attempts.ids[waiting.signature]
        self._journal = attempts.journal(waiting.signature)
        self._examination = Examination(repo.runtime, repo.mover, save.path) if repo.scans else None
        files = {path: keys.mirrored(path) for path, node in waiting.nodes.items() if node.kind == "file"}
        large = [key for path, key in files.items() if waiting.nodes[path].size > MIN_PART_SIZE]
        named = call.offer if call else save
        self.pending = PendingWork(
            id=self.id,
            save=PendingSave(path=named.path, series=named.series, step=named.step, plain_keys=tuple(files.values())),
            uploads=(*large, *(keys.versioned(self.id, self._rank, key) for key in large)),
        )

    async def upload(self, sources: Mapping[str, Source]) -> list[Member]:
        """May be cancelled at any point, and taken up again."""
        if self._call:
            await self._client.write(answer_key(self.id, self._rank, "note"), self.pending.encode(), Expect.ANYTHING)
        else:
            await pending_work.write(self._client, self.pending)
        if self._examination:
            await self._examination.read_indexes(sources)
        # Largest first, so that the link is not left with one long file at the end.
        paths = sorted(self._save.files, key=lambda path: -self._waiting.nodes[path].size)
        members = await each(paths, lambda path: self._member(path, sources), lambda: self._repo.mover.files_at_once)
        self._bases.remember(self.id, self._save.path, members)
        return sorted(members, key=lambda member: member.path)

    def findings(self) -> Findings | None:
        """Of this node's files, after `upload`."""
        return self._examination.own(self._rank) if self._examination else None

    async def repeats(self, entry: Entry, stored: Stored) -> bool:
        """Whether these are that commit's very bytes, as they are after a `touch` during its upload, or in a copy."""

        def contents(path: str, members: Iterable[Member]) -> set[object]:
            return {(member.path.removeprefix(path), member.target, member.hashes) for member in members}

        members = [*stored.own, *(member for part in stored.parts.values() for member in part.files)]
        if entry.abandoned or (self._group.share == "whole" and entry.size != self._waiting.size):
            return False
        with suppress(Damaged):
            earlier = (await self._repo.history.manifest(entry)).files
            return contents(entry.path, earlier) == contents(self._save.path, members)
        return False

    async def commit(self, stored: Stored, recorder: Recorder) -> Committed:
        """`latest` only ever names a manifest whose files are all stored."""
        save, parts = self._save, sorted(stored.parts.items())
        members = [*stored.own, *(member for _, part in parts for member in part.files)]
        if len(members) > MAX_FILES:
            raise TooLarge(f"a checkpoint may have {MAX_FILES} files")
        if parts and (before := self._repo.history.run.newest_by_name.get(save.path)):
            with suppress(Damaged):
                await self._require_no_stale_copy(members, (await self._repo.history.manifest(before)).files)
        history, rank = self._repo.history, self._waiting.rank
        findings = self._examination.with_others({n: part.findings for n, part in parts}) if self._examination else None
        listing = Listing(
            series=save.series,
            role=save.role,
            order=self._waiting.order,
            needs=tuple(dict.fromkeys([*save.needs, *self._named_with_it()[:8]])),
            metrics=self._listed_metrics(),
            health=await assess(history, findings, save.series, rank) if findings else None,
        )
        manifest = Manifest(
            id=self.id,
            path=save.path,
            step=save.step,
            layout=save.layout,
            evidence=save.reason,
            markers=tuple(dict.fromkeys([*(marker for _, part in parts for marker in part.markers), *save.markers])),
            nodes=len(self._group.others) + 1,
            local_names=tuple(
                LocalName(node=rank, path=part.path, series=part.series)
                for rank, part in parts
                if part.path != save.path
            ),
            listing=listing,
            findings=findings,
            files=tuple(members),
        )
        manifest, sha256 = await self._store_manifest(manifest)
        found = {each.path: each.but(names=(save.path,)) for _, part in reversed(parts) for each in part.pointers}
        found |= {path: StoredTrainerPointer.of(each) for path, each in self._waiting.pointers.items()}
        pointers = await each(found.values(), lambda each: store_pointer(self._repo.history, self.id, each))
        entry = Entry(
            id=self.id,
            path=save.path,
            step=save.step,
            size=manifest.size,
            finished_ns=save.finished_ns,
            committed_at=self._repo.runtime.now(),
            manifest=keys.manifest(self.id),
            manifest_sha256=sha256,
            pointers=tuple(pointers),
            links=linked(manifest.symlinks, save.path, {*save.links, *self._repo.history.run.newest_by_name}),
            behind=self._waiting.behind.id if self._waiting.behind else None,
            held=recorder.is_part_of_a_save(self._waiting.version),
            **dict(listing),
        )
        revised = await reassess_later(history, entry, findings) if findings else {}

        def add(run: Run) -> Run:
            # The name was retired while we uploaded, so a delete of its mirrored keys may be on its way.
            if not run.has_listed(self.id) and not self._may_keep_mirrored_keys(run, members):
                raise StartOver
            return run.with_commit(entry, entry.committed_at - self._waiting.seen_at).with_health(revised)

        self._repo.history.remember(manifest)
        await self._repo.history.update(await recorder.with_commit(entry, add))
        warn_of(history.run, [entry, *filter(None, map(history.run.by_id.get, revised))])
        return Committed(entry, manifest)

    def _listed_metrics(self) -> dict[str, float]:
        """As many as fit in half of the room, which leaves the rest to evaluators. The trainer's own files have all."""
        metrics, ruled = self._save.metrics, self._ruled_metrics
        room, kept = MOST_METRIC_BYTES // 2, set[str]()
        for name in sorted(metrics, key=lambda name: (name not in ruled, any(map(str.isdigit, name)), len(name))):
            if (room := room - len(json.dumps({name: metrics[name]}))) < 0:
                log.warning(
                    "too many metrics to list; those of --keep-best come first", listed=len(kept), of=len(metrics)
                )
                break
            kept.add(name)
        return {name: value for name, value in metrics.items() if name in kept}

    def _named_with_it(self) -> list[str]:
        return [name for pointer in self._waiting.pointers.values() for name in reversed(pointer.names[1:])]

    def _may_keep_mirrored_keys(self, run: Run, members: list[Member]) -> bool:
        return self._is_fresh(run) or not any(member.took_mirrored_key for member in members)

    @property
    def is_fresh(self) -> bool:
        """Whether its files may take their mirrored keys."""
        return self._call.may_take_plain_names if self._call else self._is_fresh(self._repo.history.run)

    def _is_fresh(self, run: Run) -> bool:
        return run.is_fresh_name(self._save.path, self._save.series, self._save.step)

    async def _member(self, path: str, sources: Mapping[str, Source]) -> Member:
        node = self._waiting.nodes[path]
        key, hashes = await self._store_and_scan(path, sources[path]) if node.kind == "file" else (None, [])
        return Member(
            path=path,
            kind=node.kind,
            node=self._rank,
            size=node.size,
            mode=node.mode,
            mtime_ns=node.mtime_ns,
            target=node.target,
            key=key,
            block_size=block_size_for(node.size),
            **hash_fields(hashes),
        )

    async def _store_and_scan(self, path: str, source: Source) -> tuple[str, list[str]]:
        source = replace(source, algorithm=self._repo.algorithm)
        if self._examination is None:
            return await self._store_file(path, source)
        source = await self._examination.begin(path, source)
        stored = await self._store_file(path, source)
        await self._examination.finish(path, source)
        return stored

    async def _store_file(self, path: str, source: Source) -> tuple[str, list[str]]:
        mirrored = keys.mirrored(path)
        versioned = keys.versioned(self.id, self._rank, mirrored)
        # A marker under its mirrored key would vouch for a save that may never commit.
        may_be_mirrored = (
            path not in self._save.markers and self.is_fresh and not (self._call and path in self._call.taken)
        )
        if self._early:
            await self._early.hand_over(
                path, source, self.id, [versioned, mirrored] if may_be_mirrored else [versioned], self._journal
            )
        if may_be_mirrored and self._journal.parts(versioned) is None:
            with suppress(Conflict, KeyRefused):
                return mirrored, await self._create(path, mirrored, source)
        if self._journal.parts(mirrored):
            await self._client.discard(mirrored)  # Begun before a restart, while the name was still free.
        try:
            return versioned, await self._create(path, versioned, source)
        except KeyRefused as error:
            raise TooLarge(f"the store cannot hold the name {path!r}: {error}") from error
        except Conflict as error:
            if (found := await self._client.stat(versioned)) is None or Label.of(found.metadata).save == self.id:
                raise StartOver from error
            raise StoreError(f"{self._client.location} does not keep the metadata that objects are given") from error

    async def _create(self, path: str, key: str, source: Source) -> list[str]:
        # Node 0 draws a new id when its files change. Another node cannot, so its label tells its files apart.
        mtime_ns = self._journal.marks.get(key, self._waiting.nodes[path].mtime_ns) if self._call else None
        label = Label("checkpoint", save=self.id, node=self._rank, mtime_ns=mtime_ns)
        upload = Upload(source, key, Expect.ABSENT, label.metadata(), path=path)
        # Asking first is cheaper than sending a large file only to be refused.
        if (self._is_resumed or source.stamp.size > MIN_PART_SIZE) and (found := await self._client.stat(key)):
            if not upload.made(found):
                raise Conflict(key)
            return await self._repo.mover.recall(upload, found, self._journal)
        basis = await self._bases.find(self._save.series, self._save.path, path, source)
        return await self._repo.mover.send(replace(upload, basis=basis), self._journal)

    async def _store_manifest(self, manifest: Manifest) -> tuple[Manifest, str]:
        key, data = keys.manifest(self.id), manifest.encode_within_limit("its manifest")
        try:
            await self._client.write(key, data, Expect.ABSENT)
        except Conflict:
            # Our own, from before a lost reply or a restart. Its evidence may be worded otherwise.
            stored = await self._client.read(key, Manifest.size_limit)
            earlier = stored and Manifest.decode(stored.data, key)
            if not stored or not earlier or _lasting(earlier) != _lasting(manifest):
                raise StartOver from None
            manifest, data = earlier, stored.data
        return manifest, hashlib.sha256(data).hexdigest()

    async def _require_no_stale_copy(self, members: list[Member], earlier: Sequence[Member]) -> None:
        now = {(member.node, member.path): member for member in members}
        held = {(old.node, old.path) for old in earlier}
        by_path: dict[str, list[Member]] = {}
        for old in earlier:
            by_path.setdefault(old.path, []).append(old)
        for member in (member for member in members if (member.node, member.path) not in held):
            for old in by_path.get(member.path, ()):
                own = now.get((old.node, old.path))
                if own and await self._has_bytes_of(member, old) and not await self._has_bytes_of(own, old):
                    raise StaleCopy(
                        f"node {member.node} has another node's {member.path!r} of the save before; "
                        "delete it there, or resume"
                    )

    async def _has_bytes_of(self, member: Member, old: Member) -> bool:
        if member.size != old.size or (member.algorithm, member.block_size) == (old.algorithm, old.block_size):
            return member.hashes == old.hashes
        with suppress(Damaged):  # Hashes of two kinds say nothing of each other, so the stored bytes are read.
            await self._repo.mover.fetch([member.key or member.mirrored_key], old.blocks, old.hashes, None)
            return True
        return False


async def record_pointer(history: History, save_id: str, found: TrainerPointer) -> None:
    """For a trainer pointer that came to name a checkpoint after its commit."""
    ref = await store_pointer(history, save_id, StoredTrainerPointer.of(found))
    if save_id not in (await history.update(lambda run: run.with_pointer(save_id, ref))).by_id:
        await history.client.tidy(keys.trainer_pointer(save_id, ref.sha256))  # It was pruned meanwhile.


def _lasting(manifest: Manifest) -> list[Member]:
    """A directory's mtime may differ between two scans of one save, which is no reason to send all of it again."""
    return [member.but(mtime_ns=0) if member.kind == "dir" else member for member in manifest.files]
