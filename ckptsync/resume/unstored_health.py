"""For `--healthy`: a save that is newer than all that is stored has not been scanned yet."""

from collections.abc import Iterable
from functools import partial

from ckptsync.base.paths import shown
from ckptsync.base.tasks import each
from ckptsync.detect.model import Save
from ckptsync.disk.scan import Scan
from ckptsync.errors import CkptsyncError
from ckptsync.history.health import assess
from ckptsync.history.repository import Repository
from ckptsync.transfer.examination import Examination
from ckptsync.transfer.jobs import Source, SourceChanged


async def why_unhealthy(repo: Repository, scan: Scan, saves: Iterable[Save]) -> str | None:
    for save in saves:
        files = (path for path in save.files if scan.nodes[path].kind == "file")
        sources = {path: Source(f"{scan.root}/{path}", scan.nodes[path].stamp_on_disk) for path in files}
        examination = Examination(repo.runtime, repo.mover, save.path)
        try:
            await examination.read_indexes(sources)
            await each(sources, partial(_scan, examination, sources))
        except SourceChanged:
            raise CkptsyncError(f"{shown(save.path)} is changing; stop the trainer, and then resume") from None
        health = await assess(repo.history, examination.with_others({}), save.series)
        if health.state == "unhealthy":
            return f"{shown(save.path)} is unhealthy: {health.why}"
    return None


async def _scan(examination: Examination, sources: dict[str, Source], path: str) -> None:
    await examination.finish(path, await examination.begin(path, sources[path]))
