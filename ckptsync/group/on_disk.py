"""At a resume: which files on one node's disk are parts of committed saves, and which are other nodes'."""

from collections.abc import Iterable
from contextlib import suppress

from ckptsync.errors import Damaged
from ckptsync.protocol.pointer import Entry
from ckptsync.session import Look, Session


async def parts_on_disk(session: Session, look: Look) -> dict[str, Entry]:
    """For each save on disk, the commit that has all of its files, whichever nodes they came from."""
    run, nodes, found = session.ledger.found, look.scan.nodes, dict[str, Entry]()
    if run is None:
        return found
    for save in look.survey.saves:
        files = [path for path in save.files if nodes[path].kind == "file"]
        beside = (entry for entry in run.owners.values() if (entry.series, entry.step) == (save.series, save.step))
        if not files or (entry := run.owners.get(save.path) or next(beside, None)) is None:
            continue
        with suppress(Damaged):
            members = (await session.ledger.manifest(entry)).view(session.group.rank)
            stamps = {member.path: member.stamp for member in members}
            if all(stamps.get(path) == nodes[path].stamp for path in files):
                found[save.path] = entry
    return found


async def borrowed_from(
    session: Session, entries: Iterable[Entry], pointers: Iterable[str]
) -> dict[str, tuple[int, int]]:
    paths = set(pointers)
    for entry in entries:
        with suppress(Damaged):
            manifest = await session.ledger.manifest(entry)
            own = {member.path for member in session.group.own(manifest)}
            paths.update(member.path for member in manifest.files if member.kind != "dir" and member.path not in own)

    def stamps() -> dict[str, tuple[int, int]]:
        nodes = {path: session.world.disk.node(f"{session.root}/{path}") for path in sorted(paths)}
        return {path: node.stamp for path, node in nodes.items() if node}

    return await session.world.offload(stamps)
