"""A column of a study's table over two fields. `ax` and `where` are as for the line plots."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable

from jaxrl.core.errors import InputError
from jaxrl.study import statistics
from jaxrl.study.figures import Panels, Target, plain
from jaxrl.study.labels import axis_index
from jaxrl.study.layout import Layout, ranked_rows, study_notes
from jaxrl.study.plots import Column, is_numeric, suits_log_scale
from jaxrl.study.results import Results
from jaxrl.study.tasks import codes, numbered

_MAX_TICKS = 12
_MAX_ANNOTATED_CELLS = 100
_MAX_ANNOTATED_COLUMNS_IN_A_GRID = 5


def heatmap(
    study: Results,
    x: str,
    y: str,
    metric: str | None = None,
    ax: Target = None,
    *,
    where: Mapping[str, Any] | None = None,
) -> Axes:
    """A column of the table over two fields.

    Where other fields vary too, each cell shows its best configuration. On one set of axes, a cell that covers several
    tasks shows the mean of each one's best.

    Args:
        study, ax, where: as for `curves`.
        x, y: the fields.
        metric: a column's name. By default the objective.
    """
    x_axis, y_axis = (study.space.axes[axis_index(study, field)] for field in (x, y))
    if x == y:
        raise InputError("A heat map needs two different fields.")
    column = Column.of(study, metric)
    layout = Layout.of(study, ranked_rows(study, where), [*x_axis.columns, *y_axis.columns], ax)
    panels = Panels(ax, layout.titles)
    # Fields that were sampled or paired together do not form a grid.
    is_grid = x_axis is not y_axis
    for panel, rows in zip(panels.axes, layout.rows, strict=True):
        colours = (_draw_cells if is_grid else _draw_points)(panel, layout, rows, x, y, column.values)
        _add_colour_bar(panel, colours, column.title)
    panels.label(x, y)
    companions = [name for name in {**x_axis.columns, **y_axis.columns} if name in study.varied and name not in (x, y)]
    notes = [f"Colour: {column.meaning}{', on a scale for each task' if len(panels.axes) > 1 else ''}."]
    if companions:
        notes.append(f"The {'cells' if is_grid else 'points'} also differ in {', '.join(companions)}.")
    return panels.finish([*notes, *_reduction_notes(layout, is_grid), *layout.notes, *study_notes(study)])


def _add_colour_bar(ax: Axes, colours: ScalarMappable, title: str) -> None:
    """Values that differ only by rounding get one colour, and one tick."""
    values: np.ndarray = np.ma.masked_invalid(np.ma.asarray(colours.get_array())).compressed()
    ticks = None
    if len(values) and statistics.all_agree(values[None])[0]:
        ticks = values[:1]
        colours.set_clim(values[0] - 1, values[0] + 1)
    ax.figure.colorbar(colours, ax=ax, label=plain(title), ticks=ticks)


def _reduction_notes(layout: Layout, is_grid: bool) -> list[str]:
    if not is_grid:
        covered = ", ".join(layout.fields)
        return [f"Points that differ only in {covered} overlap, with the best on top."] if covered else []
    averaged = [name for name in layout.fields if name in layout.study.tasks.axes]
    chosen = [name for name in layout.fields if name not in averaged]
    notes = []
    if chosen:
        notes.append(f"Each cell shows its best {', '.join(chosen)}, chosen by {layout.ranked_by} on these same seeds.")
    if averaged:
        notes.append(f"Each cell is the mean over {', '.join(averaged)}.")
    return notes


def _draw_points(ax: Axes, layout: Layout, rows: np.ndarray, x: str, y: str, scores: np.ndarray) -> ScalarMappable:
    """A point for each configuration, with the best on top."""
    best_last = rows[::-1]
    coordinates = []
    for field, set_scale in (x, ax.set_xscale), (y, ax.set_yscale):
        values = [layout.study.summary[field][row] for row in best_last]
        coordinates.append(
            values if is_numeric(values) else [plain(layout.labels.value(field, row)) for row in best_last]
        )
        if suits_log_scale(values):
            set_scale("log")
    return ax.scatter(coordinates[0], coordinates[1], c=scores[best_last])


def _draw_cells(ax: Axes, layout: Layout, rows: np.ndarray, x: str, y: str, scores: np.ndarray) -> ScalarMappable:
    """A cell for each pair of values, coloured by the mean over the tasks of its best configuration's score."""
    study = layout.study
    across, up = (codes(study.summary[field]) for field in (x, y))
    # The rows come best first, so the first in each cell and task is its best.
    _, firsts = np.unique(numbered([across[rows], up[rows], study.tasks.numbers[rows]], len(rows)), return_index=True)
    best = rows[firsts]
    totals, counts = np.zeros((2, up.max() + 1, across.max() + 1))
    np.add.at(totals, (up[best], across[best]), scores[best])
    np.add.at(counts, (up[best], across[best]), 1)
    cells = np.divide(totals, counts, out=np.full_like(totals, np.nan), where=counts > 0)
    image = ax.imshow(np.ma.masked_invalid(cells), origin="lower", aspect="auto")
    ax.set_xticks(*_ticks(layout, x, across), fontsize="small")
    ax.set_yticks(*_ticks(layout, y, up), fontsize="small")
    has_room = len(layout.rows) == 1 or cells.shape[1] <= _MAX_ANNOTATED_COLUMNS_IN_A_GRID
    if not has_room:
        ax.tick_params(axis="x", labelrotation=90)
    if cells.size <= _MAX_ANNOTATED_CELLS and has_room:
        for (row, column), score in np.ndenumerate(cells):
            is_dark = np.isfinite(score) and image.norm(score) < 0.5  # type: ignore[operator]
            text = "-" if np.isnan(score) else f"{float(f'{score:.3g}'):g}"
            ax.text(
                column, row, text, ha="center", va="center", fontsize="x-small", color="white" if is_dark else "black"
            )
    return image


def _ticks(layout: Layout, field: str, places: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """The positions and the labels of evenly spaced values, few enough to read. `places` is [configuration]."""
    positions, rows = np.unique(places, return_index=True)
    stride = 1 + len(positions) // _MAX_TICKS
    return positions[::stride], [plain(layout.labels.value(field, row)) for row in rows[::stride]]
