"""Exact scores of runs on finite environments, in float64."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.batches import Batch, distinct, float64_is_on_a_cpu, in_float64, map_exactly, map_exactly_in_turn
from jaxrl.core.distributions import tabulated
from jaxrl.core.mdp import MDP
from jaxrl.core.protocols import is_finite
from jaxrl.envs.shaping import unshaped
from jaxrl.planning import chains, horizon
from jaxrl.planning.chains import Backups
from jaxrl.planning.iteration import policy_evaluation, value_iteration
from jaxrl.planning.solution import TOLERANCE, Solution, model_shape, model_size, plan_stacked

MOST_EXACT_STATES, MOST_EXACT_ENTRIES = 10_000, 1_000_000
# An optimal policy can come out this far above the optimum, as a share of it.
_ROUNDING = 1e-7


class Reference(NamedTuple):
    """What one configuration's runs are measured against. What the planner could not settle is NaN.

    Attributes:
        optimum: the optimal start value, unshaped. NaN too if it is infinite, since no loss is defined then.
        utilities: the exact ones that the agent is meant to learn, [state].
        counted: the non-terminal states that its task can reach, [state].
    """

    optimum: Any
    utilities: Any
    counted: Any


def is_small(env: Any) -> bool:
    """Whether the policy loss costs too little to notice. If not, it is computed for the last policy only."""
    model = model_shape(env)
    return model.start.size <= chains.MOST_DENSE and model.instant is None


def has_exact_return(env: Any) -> bool:
    if not is_finite(env):
        return False
    model = model_shape(env)
    return model.start.size <= MOST_EXACT_STATES and model.successors.size <= MOST_EXACT_ENTRIES


def references(pairs: Sequence[tuple[Any, Any]]) -> Reference:
    """For (agent, environment) pairs with equal static fields, stacked."""
    envs, places = distinct([env for _, env in pairs])
    optimal = plan_stacked(value_iteration, [(env, TOLERANCE) for env in envs])[places]
    problems = Batch.arranged(lambda pair, solution: (*pair, solution), Batch.of(pairs), Batch.whole(optimal))
    return map_exactly(_reference, problems, len(pairs), model_size(pairs[0][1]))


def _reference(problem: tuple[Any, Any, Solution]) -> Reference:
    agent, env, optimal = problem
    mdp, states = env.mdp(), env.observation_space.size
    paths = Backups.of(mdp, 1.0)
    utilities = jnp.where(optimal.settled, optimal.values, jnp.nan)
    if getattr(agent, "passive", False):
        policy = tabulated(functools.partial(agent.policy, None), states)
        paths, utilities = paths.following(policy), policy_evaluation(mdp, policy).values[:states]
    optimum, settled = optimal.start_value, optimal.settled
    if mdp.scores is not None:
        # At discount 1, shaping can change which policy is best if the best one never ends.
        plain = value_iteration(mdp.unshaped, TOLERANCE)
        optimum, settled = mdp.start_value(plain.values), plain.settled
    counted = chains.reachable(paths, mdp.start > 0)[:states] & ~optimal.terminal
    return Reference(jnp.where(settled & jnp.isfinite(optimum), optimum, jnp.nan), utilities, counted)


def return_bounds(envs: Sequence[Any]) -> np.ndarray:
    """For environments with equal static fields, the least and the most that a policy can expect, [environment, 2]."""
    envs, places = distinct(envs)
    if has_exact_return(envs[0]):
        return map_exactly(_return_bounds, Batch.of(envs), len(envs), model_size(envs[0]))[places]
    return np.array([getattr(unshaped(env), "return_bounds", (-np.inf, np.inf)) for env in envs], float)[places]


def _return_bounds(env: Any) -> Array:
    return horizon.return_bounds(env.mdp().unshaped, env.time_limit)


def rms_error(agent: Any, learned: Any, reference: Reference) -> Array:
    states = jnp.arange(len(reference.counted), dtype=jnp.int32)
    errors = jax.vmap(functools.partial(agent.utility, learned))(states) - reference.utilities
    # Squares overflow long before the errors do.
    scale = jnp.where(jnp.max(jnp.abs(errors), where=reference.counted, initial=0) > 2.0**40, 2.0**80, 1)
    return scale * jnp.sqrt(jnp.mean((errors / scale) ** 2, where=reference.counted))


def _made_legal(mdp: MDP, policy: Array) -> tuple[Array, Array]:
    """The policy with an available action wherever it had none; and those states, but for terminal ones, [state]."""
    available = mdp.available[: len(policy)]
    actions = jnp.arange(available.shape[1])[None]
    first = jnp.argmax(available, axis=1)
    if policy.ndim == 1:
        legal = jnp.any(available & (policy[:, None] == actions), axis=1)
        mended = jnp.where(legal, policy, first)
    else:
        legal = jnp.all((policy == 0) | (available & (policy > 0) & (policy < jnp.inf)), axis=1) & policy.any(axis=1)
        mended = jnp.where(legal[:, None], policy, first[:, None] == actions)
    return mended, ~legal & available.any(axis=1)


def _start_value(problem: tuple[Any, Array]) -> tuple[Array, Array]:
    mdp = problem[0].mdp().unshaped
    policy, illegal = _made_legal(mdp, problem[1])
    return mdp.start_value(policy_evaluation(mdp, policy).values), illegal.any()


@functools.cache
def _expected_return(may_be_long: bool) -> Callable[[tuple[Any, Array]], tuple[Array, Array]]:
    def of(problem: tuple[Any, Array]) -> tuple[Array, Array]:
        mdp = problem[0].mdp().unshaped
        policy, illegal = _made_legal(mdp, problem[1])
        return horizon.expected_return(mdp, policy, problem[0].time_limit, may_be_long), illegal.any()

    return of


def _reaches_an_illegal_action(problem: tuple[Any, Array]) -> Array:
    mdp = problem[0].mdp()
    policy, illegal = _made_legal(mdp, problem[1])
    reached = chains.reachable(Backups.of(mdp, 1.0).following(policy), mdp.start > 0)
    return jnp.any(reached[: len(policy)] & illegal)


class ExactScorer:
    """Scores a policy for each run of a chunk, [run, state] or [run, state, action], in that run's environment.

    A policy is illegal if an episode can reach a state in which it may take an action that is not available.
    """

    def __init__(self, envs: Batch, longest_limit: int) -> None:
        self.expected_return = _expected_return(longest_limit > horizon.LONG_LIMIT)
        self.model_size = model_size(envs.take(0).tree)
        self.in_turn = float64_is_on_a_cpu() and not is_small(envs.take(0).tree)
        with in_float64(envs) as envs:
            self.envs = jax.device_put(envs)

    def losses(self, policies: Array, optimum: np.ndarray) -> np.ndarray:
        """The optimal start value less each policy's. It is infinite for one that is illegal or pays for ever."""
        problems = self._problems(policies)
        values, suspect = map_exactly(_start_value, problems, len(policies), self.model_size)
        losses = optimum - np.where(self._illegal(problems, suspect), -np.inf, values)
        return np.where(losses > -_ROUNDING * np.maximum(np.abs(optimum), 1), np.maximum(losses, 0), losses)

    def returns(self, policies: Array) -> np.ndarray:
        """Each policy's expected undiscounted return within the time limit, or NaN if it is illegal."""
        problems = self._problems(policies)
        returns, suspect = self._returns(problems, len(policies))
        return np.where(self._illegal(problems, suspect), np.nan, returns)

    def _returns(self, problems: Batch, count: int) -> tuple[np.ndarray, np.ndarray]:
        if self.in_turn:
            return map_exactly_in_turn(self.expected_return, problems, count)
        return map_exactly(self.expected_return, problems, count, self.model_size)

    def compile_returns(self, policies: Any, device: Any) -> None:
        """For policies of this shape and type."""
        self._returns(self._problems(jax.device_put(np.ones(policies.shape, policies.dtype), device)), len(policies))

    def _problems(self, policies: Array) -> Batch:
        return Batch.arranged(lambda env, policy: (env, policy), self.envs, Batch.whole(policies))

    def _illegal(self, problems: Batch, suspect: np.ndarray) -> np.ndarray:
        if not suspect.any():
            return suspect
        return map_exactly(_reaches_an_illegal_action, problems, len(suspect), self.model_size)
