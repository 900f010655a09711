"""Every run's results, labelled."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from jaxrl.core.errors import InputError, unknown
from jaxrl.core.metrics import (
    ENGINE_METRICS,
    EVALUATION_RETURN,
    EXACT_SCORES,
    MODEL_SCORES,
    ONLINE_RETURN,
    REWARD_RATE,
    TRUNCATED_EPISODES,
    Metric,
)
from jaxrl.engine.results import Arrays, RunOptions, restored, section
from jaxrl.interface.adapters import original
from jaxrl.interface.changing import after_steps, drifting
from jaxrl.interface.policy import Policy
from jaxrl.study import objectives, selection, statistics
from jaxrl.study.encoding import leaf_names
from jaxrl.study.migration import added_leaves
from jaxrl.study.objectives import RETURN, Scores
from jaxrl.study.plan import Plan
from jaxrl.study.run import Run
from jaxrl.study.selection import Comparison
from jaxrl.study.space import SearchSpace, label_of
from jaxrl.study.tasks import Tasks, codes, numbered

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

# No axis and no metric may have one of these names: the table's columns, and the other variables of `data`.
RESERVED = {
    "runs", "diverged", "steps", "backend", "best", "tied", "return", "return_low", "return_high", "seeds_agree",
    "seed", "step", "episode", "diverged_at", "backend_reason", "finished", "configuration",
    "objective", "objective_low", "objective_high",
    *(metric.name for metric in (*ENGINE_METRICS, REWARD_RATE, TRUNCATED_EPISODES)),
}  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False)
class FreshRuns:
    """The runs of a search's winner on seeds that the search never saw.

    Attributes:
        seeds, scores: the seeds and their returns, [seed].
        objectives: their values of the search's objective, [seed], under its name, unless that is the return.
    """

    row: int
    seeds: np.ndarray
    scores: np.ndarray
    objectives: Arrays = dataclasses.field(default_factory=dict)

    def values_of(self, objective: Metric) -> np.ndarray | None:
        return self.scores if objective.name == RETURN.name else self.objectives.get(objective.name)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Results:
    """The results of a sweep.

    Attributes:
        curves: [configuration, seed, report].
        finals: [configuration, seed].
        backends: for each configuration, the back end that ran and why.
        places: each configuration's group, and its position there, [configuration, 2].
        learned: for each group, the leaves of its runs' states, and as `drifted/...` their environments' last values.
        bounds: the least and the most return that a policy can expect, as far as is known, [configuration, 2].
        metrics: those that the agents and environments declared.
        objective: the name of what ranks the configurations. None is the return, and adds no columns to the table.
    """

    plan: Plan
    curves: Arrays
    finals: Arrays
    backends: list[Any]
    places: np.ndarray
    learned: list[Arrays]
    tasks: Tasks
    bounds: np.ndarray
    metrics: tuple[Metric, ...]
    fresh_runs: FreshRuns | None = None
    objective: str | None = None

    @property
    def space(self) -> SearchSpace:
        return self.plan.labels

    @property
    def run_options(self) -> RunOptions:
        return self.plan.run_options

    @property
    def varied(self) -> list[str]:
        """The fields that take more than one value."""
        return [name for axis in self.space.axes for name, values in axis.columns.items() if len(set(values)) > 1]

    @property
    def complete(self) -> bool:
        """False if it was interrupted."""
        return bool(self.finals["finished"].all())

    @property
    def diverged(self) -> np.ndarray:
        """Whether each run met a number that is not finite or took an illegal action, [configuration, seed]."""
        return self.finals["diverged_at"] >= 0

    def metric(self, name: str) -> Metric:
        """How a curve was declared. That of a watched utility has the defaults."""
        return next((metric for metric in (*ENGINE_METRICS, *self.metrics) if metric.name == name), Metric(name))

    def has_curve(self, name: str) -> bool:
        """Whether it has any value before the last report, and so can be drawn as a line."""
        return name in self.curves and bool(np.isfinite(self.curves[name][..., :-1]).any())

    def with_plan(self, plan: Plan) -> "Results":
        return dataclasses.replace(self, plan=plan)

    def with_objective(self, name: str | None) -> Self:
        """The same results, ranked by "return", "area", "reward_rate" or a recorded metric."""
        if name == self.objective:
            return self
        ranked = dataclasses.replace(self, objective=name)
        _ = ranked.objective_scores  # So that a name that cannot be used is refused now.
        return ranked

    @functools.cached_property
    def returns(self) -> Scores:
        return Scores.of(RETURN, self.curves, self.finals, self.bounds, self.run_options.budget)

    @property
    def scores(self) -> np.ndarray:
        """Each run's return, [configuration, seed]. A diverged run counts as the lowest that its configuration saw."""
        return self.returns.values

    @functools.cached_property
    def objective_scores(self) -> Scores:
        if self.objective in (None, RETURN.name):
            return self.returns
        return Scores.of(
            objectives.named(self.objective, self.metrics),
            self.curves,
            self.finals,
            self.bounds,
            self.run_options.budget,
        )

    @functools.cached_property
    def tie_breaks(self) -> np.ndarray:
        """Of configurations that end alike, the one that learned sooner gets the higher number, [configuration].

        That goes by the mean evaluation return, and then by the mean online return.
        """
        means = [self._mean_of_curve(metric.name) for metric in (EVALUATION_RETURN, ONLINE_RETURN)]
        _, numbers = np.unique(np.column_stack(means), axis=0, return_inverse=True)
        return numbers.astype(float)

    def _mean_of_curve(self, name: str) -> np.ndarray:
        """Over the seeds and the reports, or −∞ where it has no value, [configuration]."""
        if name not in self.curves:
            return np.full(len(self.places), -np.inf)
        curves = self.curves[name]
        has_value = np.isfinite(curves)
        counts = has_value.sum(axis=1)
        totals = curves.sum(axis=1, dtype=float, where=has_value)
        over_seeds = np.divide(totals, counts, out=np.full_like(totals, np.nan), where=counts > 0)
        means = objectives.mean_along_curve(over_seeds, self.run_options.budget)
        return np.where(np.isnan(means), -np.inf, means)

    @property
    def objective_column(self) -> str:
        """The column of the table by which the configurations are ranked."""
        return RETURN.name if self.objective is None else "objective"

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The table, as a sequence for each column."""
        return self._summary("mean")

    def _summary(self, statistic: str) -> dict[str, Any]:
        finished = self.finals["finished"]
        estimate, low, high = statistics.interval(self.scores, statistic, bounds=self.bounds)
        ranked = self.objective_scores
        objective = estimate, low, high
        if ranked is not self.returns:
            objective = statistics.interval(ranked.values, statistic, bounds=ranked.bounds)
        best, tied = selection.best_and_tied(
            ranked.signed, ranked.sign * objective[0], ranked.failed.sum(axis=1), self.tasks.numbers, self.tie_breaks
        )
        if ranked.is_infinite.any():
            # The finite values that stood in for ranking would look like scores.
            lows, highs = np.where(ranked.is_infinite, np.nan, objective[1:])
            objective = np.where(ranked.is_infinite, ranked.objective.worst, objective[0]), lows, highs
            tied &= best | ~ranked.is_infinite
        columns = self.space.columns() | {
            "runs": finished.sum(axis=1),
            "diverged": self.diverged.sum(axis=1),
            "steps": np.rint(self.finals["steps"].mean(axis=1)).astype(np.int64),
            "backend": [name for name, _ in self.backends],
            "best": best,
            "tied": tied,
            "return": estimate,
            "return_low": low,
            "return_high": high,
            "seeds_agree": statistics.all_agree(self.scores),
        }
        if self.objective is not None:
            columns |= dict(zip(("objective", "objective_low", "objective_high"), objective, strict=True))
        has_model = any(score.name in self.curves for score in MODEL_SCORES)
        for score in EXACT_SCORES:
            if score.name in self.curves or (has_model and score in MODEL_SCORES):
                last = self.curves[score.name][..., -1] if score.name in self.curves else np.nan * self.scores
                columns[score.name] = statistics.median_cost(last, self.diverged, finished)
        if TRUNCATED_EPISODES.name in self.finals:
            shares = np.where(finished & ~self.diverged, self.finals[TRUNCATED_EPISODES.name], np.nan)
            columns[TRUNCATED_EPISODES.name], _, _ = statistics.mean_and_error(shares)
        return columns

    @property
    def ranking(self) -> np.ndarray:
        """The configurations: the best of each task, then the second best of each, and so on."""
        ranked = self.objective_scores
        estimates = ranked.sign * self.summary[self.objective_column]
        return selection.ranking(estimates, ranked.failed.sum(axis=1), self.tasks.numbers, self.tie_breaks)

    def comparison_within_task(self, rows: np.ndarray) -> Comparison:
        ranked = self.objective_scores
        return Comparison(ranked.sign * ranked.values[rows], ranked.failed[rows], rows, self.tie_breaks[rows])

    def comparison(self, wanted: dict[str, Any]) -> Comparison:
        """Among the configurations with these values."""
        # A search looked for the best objective, wherever it was to be found.
        if self.fresh_runs is not None and not wanted:
            return self.comparison_within_task(np.arange(len(self.places)))
        return self.comparison_of_rows(self.rows_with(wanted))

    def comparison_of_rows(self, rows: np.ndarray) -> Comparison:
        tasks = numbered([self.tasks.numbers[rows]], len(rows))
        if tasks.max() == 0:
            return self.comparison_within_task(rows)
        values = {name: codes(self.summary[name])[rows] for name in self.varied}
        # The fields that vary within a task, which are the ones that can be chosen.
        within = [column for column in values.values() if numbered([tasks, column], len(rows)).max() > tasks.max()]
        if not within and any(np.ptp(each) for name, each in values.items() if name not in self.tasks.axes):
            raise InputError(
                "No two of these configurations have the same task, so none is better than another. "
                f"Name a task by its {', '.join(self.tasks.axes)}."
            )
        ranked = self.objective_scores
        among_rows = Comparison.across_tasks(
            ranked.signed[rows], ranked.failed[rows], tasks, numbered(within, len(rows)), self.tie_breaks[rows]
        )
        return dataclasses.replace(among_rows, rows=rows[among_rows.rows])

    def best_return(self, settings: dict[str, Any] | None = None, /, **more: Any) -> tuple[float, float, float]:
        """What to expect of the configuration of `best`, and a 95% interval, free of the luck that got it chosen.

        A sweep's winner is chosen on some seeds and scored on the others. A search's has been run on fresh ones.
        """
        return self.score_of_winner(self.comparison((settings or {}) | more), self.returns)

    def best_objective(self, settings: dict[str, Any] | None = None, /, **more: Any) -> tuple[float, float, float]:
        """As `best_return`, of the objective."""
        return self.score_of_winner(self.comparison((settings or {}) | more), self.objective_scores)

    def score_of_winner(self, comparison: Comparison, scores: Scores) -> tuple[float, float, float]:
        if (winner := comparison.winner()) is not None and scores.is_infinite[winner]:
            return scores.objective.worst, np.nan, np.nan
        if self.fresh_runs is None:
            return comparison.winners_return(scores.values, scores.bounds)
        fresh_values = self.fresh_runs.values_of(scores.objective)
        if fresh_values is None or winner != self.fresh_runs.row:
            # All the seeds guided the search, so none of them can give a fair score.
            return np.nan, np.nan, np.nan
        mean, low, high = statistics.interval(fresh_values[None], bounds=scores.bounds[self.fresh_runs.row])
        return mean.item(), low.item(), high.item()

    def chance_of_beating(self, first: dict[str, Any], second: dict[str, Any]) -> float:
        """The probability that a run with the first settings has a better objective than a run with the second."""
        ranked = self.objective_scores
        scores = np.where(ranked.failed, -np.inf, ranked.signed)
        return statistics.chance_of_beating(scores[self._find(first)], scores[self._find(second)])

    def table(self, statistic: str = "mean") -> "pd.DataFrame":
        """A row for each configuration. `statistic`, for return and objective, may also be "median" or "iqm"."""
        import pandas as pd

        return pd.DataFrame(self.summary if statistic == "mean" else self._summary(statistic))

    @functools.cached_property
    def data(self) -> "xr.Dataset":
        """Every run's curves and final scores, labelled by axis, seed, and step or episode."""
        import xarray as xr

        space = self.space
        budget = self.run_options.budget
        axes = [axis.name for axis in space.axes]

        def labelled(array: np.ndarray) -> tuple[list[str], np.ndarray]:
            """The first axis, over the configurations, becomes the axes of the search space."""
            dimensions = [*axes, *["seed", budget.unit][: array.ndim - 1]]
            return dimensions, array.reshape(space.shape + array.shape[1:])

        arrays = self.curves | self.finals | {"diverged": self.diverged}
        arrays |= dict(zip(("backend", "backend_reason"), np.array(self.backends).T, strict=True))
        coordinates = {
            name: (axis.name, _coordinate(values)) for axis in space.axes for name, values in axis.columns.items()
        }
        return xr.Dataset(
            {name: labelled(array) for name, array in arrays.items()},
            {**coordinates, "seed": np.asarray(self.run_options.seeds), budget.unit: budget.marks},
        )

    def best(self, settings: dict[str, Any] | None = None, /, **more: Any) -> Run:
        """The best run of the best configuration. Its score is the luckiest of many: quote `best_return()`.

        Values such as `slip=0.2` name a task. Over several tasks, it takes the settings that do best across them, and
        the run is from the first task.
        """
        return self.best_of(self.comparison((settings or {}) | more))

    def best_of(self, comparison: Comparison) -> Run:
        config = comparison.winner()
        if config is None:
            raise InputError(self._why_none_is_best())
        ranked = self.objective_scores
        candidates = np.where(ranked.failed[config], np.nan, ranked.sign * ranked.values[config])
        return self.run_at(config, int(np.nanargmax(candidates)))

    def _why_none_is_best(self) -> str:
        if not self.complete:
            return "No run has finished."
        if self.objective is None or self.diverged.all():
            return "Every run diverged, so none is best."
        return f"No run has a finite {self.objective}, so none is best."

    def rows_with(self, wanted: dict[str, Any]) -> np.ndarray:
        """The configurations with these values, of which there must be one at least."""
        rows = self._matching(wanted)
        if not len(rows):
            raise InputError(f"No configuration has {wanted}.")
        return rows

    def _matching(self, wanted: dict[str, Any]) -> np.ndarray:
        matches = np.ones(len(self.backends), bool)
        for name, value in wanted.items():
            if name not in self.space.names:
                raise unknown("axis", name, self.space.names)
            # Objects that would share a label, as lambdas do, are numbered, and so are known by identity.
            is_same_object = [each is value for each in self.plan.space.columns()[name]]
            has_label = [each == label_of(value) for each in self.summary[name]]
            matches &= np.logical_or(is_same_object, has_label)
        return np.flatnonzero(matches)

    def _find(self, wanted: dict[str, Any]) -> int:
        found = self._matching(wanted)
        # A search may try the same values twice, and gets the same runs.
        if len({tuple(self.summary[name][row] for name in self.space.names) for row in found}) != 1:
            raise InputError(
                f"{len(found)} configurations have {wanted}. Give one swept value for each of {self.space.names}."
            )
        return int(found[0])

    def run(self, settings: dict[str, Any] | None = None, /, seed: int | None = None, **more: Any) -> Run:
        """The run of a seed, by default the first, in the one configuration with these values."""
        if seed is not None and seed not in self.run_options.seeds:
            raise InputError(f"Seed {seed} is not among this study's seeds, {self.run_options.seeds}.")
        return self.run_at(
            self._find((settings or {}) | more), 0 if seed is None else self.run_options.seeds.index(seed)
        )

    def run_at(self, config: int, seed: int) -> Run:
        """The run at a row of the table and a place among the seeds."""
        if not self.finals["steps"][config, seed]:
            raise InputError("The study was interrupted before this run began.")
        group, row = self.places[config].tolist()
        experiment, spaces, shapes = self.plan.rebuild(config, group)
        names = leaf_names(shapes)
        drifted = section(self.learned[group], "drifted")
        stored = self.learned[group].keys() - {f"drifted/{name}" for name in drifted}
        added = added_leaves(names, shapes)
        if set(names) != stored | added.keys():
            raise InputError(f"The state of {experiment.agent.class_name} has changed since the study was saved.")
        seeds = self.run_options.seeds
        place = row * len(seeds) + seed
        leaves = [self.learned[group][name][place] if name in stored else added[name] for name in names]
        experiment = experiment.for_run(jax.random.key(np.uint32(seeds[seed])))
        steps = int(self.finals["steps"][config, seed])
        last_values = (array[place] for array in drifted.values())
        env = after_steps(experiment.env, steps, dict(zip(sorted(drifting(experiment.env)), last_values, strict=False)))
        evaluation_env = env if experiment.evaluation_env is None else after_steps(experiment.scored_in, steps, {})
        return Run(
            settings={name: self.summary[name][config] for name in self.space.names},
            seed=seeds[seed],
            score=float(self.finals["return"][config, seed]),
            diverged=bool(self.diverged[config, seed]),
            env=original(env),
            evaluation_env=original(evaluation_env),
            policy=Policy.of(experiment.agent, restored(shapes, leaves), spaces),
        )

    def __repr__(self) -> str:
        return self.table().to_string(index=False, max_rows=30)


def _coordinate(values: list[Any]) -> np.ndarray:
    """NumPy would turn numbers into text if any text stood among them."""
    return np.array(values, object if any(isinstance(value, str) for value in values) else None)
