"""Solving environments, alone or many at once."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import display, fields
from jaxrl.core.batches import Batch, group, in_float64, map_exactly
from jaxrl.core.draws import require_drawn
from jaxrl.core.errors import InputError
from jaxrl.core.mdp import MDP
from jaxrl.core.resources import scipy_import_lock
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.core.structs import is_traced, struct
from jaxrl.interface.environment import Environment
from jaxrl.planning.iteration import Answer, policy_evaluation, value_iteration

if TYPE_CHECKING:
    from jaxrl.planning.average import Averages, Problems

TOLERANCE = 1e-9
_ARROWS = {"up": "↑", "down": "↓", "left": "←", "right": "→"}

Planner = Callable[[MDP, Any], Answer]
# An environment, with the planner's argument: a tolerance, or a policy to evaluate.
Problem = tuple[Environment, Any]
# Solves problems with equal static fields, outside `jit`.
Plan = Callable[[Planner, Sequence[Problem]], "Solution"]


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
        gain: the long-run reward per step, [state].
        bias: the total by which the rewards exceed the gain, [state].
        differential_q: the same after a given first action, [state, action]. It is ±∞ if that action changes the gain.
        start_gain: the expected gain of the first state.

    Under the average criterion, `values` and `q` are the bias and the differential Q. Under the default one, the last
    four are found only where some utilities are not finite. Elsewhere they are None, or in a sweep NaN.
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
    gain: Any = None
    bias: Any = None
    differential_q: Any = None
    start_gain: Any = None

    def __getitem__(self, index: Any) -> "Solution":
        """One configuration of a sweep."""
        return jax.tree.map(lambda array: array[index], self)

    def with_averages(self, averages: "Averages") -> "Solution":
        """The same stacked problems, solved under the average criterion."""
        observable = np.s_[:, : self.states.size]
        return dataclasses.replace(
            self,
            values=averages.bias[observable],
            q=averages.q[observable],
            policy=averages.policy[observable],
            converged=averages.settled,
            start_value=averages.start_bias,
            settled=averages.settled,
            gain=averages.gain[observable],
            bias=averages.bias[observable],
            differential_q=averages.q[observable],
            start_gain=averages.start_gain,
        )

    @property
    def has_gain(self) -> bool:
        """Whether the gain and the bias were found, for any configuration."""
        return self.gain is not None and not np.isnan(self.start_gain).all()

    def columns(self) -> dict[str, list[Any]]:
        """A table with a row for each state. Utilities are left out if they are the bias, or if none is finite."""
        columns: dict[str, list[Any]] = {"state": list(self.states.labels)}
        has_finite_utility = np.any(np.isfinite(self.values) & ~self.terminal)
        if not self.has_gain or (has_finite_utility and not np.array_equal(self.values, self.bias)):
            columns["utility"] = self.values.tolist()
        if self.has_gain:
            columns |= {"gain": self.gain.tolist(), "bias": self.bias.tolist()}
        policy = self.policy_by_label()
        return columns | {"action": [policy.get(state, "") for state in self.states.labels]}

    def _repr_html_(self) -> str | None:
        if self.values.ndim != 1:
            return None
        columns = self.columns()
        coordinates = self.states.coordinates
        is_drawn = self.states.size <= display.MAX_DRAWN and not self.has_gain
        if coordinates is None or coordinates.array[0].size != 2 or not is_drawn:
            return display.table(columns)
        cells = zip(coordinates.array.astype(int).tolist(), columns["utility"], columns["action"], strict=True)
        return display.grid(
            {(column, row): f"{value:.3g} {_ARROWS.get(action, action)}" for (column, row), value, action in cells}
        )

    def values_by_label(self) -> dict[str, float]:
        """The utility of each state."""
        return self._by_label(self.values)

    def gain_by_label(self) -> dict[str, float]:
        """The reward per step from each state."""
        return self._by_label(self.gain)

    def bias_by_label(self) -> dict[str, float]:
        """What each state is worth beyond its gain."""
        return self._by_label(self.bias)

    def _by_label(self, values: Any) -> dict[str, float]:
        if values is None:
            raise InputError('This solution has no gain or bias. Solve with criterion="average".')
        return dict(zip(self.states.labels, np.asarray(values).tolist(), strict=True))

    def policy_by_label(self) -> dict[str, str]:
        """The action's name in each state that is not terminal."""
        rows = zip(self.states.labels, self.policy.tolist(), self.terminal, strict=True)
        return {state: self.actions.labels[action] for state, action, terminal in rows if not terminal}


