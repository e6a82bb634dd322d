"""A checked draft as the `Save` that the rest of the program sees."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckptsync.detect.draft import Draft
from ckptsync.detect.model import Role, Save, TrainerPointer
from ckptsync.detect.names import base, is_export, parent
from ckptsync.detect.numbers import as_step, guessed_step, metrics_in, stated_step
from ckptsync.detect.pointers import Places
from ckptsync.detect.shape import is_by_product


def describe(draft: Draft) -> Save:
    """Its `needs` and `pointers` are as its layout gave them, until `with_pointers` has seen the other saves."""
    candidate, claim, known = draft.candidate, draft.claim, draft.known
    markers = (marker for part in draft.claims for marker in part.markers if marker in draft.stamps)
    return Save(
        path=candidate.path,
        series=known.series if known else candidate.series,
        step=known.step if known else _step(draft),
        layout=known.layout if known else claim.layout,
        state=draft.state,
        reason=draft.reason,
        files=tuple(sorted(_files(draft))),
        finished_ns=draft.finished_ns,
        markers=tuple(dict.fromkeys(markers)),
        role=role_of(draft),
        pointers=claim.pointers if draft.state == "finished" else (),
        needs=claim.needs,
        metrics={**metrics_in(base(candidate.path)), **claim.metrics},
        expects=_expects(draft),
        vouches=claim.vouches,
        is_marked=claim.signal is not None,
        is_guess=draft.is_guess,
        is_part=claim.is_part,
        is_temporary=claim.is_temporary,
        companions=claim.companions,
        mends=draft.mends,
        lacks_only_state=draft.lacks_only_state,
    )


def with_pointers(saves: Sequence[Save], pointers: Sequence[TrainerPointer], places: Places) -> Iterator[Save]:
    by_save = defaultdict(list)
    for pointer in pointers:
        if pointer.names:
            by_save[pointer.names[0]].append(pointer)
    for save in saves:
        real = by_save.get(save.path, [])
        if not real and not save.pointers and not save.needs:
            yield save
            continue
        on_disk = {pointer.path for pointer in real}
        made = [
            replace(p, mtime_ns=save.finished_ns, names=(save.path,)) for p in save.pointers if p.path not in on_disk
        ]
        needs = (places.find(parent(save.path), text) for text in save.needs)
        yield replace(save, pointers=(*real, *made), needs=tuple(p for p in needs if p and p != save.path))


def _expects(draft: Draft) -> dict[str, int | None] | None:
    lists = [claim.expects for claim in draft.claims if claim.expects is not None]
    return {path: size for each in lists for path, size in each.items()} if lists else None


def _files(draft: Draft) -> set[str]:
    if draft.state != "unfinished":
        return {*draft.files, *_directories(draft)}
    # What follows a stale marker may be an addition or a new save's. Loose, it could overwrite committed bytes.
    rest = (path for path in draft.candidate.files if draft.disk.is_file(path) and not is_by_product(draft.name(path)))
    return {*draft.files, *rest, *draft.candidate.directories} - {""}


def _directories(draft: Draft) -> set[str]:
    """Those that lead to its files, and empty ones. One that holds only what was added later is not its own."""
    disk, tree = draft.disk, draft.candidate.directories
    own = set(tree[:1])
    if len(tree) > 1:
        empty = [path for path in tree if not disk.files(path) and not disk.directories(path)]
        if draft.known:
            empty = [path for path in empty if path and disk.nodes[path].mtime_ns <= draft.finished_ns]
        for path in (*empty, *map(parent, draft.files)):
            while path and path not in own:
                own.add(path)
                path = parent(path)
    return own - {""}


def _step(draft: Draft) -> int | None:
    name = base(draft.candidate.path)
    steps = [draft.claim.step, stated_step(name), *(claim.step for claim in draft.candidate.parts)]
    if draft.state in ("finished", "settling") and not draft.candidate.directories:
        steps += [as_step(verdict.step) for verdict in reversed(draft.verdicts.values())]
    steps.append(guessed_step(name))
    if draft.state in ("finished", "settling") and not any(claim.sized for claim in draft.claims):
        steps += [as_step(verdict.step) for verdict in reversed(draft.verdicts.values())]
    return next((step for step in steps if step is not None), None)


def role_of(draft: Draft) -> Role:
    if draft.known:
        return draft.known.role
    return draft.claim.role or ("export" if is_export(base(draft.candidate.path)) else "resume")
