"""What the trainer's last saves were made of, and so what the one under way still lacks."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from ckptsync.format.pointer import Habit

_RECENT: Final = 8
_MOST: Final = 32
_COMPARED: Final = 6


class Lacks(NamedTuple):
    """Roles, by how sure it is that they are still to come."""

    needed: list[str]
    missing_before: list[str]
    """The last save did without them too."""
    likely: list[str]
    pause: float
    """The longest within the saves that had them."""


@dataclass(frozen=True)
class Habits:
    records: tuple[Habit, ...] = ()
    """Oldest first."""

    def plus(self, habit: Habit) -> "Habits":
        """Beyond the last few, two of each kind stay: a file that comes with every hundredth save is not forgotten."""
        records = [*(each for each in self.records if each.began_ns != habit.began_ns), habit]
        seen, kept = Counter[frozenset[str]](), list[Habit]()
        for age, each in enumerate(reversed(records)):
            seen[kind := frozenset(each.roles)] += 1
            if age < _RECENT or seen[kind] <= 2:
                kept.append(each)
        return Habits(tuple(reversed(kept[:_MOST])))

    def without(self, roles: Collection[str]) -> "Habits":
        """For files that have turned out to change between the saves too."""

        def rest(found: Iterable[str]) -> tuple[str, ...]:
            return tuple(role for role in found if role not in roles)

        def cleared(habit: Habit) -> Habit:
            is_affected = any(role in roles for role in habit.files)
            return habit.but(roles=rest(habit.roles), files=rest(habit.files)) if is_affected else habit

        return Habits(tuple(map(cleared, self.records))) if roles else self

    def sure_of(self, roles: Collection[str]) -> "Habits":
        """For files that have come with the save under way too, which may never be finished."""

        def amended(habit: Habit) -> Habit:
            new = tuple(role for role in habit.files if role in roles and role not in habit.sure)
            return habit.but(sure=habit.sure + new) if new else habit

        return Habits((*self.records[:-1], *map(amended, self.records[-1:])))

    def before(self, began_ns: int) -> "Habits":
        return Habits(tuple(each for each in self.records if each.began_ns != began_ns))

    def lacks(self, roles: Sequence[str], checkpoints: Collection[str]) -> Lacks:
        """`roles` are those of a save's members so far, and `checkpoints` those of them that are not small files."""
        here = Counter(roles)
        alike = self._alike(here, checkpoints)[-_COMPARED:]
        lacks = Lacks([], [], [], max((habit.pause for habit in alike), default=0.0))
        for role in dict.fromkeys(role for habit in alike for role in habit.roles if role not in habit.optional):
            had = [habit for habit in alike if habit.roles.count(role) > here[role]]
            had_not = [habit for habit in alike if habit not in had]
            if not had or len(had_not) > 1:
                continue
            is_usual = len(had) > 1 or (role in had[0].sure and not had_not)
            # What comes first would be here by now, unless processes race.
            is_due = role in here or any(_follows(habit, role, here) for habit in had)
            if is_usual and is_due:
                (lacks.missing_before if alike[-1] in had_not else lacks.needed).append(role)
            elif alike[-1] in had and (is_due or is_usual):
                lacks.likely.append(role)
        return lacks

    def usual(self, roles: Sequence[str], checkpoints: Collection[str]) -> set[str]:
        """What every save like this one has had, if there were several."""
        alike = self._alike(Counter(roles), checkpoints)[-_COMPARED:]
        found = [set(habit.roles) - set(habit.optional) for habit in alike]
        return set.intersection(*found) if len(found) > 1 else {role for habit in alike for role in habit.sure}

    def _alike(self, here: Collection[str], checkpoints: Collection[str]) -> list[Habit]:
        known = {role for habit in self.records for role in habit.roles if role in here}
        for wanted in (known | set(checkpoints), set(checkpoints)):
            if found := [habit for habit in self.records if wanted <= set(habit.roles)]:
                return found
        return [habit for habit in self.records if any(role in habit.roles for role in checkpoints)]

    def order_of(self, role: str, other: str) -> set[bool]:
        """For each save that had both, whether `role` came before `other`, after it, or both."""
        orders: set[bool] = set()
        for roles in (habit.roles for habit in self.records if role in habit.roles and other in habit.roles):
            orders.update(at < roles.index(other) for at, each in enumerate(roles) if each == role)
        return orders

    def is_never_empty(self, role: str) -> bool:
        return any(role in habit.files and role not in habit.empty for habit in self.records)

    @property
    def gist(self) -> set[tuple[tuple[str, ...], int]]:
        """Changes only when something has been learnt."""
        times = Counter(habit.roles for habit in self.records)
        kinds = {(roles, nth) for roles, count in times.items() if len(roles) > 1 for nth in range(min(count, 2))}
        return kinds | {((role,), 0) for habit in self.records for role in habit.sure if role in habit.files}

    def pause_with(self, role: str) -> float:
        return max((habit.pause for habit in self.records if role in habit.roles), default=0.0)

    def is_one_more_frequent(self, role: str, other: str) -> bool:
        return abs(sum((role in habit.roles) - (other in habit.roles) for habit in self.records[-_RECENT:])) > 1


def _follows(habit: Habit, role: str, here: Collection[str]) -> bool:
    last = max(at for at, each in enumerate(habit.roles) if each == role)
    return not any(each in here and each not in habit.optional for each in habit.roles[last + 1 :])
