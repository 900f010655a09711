"""Successive halving (Jamieson and Talwalkar, 2016): train all briefly, and the best few for longer and longer."""

import dataclasses
import math
import warnings
from typing import TYPE_CHECKING

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.study import stages as staging
from jaxrl.study.fresh_runs import unused_seeds, winner_of, with_fresh_runs
from jaxrl.study.grouping import Grouping
from jaxrl.study.plan import Plan
from jaxrl.study.space import Axis, SearchSpace
from jaxrl.study.stages import Stages
from jaxrl.study.study import Study
from jaxrl.study.sweep import Resources
from jaxrl.study.tuned import Tuned, fit_to_go_on, last_finished, stacked_tables

if TYPE_CHECKING:
    import pandas as pd

# With more, the first rung would judge by under a sixteenth of the budget, when most agents have learned too little.
_USUAL_RUNGS = 3
# The rungs between the first and the last train this much longer, which gives a slow learner time to catch up.
_MIDDLE_RUNG_FACTOR = 1.5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Halving(Tuned):
    """The outcome of successive halving.

    Attributes:
        rungs: the study of each.
        rows: for each rung, the rows of the first rung's table that it holds.
    """

    rungs: list[Study]
    rows: list[np.ndarray]

    def table(self) -> "pd.DataFrame":
        """The rungs' tables, one below another. `configuration` is the row in the first."""
        extra: list[dict[str, object]] = [{"rung": rung, "configuration": rows} for rung, rows in enumerate(self.rows)]
        return stacked_tables(self.rungs, extra)

    def _outline(self) -> str:
        sizes = ", ".join(f"{len(rung.places):,} to {rung.run_options.budget.total:,}" for rung in self.rungs)
        return f"Successive halving trained configurations in rungs: {sizes} {self.study.run_options.budget.unit}s."


def successive_halving(
    plan: Plan, objective: str | None, resources: Resources, reduction: int, rungs: int | None, fresh_seeds: int
) -> Halving:
    """`jaxrl.successive_halving` says what the arguments mean."""
    configs = math.prod(plan.space.shape)
    if configs < 2:
        raise InputError("Successive halving needs two configurations or more. Give some field several values.")
    whole = staging.checked_grouping(plan, objective)
    _require_one_task(whole)
    ends = _rung_ends(whole, reduction, rungs)
    seeds = plan.run_options.seeds
    finalists = math.ceil(configs / reduction ** (len(ends) - 1))
    runs_at_once = math.ceil(finalists / len(whole.jobs)) * len(seeds)
    settings = {"method": "successive halving", "reduction": reduction, "rungs": ends, "fresh_seeds": fresh_seeds}

    rows = [np.arange(configs)]
    with staging.opened(whole, settings, objective, resources, runs_at_once) as stages:
        last = _train_rungs(stages, plan, ends, reduction, rows)
        winner = None if last is None else winner_of(last)
        if last is not None and winner is not None:
            fresh_plan = staging.on_seeds(_of_rows(plan, rows[-1][[winner]]), unused_seeds(seeds, fresh_seeds))
            fresh = stages.run("fresh", fresh_plan, None, is_continued=False)
            found = Halving(with_fresh_runs(last, winner, fresh), fresh, stages.steps, stages.named("rung-"), rows)
            stages.save_result(found.study, {"table.csv": found.table()})
            return found
        message = f"Every configuration of rung {len(rows) - 1} diverged or has no score, so there is no winner."
        warnings.warn(message, stacklevel=3)
    studies = stages.named("rung-")
    return Halving(last_finished(studies), None, stages.steps, studies, rows[: len(studies)])


def _train_rungs(stages: Stages, plan: Plan, ends: list[int], reduction: int, rows: list[np.ndarray]) -> Study | None:
    """Gives the last rung, or None if none was fit to reach it. It adds each later rung's `rows` as it goes."""
    study = stages.run("rung-0", staging.until(plan, ends[0]), None, is_continued=True)
    for rung, end in enumerate(ends[1:], start=1):
        places = math.ceil(len(rows[0]) / reduction**rung)
        promoted = np.sort(fit_to_go_on(study)[:places])
        if not len(promoted):
            return None
        rows.append(rows[-1][promoted])
        survivors = staging.until(_of_rows(plan, rows[-1]), end)
        study = stages.run(f"rung-{rung}", survivors, promoted, is_continued=end < ends[-1])
    return study


def _of_rows(plan: Plan, rows: np.ndarray) -> Plan:
    """With only these configurations, along one axis."""

    def taken(space: SearchSpace) -> SearchSpace:
        columns = {name: [values[row] for row in rows] for name, values in space.columns().items()}
        return SearchSpace((Axis("survivor", columns),))

    return dataclasses.replace(plan, space=taken(plan.space), labels=taken(plan.labels))


def _require_one_task(whole: Grouping) -> None:
    tasks = whole.outline.tasks
    if tasks.count > 1:
        names = ", ".join(name for name in tasks.axes if name in whole.outline.varied)
        raise InputError(
            f"The values of {names} make {tasks.count:,} tasks, whose scores cannot be compared. "
            "Run successive halving for each, or score all in one evaluation_env."
        )


def _rung_ends(whole: Grouping, reduction: int, rungs: int | None) -> list[int]:
    """The budget of each rung."""
    budget = whole.plan.run_options.budget
    configs = len(whole.configs)
    usual_count = _USUAL_RUNGS if configs > reduction ** (_USUAL_RUNGS - 1) else 2
    count = rungs or usual_count
    shares = [1 / reduction**later for later in reversed(range(count))]
    shares[1:-1] = [_MIDDLE_RUNG_FACTOR * share for share in shares[1:-1]]
    ends = staging.stage_ends(whole, [budget.total * share for share in shares])
    if len(ends) < (rungs or 2):
        raise InputError(
            f"Each rung ends at a report and takes at least one update, so {budget.total:,} {budget.unit}s with "
            f"reports={budget.reports:,} allow {len(ends)} of the {count} rungs. "
            "Give more reports, a larger budget, or fewer rungs."
        )
    return ends
