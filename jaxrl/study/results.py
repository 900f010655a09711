"""A study: every run's results, labelled."""

import dataclasses
import functools
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.core import display
from jaxrl.core.errors import InputError, unknown
from jaxrl.engine.policy import Policy
from jaxrl.engine.results import Arrays, Procedure, restored
from jaxrl.study import statistics
from jaxrl.study.digest import digest
from jaxrl.study.plan import Plan
from jaxrl.study.run import Run
from jaxrl.study.space import SearchSpace
from jaxrl.study.statistics import COSTS

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes

COLUMNS = ("runs", "diverged", "steps", "backend", "best", "tied", "return", "return_low", "return_high")
RESERVED = {
    *COLUMNS, *COSTS, "seed", "step", "episode", "episodes", "online_return", "diverged_at", "backend_reason",
    "finished", "configuration",
}  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The results of a sweep.

    Attributes:
        curves: [configuration, seed, report].
        finals: [configuration, seed].
        backends: for each configuration, the back end that ran and why.
        places: each configuration's group, and its position there, [configuration, 2].
        learned: for each group, the leaves of its runs' states.
    """

    plan: Plan
    curves: Arrays
    finals: Arrays
    backends: list[Any]
    places: np.ndarray
    learned: list[Arrays]

    @property
    def space(self) -> SearchSpace:
        return self.plan.labels

    @property
    def procedure(self) -> Procedure:
        return self.plan.procedure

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
        """[configuration, seed]"""
        return self.finals["diverged_at"] >= 0

    def has_curve(self, name: str) -> bool:
        return name in self.curves and bool(np.isfinite(self.curves[name][..., :-1]).any())

    def under(self, plan: Plan) -> "Study":
        return dataclasses.replace(self, plan=plan)

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """Each run's return, [configuration, seed]. A diverged run counts as the lowest that its configuration saw."""
        returns = self.finals["return"]
        if not self.diverged.any():
            return returns
        lowest_final = np.fmin.reduce(returns, axis=1)
        lowest = np.minimum(
            lowest_final, np.fmin(lowest_final, np.fmin.reduce(self.curves["online_return"], axis=(1, 2)))
        )
        return np.where(self.diverged & self.finals["finished"], lowest[:, None], returns)

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The table, as a sequence for each column."""
        return self._summary("mean")

    def _summary(self, statistic: str) -> dict[str, Any]:
        diverged, finished = self.diverged.sum(axis=1), self.finals["finished"]
        estimate, low, high = statistics.interval(self.scores, statistic)
        best = statistics.winner(estimate, diverged)
        results = (
            finished.sum(axis=1),
            diverged,
            np.rint(self.finals["steps"].mean(axis=1)).astype(np.int64),
            [name for name, _ in self.backends],
            np.arange(len(estimate)) == best,
            np.zeros(len(estimate), bool) if best is None else statistics.tied_with(self.scores, best),
            estimate,
            low,
            high,
        )
        columns = self.space.columns() | dict(zip(COLUMNS, results, strict=True))
        for cost in COSTS if "policy_loss" in self.curves else ():
            last = self.curves[cost][..., -1] if cost in self.curves else np.nan * self.scores
            columns[cost] = statistics.median_cost(last, self.diverged, finished)
        return columns

    @property
    def ranking(self) -> np.ndarray:
        """The configurations, best first."""
        return statistics.ranking(self.summary["return"], self.summary["diverged"])

    def best_return(self) -> tuple[float, float, float]:
        """What to expect of the winner, and a 95% interval, free of the bias that choosing it puts on its row.

        Each tenth of the seeds is scored on the configuration that wins on the other seeds.
        """
        estimate, low, high = statistics.interval(statistics.held_out(self.scores, self.diverged)[None])
        return float(estimate[0]), float(low[0]), float(high[0])

    def chance_of_beating(self, first: dict[str, Any], second: dict[str, Any]) -> float:
        """The probability that a run with the first settings returns more than a run with the second."""
        scores = np.where(self.diverged, -np.inf, self.scores)
        return statistics.chance_of_beating(scores[self._find(first)], scores[self._find(second)])

    def table(self, statistic: str = "mean") -> "pd.DataFrame":
        """A row for each configuration. `statistic`, for the return, may also be "median" or "iqm"."""
        import pandas as pd

        return pd.DataFrame(self.summary if statistic == "mean" else self._summary(statistic))

    @functools.cached_property
    def data(self) -> "xr.Dataset":
        """Every run's curves and final scores, labelled by axis, seed, and step or episode."""
        import xarray as xr

        space, budget = self.space, self.procedure.budget
        axes = [axis.name for axis in space.axes]

        def labelled(array: Any) -> tuple[list[str], np.ndarray]:
            array = np.asarray(array)
            return [*axes, "seed", budget.unit][: len(axes) + array.ndim - 1], array.reshape(
                space.shape + array.shape[1:]
            )

        arrays = self.curves | self.finals | {"diverged": self.diverged}
        arrays |= dict(zip(("backend", "backend_reason"), np.array(self.backends).T, strict=True))
        coordinates = {
            name: (axis.name, _column(values)) for axis in space.axes for name, values in axis.columns.items()
        }
        return xr.Dataset(
            {name: labelled(array) for name, array in arrays.items()},
            {**coordinates, "seed": np.asarray(self.procedure.seeds), budget.unit: budget.marks},
        )

    def best(self) -> Run:
        """The best run of the best configuration. Its score is the luckiest of many: quote `best_return()`."""
        if not self.summary["best"].any():
            raise InputError("Every run diverged, so none is best." if self.complete else "No run has finished.")
        config = int(np.argmax(self.summary["best"]))
        return self.run_at(config, int(np.nanargmax(self.finals["return"][config])))

    def _find(self, wanted: dict[str, Any]) -> int:
        names = self.space.names
        for name in wanted.keys() - set(names):
            raise unknown("axis", name, names)
        found = [
            at
            for at in range(len(self.backends))
            if all(self.summary[name][at] == value for name, value in wanted.items())
        ]
        if len(found) != 1:
            raise InputError(f"{len(found)} configurations have {wanted}. Give one swept value for each of {names}.")
        return found[0]

    def run(self, settings: dict[str, Any] | None = None, /, seed: int | None = None, **more: Any) -> Run:
        """The run of a seed, by default the first, in the one configuration with these values."""
        if seed is not None and seed not in self.procedure.seeds:
            raise InputError(f"Seed {seed} is not among this study's seeds, {self.procedure.seeds}.")
        return self.run_at(self._find((settings or {}) | more), 0 if seed is None else self.procedure.seeds.index(seed))

    def run_at(self, config: int, seed: int) -> Run:
        """The run at a row of the table and a place among the seeds."""
        if not self.finals["steps"][config, seed]:
            raise InputError("The study was interrupted before this run began.")
        group, row = self.places[config].tolist()
        agent, env, shapes = self.plan.recall(config, group)
        leaves = {name: leaf[row * len(self.procedure.seeds) + seed] for name, leaf in self.learned[group].items()}
        policy = Policy(agent, restored(shapes, leaves), env.observation_space, env.action_space)
        settings = {name: self.summary[name][config] for name in self.space.names}
        score, diverged = float(self.finals["return"][config, seed]), bool(self.diverged[config, seed])
        return Run(settings, self.procedure.seeds[seed], score, diverged, env, policy)

    def plot(self, metric: str = "online_return", ax: "Axes | None" = None) -> "Axes":
        """Learning curves, a line and a band for each configuration. `jaxrl.plots` has the other pictures."""
        from jaxrl.study import plots

        if metric == "online_return" and not self.has_curve(metric):
            metric = next(filter(self.has_curve, ("distance", "policy_loss")), metric)
        return plots.curves(self, metric, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that `jaxrl.load`, pandas and xarray can read."""
        from jaxrl.study import storage

        storage.save(self, path)

    def __repr__(self) -> str:
        return self.table().to_string(index=False, max_rows=30)

    def _repr_html_(self) -> str:
        return display.table(*digest(self))


def _column(values: list[Any]) -> np.ndarray:
    """NumPy would turn numbers into text if any text stood among them."""
    return np.array(values, object if any(isinstance(value, str) for value in values) else None)
