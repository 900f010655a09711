"""The functions that tune an agent in fewer steps than a full sweep. Each checks its input before anything compiles."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from jaxrl.api.arguments import Agents, Axes, evaluation_episodes_for, with_list_as_axis, with_objects_for_names
from jaxrl.checker import tracers
from jaxrl.core.errors import InputError
from jaxrl.core.fields import Number
from jaxrl.engine.budget import Budget, count_of
from jaxrl.engine.results import RunOptions
from jaxrl.registry import names
from jaxrl.registry.names import AgentArgument, EnvironmentArgument
from jaxrl.study import halving
from jaxrl.study import population as populations
from jaxrl.study.configuration import EVALUATION_ENV, Configuration
from jaxrl.study.halving import Halving
from jaxrl.study.plan import Plan
from jaxrl.study.population import Evolution, Population
from jaxrl.study.sampling import Range
from jaxrl.study.space import MAX_CONFIGURATIONS
from jaxrl.study.sweep import Resources, seeds_of

if TYPE_CHECKING:
    from distributed import Client

# With fewer, the winner's interval would be too wide to say anything.
_FEWEST_FRESH_SEEDS = 4
_MOST_FRESH_SEEDS = 10**7
_MOST_RUNGS = 32
_MOST_INTERVALS = 10_000


def successive_halving(
    agent: Agents,
    env: EnvironmentArgument,
    axes: Axes = None,
    *,
    seeds: int | Sequence[int],
    steps: float | None = None,
    episodes: float | None = None,
    objective: str | None = None,
    reduction: int = 4,
    rungs: int | None = None,
    fresh_seeds: int | None = None,
    reports: int | Sequence[int] | None = None,
    backend: str = "auto",
    evaluation_env: EnvironmentArgument | None = None,
    evaluation_episodes: int | None = None,
    out: str | os.PathLike[str] | None = None,
    cluster: "str | Client | None" = None,
    chunk: int | None = None,
    progress: bool = True,
) -> Halving:
    """Train every configuration briefly, and only the best to the full budget. Other arguments are as for `sweep`.

    Args:
        steps, episodes: the budget of a run that reaches the last rung.
        objective: what ranks the configurations at the end of each rung. By default the return.
        reduction: each rung keeps one configuration in so many, and has about so many times the budget.
        rungs: by default 3, or 2 for up to `reduction`² configurations.
        fresh_seeds: on how many the winner is trained again, for `best_return`. By default as many as `seeds`, or 4.
        out: a folder to save every rung in as it goes. The same call again resumes it.
    """
    budget = Budget.of(steps, episodes, reports)
    options = RunOptions(seeds_of(seeds), budget, backend, evaluation_episodes_for(evaluation_episodes, [env]))
    plan = _plan(agent, env, axes, evaluation_env, options)
    reduction = Number(2, whole=True).accept("reduction", reduction)
    rungs = None if rungs is None else Number(2, _MOST_RUNGS, whole=True).accept("rungs", rungs)
    resources = _resources(out, cluster, chunk, progress)
    with tracers.explaining_tracers():
        return halving.successive_halving(plan, objective, resources, reduction, rungs, _fresh_count(fresh_seeds, plan))


def population_based_training(
    agent: AgentArgument,
    env: EnvironmentArgument,
    ranges: Mapping[str, Range],
    *,
    population: int,
    seeds: int | Sequence[int],
    steps: float | None = None,
    episodes: float | None = None,
    objective: str | None = None,
    intervals: int | None = None,
    truncation: float = 0.25,
    perturbation: float = 0.2,
    seed: int = 0,
    fresh_seeds: int | None = None,
    reports: int | Sequence[int] | None = None,
    backend: str = "auto",
    evaluation_env: EnvironmentArgument | None = None,
    evaluation_episodes: int | None = None,
    out: str | os.PathLike[str] | None = None,
    cluster: "str | Client | None" = None,
    chunk: int | None = None,
    progress: bool = True,
) -> Population:
    """Train a population in which the worst members become varied copies of the best.

    Other arguments are as for `sweep`.

    Args:
        ranges: a `Range` for each field to tune. The first members are a Sobol sample of them.
        population: the number of members. Each has a run for every seed, and is ranked by their mean.
        objective: what ranks the members at the end of each interval. By default the return.
        intervals: the equal parts of the budget, between which members are replaced. By default 10.
        truncation: the share of the members that are replaced each time, and the share that they may copy.
        perturbation: each field of a copy moves up or down at random, by at most this share of its range.
        seed: that of the first members' settings, of whom each copies, and of the perturbations.
        fresh_seeds: on how many the winner's schedule is followed from the first step, for `best_return`. By default
            as many as `seeds`, or 4.
        out: a folder to save every interval in as it goes. The same call again resumes it.
    """
    if isinstance(agent, list | tuple):
        raise InputError("A population has one agent, since its members copy each other's states.")
    budget = Budget.of(steps, episodes, reports)
    options = RunOptions(seeds_of(seeds), budget, backend, evaluation_episodes_for(evaluation_episodes, [env]))
    plan = _plan(agent, env, None, evaluation_env, options)
    evolution = Evolution(
        ranges,
        Number(2, MAX_CONFIGURATIONS, whole=True).accept("population", population),
        Number(0, 0.5, above_low=True).accept("truncation", truncation),
        Number(0, 1, above_low=True).accept("perturbation", perturbation),
        Number(0, whole=True).accept("seed", seed),
    )
    intervals = None if intervals is None else Number(2, _MOST_INTERVALS, whole=True).accept("intervals", intervals)
    resources = _resources(out, cluster, chunk, progress)
    fresh_count = _fresh_count(fresh_seeds, plan)
    with tracers.explaining_tracers():
        return populations.population_based_training(plan, objective, resources, evolution, intervals, fresh_count)


def _plan(
    agent: Agents, env: EnvironmentArgument, axes: Axes, evaluation_env: EnvironmentArgument | None, options: RunOptions
) -> Plan:
    if isinstance(env, list | tuple) or isinstance(evaluation_env, list | tuple):
        raise InputError("Scores from several tasks cannot be compared. Tune in one environment at a time.")
    if isinstance(axes, Mapping) and any(isinstance(values, Range) for values in axes.values()):
        raise InputError("Give values for each field, or draw them from ranges with rl.sample(ranges, count).")
    first_agent, space = with_list_as_axis("agent", agent, axes)
    if evaluation_env is not None:
        space *= {EVALUATION_ENV: [evaluation_env]}
    base = Configuration(names.agent(first_agent), names.environment(env))
    return Plan(base, with_objects_for_names(space), space.labelled(), options)


def _resources(
    out: str | os.PathLike[str] | None, cluster: "str | Client | None", chunk: int | None, progress: bool
) -> Resources:
    return Resources(out, cluster, None if chunk is None else count_of("chunk", chunk), progress)


def _fresh_count(fresh_seeds: int | None, plan: Plan) -> int:
    if fresh_seeds is None:
        return max(len(plan.run_options.seeds), _FEWEST_FRESH_SEEDS)
    return count_of("fresh_seeds", fresh_seeds, _MOST_FRESH_SEEDS)
