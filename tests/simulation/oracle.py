"""Judges every change to the bucket by what the trainers really saved. It uses no code of the product.

P1: what the pointer lists is one finished save, whole, and `latest` goes back only when somebody asks.
P2: what the pointer lists is there to be read, and leaves the list only by the retention rules.
    The furthest progress that was ever committed, and not rolled back, is among it.
P5: under the mirrored keys, a marker or a trainer pointer stands only over a whole committed save.
"""

import hashlib
import json
from collections import defaultdict

from blake3 import blake3

from tests.simulation.disk import RUN
from tests.simulation.loop import Violation, require
from tests.simulation.trainer import LINK, TRACKER

POINTER = ".ckptsync/latest"
_HOMES = ".ckptsync/data/"
_MANIFESTS = ".ckptsync/manifests/"
_KNOCKS = ".ckptsync/group/knocks/"
_SAVES_KEPT_OF_A_NAME = 3


def _has_hashes_of(file, data):
    kind, hash_of = ("blake3", blake3) if file["blake3"] else ("sha256", hashlib.sha256)
    size = file["block_size"]
    return file[kind] == [hash_of(data[at : at + size]).hexdigest() for at in range(0, len(data) or 1, size)]


def _bytes_in(save, file):
    """What the trainer wrote in that save, on any node, that has this member's path and hashes."""
    same = (data for (_, path), data in save.files.items() if path == file["path"])
    return next((data for data in same if _has_hashes_of(file, data)), None)


