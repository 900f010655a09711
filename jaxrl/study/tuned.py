"""What every way of tuning in stages gives the user."""

import abc
import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from jaxrl.core import display
from jaxrl.core.errors import InputError
from jaxrl.study.overview import overview
from jaxrl.study.run import Run
from jaxrl.study.study import Study

if TYPE_CHECKING:
    import pandas as pd

_NO_SCORE = np.nan, np.nan, np.nan


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tuned(abc.ABC):
    """The outcome of a search in stages.

    Attributes:
        study: the last stage that finished, or the first if none did. In the end it has the winner's fresh runs.
        fresh: the study of those runs, or None unless the search is complete.
        steps: all that were taken in training, by every run of every stage and by the fresh runs.
    """

    study: Study
    fresh: Study | None
    steps: int

    @property
    def complete(self) -> bool:
        """False if it was interrupted, or if nothing was fit to go on."""
        return self.study.fresh_runs is not None

    def best(self) -> Run:
        """The winner's best run, with its `settings` and `policy`. Its score is the luckiest: quote `best_return()`."""
        if not self.complete:
            raise InputError("The search did not finish, so it has no winner. For the leader so far, use study.best().")
        return self.study.best()

    def best_return(self) -> tuple[float, float, float]:
        """The winner's mean return on fresh seeds, and a 95% interval. They are NaN unless it is `complete`."""
        return self.study.best_return() if self.complete else _NO_SCORE

    def best_objective(self) -> tuple[float, float, float]:
        """As `best_return`, of the objective."""
        return self.study.best_objective() if self.complete else _NO_SCORE

    @abc.abstractmethod
    def table(self) -> "pd.DataFrame":
        """The rows of all the stages."""

    @abc.abstractmethod
    def _outline(self) -> str:
        """A sentence on the stages."""

    def _notes(self) -> list[str]:
        ending = "in all" if self.complete else "so far, and it has not finished"
        return [self._outline(), f"It took {self.steps:,} steps {ending}."]

    def __repr__(self) -> str:
        _, notes = overview(self.study)
        return "\n".join([repr(self.study), "", *notes, *self._notes()])

    def _repr_html_(self) -> str:
        columns, notes = overview(self.study)
        return display.table(columns, notes + self._notes())


def last_finished(studies: list[Study]) -> Study:
    """Or the first, if none has finished."""
    return next((study for study in reversed(studies) if study.complete), studies[0])


def fit_to_go_on(study: Study) -> np.ndarray:
    """The rows that have a score and no diverged run, from the best to the worst."""
    has_score = np.isfinite(study.objective_scores.values).any(axis=1)
    is_fit = has_score & ~study.diverged.any(axis=1)
    return study.ranking[is_fit[study.ranking]]


def stacked_tables(studies: list[Study], extra_columns: list[dict[str, object]]) -> "pd.DataFrame":
    """The studies' tables one below another, each with its own extra columns in front."""
    import pandas as pd

    tables = []
    for study, extra in zip(studies, extra_columns, strict=True):
        table = study.table()
        tables.append(pd.concat([pd.DataFrame(extra, index=table.index), table], axis=1))
    return pd.concat(tables, ignore_index=True)
