"""Pictures of a study. Each function gives Matplotlib's axes, to change or to save."""

import collections
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.ticker import EngFormatter

from jaxrl.core.errors import InputError, unknown
from jaxrl.core.metrics import ONLINE_RETURN
from jaxrl.study.curves import summarised
from jaxrl.study.results import Results

# The best lines get a colour and a place in the legend. The others are grey, and only about _MAX_LINES are drawn.
_MAX_NAMED = 10
_MAX_LINES = 300
_MAX_LEGEND_ENTRIES_INSIDE = 6
_MAX_TICKS = 12
_MAX_ANNOTATED_CELLS = 100


def _as_text(value: object) -> str:
    """Text that Matplotlib will not read as mathematics."""
    return f"{value:.4g}" if isinstance(value, float) else str(value).replace("$", r"\$")


def _prepare_axes(ax: Axes | None) -> Axes:
    """These axes, or new ones, in the style of all the pictures."""
    if ax is None:
        _, ax = plt.subplots(figsize=(6.4, 4), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _label(study: Results, config: int, fields: list[str]) -> str:
    return ", ".join(f"{name}={_as_text(study.summary[name][config])}" for name in fields)


def _add_legend(ax: Axes, line_count: int) -> None:
    """A long legend goes underneath, where it hides nothing. `line_count` includes the lines that are not named."""
    handles, _ = ax.get_legend_handles_labels()
    if not handles:
        return
    title = f"the best {_MAX_NAMED} of {line_count:,}" if line_count > _MAX_NAMED else None
    layout: dict[str, Any] = {"fontsize": "small"}
    if len(handles) > _MAX_LEGEND_ENTRIES_INSIDE:
        layout = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.18), "ncols": 2, "fontsize": "x-small"}
    ax.legend(frameon=False, title=title, title_fontsize="small", **layout)


def _draw_grey_line(ax: Axes, x: np.ndarray | list[Any], y: np.ndarray) -> None:
    ax.plot(x, y, color="0.85", linewidth=0.6, zorder=1)


def curves(study: Results, metric: str = ONLINE_RETURN.name, ax: Axes | None = None) -> Axes:
    """Means with 95% bands, or medians with quartiles, as the metric declares. The best ten are named."""
    if metric not in study.curves:
        raise unknown("metric", metric, study.curves)
    ax = _prepare_axes(ax)
    budget = study.run_options.budget
    report_times = budget.marks
    ranking = study.ranking
    named_configs = np.sort(ranking[:_MAX_NAMED])
    stride = 1 + len(ranking) // _MAX_LINES
    configs = np.concatenate([named_configs, ranking[_MAX_NAMED::stride]])
    centre, low, high = summarised(study, metric, configs)
    for row, config in enumerate(configs):
        is_finite = np.isfinite(centre[row])
        times = report_times[is_finite]
        if row >= _MAX_NAMED:
            _draw_grey_line(ax, times, centre[row, is_finite])
            continue
        label = _label(study, config, study.varied)
        if diverged := study.summary["diverged"][config]:
            label += f" ({diverged:,} diverged)"
        elif not len(times):  # Another agent of the study has this metric.
            continue
        marker = "o" if len(times) == 1 else ""  # A line of one point would not show.
        (line,) = ax.plot(times, centre[row, is_finite], marker=marker, label=label)
        ax.fill_between(
            times, low[row, is_finite], high[row, is_finite], color=line.get_color(), alpha=0.2, linewidth=0
        )
    ax.set(xlabel=f"{budget.unit}s", ylabel=_as_text(metric.replace("_", " ")))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    _add_legend(ax, len(ranking))
    return ax


def _column(study: Results, name: str, allowed: list[str]) -> list[Any]:
    """A column of the study's table: a value for each configuration."""
    if name not in allowed:
        raise unknown("column", name, allowed)
    return list(study.summary[name])


def _is_numeric(values: list[Any]) -> bool:
    return not any(isinstance(value, str | bool) for value in values)


def _suits_log_scale(values: list[Any]) -> bool:
    """Whether they are positive, span a factor of 20, and would crowd the low end of a linear scale."""
    return _is_numeric(values) and 0 < 20 * min(values) <= max(values) and np.median(values) < 0.25 * max(values)


def _lines_along(study: Results, axis_index: int) -> np.ndarray:
    """The configurations as [line, point], where only one axis varies along a line. The best line comes first."""
    shape = study.space.shape
    configs = np.arange(np.prod(shape)).reshape(shape)
    lines = np.moveaxis(configs, axis_index, -1).reshape(-1, shape[axis_index])
    ranks = np.argsort(study.ranking)
    best_rank_on_line = ranks[lines].min(axis=1)
    return lines[best_rank_on_line.argsort()]