class Oracle:
    def __init__(self, network, clock, note):
        self.rules = {}
        """The retention settings."""
        self.listed = {}
        """The save that each listed id holds."""
        self.latest = None
        self.writer = None
        """The process whose nonce is in the pointer."""
        self.commits = 0
        self.pointer = {}
        self.disturbed = set()
        """Plain names that a stale request has hit. The mirror promises nothing for those until it is mended."""
        self.furthest = 0
        """The highest step that was committed, and not rolled back."""
        self.setbacks = 0
        """How often a trainer has started again from 0."""
        self.has_lost_pointer = self._is_pointer_gone = False
        self._overtaken = set()
        """The saves that had been made when one last did."""
        self._names_deleted_from = set()
        self._deleted = {}
        """What listed checkpoints need and the scenario has deleted, until it is stored again."""
        self._network, self._bucket, self._clock, self._trace = network, network.bucket, clock, note
        self._finished = defaultdict(list)
        self._committed = defaultdict(list)
        self._abandoned = set()
        self._serial = 0
        self._relying = defaultdict(dict)
        self._entries = {}
        self._needs = {}
        self._pages = {}
        self._bases = {}
        self._has_rolled_back = False
        self._stale_keys = set()
        self._knockers = defaultdict(set)
        self._bucket.on_change = self._changed

    def finished(self, save):
        self._serial += 1
        save.serial = self._serial
        self._finished[save.path].append(save)
        self._trace("trainer", "finished", save)

    def set_back(self):
        self.setbacks += 1
        self._overtaken = {save for named in self._finished.values() for save in named}

    @property
    def overtaken_steps(self):
        return {save.step for save in self._overtaken}

    def retimed(self, path, data, old_ns, new_ns):
        """A touch or a copy has given a file another mtime."""
        for save in self._finished.get(path.partition("/")[0], ()):
            if old_ns in save.mtimes and data in save.files.values():
                save.mtimes.add(new_ns)

    def delete(self, key):
        """As a careless user or a lifecycle rule does."""
        self._trace("somebody deletes", key)
        self._bucket.objects.pop(key, None)
        if key == POINTER:
            self.has_lost_pointer = self._is_pointer_gone = True
        else:
            self._names_deleted_from.add(self.latest.path)
        for need, (_, places, data) in self._relying.get(key, {}).items():
            # A copy under a mirrored key, with no versioned one, lasts only until that name is published again.
            if key == places[-1] or data not in map(self._bucket.data, places):
                self._deleted[need] = places, data

    def objects_of_latest(self):
        return [key for key in self._needs[self.pointer["checkpoint"]["id"]] if key in self._bucket.objects]

    def is_harmed(self, save):
        """Whether each of its commits lacks something that the scenario has deleted."""
        names = {name for name, each in self.listed.items() if each is save}
        return bool(names) and names <= {name for name, _ in self._deleted}

    def has_stored(self, save):
        """Whether it, or a later one, has ever been committed."""
        committed = (each for named in self._committed.values() for each in named if not each.is_export)
        return any(each.serial >= save.serial or save.is_same(each) for each in committed)

    def has_base(self, job):
        return self._bases.get(job) is not None

    def is_fenced(self, process):
        return self.writer is not None and process.pod.job is not self.writer.pod.job

    def is_ousted(self, job):
        """Another job has the run, or has told this job's group to end."""
        knockers = self._knockers[f"{_KNOCKS}{self.pointer.get('epoch')}"]
        return self.is_fenced(job.pods[0].process) or bool(knockers - {job})

    def restored(self, volume, path, node=None, beside=()):
        """The finished save that a directory holds under this name, together with the disks `beside` it."""
        holders = {name: each for each in (*beside, volume) for name in each.files()}
        files = {name: data for each in (*beside, volume) for name, data in each.files().items()}
        own = {name for name in files if f"{name}/".startswith(f"{path}/") and not name.endswith(".tmp")}
        saves = [
            save
            for save in self._finished[path]
            if save.is_shown_by(files.get, node) and own == {name for _, name in save.files}
        ]
        require(saves, f"P1: the restored {path} is not a save that the trainer finished; it has {sorted(own)}")
        return _likeliest(saves, {holders[name].get(f"{RUN}/{name}").mtime_ns for name in own})

    def resumed(self, job, save):
        """A trainer is about to start from `save`, or from nothing."""
        base = self._bases.get(job)
        if job.rollback is not None and save:
            require(save.step == job.rollback, f"P1: a rollback to step {job.rollback} gave {save}")
            self._abandoned.discard(save)
            if not self.is_fenced(job.pods[0].process):
                saves = (each for named in self._finished.values() for each in named)
                self._abandoned |= {each for each in saves if self._is_after(each, save) and not each.is_export}
        elif base and not base.is_export:
            is_as_far = save and (save is base or self._may_follow(save, base))
            require(is_as_far, f"P2: {job.name} resumes from {save}, but {base} is stored")

    def _is_after(self, save, base):
        """Of two tries, the step does not say which a rollback leaves behind, unless it is higher."""
        return save.serial > base.serial and (save.step > base.step or not self.setbacks)

    def _may_follow(self, save, before):
        """Among saves that nobody saw being written, the steps decide."""
        return save.serial > before.serial or (save in self._overtaken and save.step > before.step)

    def _changed(self, key):
        try:
            if key == POINTER:
                self._swapped(*self._network.landing)
            elif key.startswith(_KNOCKS):
                self._knockers[key].add(self._network.landing[0].sender.pod.job)
            for need, (what, places, data) in self._relying.get(key, {}).items():
                if need not in self._deleted:
                    self._check_stored(what, places, data)
                elif self._bucket.data(places[-1]) == data:
                    del self._deleted[need]
            if not key.startswith((".ckptsync/", "_epochs/", "_nodes/")):
                self._check_mirror(key, *self._network.landing)
        except Violation as violation:
            self._clock.fail(violation)

    def _load(self, key):
        require(key in self._bucket.objects, f"P2: the pointer needs {key}, which is not there")
        return json.loads(self._bucket.data(key))

    def _swapped(self, request, is_late):
        before, self.pointer = self.pointer, self._load(POINTER)
        sender, pointer = request.sender, self.pointer
        pages = {page["id"]: f".ckptsync/history/{page['id']}.json" for page in pointer["pages"]}
        wanted = {entry["id"]: entry for entry in pointer["history"]}
        for page_id, key in pages.items():
            if page_id not in self._needs:
                self._rely(page_id, "a page of the history", [key], self._bucket.data(key))
                self._pages[page_id] = {entry["id"]: entry for entry in self._load(key)["history"]}
            wanted |= self._pages[page_id]
        harmed = {save for save in self.listed.values() if self.is_harmed(save)}
        # Nothing is left that tells a rebuilt pointer of rollbacks, or of who was fenced.
        is_rebuilt = self._is_pointer_gone and sender is not self.writer
        self._is_pointer_gone = False
        if is_rebuilt:
            self._abandoned.clear()
        for name in [name for name in self._needs if name not in wanted and name not in pages]:
            for key in self._needs.pop(name):
                self._relying[key] = {need: value for need, value in self._relying[key].items() if need[0] != name}
        dropped = [(self.listed.pop(name), entry) for name, entry in self._entries.items() if name not in wanted]
        self._entries = wanted
        for name, entry in wanted.items():
            if name not in self.listed:
                self.listed[name] = self._admit(entry)
        for save, entry in dropped:
            if entry["id"] not in {name for name, _ in self._deleted}:
                self._check_expired(save, entry)
                self._check_unprotected(save, entry)
        self._deleted = {need: value for need, value in self._deleted.items() if need[0] in wanted}

        opens = pointer["epoch"] != before.get("epoch")
        changed = {name for name, value in pointer.items() if value != before.get(name)}
        if not is_rebuilt and changed != {"knock", "seq", "swap"}:
            self._check_writer(sender, pointer["nonce"] != before.get("nonce"))
        newest = pointer["checkpoint"] and pointer["checkpoint"]["id"]
        is_all_held = all(entry["held"] for entry in wanted.values())
        require(newest in self.listed or (is_all_held and not newest), "P1: `latest` is not in the history")
        rollbacks = sender.pod.machine.rollbacks if opens else ()
        if self.latest in harmed:
            self.latest = None
        self._move_latest(self.listed.get(newest), rollbacks)
        self._check_furthest(harmed, is_rollback=bool(self.latest) and self.latest.step in rollbacks)
        if opens:
            self._bases[sender.pod.job] = self.latest
            self._has_rolled_back |= sender.pod.job.rollback is not None

    def _check_furthest(self, harmed, is_rollback):
        """That the bytes of what is listed are there is checked at every change of theirs."""
        live = (self.listed[name] for name, entry in self._entries.items() if not entry["abandoned"])
        reached = max((save.step for save in live if not save.is_export), default=0)
        if is_rollback:
            self.furthest = self.latest.step
        elif any(save.step == self.furthest for save in harmed):
            self.furthest = reached
        require(reached >= self.furthest, f"P2: the run had reached step {self.furthest}, and only {reached} is left")
        # One that is held is only a part of its save, and a resume may leave it behind.
        released = (self.listed[name] for name, entry in self._entries.items() if not entry["held"])
        steps = (save.step for save in released if not save.is_export and save not in self._abandoned)
        self.furthest = max(self.furthest, min(reached, max(steps, default=0)))

    def _check_writer(self, sender, is_new):
        if is_new:
            is_own = self.writer is None or self.writer.pod.machine is sender.pod.machine
            is_stale = not is_own and sender.pod.machine.has_written and not sender.is_resuming
            require(not is_stale, f"P1: {sender.name} was fenced, and has taken the run back without a resume")
            self.writer = sender
        else:
            require(sender is self.writer or sender.writer is None, f"P1: {sender.name} updates though it is fenced")

    def _move_latest(self, save, rollbacks):
        before, self.latest = self.latest, save
        if save is before:
            return
        self._trace("oracle", "latest is", save)
        require(save, f"P2: `latest` was {before} and is now nothing")
        if save.step in rollbacks or (before and before.is_export and not save.is_export):
            self._abandoned.discard(save)
            return
        require(save not in self._abandoned, f"P1: `latest` has become {save}, which a rollback abandoned")
        if before:
            require(self._may_follow(save, before), f"P1: `latest` went back from {before} to {save}")
            require(before.is_export or not save.is_export, f"P1: an export displaced {before}")

    def _admit(self, entry):
        key = f"{_MANIFESTS}{entry['id']}.json"
        files = [file for file in self._load(key)["files"] if file["kind"] == "file"]
        self._rely(entry["id"], f"the manifest of {entry['path']}", [key], self._bucket.data(key))
        require(files, f"P1: {entry['path']} is committed with no files")
        saves = [
            save
            for save in self._finished[entry["path"]]
            if {(file["path"], _bytes_in(save, file)) for file in files}
            == {(path, data) for (_, path), data in save.files.items()}
        ]
        if not saves:
            origins = ", ".join(self._origin(entry, file) for file in files)
            raise Violation(f"P1: {entry['path']} is committed, but the trainer finished no such save: {origins}")
        save = _likeliest(saves, {file["mtime_ns"] for file in files})
        for file in files:
            places = [file["path"], f"{_HOMES}{entry['id']}/{file['node']}/{file['path']}"]
            self._rely(entry["id"], f"{file['path']} of {save}", places, _bytes_in(save, file))
        self._committed[save.path].append(save)
        self.commits += 1
        self._trace("oracle", "committed", save)
        return save

    def _origin(self, entry, file):
        steps = [save.step for save in self._finished[entry["path"]] if _bytes_in(save, file) is not None]
        return f"node {file['node']}'s {file['path']} is of {f'step {steps[-1]}' if steps else 'none'}"

    def _rely(self, name, what, places, data):
        self._check_stored(what, places, data)
        for key in places:
            self._relying[key][name, places[-1]] = (what, places, data)
        self._needs.setdefault(name, []).extend(places)

    def _check_stored(self, what, places, data):
        require(data is not None and data in map(self._bucket.data, places), f"P2: {what} is listed, and lost")

    def _check_expired(self, save, entry):
        kept = [other for other in self.listed.values() if other.is_export == save.is_export]
        newer = [other for other in kept if other is save or self._may_follow(other, save) or save.job is not other.job]
        is_overwritten = sum(other.path == save.path for other in newer) >= _SAVES_KEPT_OF_A_NAME
        if keep_last := self.rules.get("keep_last"):
            # Node 0 prunes as soon as it has resumed, which may be before the other nodes have.
            is_abandoned = save in self._abandoned or (entry["abandoned"] and self._has_rolled_back)
            is_old = len(newer) >= keep_last or is_abandoned
        else:
            is_old = "keep_best" in self.rules or ("keep_every" in self.rules and entry["step"] is not None)
        require(is_overwritten or is_old, f"P2: {save} left the history, and no rule lets it go")

    def _check_unprotected(self, save, entry):
        if entry["abandoned"] or entry["held"]:  # Neither is given to an evaluator, or counts for a rule.
            return
        rules, step, loss = self.rules, entry["step"], entry["metrics"].get("loss")
        rest = [other for other in self._entries.values() if other["series"] == entry["series"]]
        if "wait_for" in rules:
            require(rules["wait_for"] in entry["acks"], f"P2: {save} left the history before it was evaluated")
        if "keep_every" in rules and step is not None and step % rules["keep_every"] == 0:
            require(any(other["step"] == step for other in rest), f"P2: {save} left the history, despite --keep-every")
        if "keep_best" in rules and loss is not None:
            is_beaten = any(other["metrics"].get("loss", 1) <= loss for other in rest)
            require(is_beaten, f"P2: {save} left the history, and was the best")

    def _check_mirror(self, key, request, is_late):
        is_stale = is_late or (self.is_fenced(request.sender) and request.sender.command != "prune")
        is_stale |= request.sender.pod.rank == 0 and request.sender is not self.writer
        (self._stale_keys.add if is_stale else self._stale_keys.discard)(key)
        path = key.partition("/")[0]
        marker = next((save.marker for save in self._finished.get(path, ())), None)
        if key == marker and key in self._bucket.objects:
            require(self._committed[path], f"P5: {key} is in the bucket, and no save of that name was committed")
        for name, target in self._vouchers(path, marker):
            if any(save.is_shown_by(self._bucket.data) for save in self._committed[target]):
                # The writer does not know of a marker that a stale request has put back.
                if name not in self._stale_keys:
                    self.disturbed.discard(target)
            elif (
                (is_stale and path in (target, name)) or name in self._stale_keys or target in self._names_deleted_from
            ):
                self.disturbed.add(target)
            else:
                require(target in self.disturbed, f"P5: {name} vouches for {target}, which is not whole in the bucket")
        if is_stale:
            self.disturbed.add(path)

    def _vouchers(self, path, marker):
        if marker in self._bucket.objects:
            yield marker, path
        if link := self._bucket.data(f"{LINK}.symlink"):
            yield f"{LINK}.symlink", link.decode()
        if TRACKER in self._bucket.objects:
            yield TRACKER, f"iter_{int(self._bucket.data(TRACKER) or -1):07d}"


def _likeliest(saves, mtimes):
    """A run that repeats itself makes saves with the same bytes, and only their mtimes tell them apart."""
    return max(saves, key=lambda save: (len(save.mtimes & mtimes), save.serial))
