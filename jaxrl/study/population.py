"""Population-based training (Jaderberg and others, 2017): the worst members copy the best, and vary their settings.

A member is a row of a study, with a run for each seed. A copy takes over each run's whole carry and its curves, seed
by seed. So every run is exactly one that followed its ancestors' settings from the first step.
"""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jaxrl.core import fields, paths
from jaxrl.core.batches import group
from jaxrl.core.errors import InputError
from jaxrl.core.hashing import hash_of
from jaxrl.study import stages as staging
from jaxrl.study import tasks
from jaxrl.study.configuration import configurations, experiments, sets_evaluation
from jaxrl.study.fresh_runs import unused_seeds, winner_of, with_fresh_runs
from jaxrl.study.grouping import Grouping
from jaxrl.study.plan import Plan
from jaxrl.study.sampling import Range, sample
from jaxrl.study.space import MEMBER_AXIS, Axis, SearchSpace
from jaxrl.study.stages import Stages
from jaxrl.study.study import Study
from jaxrl.study.sweep import Resources
from jaxrl.study.tuned import Tuned, fit_to_go_on, last_finished, stacked_tables

if TYPE_CHECKING:
    import pandas as pd

_USUAL_INTERVALS = 10
# On a CPU, a chunk costs in proportion to its width, even when the few fresh runs leave most of it empty.
_BATCHES_ON_A_CPU = 4

# The value of each tuned field.
Settings = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Evolution:
    """How a population begins and changes. `jaxrl.population_based_training` says what each field means."""

    ranges: Mapping[str, Range]
    population: int
    truncation: float
    perturbation: float
    seed: int


class Generation(NamedTuple):
    """The members during one interval, and the member of the interval before that each goes on from."""

    settings: list[Settings]
    parents: np.ndarray | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Population(Tuned):
    """The outcome of population-based training.

    Attributes:
        intervals: the study of the members at the end of each. A member's curves begin with those of its ancestors.
        generations: one for each interval.
    """

    intervals: list[Study]
    generations: list[Generation]

    def table(self) -> "pd.DataFrame":
        """The intervals' tables, one below another. `parent` is the member that each went on from."""
        members = np.arange(len(self.study.places))
        extra: list[dict[str, object]] = [
            {"interval": interval, "member": members, "parent": members if parents is None else parents}
            for interval, (_, parents) in enumerate(self.generations)
        ]
        return stacked_tables(self.intervals, extra)

    def schedule(self) -> "pd.DataFrame":
        """The winner's settings in each interval, from step or episode `start` to `end`, and the member it then was."""
        import pandas as pd

        if self.study.fresh_runs is None:
            raise InputError("The search did not finish, so it has no winner. Its table() has every member so far.")
        ends = [interval.run_options.budget.total for interval in self.intervals]
        lineage = _lineage(self.generations, self.study.fresh_runs.row)
        times = pd.DataFrame({"start": [0, *ends[:-1]], "end": ends, "member": lineage})
        return pd.concat([times, pd.DataFrame(_schedule(self.generations, self.study.fresh_runs.row))], axis=1)

    def _outline(self) -> str:
        return f"Population-based training of {len(self.study.places):,} members, in {len(self.intervals):,} intervals."


def population_based_training(
    fixed: Plan,
    objective: str | None,
    resources: Resources,
    evolution: Evolution,
    intervals: int | None,
    fresh_seeds: int,
) -> Population:
    """`fixed` has one configuration, without the tuned fields."""
    _check_ranges(fixed, evolution.ranges)
    columns = sample(evolution.ranges, evolution.population, seed=evolution.seed).columns()
    founders = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    whole = staging.checked_grouping(_with_members(fixed, founders), objective)
    ends = _interval_ends(whole, intervals)
    runs_at_once = evolution.population * len(fixed.run_options.seeds)
    if jax.default_backend() == "cpu":
        runs_at_once = math.ceil(runs_at_once / _BATCHES_ON_A_CPU)
    settings = {"method": "population-based training", "intervals": ends, "fresh_seeds": fresh_seeds}
    settings |= dataclasses.asdict(dataclasses.replace(evolution, ranges=dict(evolution.ranges)))

    generations = [Generation(founders, None)]
    with staging.opened(whole, settings, objective, resources, runs_at_once) as stages:
        last = _evolve(stages, fixed, ends, evolution, generations)
        winner = None if last is None else winner_of(last)
        if last is not None and winner is not None:
            fresh_plan = staging.on_seeds(fixed, unused_seeds(fixed.run_options.seeds, fresh_seeds))
            fresh = _follow(stages, fresh_plan, ends, _schedule(generations, winner))
            scored = with_fresh_runs(last, winner, fresh)
            found = Population(scored, fresh, stages.steps, stages.named("interval-"), generations)
            stages.save_result(scored, {"table.csv": found.table(), "schedule.csv": found.schedule()})
            return found
        message = f"Every member diverged or has no score in interval {len(generations) - 1}, so there is no winner."
        warnings.warn(message, stacklevel=3)
    studies = stages.named("interval-")
    return Population(last_finished(studies), None, stages.steps, studies, generations[: len(studies)])


def _evolve(
    stages: Stages, fixed: Plan, ends: list[int], evolution: Evolution, generations: list[Generation]
) -> Study | None:
    """Gives the last interval, or None if no member was fit to reach it. It adds the later `generations` as it goes."""
    # The seed's own stream drew the first members.
    (rng,) = np.random.default_rng(evolution.seed).spawn(1)
    study = _train_interval(stages, "interval", fixed, ends, generations)
    for _ in ends[1:]:
        ranked = fit_to_go_on(study)
        if not len(ranked):
            return None
        generations.append(_next_generation(rng, generations[-1].settings, ranked, evolution))
        study = _train_interval(stages, "interval", fixed, ends, generations)
    return study