def _solution(env: Environment, planner: Planner, argument: Any) -> Solution:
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
def _solver(planner: Planner) -> Callable[[tuple[Environment, Any]], Solution]:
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


def average_problems(envs: Batch, count: int, unshaped: bool = False) -> "Problems":
    """The models of `count` environments, on the host, ready to be solved for their gains."""
    # SciPy's import is slow, and most tasks never need it.
    with scipy_import_lock:
        from jaxrl.planning.average import Problems

    models = map_exactly(_model, envs, count, model_size(envs.take(0).tree))
    return Problems(models.unshaped if unshaped else models)


def plan_alike(planner: Planner, problems: Sequence[Problem]) -> Solution:
    """The stacked float64 solutions of problems with equal static fields."""
    require_finite(problems[0][0])
    return map_exactly(_solver(planner), Batch.of(problems), len(problems), model_size(problems[0][0]))


def plan_stacked(planner: Planner, problems: Sequence[Problem], plan: Plan = plan_alike) -> Solution:
    """The solutions on one axis. Outside `jit` and `vmap` they are NumPy arrays in float64, and come from `plan`."""
    if is_traced(problems):
        require_finite(problems[0][0])
        solutions = [_solver(planner)(jax.tree.map(jnp.asarray, problem)) for problem in problems]
        return jax.tree.map(lambda *arrays: jnp.stack(arrays), *solutions)
    if len(group(problems)) > 1:
        raise InputError("These configurations differ in a static field, so their solutions do not stack. Solve each.")
    with jax.core.eval_context():
        return plan(planner, problems)


def plan_each(planner: Planner, problems: Sequence[Problem], plan: Plan = plan_alike) -> list[Solution]:
    """The solutions of problems that may differ in shape."""
    by_position = {}
    for positions in group(problems):
        solutions = plan(planner, [problems[position] for position in positions])
        for row, position in enumerate(positions):
            by_position[position] = solutions[row]
    return [by_position[position] for position in range(len(problems))]


def averages_of(planner: Planner, problems: Sequence[Problem], first_policies: np.ndarray) -> "Averages":
    """What `planner` asks for, under the average criterion. A search starts from `first_policies`, [problem, state]."""
    envs, arguments = zip(*problems, strict=True)
    models = average_problems(Batch.of(envs), len(envs))
    return models.evaluate(np.stack(arguments)) if planner is policy_evaluation else models.improve(first_policies)


def plan_with_gain_if_infinite(planner: Planner, problems: Sequence[Problem]) -> Solution:
    """As `plan_alike`. Any problem whose utilities are not all finite also gets its gain and bias."""
    solved = plan_alike(planner, problems)
    rows = np.flatnonzero(solved.settled & ~solved.converged)
    if not rows.size:
        return solved
    found = solved[rows].with_averages(
        averages_of(planner, [problems[row] for row in rows.tolist()], solved.policy[rows])
    )
    filled = {"policy": solved.policy.copy()}
    for name in "gain", "bias", "differential_q", "start_gain":
        filled[name] = np.full((len(problems), *getattr(found, name).shape[1:]), np.nan)
    for name, array in filled.items():
        array[rows[found.settled]] = getattr(found, name)[found.settled]
    return dataclasses.replace(solved, **filled)


def solve(env: Environment, planner: Planner = value_iteration) -> Solution:
    return plan_stacked(planner, [(env, TOLERANCE)], plan_with_gain_if_infinite)[0]


def start_value(problem: tuple[Environment, Any]) -> Any:
    """The unshaped start value of a policy in an environment."""
    env, policy = problem
    mdp = env.mdp().unshaped
    return mdp.start_value(policy_evaluation(mdp, policy).values)
