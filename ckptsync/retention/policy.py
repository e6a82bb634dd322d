"""Every reason to keep a checkpoint. One that has none may be deleted. No I/O."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Final, Self

from ckptsync.base import paths
from ckptsync.base.paths import shown
from ckptsync.detect.names import parent
from ckptsync.detect.numbers import has_time, has_unknown_label, unexplained_numbers
from ckptsync.format.pointer import Entry
from ckptsync.format.run import Run
from ckptsync.history.choose import best_first
from ckptsync.settings import RetentionSettings
from ckptsync.settings.values import Best

SAVES_KEPT_OF_A_NAME: Final = 3

Reasons = dict[str, list[str]]
"""By id. A checkpoint that is not among the keys has none."""
_Found = Iterator[tuple[Entry, str]]


@dataclass(frozen=True)
class Policy:
    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: tuple[Best, ...] = ()
    wait_for: tuple[str, ...] = ()
    saves_of_a_name: int | None = SAVES_KEPT_OF_A_NAME
    """For a series that no rule can rank. None keeps them all."""

    @classmethod
    def of(cls, settings: RetentionSettings) -> Self:
        return cls(settings.keep_last, settings.keep_every, settings.keep_best, settings.wait_for)

    @property
    def has_rules(self) -> bool:
        return bool(self.keep_last or self.keep_every or self.keep_best)

    def unknown_metrics(self, run: Run) -> list[str]:
        return [rule.metric for rule in self.keep_best if not any(rule.metric in each.metrics for each in run.entries)]


@dataclass(frozen=True)
class References:
    """What names a checkpoint, beyond what the pointer says itself."""

    pointers: Mapping[str, str] = field(default_factory=dict)
    """By id, a trainer pointer that names it."""
    links: Mapping[str, Collection[str]] = field(default_factory=dict)
    """By id, `Entry.links` of the checkpoints of format 1."""


def reasons_to_keep(run: Run, policy: Policy, references: References | None = None) -> Reasons:
    references = references or References()
    reasons: Reasons = defaultdict(list)
    add = partial(_add, reasons)
    add(_tagged(run.tagged))
    add(_whatever_the_rules(run, policy))
    series = defaultdict(list)
    for entry in run.oldest_first:
        series[entry.continues or entry.series].append(entry)
    for saves in series.values():
        add(_by_rules(run, saves, policy))
        add(_highest(saves))
        # A trainer that diverges and then starts from step 0 by mistake saves healthy checkpoints again.
        sound = [entry for entry in saves if not run.unhealthy_part(entry)]
        if len(sound) < len(saves):
            add((entry, "it has the highest step that is not unhealthy") for entry, _ in _highest(sound))
        add(_before_the_trouble(run, _live(saves), policy.keep_last or SAVES_KEPT_OF_A_NAME))
        add(_perhaps_several_models(saves))
    add((run.by_id[save_id], f"{shown(name)} names it") for save_id, name in references.pointers.items())
    return _with_what_they_need(run, reasons, references)


def kept_by_tag(run: Run, tag: str, references: References) -> Collection[str]:
    """The ids of its checkpoint, and of all that a restore of that needs."""
    reasons: Reasons = defaultdict(list)
    _add(reasons, _tagged({tag: run.tagged[tag]}))
    return _with_what_they_need(run, reasons, references, heirs=False).keys()


def _tagged(tagged: Mapping[str, Entry]) -> _Found:
    yield from ((entry, f"it is tagged {tag}") for tag, entry in tagged.items())


def _add(reasons: Reasons, found: Iterable[tuple[Entry, str]]) -> None:
    for entry, reason in list(found):
        if reason not in reasons[entry.id]:
            reasons[entry.id].append(reason)


def _with_what_they_need(run: Run, reasons: Reasons, references: References, *, heirs: bool = True) -> Reasons:
    add = partial(_add, reasons)
    add(_rest_of_their_saves(run, [run.by_id[save_id] for save_id in reasons]))
    # One level only: each of Ray's checkpoints names the one before it, and none would ever go.
    for entry in [run.by_id[save_id] for save_id in reasons]:
        add(
            (run.newest_by_name[path], f"the state of {shown(entry.path)} names it")
            for path in entry.needs
            if path in run.newest_by_name
        )
    kept = [run.by_id[save_id] for save_id in reasons]
    for entry in kept:
        links = references.links.get(entry.id, entry.links or ())
        found = [
            (run.newest_by_name[path], f"{shown(entry.path)} links to it")
            for path in links
            if path in run.newest_by_name
        ]
        # Or the name would fall back to a save that the trainer has replaced.
        if heirs and run.newest_by_name[entry.path].id not in reasons:
            found.append((run.newest_by_name[entry.path], "an older save of its name is kept"))
        kept += {other.id: other for other, _ in found if other.id not in reasons}.values()
        add(found)
    return dict(reasons)


def expired(run: Run, reasons: Reasons) -> list[Entry]:
    """Oldest first."""
    return [entry for entry in run.oldest_first if entry.id not in reasons]


def _whatever_the_rules(run: Run, policy: Policy) -> _Found:
    if run.latest:
        yield run.latest, "it is the latest"
    heads = {each.continues or each.series: each for each in _live(run.live)}
    yield from ((head, "it is the newest of its series") for head in heads.values() if head != run.latest)
    held = (entry for entry in run.live if entry.held and (not run.latest or entry.rank > run.latest.rank))
    yield from ((entry, "the rest of its save may yet come") for entry in {each.series: each for each in held}.values())
    if base := run.by_id.get(run.pointer.base or ""):
        yield base, "the run last resumed from it"
    # The metric may be misspelt, and the best checkpoint would be gone before anyone noticed.
    for metric in policy.unknown_metrics(run):
        yield from ((entry, f"no checkpoint has the metric {metric!r} yet") for entry in run.entries)
    # An abandoned checkpoint is never delivered to an evaluator, so none is waited for.
    for name in policy.wait_for:
        awaited = (entry for entry in run.settled.live if entry.acks.get(name) not in ("done", "skipped"))
        yield from ((entry, f"--wait-for {shown(name)}") for entry in awaited)


def _rest_of_their_saves(run: Run, kept: Iterable[Entry]) -> _Found:
    """Without them a rollback would give a directory that never was."""
    written_over: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in _live(run.live):
        if not any(map(str.isdigit, paths.name(entry.path))):
            written_over[parent(entry.path)][entry.path].append(entry)
    for entry in (entry for entry in kept if entry.point or entry.lead):
        lead, *_ = own = run.whole_save(entry)
        yield from ((other, f"it was saved with {shown(entry.path)}") for other in own if other is not entry)
        named = (run.newest_by_name.get(path) for path in (lead.point.kept if lead.point else ()))
        yield from ((other, f"the trainer kept it beside {shown(lead.path)}") for other in named if other)
        others = [saves for path, saves in written_over[parent(lead.path)].items() if all(path != o.path for o in own)]
        cutoff = run.cutoff(lead) if others and not entry.abandoned else None
        for saves in others:
            if cutoff and (count := bisect_left(saves, cutoff, key=lambda each: each.order)):
                yield saves[count - 1], f"it stood beside {shown(lead.path)}"


def _before_the_trouble(run: Run, saves: Sequence[Entry], count: int) -> _Found:
    """A healthy save ends the trouble, unless a person has said that it began: a loss spike leaves all finite."""
    sound: list[Entry] = []
    last_healthy: list[Entry] = []
    lasting: list[tuple[Entry, list[Entry]]] = []
    marked: list[tuple[Entry, list[Entry]]] = []
    for before, entry in zip((None, *saves), saves, strict=False):
        if (bad := run.unhealthy_part(entry)) is None:
            sound.append(entry)
            if entry.health_state == "healthy":
                last_healthy, lasting = [entry], []
        elif bad.marked and (before is None or sound[-1:] == [before]):
            marked.append((entry, sound[-count:] + last_healthy))
        elif not lasting:
            lasting.append((entry, sound[-count:] + last_healthy))
    for first, earlier in (*marked, *lasting):
        # Were it to go, nothing might be left to show that the others are needed.
        yield first, "the trouble began with it"
        yield from (
            (entry, f"it is among the last before {shown(first.path)}, which is unhealthy") for entry in earlier
        )


def _highest(saves: Sequence[Entry]) -> _Found:
    reached = [(entry.reach, entry) for entry in _live(saves) if entry.reach]
    highest = max((reach for reach, _ in reached), default=None)
    # Several names at one step are several models, not tries at one, unless they differ by their dates.
    tied = {"" if has_time(paths.name(each.path)) else each.path: each for reach, each in reached if reach == highest}
    yield from ((entry, "it has the highest step of its series") for entry in tied.values())


def _perhaps_several_models(saves: Sequence[Entry]) -> _Found:
    """`teacher_0` and `teacher_1`, or `len_128` and `len_256`. Numbers that count progress soon outgrow both forms."""

    def is_bare(entry: Entry) -> bool:
        name = paths.name(entry.path)
        return unexplained_numbers(name) == (entry.step,) and has_unknown_label(name)

    steps = [entry.step or 0 for entry in saves]
    if (max(steps) < 10 or all(step.bit_count() == 1 for step in steps)) and all(map(is_bare, saves)):
        newest = {entry.path: entry for entry in _live(saves)}
        yield from ((entry, "the number in its name may not count progress") for entry in newest.values())


def _live(saves: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in saves if not (entry.abandoned or entry.held) and entry.role != "archive"]


def _by_rules(run: Run, series: Sequence[Entry], policy: Policy) -> _Found:
    whole = [entry for entry in series if entry.role != "archive"] or series
    live = [entry for entry in whole if not (entry.abandoned or entry.held)]
    has_steps = policy.keep_every and any(entry.step is not None for entry in live)
    if not (live and (policy.keep_last or has_steps or any(best_first(run, live, rule) for rule in policy.keep_best))):
        yield from _by_default(series, policy.saves_of_a_name)
        return
    if policy.keep_last:
        rule = f"--keep-last {policy.keep_last}"
        yield from _last(live, policy.keep_last, rule)
        yield from ((entry, rule) for entry in whole[-policy.keep_last :])
    # Twice, so that what a rollback left behind neither goes at once nor takes the place of a live save.
    for saves in (live, whole):
        if every := policy.keep_every:
            by_step = {entry.step: entry for entry in saves if entry.step is not None}
            yield from ((entry, f"--keep-every {every}") for step, entry in by_step.items() if step % every == 0)
        for best in policy.keep_best:
            rule = f"--keep-best {shown(best.metric)}:{best.direction}"
            yield from ((entry, rule) for entry in best_first(run, saves, best)[: best.how_many])


def _last(saves: Sequence[Entry], count: int, rule: str) -> _Found:
    """One goes only if it is old by every account: by its place in the run, by its step and by its files' times."""
    last = {entry.id for entry in saves[-count:]}
    yield from ((entry, rule) for entry in saves[-count:])
    by_step = sorted((entry for entry in saves if entry.reach), key=lambda entry: entry.reach or ())
    by_time = sorted(saves, key=lambda entry: min(entry.finished_ns, int(entry.committed_at * 1e9)))
    numbered = (entry for entry in saves if entry.step is not None and not entry.reach)
    by_name = sorted(numbered, key=lambda entry: unexplained_numbers(paths.name(entry.path)))
    for account, ordered in (("its step", by_step), ("its name", by_name), ("its files' times", by_time)):
        doubt = f"its order is in doubt: by {account} it is among the last {count}"
        yield from ((entry, doubt) for entry in ordered[-count:] if entry.id not in last)


def _by_default(series: Sequence[Entry], count: int | None) -> _Found:
    """A checkpoint with a name of its own is kept for ever; of a name that is overwritten, the newest few."""
    names = defaultdict(list)
    for entry in series:
        if count is None or (entry.abandoned and not entry.held):
            yield entry, "no rule applies to its series"
        else:
            names[entry.path].append(entry)
    for saves in names.values():
        yield from _last(saves, count or 0, f"with no rule, the last {count} saves of each name are kept")
