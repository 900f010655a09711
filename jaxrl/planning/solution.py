"""Solving environments, alone or many at once."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import fields
from jaxrl.core.batches import Batch, group, map_exactly
from jaxrl.core.errors import InputError
from jaxrl.core.protocols import is_finite
from jaxrl.core.spaces import Discrete
from jaxrl.core.structs import is_traced, struct
from jaxrl.planning.iteration import value_iteration

TOLERANCE = 1e-9
_USUAL_OUTCOMES = 3


@struct
class Solution:
    """Utilities and a policy that earns them. Solving a sweep puts its axes in front of each array.

    Attributes:
        values: U, [state]. Terminal states are worth 0.
        q: Q, [state, action], with −∞ for unavailable actions.
        policy: the action's number, [state].
        converged: true only if every value is finite and within the tolerance.
        start_value: the expected U of the first state.
        terminal: [state].
    """

    values: Any
    q: Any
    policy: Any
    converged: Any
    start_value: Any
    terminal: Any
    states: Discrete = fields.static()
    actions: Discrete = fields.static()

    def __getitem__(self, index: Any) -> "Solution":
        """One configuration of a sweep."""
        return jax.tree.map(lambda array: array[index], self)

    def values_by_label(self) -> dict[str, float]:
        return dict(zip(self.states.labels, np.asarray(self.values).tolist(), strict=True))

    def policy_by_label(self) -> dict[str, str]:
        """The action's name in each state that is not terminal."""
        names, rows = (
            self.actions.labels,
            zip(self.states.labels, self.policy.tolist(), self.terminal, strict=True),
        )
        return {state: names[action] for state, action, terminal in rows if not terminal}


def _solve(problem: tuple[Any, Any]) -> Solution:
    env, tolerance = problem
    mdp = env.mdp()
    plan = value_iteration(mdp, tolerance)
    return Solution(*plan, mdp.start_value(plan.values), mdp.terminal, env.observation_space, env.action_space)


def require_finite(env: Any) -> None:
    if not is_finite(env):
        raise InputError(f"{type(env).__name__} has no exact model (no mdp method), so it cannot be solved.")


def model_size(env: Any) -> int:
    """Roughly the entries of the model, for cutting batches to fit memory."""
    return env.observation_space.size * env.action_space.size * _USUAL_OUTCOMES


def solve_like(envs: Sequence[Any], tolerance: float = TOLERANCE) -> Solution:
    """Environments with equal static fields, in float64, stacked on one axis."""
    require_finite(envs[0])
    tolerance = fields.Number(0, above_low=True).accept("tolerance", tolerance)
    return map_exactly(_solve, Batch.of([(env, tolerance) for env in envs]), len(envs), model_size(envs[0]))


def solve_each(envs: Sequence[Any], tolerance: float = TOLERANCE) -> list[Solution]:
    solutions: dict[int, Solution] = {}
    for positions in group(envs):
        solved = solve_like([envs[position] for position in positions], tolerance)
        solutions |= {position: solved[row] for row, position in enumerate(positions)}
    return [solutions[position] for position in range(len(envs))]


def solve(env: Any, tolerance: float = TOLERANCE) -> Solution:
    """The optimal utilities and policy, ignoring the time limit.

    Called directly it works in float64 and gives NumPy arrays. Under `jit` or `vmap` it works in JAX's precision.
    """
    if is_traced(env):
        require_finite(env)
        return _solve((jax.tree.map(jnp.asarray, env), tolerance))
    with jax.core.eval_context():
        return solve_like([env], tolerance)[0]
