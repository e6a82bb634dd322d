from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO, Final

from ckptsync.base.paths import shown
from ckptsync.cli.frame import command
from ckptsync.cli.options import Json, RunDir
from ckptsync.errors import UsageError
from ckptsync.settings import DetectionSettings, Settings, names_in

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from ckptsync.detect.model import Detected, Opener, Save
    from ckptsync.disk.scan import Scan

_MOST_SERIES: Final = 20
_MOST_OF_A_SERIES: Final = 3
_MOST_LINES: Final = 12


@command(*names_in(DetectionSettings))
def plan(settings: Settings, run_dir: RunDir, as_json: Json = False) -> None:
    """Show which files count as checkpoints, and why. Touches nothing."""
    import json
    import time

    from ckptsync.detect import Detector
    from ckptsync.detect.model import Context
    from ckptsync.disk.excludes import compile_excludes
    from ckptsync.disk.files import Disk
    from ckptsync.disk.scanner import Scanner
    from ckptsync.workspace.state import run_directory
    from ckptsync.workspace.workspace import rules_of

    root, disk = run_directory(run_dir), Disk()
    if not root.exists():
        raise UsageError(f"{shown(str(root))} does not exist; give the directory that the trainer writes into")

    def opener(path: str) -> "AbstractContextManager[BinaryIO]":
        return disk.open(f"{root}/{path}")

    scan = Scanner(disk, str(root), compile_excludes(settings.exclude)).scan(time.time())
    detected = Detector(rules_of(settings), opener).detect(scan, Context(first_sync=True))
    # What is only settling counts, since a sync would wait for it.
    at_rest = Detector(rules_of(settings), opener).detect(scan, Context(first_sync=True, trainer="stopped"))
    latest = _latest(scan, at_rest, opener, settings.settle)
    print(json.dumps(_document(scan, detected, latest)) if as_json else "\n".join(_lines(scan, detected, latest)))


def _latest(scan: "Scan", detected: "Detected", opener: "Opener", settle: float) -> str | None:
    from ckptsync.detect.model import Ending
    from ckptsync.history.ordering import place_found
    from ckptsync.points.observer import Sight
    from ckptsync.points.tracker import Tracker

    tracker = Tracker(opener, settle, None)
    tracker.update(tracker.look(Sight(scan, detected, 0.0, lambda save: None)), 0.0, None, Ending(), ())
    bursts = {move.path: burst for burst in tracker.bursts for move in burst.saves}
    finished = (save for save in detected.saves if save.state == "finished")
    whole = [save for save in finished if save.path not in bursts or not bursts[save.path].lacks]
    orders = place_found({save.path: save for save in whole}, 0, None, settle)
    newest = max(whole, key=lambda save: (save.role == "resume", orders[save.path], save.step or 0), default=None)
    if newest is None:
        return None
    return bursts[newest.path].lead.path if newest.path in bursts else newest.path


def _files(scan: "Scan", paths: Sequence[str]) -> list[str]:
    return [path for path in paths if scan.nodes[path].kind != "dir"]


def _size(scan: "Scan", paths: Sequence[str]) -> int:
    return sum(scan.nodes[path].size for path in paths if scan.nodes[path].kind == "file")


def _excluded(scan: "Scan") -> list[str]:
    return sorted(path + "/" * (node.kind == "dir") for path, node in scan.excluded.items())


def _document(scan: "Scan", detected: "Detected", latest: str | None) -> dict[str, object]:
    fields = ("path", "series", "step", "layout", "role", "state", "reason", "markers", "needs", "metrics")
    return {
        "latest": latest,
        "checkpoints": [
            {field: getattr(save, field) for field in fields}
            | {"size": _size(scan, save.files), "files": _files(scan, save.files)}
            for save in detected.saves
        ],
        "pointers": [{"path": each.path, "kind": each.kind, "names": each.names} for each in detected.pointers],
        "loose": detected.loose,
        "excluded": _excluded(scan),
        "unreadable": scan.unreadable,
    }


def _lines(scan: "Scan", detected: "Detected", latest: str | None) -> Iterator[str]:
    by_series: dict[str, list[Save]] = {}
    for save in reversed(detected.saves):
        by_series.setdefault(save.series, []).append(save)
    for series, saves in reversed(list(by_series.items())[:_MOST_SERIES]):
        yield f"Series {shown(series)}"
        yield from _series(scan, saves[::-1])
    if len(by_series) > _MOST_SERIES:
        yield f"... and {len(by_series) - _MOST_SERIES} older series; --json lists all"
    pointers = [
        f"{shown(each.path)} -> {shown(each.names[0]) if each.names else 'no checkpoint here, so it is held back'}"
        for each in detected.pointers
    ]
    yield from _section("Trainer pointers, stored only after what they name", pointers)
    yield from _section("Loose files, copied as they change", _loose(scan, detected.loose))
    yield from _section("Excluded", list(map(shown, _excluded(scan))))
    yield from _section("UNREADABLE", [f"{shown(path)}: {cause}" for path, cause in scan.unreadable.items()])
    if latest:
        yield f"`latest` would be {shown(latest)}"
    elif detected.saves:
        yield "No checkpoint is finished."
    else:
        yield "No checkpoint found. If there is one, name it with --checkpoint-glob or --marker."


def _series(scan: "Scan", saves: Sequence["Save"]) -> Iterator[str]:
    """The newest few that are finished, and the newest few that are not."""
    finished = [save.path for save in saves if save.state == "finished"]
    others = [save.path for save in saves if save.state != "finished"]
    chosen = {*finished[-_MOST_OF_A_SERIES:], *others[-_MOST_OF_A_SERIES:]}
    for hidden, what in ((finished[:-_MOST_OF_A_SERIES], "finished"), (others[:-_MOST_OF_A_SERIES], "not finished")):
        if hidden:
            yield f"  ... {len(hidden)} older, {what}; --json lists all"
    for save in saves:
        if save.path in chosen:
            facts = [save.layout, *([] if save.step is None else [f"step {save.step}"]), _amount(scan, save.files)]
            facts += ["a best or final model"] if save.role == "export" else []
            yield f"  {shown(save.path)}  ({', '.join(facts)})"
            yield f"    {save.state}: {shown(save.reason)}"


def _loose(scan: "Scan", paths: Sequence[str]) -> list[str]:
    if len(paths) <= _MOST_LINES:
        return list(map(shown, paths))
    groups = defaultdict(list)
    for path in paths:
        top, slash, _ = path.partition("/")
        groups[f"{top}/" if slash else f"*.{path.rpartition('.')[2]}" if "." in path else path].append(path)
    ordered = sorted(groups.items(), key=lambda group: -_size(scan, group[1]))
    return [f"{shown(name)}  ({_amount(scan, each)})" if each[1:] else shown(each[0]) for name, each in ordered]


def _amount(scan: "Scan", paths: Sequence[str]) -> str:
    from ckptsync.base.units import shown_size

    count = len(_files(scan, paths))
    return f"{count} file{'s' * (count != 1)}, {shown_size(_size(scan, paths))}"


def _section(title: str, lines: Sequence[str]) -> Iterator[str]:
    if lines:
        yield title
    yield from (f"  {line}" for line in lines[:_MOST_LINES])
    if len(lines) > _MOST_LINES:
        yield f"  ... and {len(lines) - _MOST_LINES} more; --json lists all"
