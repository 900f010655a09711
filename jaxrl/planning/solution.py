"""Solving environments, alone or many at once."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import display, fields
from jaxrl.core.batches import Batch, group, in_float64, map_exactly
from jaxrl.core.draws import require_drawn
from jaxrl.core.errors import InputError, unknown
from jaxrl.core.mdp import MDP
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.core.structs import is_traced, struct
from jaxrl.interface.environment import Environment
from jaxrl.planning.iteration import Answer, policy_evaluation, policy_iteration, value_iteration

TOLERANCE = 1e-9
_ARROWS = {"up": "↑", "down": "↓", "left": "←", "right": "→"}
METHODS = {"value-iteration": value_iteration, "policy-iteration": policy_iteration}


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
        settled: whether the planner finished. If it did and has not converged, some utilities have no finite value.
    """

    values: Any
    q: Any
    policy: Any
    converged: Any
    start_value: Any
    terminal: Any
    settled: Any
    states: Discrete = fields.static()
    actions: Discrete = fields.static()

    def __getitem__(self, index: Any) -> "Solution":
        """One configuration of a sweep."""
        return jax.tree.map(lambda array: array[index], self)

    def _repr_html_(self) -> str | None:
        if self.values.ndim != 1:
            return None
        values = self.values_by_label()
        policy = self.policy_by_label()
        actions = [policy.get(state, "") for state in values]
        coordinates = self.states.coordinates
        if coordinates is None or coordinates.array[0].size != 2 or len(values) > display.MAX_DRAWN:
            return display.table({"state": list(values), "utility": list(values.values()), "action": actions})
        cells = zip(coordinates.array.astype(int).tolist(), values.values(), actions, strict=True)
        return display.grid(
            {(column, row): f"{value:.3g} {_ARROWS.get(action, action)}" for (column, row), value, action in cells}
        )

    def values_by_label(self) -> dict[str, float]:
        return dict(zip(self.states.labels, np.asarray(self.values).tolist(), strict=True))

    def policy_by_label(self) -> dict[str, str]:
        """The action's name in each state that is not terminal."""
        rows = zip(self.states.labels, self.policy.tolist(), self.terminal, strict=True)
        return {state: self.actions.labels[action] for state, action, terminal in rows if not terminal}


def _solution(env: Environment, planner: Callable[[MDP, Any], Answer], argument: Any) -> Solution:
    mdp = env.mdp()
    states = discrete(env.observation_space, "The planner", "states")
    values, q, policy, settled = planner(mdp, argument)
    # The model's inner states, if it has any, come after those that can be observed.
    observable = slice(states.size)
    return Solution(
        values=values[observable],
        q=q[observable],
        policy=policy[observable],
        converged=settled & jnp.all(jnp.isfinite(values)),
        start_value=mdp.start_value(values),
        terminal=mdp.terminal[observable],
        settled=settled,
        states=states,
        actions=discrete(env.action_space, "The planner"),
    )


@functools.cache
def _solver(planner: Callable[[MDP, Any], Answer]) -> Callable[[tuple[Environment, Any]], Solution]:
    """One function for each planner, so that each compiles once."""
    return lambda problem: _solution(problem[0], planner, problem[1])


def require_finite(env: Environment) -> None:
    if not env.has_mdp:
        raise InputError(f"{env.class_name} has no exact model (no mdp method), so it cannot be solved.")
    require_drawn(env)


def model_shape(env: Environment) -> Any:
    """The environment's model, with shapes in place of arrays."""
    return _model.eval_shape(env)


@jax.jit
def _model(env: Environment) -> MDP:
    return env.mdp()


def model_of(env: Environment) -> Any:
    """The environment's model, in float64 NumPy arrays."""
    with in_float64(env) as env:
        return jax.device_get(_model(env))


def model_size(env: Environment) -> int:
    return model_shape(env).successors.size


def planner_of(method: str, tolerance: float) -> tuple[Callable[[MDP, Any], Answer], float]:
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    return METHODS[method], fields.Number(0, above_low=True).accept("tolerance", tolerance)


def plan_groups(
    planner: Callable[[MDP, Any], Answer], problems: Sequence[tuple[Environment, Any]]
) -> Iterator[tuple[list[int], Solution]]:
    """For each group of like (environment, argument) pairs: their positions, and their stacked float64 solutions."""
    for positions in group(problems):
        like = [problems[position] for position in positions]
        require_finite(like[0][0])
        yield positions, map_exactly(_solver(planner), Batch.of(like), len(like), model_size(like[0][0]))


def plan_stacked(planner: Callable[[MDP, Any], Answer], problems: Sequence[tuple[Environment, Any]]) -> Solution:
    """The solutions on one axis. Outside `jit` and `vmap` they are NumPy arrays in float64."""
    if is_traced(problems):
        require_finite(problems[0][0])
        solutions = [_solver(planner)(jax.tree.map(jnp.asarray, problem)) for problem in problems]
        return jax.tree.map(lambda *arrays: jnp.stack(arrays), *solutions)
    with jax.core.eval_context():
        positions, solution = next(plan_groups(planner, problems))
    if len(positions) < len(problems):
        raise InputError("These configurations differ in a static field, so their solutions do not stack. Solve each.")
    return solution


def plan_each(planner: Callable[[MDP, Any], Answer], problems: Sequence[tuple[Environment, Any]]) -> list[Solution]:
    """The solutions of problems that may differ in shape."""
    by_position = {}
    for positions, solutions in plan_groups(planner, problems):
        for row, position in enumerate(positions):
            by_position[position] = solutions[row]
    return [by_position[position] for position in range(len(problems))]


def solve(env: Environment, planner: Callable[[MDP, Any], Answer] = value_iteration) -> Solution:
    return plan_stacked(planner, [(env, TOLERANCE)])[0]


def start_value(problem: tuple[Environment, Any]) -> Any:
    """The unshaped start value of a policy in an environment."""
    env, policy = problem
    mdp = env.mdp().unshaped
    return mdp.start_value(policy_evaluation(mdp, policy).values)