def _follow(stages: Stages, fixed: Plan, ends: list[int], schedule: list[Settings]) -> Study:
    """Train from the first step, with the given settings in each interval and no selection."""
    generations: list[Generation] = []
    for settings in schedule:
        generations.append(Generation([settings], np.zeros(1, int) if generations else None))
        study = _train_interval(stages, "fresh", fixed, ends, generations)
    return study


def _train_interval(stages: Stages, prefix: str, fixed: Plan, ends: list[int], generations: list[Generation]) -> Study:
    """That of the last of `generations`."""
    interval = len(generations) - 1
    settings, parents = generations[-1]
    plan = staging.until(_with_members(fixed, settings), ends[interval])
    if parents is not None:
        # These runs had other settings before, so a plain sweep must not take their folder for its own.
        history = [hash_of([each.settings, each.parents]) for each in generations]
        plan = dataclasses.replace(plan, start_hash=hash_of(history))
    return stages.run(f"{prefix}-{interval}", plan, parents, is_continued=interval < len(ends) - 1)


def _next_generation(
    rng: np.random.Generator, settings: list[Settings], ranked: np.ndarray, evolution: Evolution
) -> Generation:
    """Truncation selection. `ranked` has the members that are fit to go on, best first, and any other is replaced."""
    count = max(1, math.floor(evolution.truncation * evolution.population))
    best = ranked[:count]
    kept = set(ranked[: evolution.population - count].tolist())
    parents = np.arange(evolution.population)
    following = list(settings)
    for member in range(evolution.population):
        if member not in kept:
            parents[member] = rng.choice(best)
            following[member] = {
                name: _perturbed(rng, value, evolution.ranges[name], evolution.perturbation)
                for name, value in settings[parents[member]].items()
            }
    return Generation(following, parents)


def _perturbed(rng: np.random.Generator, value: float, within: Range, most: float) -> float:
    """Moved up or down at random, by at most this share of the range. From an end of the range it moves inwards."""
    # With steps of one size, two copies of a member would often be the same run.
    share = rng.uniform(0, most)

    def moved(direction: int) -> float:
        if within.log:
            target = value * (within.high / within.low) ** (direction * share)
        else:
            target = value + direction * share * (within.high - within.low)
        if within.whole:
            whole_step = max(1, round(abs(target - value)))
            return int(min(max(value + direction * whole_step, within.low), within.high))
        rounded = float(f"{target:.6g}")  # As short as a sampled value.
        return float(min(max(rounded, within.low), within.high))

    options = [option for option in (moved(-1), moved(1)) if option != value] or [value]
    return options[rng.integers(len(options))]


def _lineage(generations: list[Generation], member: int) -> list[int]:
    """A member of the last generation, after its ancestor in each earlier one."""
    lineage = [member]
    for _, parents in reversed(generations):
        if parents is not None:
            lineage.append(int(parents[lineage[-1]]))
    return lineage[::-1]


def _schedule(generations: list[Generation], member: int) -> list[Settings]:
    ancestors = _lineage(generations, member)
    return [generation.settings[ancestor] for generation, ancestor in zip(generations, ancestors, strict=True)]


def _with_members(fixed: Plan, members: list[Settings]) -> Plan:
    columns = {name: [settings[name] for settings in members] for name in members[0]}
    space = SearchSpace((Axis(MEMBER_AXIS, columns),))
    return dataclasses.replace(fixed, space=space * fixed.space, labels=space * fixed.labels)


def _check_ranges(fixed: Plan, ranges: Mapping[str, Range]) -> None:
    """Refuse a field that cannot change in the course of a run, or whose range it does not allow."""
    if not isinstance(ranges, Mapping) or not ranges:
        raise InputError("Give the fields to tune as a mapping from name to Range, with at least one.")
    specs = {path: spec for path, spec, _ in paths.walk(fixed.base)}
    for name, within in ranges.items():
        if not isinstance(within, Range):
            raise InputError(
                f"{name} must have a Range, not {within!r}, since only numbers can be perturbed. "
                "To fix a field, set it on the agent or the environment."
            )
        if sets_evaluation(name) or name in tasks.find(fixed.base, fixed.space * {name: [within.low]}).axes:
            raise InputError(f"{name} changes the task, so the members' scores could not be compared. Fix its value.")
        kind = int if within.whole else float
        ends = fixed.space * {name: [kind(within.low), kind(within.high)]}
        is_static = fields.is_static(specs[paths.resolve(fixed.base, name)])
        if is_static or len(group(experiments(configurations(fixed.base, ends)))) > 1:
            raise InputError(
                f"{name} is static: it changes a shape or the program, so a member cannot copy one with another "
                "value. Fix its value, or choose it by successive halving."
            )


def _interval_ends(whole: Grouping, intervals: int | None) -> list[int]:
    budget = whole.plan.run_options.budget
    count = intervals or _USUAL_INTERVALS
    ends = staging.stage_ends(whole, [budget.total * number // count for number in range(1, count + 1)])
    if len(ends) < (intervals or 2):
        raise InputError(
            f"Each interval ends at a report and takes at least one update, so {budget.total:,} {budget.unit}s with "
            f"reports={budget.reports:,} allow {len(ends):,} of the {count:,} intervals. "
            "Give more reports, a larger budget, or fewer intervals."
        )
    return ends
