"""Which checkpoints a symlink leads into. Without them, whatever holds the link is not whole."""

import posixpath
from collections.abc import Collection, Iterable

from ckptsync.base import paths
from ckptsync.detect.names import base, is_payload, parent
from ckptsync.detect.side_by_side import key_of


def linked(links: Iterable[tuple[str, str]], own: str, saves: Collection[str]) -> tuple[str, ...]:
    """Of `saves`, by their paths, those other than `own` that the links lead into. A link is its path and its text."""
    targets = {posixpath.normpath(posixpath.join(parent(path), text)) for path, text in links}
    targets = {target for target in targets if not f"{target}/".startswith(f"{own}/")}
    if not targets or own == ".":
        return ()
    at_or_above = {place for target in targets for place in (target, *paths.parents(target))}
    # `optim_100.pt` is stored with `model_100.pt`.
    beside = {(parent(target), key_of(base(target))) for target in targets if is_payload(target)}

    def is_linked(save: str) -> bool:
        # A link to the directory that holds its own checkpoint would keep every other for ever.
        holders = (above for above in paths.parents(save) if not own.startswith(f"{above}/"))
        return save in at_or_above or not targets.isdisjoint(holders) or (parent(save), key_of(base(save))) in beside

    return tuple(sorted(save for save in saves if save != own and is_linked(save)))
