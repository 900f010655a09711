"""A study: every run's results, labelled."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.core.errors import InputError, unknown
from jaxrl.engine.job import Procedure
from jaxrl.engine.policy import Policy
from jaxrl.planning.iteration import policy_evaluation
from jaxrl.planning.solution import Solution, plan_stacked
from jaxrl.study import statistics
from jaxrl.study.space import Space

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes

COLUMNS = ("runs", "diverged", "steps", "backend", "best", "return", "return_low", "return_high")
COSTS = ("policy_loss", "rms_error")
RESERVED = {
    *COLUMNS,
    *COSTS,
    "seed",
    "step",
    "episode",
    "episodes",
    "online_return",
    "diverged_at",
    "backend_reason",
}


@dataclasses.dataclass(frozen=True)
class Run:
    """One run of a study. `score` is its final policy's return."""

    settings: dict[str, Any]
    seed: int
    score: float
    diverged: bool
    env: Any = dataclasses.field(repr=False)
    policy: Policy = dataclasses.field(repr=False)

    @property
    def agent(self) -> Any:
        return self.policy.agent

    @property
    def state(self) -> Any:
        """What the agent learned."""
        return self.policy.learned

    def policy_by_label(self) -> dict[str, str]:
        """The likeliest action's name in each state of a finite environment that is not terminal."""
        return self.evaluate().policy_by_label()

    def evaluate(self) -> Solution:
        """The policy's exact utilities in a finite environment."""
        return plan_stacked(policy_evaluation, [(self.env, self.policy.table())])[0]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The results of a sweep.

    Attributes:
        space: the axes, with labels for values.
        curves: [configuration, seed, report].
        finals: [configuration, seed].
        backends: for each configuration, the back end that ran and why.
        recall: the environment and policy of a configuration's and a seed's position.
    """

    space: Space
    procedure: Procedure
    curves: dict[str, np.ndarray]
    finals: dict[str, np.ndarray]
    backends: list[tuple[str, str]]
    recall: Callable[[int, int], tuple[Any, Policy]]

    @property
    def diverged(self) -> np.ndarray:
        """[configuration, seed]"""
        return self.finals["diverged_at"] >= 0

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The table, as a sequence for each column."""
        diverged = self.diverged.sum(axis=1)
        mean, low, high = statistics.mean_interval(self.finals["return"])
        results = (
            np.full(len(mean), len(self.procedure.seeds)),
            diverged,
            np.rint(self.finals["steps"].mean(axis=1)).astype(np.int64),
            [name for name, _ in self.backends],
            np.arange(len(mean)) == statistics.winner(mean, diverged),
            mean,
            low,
            high,
        )
        columns = self.space.columns() | dict(zip(COLUMNS, results, strict=True))
        if "policy_loss" in self.curves:
            missing = np.full((1, 1, 1), np.nan)
            columns |= {
                cost: statistics.median_cost(self.curves.get(cost, missing)[..., -1], self.diverged) for cost in COSTS
            }
        return columns

    def table(self) -> "pd.DataFrame":
        """A row for each configuration."""
        import pandas as pd

        return pd.DataFrame(self.summary)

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
        """The best run of the best configuration."""
        if not self.summary["best"].any():
            raise InputError("Every run diverged, so none is best.")
        config = int(np.argmax(self.summary["best"]))
        return self.run_at(config, int(np.nanargmax(self.finals["return"][config])))

    def run(self, settings: dict[str, Any] | None = None, /, seed: int | None = None, **more: Any) -> Run:
        """The run of a seed, by default the first, in the one configuration with these values."""
        columns, wanted = self.space.columns(), (settings or {}) | more
        for name in wanted.keys() - columns.keys():
            raise unknown("axis", name, columns)
        found = [
            at for at in range(len(self.backends)) if all(columns[name][at] == value for name, value in wanted.items())
        ]
        if len(found) != 1:
            raise InputError(
                f"{len(found)} configurations have {wanted}. Give one swept value for each of {list(columns)}."
            )
        if seed is not None and seed not in self.procedure.seeds:
            raise InputError(f"Seed {seed} is not among this study's seeds, {self.procedure.seeds}.")
        return self.run_at(found[0], 0 if seed is None else self.procedure.seeds.index(seed))

    def run_at(self, config: int, seed: int) -> Run:
        """The run at a row of the table and a place among the seeds."""
        settings = {name: self.summary[name][config] for name in self.space.names}
        score, diverged = float(self.finals["return"][config, seed]), bool(self.diverged[config, seed])
        return Run(settings, self.procedure.seeds[seed], score, diverged, *self.recall(config, seed))

    def plot(self, metric: str = "online_return", ax: "Axes | None" = None) -> "Axes":
        """Learning curves, a line and a band for each configuration."""
        from jaxrl.study import plots

        return plots.curves(self, metric, ax)

    def __repr__(self) -> str:
        return self.table().to_string(index=False, max_rows=30)


def _column(values: list[Any]) -> np.ndarray:
    """NumPy would turn numbers into text if any text stood among them."""
    return np.array(values, object if any(isinstance(value, str) for value in values) else None)
