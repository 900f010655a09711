"""Which of a study's configurations go in which panel of a figure, and how each one's line looks."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jaxrl.study import figures
from jaxrl.study.labels import Labels
from jaxrl.study.objectives import RETURN
from jaxrl.study.results import Results
from jaxrl.study.tasks import codes, numbered

_MAX_PANELS = 12
_MAX_NAMED = 10
_MAX_FAINT = 300
Dashes = Literal["-", "--", ":", "-.", ""]
# The settings of one agent share its colour, and differ in these.
_DASHES: tuple[Dashes, ...] = "-", "--", ":", "-."
_MARKERS = "o", "s", "^", "D"


class Style(NamedTuple):
    """Of a line. One with no label is faint, and has no band."""

    label: str | None
    colour: Any
    dashes: Dashes = "-"
    marker: str = "o"


@dataclasses.dataclass(frozen=True)
class Layout:
    """Configurations, each standing for a line or a point, divided among panels.

    Attributes:
        rows: each panel's configurations, best first.
        fields: those that tell a panel's configurations apart, other than the ones on the figure's axes.
        notes: what is left out.
    """

    study: Results
    labels: Labels
    titles: list[str]
    rows: list[np.ndarray]
    fields: list[str]
    notes: list[str]

    @classmethod
    def of(cls, study: Results, rows: np.ndarray, plotted: Collection[str], target: figures.Target) -> "Layout":
        """A panel for each task among `rows`, which come best first. `plotted` are the fields on the figure's axes."""
        labels = Labels(study)
        others = [name for name in study.varied if name not in plotted]
        values = {name: codes(study.summary[name]) for name in others}
        task_fields = [name for name in others if name in study.tasks.axes]
        if isinstance(target, Axes):
            panel_of_row = np.zeros(len(rows), int)
        elif any(name in study.tasks.axes for name in plotted):
            panel_of_row = numbered([values[name] for name in task_fields], len(study.places))[rows]
        else:
            panel_of_row = study.tasks.numbers[rows]

        panels = np.unique(panel_of_row)
        notes = []
        if len(panels) > _MAX_PANELS:
            notes.append(f"{_MAX_PANELS} of the {len(panels):,} tasks are shown, evenly spaced in the study's order.")
            panels = panels[np.linspace(0, len(panels) - 1, _MAX_PANELS).round().astype(int)]
        by_panel = [rows[panel_of_row == panel] for panel in panels]
        fields = [name for name in others if any(np.ptp(values[name][each]) for each in by_panel)]
        # A title has the rest: what varies in the study and not in the panel.
        title_fields = [name for name in others if name not in fields or (name in task_fields and len(panels) > 1)]
        titles = [labels.of(each.min(), title_fields) for each in by_panel]
        return cls(study, labels, titles, by_panel, fields, notes)

    @property
    def ranked_by(self) -> str:
        name = self.study.objective_scores.objective.name
        return "final return" if name == RETURN.name else name

    def has_several_tasks_in_a_panel(self) -> bool:
        return any(np.ptp(self.study.tasks.numbers[rows]) for rows in self.rows)

    def styles(self, agent_is_plotted: bool = False, first_colour: int = 0) -> tuple[dict[int, Style], str]:
        """The style of each configuration that is drawn, and a note on any that are faint or left out.

        An agent has the same colour in every figure of a study, and where there are several no other thing has it.
        """
        shown = np.sort(np.concatenate(self.rows))
        agents = codes(self.study.summary["agent"]) if "agent" in self.study.varied else None
        if agents is None or agent_is_plotted:
            return self._by_settings(shown, first_colour + (0 if agents is None else agents.max() + 1))
        variants = self._numbered(shown, [name for name in self.fields if name != "agent"])
        if variants.max() < len(_DASHES):
            return {
                row: self._named(row, first_colour + agents[row], variant)
                for row, variant in zip(shown.tolist(), variants.tolist(), strict=True)
            }, ""
        if "agent" in self.fields and not any(name in self.study.tasks.axes for name in self.fields):
            return self._best_of_each_agent(first_colour + agents, variants.max() + 1)
        return self._by_settings(shown, first_colour + agents.max() + 1)

    def _numbered(self, rows: np.ndarray, fields: Sequence[str]) -> np.ndarray:
        return numbered([codes(self.study.summary[name])[rows] for name in fields], len(rows))

    def _named(self, row: int, colour: int, variant: int = 0) -> Style:
        return Style(self.labels.of(row, self.fields), figures.colour(colour), _DASHES[variant], _MARKERS[variant])

    def _by_settings(self, shown: np.ndarray, first_colour: int) -> tuple[dict[int, Style], str]:
        """The same settings have the same colour in every panel. If they are many, only the best have one."""
        settings = np.full(len(self.study.places), -1)
        settings[shown] = self._numbered(shown, self.fields)
        count = settings.max() + 1
        best_first = settings[self.study.ranking]
        numbers, ranks = np.unique(best_first[best_first >= 0], return_index=True)
        named = np.sort(numbers[np.argsort(ranks)[:_MAX_NAMED]])
        styles = {
            row: self._named(row, first_colour + colour)
            for colour, number in enumerate(named)
            for row in np.flatnonzero(settings == number).tolist()
        }
        if count <= _MAX_NAMED:
            return styles, ""
        faint, which = self._faint(styles)
        turns = ", taken from each task in turn," if self.has_several_tasks_in_a_panel() or len(self.rows) > 1 else ""
        note = f"The best {_MAX_NAMED} of {count:,} settings by {self.ranked_by}{turns} are named; {which} are grey."
        return styles | dict.fromkeys(faint, Style(None, "0.7")), note

    def _best_of_each_agent(self, colours: np.ndarray, count: int) -> tuple[dict[int, Style], str]:
        """`colours` has each configuration's agent's, and `count` is the number of an agent's settings."""
        # Panels share the legend, and each has its own best settings.
        fields = self.fields if len(self.rows) == 1 else ["agent"]
        styles = {}
        for rows in self.rows:
            _, firsts = np.unique(colours[rows], return_index=True)
            for row in rows[firsts].tolist():
                styles[row] = Style(self.labels.of(row, fields), figures.colour(colours[row]))
        faint, which = self._faint(styles)
        varied = ", ".join(name for name in self.fields if name != "agent")
        note = (
            f"Bold: each agent's best of {count:,} settings of {varied} in that task, chosen by {self.ranked_by} on "
            f"these same seeds; {which} are faint."
        )
        return styles | {row: Style(None, figures.colour(colours[row])) for row in faint}, note

    def _faint(self, named: Mapping[int, Style]) -> tuple[list[int], str]:
        """Some of the other configurations, from the best to the worst, and the words for them."""
        others = [rows[~np.isin(rows, list(named))] for rows in self.rows]
        stride = 1 + sum(map(len, others)) // _MAX_FAINT
        faint = [row for rows in others for row in rows[::stride].tolist()]
        return faint, "the others" if stride == 1 else f"one in {stride:,} of the others"


def ranked_rows(study: Results, where: Mapping[str, Any] | None) -> np.ndarray:
    """The configurations with these values, best first."""
    ranking = study.ranking
    return ranking[np.isin(ranking, study.rows_with(dict(where)))] if where else ranking


def study_notes(study: Results) -> list[str]:
    """What a reader of any figure of it should know."""
    notes = []
    if not study.complete:
        finished = study.finals["finished"]
        notes.append(f"The study is not complete: {finished.sum():,} of its {finished.size:,} runs have finished.")
    if diverged := study.diverged.sum():
        notes.append(
            f"{diverged:,} of the study's {study.diverged.size:,} runs diverged. "
            "They count as the worst; where no worst is known, nothing is drawn."
        )
    return notes
