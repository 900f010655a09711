"""Line plots of a study, with a panel for each task.

Each function gives the first panel's axes, whose `figure` holds them all. Given one set of axes as `ax`, it draws all
the tasks there. `where` keeps only the configurations with these values, as in {"slip": 0.2}.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from matplotlib.transforms import Affine2D

from jaxrl.core import display
from jaxrl.core.errors import InputError, unknown
from jaxrl.core.metrics import EPISODES, EVALUATION_RETURN, EXACT_SCORES, ONLINE_RETURN, TRUNCATED_EPISODES
from jaxrl.study import objectives
from jaxrl.study.curves import summarised
from jaxrl.study.figures import Panels, Target, plain
from jaxrl.study.labels import axis_index
from jaxrl.study.layout import Dashes, Layout, Style, ranked_rows, study_notes
from jaxrl.study.results import Results

_MAX_UPRIGHT_CHARACTERS = 30
_MAX_POINTS_WITH_BARS = 64
# Lines that coincide are drawn one inside another, up to this many deep.
_MAX_NESTED_LINES = 3


def seeds_text(study: Results) -> str:
    seeds = display.counted(len(study.run_options.seeds), "seed")
    return seeds if study.complete else f"up to {seeds}"


def _colours_in_use(target: Target) -> int:
    """So that a second study on the same axes gets other colours."""
    return len({str(line.get_color()) for line in target.lines}) if isinstance(target, Axes) else 0


def _draw_faint_line(ax: Axes, x: Sequence[Any] | np.ndarray, y: np.ndarray, style: Style, joined: bool = True) -> None:
    look: dict[str, Any] = {} if joined and len(y) > 1 else {"linestyle": "", "marker": "."}
    ax.plot(x, y, color=style.colour, alpha=0.25, linewidth=0.6, zorder=1, **look)


def _widen_hidden_lines(lines: Sequence[Line2D]) -> None:
    """Agents that all reach the optimum draw the same line, and only the last one drawn would show."""
    values = [dict(np.asarray(line.get_xydata(), float).tolist()) for line in lines]
    for place, line in enumerate(lines):
        later = zip(lines[place + 1 :], values[place + 1 :], strict=True)
        covering = {str(other.get_color()) for other, of_other in later if _coincide(values[place], of_other)}
        depth = min(len(covering - {str(line.get_color())}), _MAX_NESTED_LINES - 1)
        line.set_linewidth(line.get_linewidth() + 2 * depth)
        line.set_markersize(line.get_markersize() + 2.5 * depth)
        line.set_zorder(line.get_zorder() - depth / 100)


def _coincide(first: Mapping[float, float], second: Mapping[float, float]) -> bool:
    """Wherever both lines have a point, each given as y by x."""
    pairs = np.array([(first[x], second[x]) for x in first.keys() & second.keys()]).reshape(-1, 2)
    return len(pairs) > 0 and np.allclose(pairs[:, 0], pairs[:, 1], atol=0, equal_nan=True)


def _legend_entry(style: Style, marker: str, dashes: Dashes) -> Line2D:
    return Line2D([], [], color=style.colour, linestyle=dashes, marker=marker, markersize=4)


def _say_if_empty(ax: Axes) -> None:
    if not any(np.isfinite(np.asarray(line.get_ydata(), float)).any() for line in ax.lines):
        ax.text(0.5, 0.5, "no finite values", transform=ax.transAxes, ha="center", va="center", color="0.5")
        ax.set_yticks([])


def usual_curve(study: Results) -> str:
    """The objective's. Self-play has no online return, and nor has learning without episodes, so then it is another."""
    wanted = objectives.curve_of(study.objective_scores.objective)
    if wanted != ONLINE_RETURN.name:
        return wanted
    if not study.has_curve(wanted) and study.curves[EPISODES.name].any():
        return EVALUATION_RETURN.name
    names = (metric.name for metric in (ONLINE_RETURN, *study.metrics, *EXACT_SCORES, EVALUATION_RETURN))
    return next(filter(study.has_curve, names), wanted)


