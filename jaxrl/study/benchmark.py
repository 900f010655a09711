"""Agents compared over several tasks."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxrl.core import display
from jaxrl.core.errors import InputError
from jaxrl.core.fields import Flag, Number
from jaxrl.core.metrics import Metric
from jaxrl.engine.budget import count_of
from jaxrl.study import aggregates, benchmark_entries, normalisation, objectives, storage
from jaxrl.study.aggregates import AGGREGATES
from jaxrl.study.benchmark_entries import Entry
from jaxrl.study.normalisation import References, ReferencesArgument
from jaxrl.study.overview import format_interval
from jaxrl.study.results import Results

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from jaxrl.study.figures import Target

# A study, or the folder of one.
StudyArgument = Results | str | os.PathLike[str]
Studies = StudyArgument | Sequence[StudyArgument]
Columns = dict[str, list[Any]]
_THRESHOLDS = 201
# With fewer runs of a task than this, percentile intervals are clearly too narrow.
_ENOUGH_RUNS = 10


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Benchmark:
    """Agents' normalised scores on the same tasks, and their aggregates. `jaxrl.benchmark` makes one.

    Attributes:
        entries: the runs that are scored, by agent and then by task.
        resamples, seed: of the bootstrap.
    """

    entries: dict[str, dict[str, Entry]]
    objective: Metric
    references: References
    resamples: int
    seed: int

    @property
    def agents(self) -> list[str]:
        return list(self.entries)

    @property
    def tasks(self) -> list[str]:
        return list(self.references.by_task)

    @functools.cached_property
    def scores(self) -> dict[str, list[np.ndarray]]:
        """For each agent, the normalised scores of its runs, with an array for each task.

        Where all the runs of a configuration failed, they score 0, or the task's lowest score if that is lower.
        """
        scores: dict[str, list[np.ndarray]] = {agent: [] for agent in self.agents}
        for task in self.tasks:
            normalised = [self.references.normalised(task, self.entries[agent][task].values) for agent in self.agents]
            lowest = np.fmin.reduce(np.concatenate(normalised), initial=0)
            for agent, values in zip(self.agents, normalised, strict=True):
                scores[agent].append(np.nan_to_num(values, nan=lowest))
        return scores

    @functools.cached_property
    def summary(self) -> Columns:
        """`table`, as a list for each column."""
        intervals = np.array([aggregates.aggregates(runs, self.resamples, self.seed) for runs in self.scores.values()])
        columns: Columns = {"agent": self.agents}
        for name, by_end in zip(AGGREGATES, intervals.T.tolist(), strict=True):
            columns |= dict(zip((name, f"{name}_low", f"{name}_high"), by_end, strict=True))
        return columns

    @property
    def task_summary(self) -> Columns:
        """`task_table`, as a list for each column."""
        rows = []
        for (place, task), agent in itertools.product(enumerate(self.tasks), self.agents):
            entry = self.entries[agent][task]
            zero, one = self.references.by_task[task]
            rows.append(
                {
                    "task": task,
                    "agent": agent,
                    "settings": entry.settings,
                    "budget": entry.budget,
                    "runs": len(entry.values),
                    "diverged": entry.failed,
                    "score": entry.values.mean(),
                    "normalised": self.scores[agent][place].mean(),
                    "reference_0": zero,
                    "reference_1": one,
                }
            )
        return {name: [row[name] for row in rows] for name in rows[0]}

    @functools.cached_property
    def _improvements(self) -> dict[tuple[str, str], np.ndarray]:
        """For each pair of agents, the likelier winner first: the probability, and the ends of its interval."""
        by_pair = {}
        for first, second in itertools.combinations(self.agents, 2):
            chance, low, high = aggregates.probability_of_improvement(
                self.scores[first], self.scores[second], self.resamples, self.seed
            )
            if chance >= 0.5:
                by_pair[first, second] = np.array([chance, low, high])
            else:
                by_pair[second, first] = 1 - np.array([chance, high, low])
        return by_pair

    def _profiles(self, thresholds: ArrayLike | None) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The thresholds, and for each agent its shares and the ends of their intervals, [3, threshold]."""
        if thresholds is None:
            pooled = np.concatenate([scores for runs in self.scores.values() for scores in runs])
            # One run far below the rest would squeeze all the others into a corner.
            least = np.clip(pooled.min(), -1, 0)
            thresholds = np.linspace(least, max(1, pooled.max()), _THRESHOLDS)
        points = np.atleast_1d(thresholds)
        if points.ndim != 1 or points.dtype.kind not in "iuf" or np.isnan(points).any():
            raise InputError(f"thresholds must be a list of numbers, not {thresholds!r}.")
        return points, {
            agent: np.array(aggregates.performance_profile(runs, points, self.resamples, self.seed))
            for agent, runs in self.scores.items()
        }

    def table(self) -> "pd.DataFrame":
        """A row for each agent: `iqm`, `median`, `mean` and `optimality_gap`, each with its `_low` and `_high`."""
        return _data_frame(self.summary)

    def task_table(self) -> "pd.DataFrame":
        """A row for each task and agent: the settings and runs that stand for it, their mean, and the references."""
        return _data_frame(self.task_summary)

    def improvement(self) -> "pd.DataFrame":
        """For each pair, the probability that a run of `agent` beats a run of `over` on a task drawn at random."""
        rows = [(*pair, *interval) for pair, interval in self._improvements.items()]
        return _data_frame(rows, ["agent", "over", "probability", "low", "high"])

    def profiles(self, thresholds: ArrayLike | None = None) -> "pd.DataFrame":
        """For each agent and threshold, the share of the runs whose normalised score is above it."""
        points, by_agent = self._profiles(thresholds)
        rows = [(agent, *row) for agent, shares in by_agent.items() for row in zip(points, *shares, strict=True)]
        return _data_frame(rows, ["agent", "threshold", "share", "low", "high"])

    def plot(self, ax: "Target" = None, *, aggregate: str | None = None) -> "Axes":
        """A panel for each aggregate, or only for the one named. On one set of axes the default is "iqm"."""
        from jaxrl.study import benchmark_plots

        return benchmark_plots.aggregates(self.summary, aggregate, self._figure_notes("Bars"), ax)

    def plot_profiles(self, thresholds: ArrayLike | None = None, ax: "Target" = None) -> "Axes":
        """Draw `profiles`."""
        from jaxrl.study import benchmark_plots

        return benchmark_plots.profiles(*self._profiles(thresholds), self._figure_notes("Pointwise bands"), ax)

    def plot_improvement(self, ax: "Target" = None) -> "Axes":
        """Draw `improvement`."""
        from jaxrl.study import benchmark_plots

        if len(self.agents) < 2:
            raise InputError("A probability of improvement needs two agents.")
        notes = [self._runs_note, self._interval_note("Bars"), *self._choice_notes]
        return benchmark_plots.improvement(self._improvements, self.agents, notes, ax)

    @property
    def _all_entries(self) -> list[Entry]:
        return [entry for by_task in self.entries.values() for entry in by_task.values()]

    @property
    def _run_counts(self) -> list[int]:
        return [len(entry.values) for entry in self._all_entries]

    @property
    def _runs_note(self) -> str:
        fewest, most = min(self._run_counts), max(self._run_counts)
        runs = display.counted(most, "run") if fewest == most else f"{fewest:,} to {most:,} runs"
        tasks = display.counted(len(self.tasks), "task")
        return f"Scored by {self.objective.name}, over {tasks}, with {runs} of each agent on each."

    def _interval_note(self, mark: str) -> str:
        if min(self._run_counts) == 1:
            return "A task with one run gives no intervals."
        caution = ", too narrow with so few runs" if min(self._run_counts) < _ENOUGH_RUNS else ""
        return f"{mark}: 95% intervals from a stratified bootstrap{caution}."

    @property
    def _choice_notes(self) -> list[str]:
        agents_by_choice: dict[str, dict[str, None]] = {}
        for agent, by_task in self.entries.items():
            for entry in by_task.values():
                agents_by_choice.setdefault(entry.choice, {})[agent] = None
        return [f"Settings of {', '.join(agents)}: {choice}." for choice, agents in agents_by_choice.items() if choice]

    def _figure_notes(self, mark: str) -> list[str]:
        return [self._runs_note, self.references.note, self._interval_note(mark), *self._choice_notes]

    @property
    def notes(self) -> list[str]:
        """What the numbers rest on."""
        notes = self._figure_notes("In brackets")
        if self.references.reason:
            notes.insert(notes.index(self.references.note) + 1, self.references.reason)
        if self.objective.name != objectives.RETURN.name:
            notes.insert(1, f"That is {objectives.meaning_of(self.objective)}; {self.objective.better} is better.")
        if failed := sum(entry.failed for entry in self._all_entries):
            notes.append(f"{display.counted(failed, 'run')} diverged or had no finite score, and none is dropped.")
        for task in self.tasks:
            if len(budgets := dict.fromkeys(by_task[task].budget for by_task in self.entries.values())) > 1:
                notes.append(f"On {task} the agents had different budgets: {' and '.join(budgets)}.")
        return notes

    @property
    def overview(self) -> Columns:
        """The aggregates as people read them."""
        columns: Columns = {"agent": self.agents}
        for name in AGGREGATES:
            # A planner's tolerance leaves an optimal policy with a gap of about 10⁻⁸.
            rows = np.column_stack([self.summary[name + suffix] for suffix in ("", "_low", "_high")]).round(6)
            columns[name] = [f"{value:.4g} ({format_interval(low, high)})" for value, low, high in rows]
        return columns

    def __repr__(self) -> str:
        return "\n".join([_data_frame(self.overview).to_string(index=False), "", *self.notes])

    def _repr_html_(self) -> str:
        return display.table(self.overview, self.notes)


