"""How much of the disk the trainer is about to give back. No I/O."""

from typing import Final

_GROWTH_OF_A_SAVE: Final = 1.1


class Footprint:
    """A trainer that rotates has one save more on disk while it writes the next, and then deletes the oldest.

    Counted as taken, those bytes would shrink the pin budget at every save, and no upload would outlast one.
    """

    def __init__(self) -> None:
        self._last = 0
        self._at_rest: int | None = None

    def passing(self, size: int, one_save: int) -> int:
        """`size` is that of all the saves on disk now. If it grows by more than a save, rotation has stopped."""
        is_first_rest = self._at_rest is None and size and size == self._last
        if is_first_rest or (size < self._last and not self._is_half_rotated(size, one_save)):
            self._at_rest = size
        self._last = size
        grown = 0 if self._at_rest is None else size - self._at_rest
        return grown if grown <= one_save * _GROWTH_OF_A_SAVE else 0

    def _is_half_rotated(self, size: int, one_save: int) -> bool:
        """A save is deleted file by file, and a scan that falls between two has not seen the disk at rest."""
        if self._at_rest is None:
            return False
        most = one_save * _GROWTH_OF_A_SAVE
        return size - self._at_rest > most - one_save and self._last - self._at_rest <= most