def sensitivity(study: Results, field: str, metric: str = "return", ax: Axes | None = None) -> Axes:
    """A column of the table along one field: a line for each setting of the other axes, or points for a sample."""
    ax = _prepare_axes(ax)
    field_values = _column(study, field, study.space.names)
    scores = np.array(_column(study, metric, list(study.summary)), float)
    low = np.asarray(study.summary.get(f"{metric}_low", scores), float)
    high = np.asarray(study.summary.get(f"{metric}_high", scores), float)
    has_interval = f"{metric}_low" in study.summary
    axis_index = next(index for index, axis in enumerate(study.space.axes) if field in axis.columns)
    axis = study.space.axes[axis_index]
    other_fields = [name for name in study.varied if name not in axis.columns]
    is_numeric = _is_numeric(field_values)
    is_sampled_or_paired = len(axis.columns) > 1 or axis.name != field
    linestyle = "-" if is_numeric and not is_sampled_or_paired else ""
    lines = _lines_along(study, axis_index)
    for rank, configs in enumerate(lines[:_MAX_LINES]):
        if is_numeric:
            configs = configs[np.argsort([field_values[config] for config in configs])]
            x = [field_values[config] for config in configs]
        else:
            x = [_as_text(field_values[config]) for config in configs]
        y = scores[configs]
        if rank >= _MAX_NAMED:
            _draw_grey_line(ax, x, y)
            continue
        label = _label(study, configs[0], other_fields)
        errors = np.abs([y - low[configs], high[configs] - y]) if has_interval else None
        ax.errorbar(x, y, errors, marker="o", markersize=4, linestyle=linestyle, elinewidth=0.8, label=label or None)
    ax.set(xlabel=field, ylabel=metric.replace("_", " "))
    if _suits_log_scale(field_values):
        ax.set_xscale("log")
    _add_legend(ax, len(lines))
    return ax


def heatmap(study: Results, x: str, y: str, metric: str = "return", ax: Axes | None = None) -> Axes:
    """A column of the table over two fields. Where others vary too, each cell shows its best configuration.

    If those others include the task, it shows the mean over the tasks of each one's best.
    """
    x_values = _column(study, x, study.space.names)
    y_values = _column(study, y, study.space.names)
    ax = _prepare_axes(ax)
    scores = np.array(_column(study, metric, list(study.summary)), float)
    if x == y:
        raise InputError("A heat map needs two different fields.")
    # Fields that were sampled or paired together do not form a grid.
    if any(x in axis.columns and y in axis.columns for axis in study.space.axes):
        colours = _draw_points(ax, study, x_values, y_values, scores)
    else:
        colours = _draw_cells(ax, study, x_values, y_values, scores)
    ax.figure.colorbar(colours, ax=ax, label=metric.replace("_", " "))
    ax.set(xlabel=x, ylabel=y)
    return ax


def _draw_points(
    ax: Axes, study: Results, x_values: list[Any], y_values: list[Any], scores: np.ndarray
) -> ScalarMappable:
    """A point for each configuration, with the best on top."""
    best_last = study.ranking[::-1]
    points = ax.scatter(np.take(x_values, best_last), np.take(y_values, best_last), c=scores[best_last])
    if _suits_log_scale(x_values):
        ax.set_xscale("log")
    if _suits_log_scale(y_values):
        ax.set_yscale("log")
    return points


def _draw_cells(
    ax: Axes, study: Results, x_values: list[Any], y_values: list[Any], scores: np.ndarray
) -> ScalarMappable:
    """A cell for each pair of values, coloured by the mean over the tasks of its best configuration's score."""
    column_of = {value: column for column, value in enumerate(dict.fromkeys(x_values))}
    row_of = {value: row for row, value in enumerate(dict.fromkeys(y_values))}
    best_scores: dict[tuple[int, int], dict[int, float]] = collections.defaultdict(dict)
    # From worst to best, so that the best is written last.
    for config in study.ranking[::-1]:
        cell = row_of[y_values[config]], column_of[x_values[config]]
        task = study.tasks.numbers[config]
        best_scores[cell][task] = float(scores[config])
    cells = np.full((len(row_of), len(column_of)), np.nan)
    for cell, by_task in best_scores.items():
        cells[cell] = sum(by_task.values()) / len(by_task)
    image = ax.imshow(np.ma.masked_invalid(cells), origin="lower", aspect="auto")
    ax.set_xticks(*_ticks(list(column_of)), fontsize="small")
    ax.set_yticks(*_ticks(list(row_of)), fontsize="small")
    if cells.size <= _MAX_ANNOTATED_CELLS:
        for (row, column), score in np.ndenumerate(cells):
            is_dark = np.isfinite(score) and image.norm(score) < 0.5  # type: ignore[operator]
            colour = "white" if is_dark else "black"
            ax.text(column, row, f"{score:.3g}", ha="center", va="center", fontsize="small", color=colour)
    return image


def _ticks(values: list[Any]) -> tuple[range, list[str]]:
    """The positions and the labels of evenly spaced values, few enough to read."""
    stride = 1 + len(values) // _MAX_TICKS
    return range(0, len(values), stride), [_as_text(value) for value in values[::stride]]
