"""How long a run lasts, and when it reports."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.fields import refusal
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Offline

STEP_REPORTS = 20
EPISODE_REPORTS = 500
# A pilot that grows a thousandfold should not make a thousand times the reports.
_MOST_FURTHER_REPORTS = 200
_LARGEST_BUDGET = 10**15
# Between two reports, counts are int32.
_LONGEST_WINDOW = 2**30


def count_of(name: str, value: Any, most: int = _LARGEST_BUDGET) -> int:
    """`value` as a positive integer. 1e5 will do."""
    number = value.item() if isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0 else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not 1 <= number <= most or number % 1:
        raise refusal(name, f"a whole number from 1 to {most:,}", value)
    return int(number)


def _checked_marks(reports: Sequence[float] | np.ndarray, total: int) -> list[int]:
    marks = [count_of("each of reports", mark) for mark in reports]
    windows = np.diff(marks, prepend=0)
    if not marks or marks[-1] != total or windows.min() < 1 or windows.max() > _LONGEST_WINDOW:
        raise InputError(
            f"A list of reports must rise, by at most {_LONGEST_WINDOW:,} at a time, and end at the budget, {total:,}."
        )
    return marks


@dataclasses.dataclass(frozen=True)
class Budget:
    """`total` steps or episodes, as `unit` says, in `reports` windows.

    Attributes:
        uneven_marks: where the reports are, unless the windows are of nearly equal length.
        kept_spacing: that of further reports, unless it is the mean length of a window.
    """

    unit: str
    total: int
    reports: int
    uneven_marks: tuple[int, ...] = ()
    kept_spacing: Fraction | None = None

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
        if isinstance(reports, Sequence | np.ndarray) and np.ndim(reports) == 1:
            return cls._at(unit, _checked_marks(reports, total))
        wanted = usual_reports if reports is None else count_of("reports", reports)
        fewest = -(-total // _LONGEST_WINDOW)
        return cls(unit, total, max(min(wanted, total), fewest))

    @classmethod
    def _at(cls, unit: str, marks: list[int], spacing: Fraction | None = None) -> "Budget":
        even = cls(unit, marks[-1], len(marks))
        uneven_marks = () if even.marks.tolist() == marks else tuple(marks)
        return cls(unit, even.total, even.reports, uneven_marks, None if spacing == even.spacing else spacing)

    @functools.cached_property
    def marks(self) -> np.ndarray:
        """The steps or episodes completed at each report."""
        if self.uneven_marks:
            return np.array(self.uneven_marks)
        return np.array([self.total * report // self.reports for report in range(1, self.reports + 1)])

    @functools.cached_property
    def windows(self) -> np.ndarray:
        """The steps or episodes between each report and the one before."""
        return np.diff(self.marks, prepend=0)

    @property
    def report_weights(self) -> np.ndarray:
        """Of each report in a mean along a curve: in proportion to its window, if those are uneven."""
        return self.windows if self.uneven_marks else np.ones(self.reports, int)

    @property
    def spacing(self) -> Fraction:
        return self.kept_spacing or Fraction(self.total, self.reports)

    def extended_to(self, total: int) -> "Budget":
        """With further reports at the same spacing, or a multiple if they would be many, and one at the new end."""
        most = max(self.reports, _MOST_FURTHER_REPORTS)
        multiple = math.ceil((total - self.total) / self.spacing / most)
        spacing = self.spacing * min(multiple, _LONGEST_WINDOW // self.spacing)
        numbers = range(math.ceil((self.total + 1) / spacing), math.ceil(total / spacing))
        further = [number * spacing.numerator // spacing.denominator for number in numbers]
        return self._at(self.unit, [*self.marks.tolist(), *further, total], spacing)

    def followed_by(self, larger: "Budget") -> "Budget":
        """With the reports that a larger budget makes after the end of this one."""
        further = [mark for mark in larger.marks.tolist() if mark > self.total]
        return self._at(self.unit, [*self.marks.tolist(), *further], larger.spacing)

    def check(self, agent: Agent[Any]) -> None:
        if self.unit == "episode" and isinstance(agent.collection, Offline):
            raise InputError(f"{agent.class_name} plays no episodes. Give steps, each of which is one iteration.")
        least = agent.collection.steps_per_update
        if self.unit == "step" and self.total < least:
            raise InputError(f"steps must be at least {least:,}, which one update takes, not {self.total:,}.")
