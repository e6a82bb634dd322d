"""Which state each trainer pointer and each state file is to have after a resume: this disk's, or a stored one."""

from collections.abc import Iterator, Mapping

from ckptsync.detect.runs import role_in_run
from ckptsync.format.pointer import Order, StoredTrainerPointer
from ckptsync.history.company import Company
from ckptsync.resume.plan import Plan
from ckptsync.workspace.workspace import ScanResult


class SmallFiles:
    def __init__(self, company: Company, plan: Plan, scanned: ScanResult, present: Mapping[str, Order]) -> None:
        """`present` are the checkpoints that the directory now holds."""
        self._company = company
        self._plan = plan
        self._scanned = scanned
        self._present = present
        self.state = [file for file in company.state if self._has_all(file) and not self._is_right_here(file.path)]
        """The stored state files that are to be written."""
        self._pointers = self._newest_pointers()

    def to_write(self) -> list[StoredTrainerPointer]:
        return list((self._pointers | {file.path: file for file in self.state}).values())

    def leaving(self) -> Iterator[tuple[str, str]]:
        """What must not be there, and why."""
        detected, left = self._scanned.detected, self._plan.left
        written = {file.path for file in self.to_write()}
        for pointer in (pointer for pointer in detected.pointers if pointer.path not in written):
            # One that was written with a whole save means something to the trainer, though not to us.
            is_state = left and (pointer.path in left.own_files or self._is_stored_as_it_is(pointer.path, pointer.text))
            if pointer.names or pointer.kind == "symlink" or not pointer.text or not is_state:
                yield pointer.path, "it names a checkpoint that is not here"
        for path in detected.loose:
            if path not in written and self._is_later(path):
                yield path, "it belongs to a later save"

    def _is_stored_as_it_is(self, path: str, text: str) -> bool:
        return any((file.path, file.text) == (path, text) for file in self._company.state)

    def _is_later(self, path: str) -> bool:
        left, node = self._plan.left, self._scanned.scan.nodes[path]
        if left and path not in left.later_files:
            return False
        if self._plan.local_point:
            return role_in_run(path) in self._company.roles and "*" in role_in_run(path)
        epoch = max((end[0] for end in self._company.ends.values()), default=0)
        return self._company.is_later(path, (epoch, node.mtime_ns))

    def _has_all(self, file: StoredTrainerPointer) -> bool:
        return all(name in self._present for name in file.names)

    def _is_right_here(self, path: str) -> bool:
        left = self._plan.left
        named = (name for found in self._scanned.detected.pointers if found.path == path for name in found.names)
        is_sound = path in self._scanned.scan.nodes and all(name in self._present for name in named)
        return bool(self._plan.local_point) or bool(left and is_sound and path not in left.later_files)

    def _newest_pointers(self) -> dict[str, StoredTrainerPointer]:
        """Each naming the newest checkpoint that it can."""
        point, present = self._plan.local_point, self._present
        local = [*self._scanned.detected.pointers, *(point.pointers if point else ())]
        chosen: dict[str, StoredTrainerPointer] = {}
        for pointer in (*(StoredTrainerPointer.of(found) for found in local if found.names), *self._company.pointers):
            rival = chosen.get(pointer.path)
            if self._has_all(pointer) and (rival is None or present[pointer.names[0]] > present[rival.names[0]]):
                chosen[pointer.path] = pointer
        return chosen
