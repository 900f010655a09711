"""How long a run lasts, and when it reports."""

import dataclasses
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.fields import refusal
from jaxrl.engine.loop import steps_per_update

STEP_REPORTS, EPISODE_REPORTS = 20, 500
MOST = 10**15
# Between two reports, counts are int32.
_LONGEST_WINDOW = 2**30


def count_of(name: str, value: Any, most: int = MOST) -> int:
    """`value` as a positive integer. 1e5 will do."""
    number = value.item() if hasattr(value, "item") and np.ndim(value) == 0 else value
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
        unit, usual = ("step", STEP_REPORTS) if episodes is None else ("episode", EPISODE_REPORTS)
        total = count_of(f"{unit}s", steps if episodes is None else episodes)
        wanted = usual if reports is None else count_of("reports", reports)
        return cls(unit, total, max(min(wanted, total), -(-total // _LONGEST_WINDOW)))

    @property
    def marks(self) -> np.ndarray:
        """The steps or episodes completed at each report."""
        return np.array([self.total * report // self.reports for report in range(1, self.reports + 1)])

    def check(self, agent: Any) -> None:
        if self.unit == "episode" and getattr(agent, "offline", False):
            raise InputError(f"{type(agent).__name__} plays no episodes. Give steps, each of which is one iteration.")
        if self.unit == "step" and self.total < steps_per_update(agent):
            raise InputError(
                f"steps must be at least {steps_per_update(agent):,}, which one update takes, not {self.total:,}."
            )
