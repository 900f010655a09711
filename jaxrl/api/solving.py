"""Planning in a known model."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxrl.agents import fixed_policy
from jaxrl.api.arguments import (
    Axes,
    Environments,
    checked_game,
    environments,
    with_list_as_axis,
)
from jaxrl.core.errors import InputError
from jaxrl.formats import trials as recordings
from jaxrl.games import Contest
from jaxrl.games import solution as game_solution
from jaxrl.planning import criteria, solution
from jaxrl.planning.candidates import Candidates
from jaxrl.planning.iteration import policy_evaluation
from jaxrl.planning.solution import TOLERANCE, Solution
from jaxrl.registry import names


def _plan(
    planner: Any, arguments: Callable[[list[Any]], list[Any]], env: Environments, axes: Axes, criterion: str
) -> Solution:
    env, space = with_list_as_axis("env", env, axes)
    envs = criteria.environments_under(criterion, environments(env, space))
    problems = list(zip(envs, arguments(envs), strict=True))
    solved = solution.plan_stacked(planner, problems, criteria.plan_of(criterion, problems))
    return jax.tree.map(lambda array: array.reshape(space.shape + array.shape[1:])[()], solved)


def solve(
    env: Environments,
    axes: Axes = None,
    *,
    criterion: str = criteria.DISCOUNTED,
    method: str | None = None,
    tolerance: float = TOLERANCE,
) -> Any:
    """The optimal utilities and policy of a finite environment, ignoring its time limit.

    A small game gives a `GameSolution`, with its value to player 0 as `start_value`.

    Args:
        axes: values for fields. With these, or a list of environments, all are solved at once, and each array of the
            solution begins with those axes.
        criterion: "average" maximises the reward per step, by policy iteration, and gives the `gain` and the `bias`.
            They are also given, outside `jit`, wherever a discount of 1 leaves some utilities infinite.
        method: "value-iteration", the default, or "policy-iteration".
        tolerance: the largest error allowed in a utility.
    """
    if not isinstance(env, list | tuple) and isinstance(env := names.environment(env), Contest):
        if axes or (criterion, method) != (criteria.DISCOUNTED, None):
            raise InputError("A game is solved by itself and in one way, with no axes, criterion or method.")
        return game_solution.solve(checked_game(env))
    planner, tolerance = criteria.planner_of(criterion, method, tolerance)
    return _plan(planner, lambda envs: [tolerance] * len(envs), env, axes, criterion)


def evaluate(env: Environments, policy: Any, axes: Axes = None, *, criterion: str = criteria.DISCOUNTED) -> Solution:
    """The exact utilities of a policy.

    Args:
        policy: in any form that a passive agent's can take.
        axes, criterion: as for `solve`.
    """
    return _plan(policy_evaluation, functools.partial(fixed_policy.as_tables, policy), env, axes, criterion)


def candidates(env: Environments, axes: Axes = None, *, prior: Any = None, trials: Any = None) -> Candidates:
    """Candidate models, from which to find a policy that is safe in all of them.

    Args:
        env, axes: a list of environments, or one with values for its fields.
        prior: a weight for each. By default they are equal.
        trials: experience by which the weights are updated, in any form that `trials` reads.
    """
    models = Candidates.of(environments(env, axes), prior)
    # What one candidate rules out another may allow, so the trials are not checked against any one.
    return models if trials is None else models.updated(recordings.load(models.envs[0], trials, use_model=False))