def curves(
    study: Results, metric: str | None = None, ax: Target = None, *, where: Mapping[str, Any] | None = None
) -> Axes:
    """Means with 95% bands, or medians with quartiles, as the metric declares.

    Args:
        study: its tasks get a panel each.
        metric: a curve's name. By default the objective's.
        ax: the Matplotlib axes to draw on. By default a new figure's.
        where: values of fields. Only the configurations that have them are drawn.
    """
    metric = usual_curve(study) if metric is None else metric
    if metric == EVALUATION_RETURN.name and metric not in study.curves:
        raise InputError(f"This study has no {metric}. Studies saved by earlier releases of jaxrl lack it.")
    if metric not in study.curves:
        raise unknown("metric", metric, study.curves)
    layout = Layout.of(study, ranked_rows(study, where), (), ax)
    styles, style_note = layout.styles(first_colour=_colours_in_use(ax))
    panels = Panels(ax, layout.titles)
    budget = study.run_options.budget
    legend: dict[str, Any] = {}
    notes = [_band_note(study, metric)]
    for panel, panel_rows in zip(panels.axes, layout.rows, strict=True):
        rows = np.intersect1d(panel_rows, list(styles))
        centres, lows, highs = summarised(study, metric, rows)
        named_lines = []
        for row, centre, low, high in zip(rows.tolist(), centres, lows, highs, strict=True):
            style = styles[row]
            is_finite = np.isfinite(centre)
            times = budget.marks[is_finite]
            diverged = study.summary["diverged"][row]
            if style.label is None:
                _draw_faint_line(panel, times, centre[is_finite], style)
            elif len(times) or diverged:  # Otherwise it is another agent of the study that has this metric.
                label = style.label
                if diverged and len(panels.axes) == 1:
                    label += f" ({diverged:,} diverged)"
                marker = style.marker if len(times) == 1 else ""  # A line of one point would not show.
                look = {"color": style.colour, "linestyle": style.dashes, "marker": marker, "label": plain(label)}
                named_lines += panel.plot(times, centre[is_finite], **look)
                panel.fill_between(times, low[is_finite], high[is_finite], color=style.colour, alpha=0.15, linewidth=0)
                legend[label] = _legend_entry(style, marker, style.dashes)
        if np.isinf(highs).any():
            notes.append("Infinite values are not drawn.")
        if budget.reports > 1 and np.isnan(centres[:, :-1]).all() and np.isfinite(centres).any():
            notes.append("Where there are only points, there is a value at the last report alone.")
        _widen_hidden_lines(named_lines)
        _say_if_empty(panel)
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panels.share_x()
    panels.label(f"{budget.unit}s", metric.replace("_", " "))
    return panels.finish([*dict.fromkeys(notes), style_note, *layout.notes, *study_notes(study)], legend)


def _band_note(study: Results, metric: str) -> str:
    if len(study.run_options.seeds) == 1:
        return "Each line is one run."
    if study.metric(metric).over_seeds == "median":
        return f"Lines: the median of {seeds_text(study)}. Bands: from the lower quartile to the upper."
    return f"Lines: the mean of {seeds_text(study)}. Bands: its 95% confidence interval."


class Column(NamedTuple):
    """A column of numbers in a study's table, each [configuration], with words for a figure.

    Attributes:
        errors: the distances to the ends of the interval, [2, configuration], if it has one.
    """

    values: np.ndarray
    errors: np.ndarray | None
    title: str
    meaning: str

    @classmethod
    def of(cls, study: Results, name: str | None) -> "Column":
        """By default the objective."""
        objective = study.objective_scores.objective.name
        if name is None or (name == objective and name not in study.summary):
            name = study.objective_column
        numeric = [each for each, values in study.summary.items() if not isinstance(values[0], str)]
        if name not in numeric:
            raise unknown("column", name, numeric)
        values = np.array(study.summary[name], float)
        errors = None
        if f"{name}_low" in study.summary:
            errors = np.abs([values - study.summary[f"{name}_low"], study.summary[f"{name}_high"] - values])
        statistics = dict.fromkeys(("return", "objective", TRUNCATED_EPISODES.name), "mean")
        statistics |= {score.name: "median" for score in EXACT_SCORES}
        meaning = f"the {statistics[name]} of {seeds_text(study)}" if name in statistics else f"the table's {name}"
        return cls(values, errors, (objective if name == "objective" else name).replace("_", " "), meaning)


def is_numeric(values: Sequence[Any]) -> bool:
    return not any(isinstance(value, str | bool) for value in values)


def suits_log_scale(values: Sequence[Any]) -> bool:
    """Whether they are positive, span a factor of 20, and would crowd the low end of a linear scale."""
    return is_numeric(values) and 0 < 20 * min(values) <= max(values) and np.median(values) < 0.25 * max(values)


