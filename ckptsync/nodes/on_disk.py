"""At a resume: which files on one node's disk are parts of committed saves, and which are other nodes'."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from ckptsync.base import paths
from ckptsync.detect.model import Save
from ckptsync.disk.scan import Stamp
from ckptsync.errors import Damaged
from ckptsync.format.manifest import Member
from ckptsync.format.pointer import Entry, StoredTrainerPointer
from ckptsync.format.run import Run
from ckptsync.history.pointer_store import History
from ckptsync.history.repository import Repository
from ckptsync.workspace.borrowed import Borrowed, BorrowedFiles
from ckptsync.workspace.group import Group
from ckptsync.workspace.workspace import ScanResult, Workspace


async def parts_on_disk(history: History, group: Group, scanned: ScanResult, saves: Iterable[Save]) -> dict[str, Entry]:
    """For each save on disk, the commit that has all of its files, whichever nodes they came from."""
    run, nodes, found = history.found, scanned.scan.nodes, dict[str, Entry]()
    if run is None:
        return found
    for save in saves:
        files = [path for path in save.files if nodes[path].kind == "file"]
        beside = (
            entry for entry in run.newest_by_name.values() if (entry.series, entry.step) == (save.series, save.step)
        )
        if not files or (entry := run.newest_by_name.get(save.path) or next(beside, None)) is None:
            continue
        with suppress(Damaged):
            members = (await history.manifest(entry)).view(group.rank)
            stamps = {member.path: member.stamp for member in members}
            if all(stamps.get(path) == nodes[path].stamp for path in files):
                found[save.path] = entry
    return found


async def left_behind(repo: Repository, workspace: Workspace, run: Run, borrowed: Borrowed) -> list[str]:
    """The borrowed files that are still as they came, under a name that has been saved again without them."""
    disk, root = repo.runtime.disk, workspace.root

    def stamp(path: str) -> Stamp | None:
        node = disk.node(f"{root}/{path}")
        return node.stamp if node and node.kind == "file" else None

    def of_one_name(names: list[str], members: list[Member]) -> list[str]:
        stamps = {member.path: member.stamp for member in members if member.kind == "file"}
        is_rewritten = any(stamp(path) not in (None, stored) for path, stored in stamps.items())
        return [path for path in names if stamp(path) == borrowed[path] and (is_rewritten or path not in stamps)]

    by_name = defaultdict(list)
    for path in borrowed:
        if name := next((parent for parent in paths.parents(path) if parent in run.newest_by_name), None):
            by_name[name].append(path)
    found = []
    for name, names in by_name.items():
        with suppress(Damaged):
            members = (await repo.history.manifest(run.newest_by_name[name])).view(workspace.group.rank)
            found += await repo.runtime.offload(partial(of_one_name, names, members))
    return found


async def borrowed_from(
    repo: Repository, workspace: Workspace, entries: Iterable[Entry], pointers: Iterable[StoredTrainerPointer]
) -> dict[str, tuple[int, int]]:
    borrowed: set[str] = set()
    files: list[Member] = []
    for entry in entries:
        with suppress(Damaged):
            manifest = await repo.history.manifest(entry)
            own = {member.path for member in workspace.group.own(manifest)}
            borrowed.update(each.path for each in manifest.files if each.kind != "dir" and each.path not in own)
            # With the disks cut otherwise, this one's trainer writes such files itself, perhaps with the same bytes.
            if manifest.nodes == len(workspace.group.others) + 1:
                files += (each for each in manifest.files if each.kind == "file" and each.path not in own)
    workspace.state.cache("borrowed", BorrowedFiles(files=tuple(files)))
    if workspace.group.share != "whole":
        names = set(map(paths.name, borrowed))
        # Node 0 must see its own tracker, or it would finish the next save by quiet, with others still writing.
        borrowed.update(
            each.path for each in pointers if workspace.group.rank or paths.name(each.text.strip()) in names
        )

    def stamps() -> dict[str, tuple[int, int]]:
        nodes = {path: repo.runtime.disk.node(f"{workspace.root}/{path}") for path in sorted(borrowed)}
        return {path: node.stamp for path, node in nodes.items() if node}

    return await repo.runtime.offload(stamps)
