"""The ids that the saves under way will commit under. An upload needs its id from the start, for its key and label."""

from collections.abc import Container, Iterable
from itertools import islice
from typing import Final

from ckptsync.detect.follower import has_counterpart_among
from ckptsync.format.messages import Coming
from ckptsync.history.repository import Repository

_MOST_COMING: Final = 32
_MOST_TAKEN: Final = 64


class ComingSaves:
    """Node 0 draws the ids. Every other node is told of them, with node 0's offers."""

    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self.all: tuple[Coming, ...] = ()

    def of(self, path: str) -> Coming | None:
        """By this node's name for the save. Files side by side differ by the rank in their names."""
        found = next((each for each in self.all if each.path == path), None)
        if found or self._repo.history.member is None:
            return found
        is_counterpart = has_counterpart_among([path])
        return next((each for each in self.all if is_counterpart(each.path)), None)

    def has(self, save_id: str) -> bool:
        return any(each.id == save_id for each in self.all)

    def draw(self, paths: Iterable[str], lasting: Container[str]) -> None:
        """Gives the first of `paths` an id each. Of all other saves, only the `lasting` keep theirs."""
        wanted = dict.fromkeys(islice(paths, _MOST_COMING))
        kept = {each.path: each for each in self.all if each.path in wanted or each.path in lasting}
        epoch = self._repo.history.run.pointer.epoch
        for path in [path for path in wanted if path not in kept]:
            kept[path] = Coming(id=f"{epoch}-{self._repo.runtime.token()}", path=path)
        self.all = tuple(kept.values())[-2 * _MOST_COMING :]

    def take(self, save: Coming, path: str) -> bool:
        """Node 0 has a large file of that name. Gives whether that is news."""
        if path in save.taken or len(save.taken) >= _MOST_TAKEN:
            return False
        self.all = tuple(each.but(taken=(*each.taken, path)) if each.id == save.id else each for each in self.all)
        return True

    def claim(self, save_id: str) -> None:
        """No other save can have it after this."""
        self.all = tuple(each for each in self.all if each.id != save_id)