def _data_frame(content: Columns | list[tuple[Any, ...]], names: list[str] | None = None) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(content, columns=names)


def benchmark(
    studies: Studies | Mapping[str, Studies],
    *,
    references: ReferencesArgument = None,
    objective: str | None = None,
    per_task: bool = False,
    resamples: int = 5000,
    seed: int = 0,
) -> Benchmark:
    """Compare agents over several tasks, by their normalised scores.

    Args:
        studies: a study or its folder, a list of them, or a mapping from a name for each agent to its studies.
            Every agent must meet every task, in one study.
        references: for each task by name, the scores that count as 0 and as 1. "model" takes the random policy's
            return and the optimal one, and "runs" the worst and the best run. By default the first, if every task
            has an exact model, and otherwise the second.
        objective: what is scored. By default the studies' own.
        per_task: whether an agent with several settings gets its best for each task, and not one for them all. Either
            way the first half of the seeds chooses, and only the rest are scored.
        resamples, seed: of the bootstrap.
    """
    resamples = count_of("resamples", resamples, 10**6)
    seed = Number(0, whole=True).accept("seed", seed)
    per_task = Flag().accept("per_task", per_task)
    by_name = studies.items() if isinstance(studies, Mapping) else [(None, studies)]
    named = [
        (None if name is None else str(name), _finished(study, objective))
        for name, given in by_name
        for study in _listed(given)
    ]
    if not named:
        raise InputError("A benchmark needs at least one study.")
    scored_by = {(each.name, each.better): each for each in (study.objective_scores.objective for _, study in named)}
    if len(scored_by) > 1:
        names = " and ".join(name for name, _ in scored_by)
        raise InputError(f"These studies have different objectives, {names}. Give one as objective=.")
    (metric,) = scored_by.values()
    entries = {
        agent: benchmark_entries.chosen(agent, by_task, per_task)
        for agent, by_task in benchmark_entries.candidates(named).items()
    }
    by_task = {task: [each[task] for each in entries.values()] for task in next(iter(entries.values()))}
    return Benchmark(entries, metric, normalisation.references(references, by_task, metric), resamples, seed)


def _listed(studies: Studies) -> Sequence[StudyArgument]:
    if isinstance(studies, str) or not isinstance(studies, Sequence):
        return [studies]
    if not studies:
        raise InputError("A benchmark needs at least one study of each agent.")
    return studies


def _finished(given: StudyArgument, objective: str | None) -> Results:
    study = storage.load(given) if isinstance(given, str | os.PathLike) else given
    if not isinstance(study, Results):
        raise InputError(f"A benchmark is made of studies or their folders, not of {type(given).__name__}.")
    if not study.complete:
        raise InputError("A benchmark needs finished studies, since the runs that finish first are no fair sample.")
    return study if objective is None else study.with_objective(objective)
