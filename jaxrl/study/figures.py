"""What all figures share: panels, colours, the legend, and the note that says what is drawn."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import matplotlib.pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.core.errors import InputError

# Where to draw: on one set of axes, in an empty figure, which is then resized, or in a new figure.
Target = Axes | Figure | None

# Sizes are in inches.
_SINGLE_PANEL = 6.4, 3.8
_ONE_OF_SEVERAL_PANELS = 3.5, 2.6
_LEGEND_LINE = 0.2
_NOTE_LINE = 0.14
_LEGEND_CHARACTERS_PER_INCH = 14
_NOTE_CHARACTERS_PER_INCH = 17
_MAX_LEGEND_ENTRIES_INSIDE = 4
_NOTE_STYLE: dict[str, Any] = {"fontsize": 7.5, "color": "0.3", "gid": "note"}


def plain(text: str) -> str:
    """Text that Matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")


def colour(number: int) -> Any:
    """The ten of the style's own cycle, and then others."""
    if number < 10:
        return f"C{number}"
    # This map has five hues, each in four shades.
    shade, hue = divmod((number - 10) % 20, 5)
    return matplotlib.colormaps["tab20b"](4 * hue + shade)


class Panels:
    """Axes for each title, in a grid. If the target is one set of axes, there must be one title."""

    def __init__(self, target: Target, titles: Sequence[str], panel_size: tuple[float, float] | None = None) -> None:
        if not isinstance(target, Target):
            raise InputError(
                f"ax must be one set of Matplotlib's axes or an empty figure, not {type(target).__name__}."
            )
        self._figure: Figure | None = None
        self.columns = _column_count(len(titles))
        if isinstance(target, Axes):
            self.axes = [target]
        else:
            self._figure = plt.figure() if target is None else target
            self.axes = self._add_grid(self._figure, len(titles), panel_size)
        for ax, title in zip(self.axes, titles, strict=True):
            ax.spines[["top", "right"]].set_visible(False)
            if title:
                ax.set_title(plain(textwrap.fill(title, 38)), fontsize="medium", fontweight="bold")

    def _add_grid(self, figure: Figure, count: int, panel_size: tuple[float, float] | None) -> list[Axes]:
        if figure.axes:
            raise InputError("This figure has axes already. Give one of them as ax, or an empty figure.")
        rows = math.ceil(count / self.columns)
        width, height = panel_size or (_SINGLE_PANEL if count == 1 else _ONE_OF_SEVERAL_PANELS)
        figure.set_layout_engine("constrained", h_pad=0.07, w_pad=0.07)
        figure.set_size_inches(width * self.columns, height * rows)
        return [figure.add_subplot(rows, self.columns, place + 1) for place in range(count)]

    def label(self, x: str, y: str = "") -> None:
        """Only along the bottom and the left of the grid."""
        for place, ax in enumerate(self.axes):
            if place + self.columns >= len(self.axes):
                ax.set_xlabel(plain(x))
            if place % self.columns == 0:
                ax.set_ylabel(plain(y))

    def share_x(self) -> None:
        first, *others = self.axes
        for ax in others:
            ax.sharex(first)
            ax.autoscale(axis="x")

    def finish(self, notes: Sequence[str], legend: Mapping[str, Any] | None = None) -> Axes:
        """Add the legend, from each label's handle, and the notes. Gives the first axes."""
        note = " ".join(filter(None, notes))
        entries = {plain(label): handle for label, handle in (legend or {}).items() if label}
        if self._figure is None:
            _finish_given_axes(self.axes[0], note, entries)
        else:
            self._finish_figure(self._figure, note, entries)
        return self.axes[0]

    def _finish_figure(self, figure: Figure, note: str, entries: Mapping[str, Any]) -> None:
        width, height = figure.get_size_inches()
        if entries and len(self.axes) == 1 and len(entries) <= _MAX_LEGEND_ENTRIES_INSIDE:
            _add_legend(self.axes[0], entries)
        elif entries:
            columns = _legend_columns(entries, width)
            _add_legend(figure, entries, loc="outside upper center", ncols=columns)
            height += _LEGEND_LINE * math.ceil(len(entries) / columns)
        figure.align_ylabels()
        lines = textwrap.wrap(note, int(width * _NOTE_CHARACTERS_PER_INCH))
        figure.supxlabel(plain("\n".join(lines)), x=0.01, ha="left", **_NOTE_STYLE)
        figure.set_size_inches(width, height + _NOTE_LINE * len(lines))


def _column_count(panels: int) -> int:
    if panels <= 3:
        return panels
    return 2 if panels == 4 else 3 if panels <= 9 else 4


def _legend_columns(entries: Mapping[str, Any], width: float) -> int:
    """As many as fit, and then as few as need no more lines."""
    handle_length = 7
    most = max(1, int(width * _LEGEND_CHARACTERS_PER_INCH / (max(map(len, entries)) + handle_length)))
    return math.ceil(len(entries) / math.ceil(len(entries) / most))


def _add_legend(owner: Axes | Figure, entries: Mapping[str, Any], **layout: Any) -> Artist:
    return owner.legend(list(entries.values()), list(entries), frameon=False, fontsize="small", **layout)


def _finish_given_axes(ax: Axes, note: str, entries: Mapping[str, Any]) -> None:
    """They may hold an earlier picture, whose entries and notes are kept. The rest of their figure is left alone."""
    handles, labels = ax.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True)) | dict(entries)
    width = ax.bbox.width / ax.figure.dpi
    above_note: Artist = ax.xaxis.label
    if len(entries) > _MAX_LEGEND_ENTRIES_INSIDE + 2:
        columns = _legend_columns(entries, width)
        above_note = _add_legend(ax, entries, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=columns)
    elif entries:
        _add_legend(ax, entries)
    for earlier in [text for text in ax.texts if text.get_gid() == "note"]:
        earlier_note = " ".join(earlier.get_text().split())
        note = earlier_note if plain(note) in earlier_note else f"{earlier_note} Then: {note}"
        earlier.remove()
    wrapped = plain(textwrap.fill(note.replace(r"\$", "$"), max(30, int(width * _NOTE_CHARACTERS_PER_INCH))))
    ax.annotate(
        wrapped,
        (0.5, 0),
        (0, -4),
        xycoords=above_note,
        textcoords="offset points",
        ha="center",
        va="top",
        **_NOTE_STYLE,
    )
