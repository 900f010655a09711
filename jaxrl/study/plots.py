"""Pictures of a study. Each function gives Matplotlib's axes, to change or to save."""

import collections
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from jaxrl.core.errors import InputError, unknown
from jaxrl.study.curves import summarised
from jaxrl.study.results import Results

_MOST_NAMED, _MOST_DRAWN, _MOST_TICKS, _MOST_ANNOTATED = 10, 300, 12, 100


def plain(value: Any) -> str:
    """Text that Matplotlib will not read as mathematics."""
    return f"{value:.4g}" if isinstance(value, float) else str(value).replace("$", r"\$")


def new_axes(ax: Axes | None) -> Axes:
    ax = ax or plt.subplots(figsize=(6.4, 4), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _label(study: Results, config: int) -> str:
    return ", ".join(f"{name}={plain(study.summary[name][config])}" for name in study.varied)


def _legend(ax: Axes, hidden: int) -> None:
    """A long one goes underneath, where it hides nothing."""
    if count := len(ax.get_legend_handles_labels()[0]):
        title = f"the best {_MOST_NAMED} of {hidden + _MOST_NAMED:,}" if hidden > 0 else None
        below: dict[str, Any] = {
            "loc": "upper center",
            "bbox_to_anchor": (0.5, -0.18),
            "ncols": 2,
            "fontsize": "x-small",
        }
        ax.legend(frameon=False, title=title, title_fontsize="small", **below if count > 6 else {"fontsize": "small"})


def curves(study: Results, metric: str = "online_return", ax: Axes | None = None) -> Axes:
    """Means with 95% bands, or for losses and errors medians with quartiles. The best ten are named."""
    if metric not in study.curves:
        raise unknown("metric", metric, study.curves)
    ax, marks, ranking = new_axes(ax), study.run_options.budget.marks, study.ranking
    others = ranking[_MOST_NAMED :: 1 + len(ranking) // _MOST_DRAWN]
    shown = np.concatenate([np.sort(ranking[:_MOST_NAMED]), others])
    centre, low, high = summarised(study, metric, shown)
    for row, config in enumerate(shown):
        known = np.isfinite(centre[row])
        if row >= _MOST_NAMED:
            ax.plot(marks[known], centre[row, known], color="0.85", linewidth=0.6, zorder=1)
            continue
        diverged = f" ({count:,} diverged)" if (count := study.summary["diverged"][config]) else ""
        (line,) = ax.plot(
            marks[known],
            centre[row, known],
            marker="o" if known.sum() == 1 else "",
            label=_label(study, config) + diverged,
        )
        ax.fill_between(marks[known], low[row, known], high[row, known], color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set(xlabel=f"{study.run_options.budget.unit}s", ylabel=plain(metric.replace("_", " ")))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    _legend(ax, len(ranking) - _MOST_NAMED)
    return ax


def _column(study: Results, name: str, allowed: list[str]) -> list[Any]:
    if name not in allowed:
        raise unknown("column", name, allowed)
    return list(study.summary[name])


def _spans_decades(values: list[Any]) -> bool:
    return (
        not any(isinstance(value, str | bool) for value in values)
        and 0 < 20 * min(values) <= max(values)
        and np.median(values) < 0.25 * max(values)
    )


def sensitivity(study: Results, field: str, metric: str = "return", ax: Axes | None = None) -> Axes:
    """A column of the table along one field: a line for each setting of the other axes, or points for a sample."""
    ax, along = new_axes(ax), _column(study, field, study.space.names)
    scores = np.array(_column(study, metric, list(study.summary)), float)
    low, high = (np.asarray(study.summary.get(f"{metric}_{end}", scores), float) for end in ("low", "high"))
    position, axis = next((at, axis) for at, axis in enumerate(study.space.axes) if field in axis.columns)
    lines = np.moveaxis(np.arange(len(scores)).reshape(study.space.shape), position, -1).reshape(-1, len(axis))
    numeric, sampled = (
        not any(isinstance(value, str | bool) for value in along),
        len(axis.columns) > 1 or axis.name != field,
    )
    places = np.argsort(study.ranking)[lines].min(axis=1).argsort()
    for rank, line in enumerate(lines[places[:_MOST_DRAWN]]):
        line = line[np.argsort([along[at] for at in line])] if numeric else line
        x = [along[at] if numeric else plain(along[at]) for at in line]
        if rank >= _MOST_NAMED:
            ax.plot(x, scores[line], color="0.85", linewidth=0.6, zorder=1)
            continue
        label = ", ".join(
            f"{name}={plain(study.summary[name][line[0]])}" for name in study.varied if name not in axis.columns
        )
        errors = (
            np.abs([scores[line] - low[line], high[line] - scores[line]]) if f"{metric}_low" in study.summary else None
        )
        ax.errorbar(
            x,
            scores[line],
            errors,
            marker="o",
            markersize=4,
            linestyle="-" if numeric and not sampled else "",
            elinewidth=0.8,
            label=label or None,
        )
    ax.set(xlabel=field, ylabel=metric.replace("_", " "))
    if _spans_decades(along):
        ax.set_xscale("log")
    _legend(ax, len(lines) - _MOST_NAMED)
    return ax


def heatmap(study: Results, x: str, y: str, metric: str = "return", ax: Axes | None = None) -> Axes:
    """A column of the table over two fields. Where others vary too, each cell shows its best configuration.

    If those others include the task, it shows the mean over the tasks of each one's best.
    """
    columns, rows = (_column(study, name, study.space.names) for name in (x, y))
    ax, scores = new_axes(ax), np.array(_column(study, metric, list(study.summary)), float)
    if x == y:
        raise InputError("A heat map needs two different fields.")
    if any(x in axis.columns and y in axis.columns for axis in study.space.axes):
        best_last = study.ranking[::-1]
        picture: Any = ax.scatter(np.take(columns, best_last), np.take(rows, best_last), c=scores[best_last])
        ax.set(**{f"{side}scale": "log" for side, values in (("x", columns), ("y", rows)) if _spans_decades(values)})
    else:
        across, up = ({value: at for at, value in enumerate(dict.fromkeys(values))} for values in (columns, rows))
        best_of_tasks = collections.defaultdict[tuple[int, int], dict[int, float]](dict)
        for config in study.ranking[::-1]:
            best_of_tasks[up[rows[config]], across[columns[config]]][study.tasks.numbers[config]] = scores[config]
        cells = np.full((len(up), len(across)), np.nan)
        for cell, bests in best_of_tasks.items():
            cells[cell] = sum(map(float, bests.values())) / len(bests)
        picture = ax.imshow(np.ma.masked_invalid(cells), origin="lower", aspect="auto")
        for set_ticks, values in (ax.set_xticks, list(across)), (ax.set_yticks, list(up)):
            every = 1 + len(values) // _MOST_TICKS
            set_ticks(range(0, len(values), every), list(map(plain, values[::every])), fontsize="small")
        for (row, column), score in np.ndenumerate(cells) if cells.size <= _MOST_ANNOTATED else ():
            dark = np.isfinite(score) and picture.norm(score) < 0.5
            ax.text(
                column,
                row,
                f"{score:.3g}",
                ha="center",
                va="center",
                fontsize="small",
                color="white" if dark else "black",
            )
    ax.figure.colorbar(picture, ax=ax, label=metric.replace("_", " "))
    ax.set(xlabel=x, ylabel=y)
    return ax
