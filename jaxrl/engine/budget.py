"""How long a run lasts, and when it reports."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.fields import refusal
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Offline

STEP_REPORTS = 20
EPISODE_REPORTS = 500
_LARGEST_BUDGET = 10**15
# Between two reports, counts are int32.
_LONGEST_WINDOW = 2**30


def count_of(name: str, value: Any, most: int = _LARGEST_BUDGET) -> int:
    """`value` as a positive integer. 1e5 will do."""
    number = value.item() if isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0 else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not 1 <= number <= most or number % 1:
        raise refusal(name, f"a whole number from 1 to {most:,}", value)
    return int(number)


@dataclasses.dataclass(frozen=True)
class Budget:
    """`total` steps or episodes, as `unit` says, in `reports` windows of nearly equal length."""

    unit: str
    total: int
    reports: int

    @classmethod
    def of(cls, steps: Any, episodes: Any, reports: Any = None) -> "Budget":
        if (steps is None) == (episodes is None):
            raise InputError("Give either steps or episodes as the budget.")
        if episodes is None:
            unit = "step"
            total = count_of("steps", steps)
            usual_reports = STEP_REPORTS
        else:
            unit = "episode"
            total = count_of("episodes", episodes)
            usual_reports = EPISODE_REPORTS
        wanted = usual_reports if reports is None else count_of("reports", reports)
        fewest = -(-total // _LONGEST_WINDOW)
        return cls(unit, total, max(min(wanted, total), fewest))

    @property
    def marks(self) -> np.ndarray:
        """The steps or episodes completed at each report."""
        return np.array([self.total * report // self.reports for report in range(1, self.reports + 1)])

    def check(self, agent: Agent[Any]) -> None:
        if self.unit == "episode" and isinstance(agent.collection, Offline):
            raise InputError(f"{agent.class_name} plays no episodes. Give steps, each of which is one iteration.")
        least = agent.collection.steps_per_update
        if self.unit == "step" and self.total < least:
            raise InputError(f"steps must be at least {least:,}, which one update takes, not {self.total:,}.")
