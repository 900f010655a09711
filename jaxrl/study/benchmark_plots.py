"""The figures of a benchmark. An agent's colour goes by its place among the agents, as in a study's figures."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxrl.core.errors import unknown
from jaxrl.study.figures import Panels, Target, colour, plain

_TITLES = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}
# In inches.
_ROW_HEIGHT = 0.3


def _draw_intervals(ax: Axes, names: Sequence[str], intervals: np.ndarray, colours: Sequence[Any]) -> None:
    """A row for each name, from the top down. `intervals` is [name, 3]: the estimate, and the ends of its bar."""
    for row, ((estimate, low, high), shade) in enumerate(zip(intervals, colours, strict=True)):
        ax.hlines(row, low, high, color=shade, linewidth=9, alpha=0.45)
        ax.plot(estimate, row, "o", color=shade, markersize=5)
    ax.set_yticks(range(len(names)), list(map(plain, names)))
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.grid(axis="x", color="0.9")
    ax.set_axisbelow(True)


def aggregates(summary: Mapping[str, list[Any]], name: str | None, notes: Sequence[str], target: Target) -> Axes:
    if name is not None and name not in _TITLES:
        raise unknown("aggregate", name, _TITLES)
    names = [name or "iqm"] if name or isinstance(target, Axes) else list(_TITLES)
    agents = summary["agent"]
    titles = [_TITLES[each] + (" (lower is better)" if each == "optimality_gap" else "") for each in names]
    panels = Panels(target, titles, (3.5 if len(names) > 1 else 5, 0.8 + _ROW_HEIGHT * len(agents)))
    for place, (ax, each) in enumerate(zip(panels.axes, names, strict=True)):
        intervals = np.column_stack([summary[each + suffix] for suffix in ("", "_low", "_high")])
        _draw_intervals(ax, agents, intervals, list(map(colour, range(len(agents)))))
        ax.tick_params(labelleft=place % panels.columns == 0)
    panels.label("normalised score")
    return panels.finish(notes)


def profiles(thresholds: np.ndarray, by_agent: Mapping[str, np.ndarray], notes: Sequence[str], target: Target) -> Axes:
    """`by_agent` has the shares and the ends of their intervals, [3, threshold]."""
    panels = Panels(target, [""])
    (ax,) = panels.axes
    order = np.argsort(thresholds)
    legend = {}
    for number, (agent, intervals) in enumerate(by_agent.items()):
        shares, low, high = intervals[:, order]
        (legend[agent],) = ax.plot(thresholds[order], shares, color=colour(number), label=plain(agent))
        ax.fill_between(thresholds[order], low, high, color=colour(number), alpha=0.15, linewidth=0)
    ax.set_ylim(-0.02, 1.02)
    panels.label("normalised score τ", "share of runs that score above τ")
    return panels.finish(notes, legend)


def improvement(
    by_pair: Mapping[tuple[str, str], np.ndarray], agents: Sequence[str], notes: Sequence[str], target: Target
) -> Axes:
    """A row for each pair, in the colour of its first agent."""
    panels = Panels(target, [""], (6.4, 0.7 + _ROW_HEIGHT * len(by_pair)))
    (ax,) = panels.axes
    names = [f"{first} > {second}" for first, second in by_pair]
    _draw_intervals(ax, names, np.array(list(by_pair.values())), [colour(agents.index(first)) for first, _ in by_pair])
    ax.axvline(0.5, color="0.4", linewidth=0.8, linestyle="--")
    ax.set(xlim=(-0.02, 1.02), xticks=np.linspace(0, 1, 5))
    panels.label("probability of improvement")
    meaning = "The chance that a run of the first beats a run of the second on the same task; a tie counts half."
    return panels.finish([meaning, *notes])
