"""The results, as a Markdown table and as a chart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

OURS = "ckptsync"


@dataclass(frozen=True)
class Target:
    text: str
    is_met: Callable[[float, dict[str, float]], bool | None]
    """Given our figure and the peers'. None if the peer that it takes was not run."""


def at_most(limit: float) -> Target:
    return Target(f"≤ {limit:g}", lambda ours, _: ours <= limit)


def at_least(limit: float) -> Target:
    return Target(f"≥ {limit:g}", lambda ours, _: ours >= limit)


def within(factor: float) -> Target:
    return Target(f"≤ {factor:g} x best", lambda ours, peers: ours <= factor * min(peers.values()) if peers else None)


def no_worse_than(peer: str, factor: float = 1) -> Target:
    text = f"≤ {peer}" if factor == 1 else f"≤ {factor:g} x {peer}"
    return Target(text, lambda ours, peers: ours <= factor * peers[peer] if peer in peers else None)


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    figures: dict[str, float]
    target: Target | None = None

    @property
    def verdict(self) -> str:
        peers = {name: figure for name, figure in self.figures.items() if name != OURS}
        is_met = self.target.is_met(self.figures[OURS], peers) if self.target else None
        return "" if is_met is None else "met" if is_met else "**missed**"


def _shown(figure: float) -> str:
    return f"{figure:.0f}" if abs(figure) >= 100 else f"{figure:.1f}" if abs(figure) >= 10 else f"{figure:.2f}"


def table(rows: Sequence[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row.figures))
    lines = [["Case", "Unit", *names, "Target", ""], ["---", "---", *["--:"] * len(names), "---", "---"]]
    for row in rows:
        figures = [_shown(row.figures[name]) if name in row.figures else "" for name in names]
        lines.append([row.title, row.unit, *figures, row.target.text if row.target else "", row.verdict])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = [row for row in rows if len(row.figures) > 1] or rows
    lines = -(-len(rows) // 3)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS, "font.size": 9}):
        figure = Figure(figsize=(12, 1.5 * lines), layout="constrained")
        for number, row in enumerate(rows, 1):
            axes = figure.add_subplot(lines, 3, number, frame_on=False, xticks=[], xmargin=0.15)
            colours = ["#1f6feb" if name == OURS else "#afb8c1" for name in row.figures]
            bars = axes.barh(list(row.figures), list(row.figures.values()), color=colours)
            axes.bar_label(bars, list(map(_shown, row.figures.values())), padding=3)
            axes.set_title(f"{row.title.replace('`', '')} ({row.unit})", loc="left", size=9, weight="bold")
            axes.tick_params(length=0)
            axes.invert_yaxis()
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