def _lines_along(study: Results, index: int, ranked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lines along which only one axis varies: the best configuration of each, best first, and all, [line, point]."""
    shape = study.space.shape
    stride = int(np.prod(shape[index + 1 :]))
    starts = ranked - ranked // stride % shape[index] * stride
    _, firsts = np.unique(starts, return_index=True)
    firsts.sort()
    return ranked[firsts], starts[firsts, None] + stride * np.arange(shape[index])


def sensitivity(
    study: Results, field: str, metric: str | None = None, ax: Target = None, *, where: Mapping[str, Any] | None = None
) -> Axes:
    """A column of the table along one field: a line for each setting of the other axes, or points for a sample.

    Args:
        study, ax, where: as for `curves`.
        field: the one on the horizontal axis.
        metric: a column's name. By default the objective.
    """
    index = axis_index(study, field)
    axis = study.space.axes[index]
    column = Column.of(study, metric)
    best_rows, lines = _lines_along(study, index, ranked_rows(study, where))
    line_of_row = np.zeros(len(study.places), int)
    line_of_row[best_rows] = np.arange(len(lines))
    layout = Layout.of(study, best_rows, axis.columns, ax)
    styles, style_note = layout.styles("agent" in axis.columns, _colours_in_use(ax))
    panels = Panels(ax, layout.titles)

    values = axis.columns[field]
    is_ordered = is_numeric(values)
    joined = is_ordered and list(axis.columns) == [field] == [axis.name]
    order = np.argsort(values) if is_ordered else np.arange(len(values))
    x = np.take(values, order) if is_ordered else [plain(layout.labels.value(field, row)) for row in lines[0]]
    errors = column.errors if len(values) <= _MAX_POINTS_WITH_BARS else None
    legend: dict[str, Any] = {}
    for panel, panel_rows in zip(panels.axes, layout.rows, strict=True):
        # In the study's order, so that the legend's is the same in every figure.
        rows = sorted(np.intersect1d(panel_rows, list(styles)).tolist(), key=lambda row: lines[line_of_row[row], 0])
        named = []
        for row in rows:
            points = lines[line_of_row[row], order]
            style = styles[row]
            if style.label is None:
                _draw_faint_line(panel, x, column.values[points], style, joined)
                continue
            dashes: Dashes = style.dashes if joined else ""
            look = {"color": style.colour, "marker": style.marker, "linestyle": dashes, "label": plain(style.label)}
            bars = None if errors is None else errors[:, points]
            named.append(panel.errorbar(x, column.values[points], bars, markersize=4, elinewidth=0.8, **look))
            legend[style.label] = _legend_entry(style, style.marker, dashes)
        if is_ordered:
            _widen_hidden_lines([each.lines[0] for each in named])
            # A value at which every run diverged has no point, and still belongs on the axis.
            panel.update_datalim([(min(values), 0), (max(values), 0)], updatey=False)
            if suits_log_scale(values):
                panel.set_xscale("log")
        else:
            _space_out_names(panel, x, named)
        _say_if_empty(panel)
    panels.label(field, column.title)
    bars_note = "" if errors is None else "Bars: its 95% confidence interval."
    companions = ", ".join(name for name in axis.columns if name != field and name in study.varied)
    companions_note = f"The points also differ in {companions}." if companions else ""
    notes = [f"Points: {column.meaning}.", bars_note, companions_note, style_note, *layout.notes, *study_notes(study)]
    return panels.finish(notes, legend)


def _space_out_names(ax: Axes, names: Sequence[str] | np.ndarray, series: Sequence[ErrorbarContainer]) -> None:
    """Each series is moved a little to one side, so that its points and bars hide no others."""
    places = len(set(names))
    ax.set_xlim(-0.5, places - 0.5)
    step = min(0.12, 0.7 / max(len(series), 1))
    for number, container in enumerate(series):
        shift = Affine2D().translate(step * (number - (len(series) - 1) / 2), 0)
        for artist in container.get_children():
            artist.set_transform(shift + ax.transData)
    if sum(map(len, set(names))) > _MAX_UPRIGHT_CHARACTERS:
        for label in ax.get_xticklabels():
            label.set(rotation=30, horizontalalignment="right", rotation_mode="anchor")
