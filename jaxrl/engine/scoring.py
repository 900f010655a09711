"""Exact scores of runs on finite environments, in float64."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.batches import Batch, in_float64, map_exactly
from jaxrl.core.distributions import tabulated
from jaxrl.planning import chains
from jaxrl.planning.chains import Backups
from jaxrl.planning.iteration import policy_evaluation, value_iteration
from jaxrl.planning.solution import TOLERANCE, Solution, model_shape, model_size, plan_stacked, start_value


class Reference(NamedTuple):
    """What one configuration's runs are measured against.

    Attributes:
        optimum: the optimal start value.
        utilities: the exact ones that the agent is meant to learn, [state].
        counted: the non-terminal states that its task can reach, [state].
    """

    optimum: Any
    utilities: Any
    counted: Any


def is_small(env: Any) -> bool:
    """Whether exact evaluation costs too little to notice. If not, it is done once, for the last policy's loss."""
    model = model_shape(env)
    return model.start.size <= chains.MOST_DENSE and model.instant is None


def references(pairs: Sequence[tuple[Any, Any]]) -> Reference:
    """For (agent, environment) pairs with equal static fields, stacked."""
    envs = {id(env): env for _, env in pairs}
    rows = {identity: row for row, identity in enumerate(envs)}
    optimal = plan_stacked(value_iteration, [(env, TOLERANCE) for env in envs.values()])
    optimal = optimal[np.array([rows[id(env)] for _, env in pairs])]
    problems = Batch.arranged(lambda pair, solution: (*pair, solution), Batch.of(pairs), Batch.whole(optimal))
    return map_exactly(_reference, problems, len(pairs), model_size(pairs[0][1]))


def _reference(problem: tuple[Any, Any, Solution]) -> Reference:
    agent, env, optimal = problem
    mdp, states = env.mdp(), env.observation_space.size
    paths, utilities = Backups.of(mdp, 1.0), optimal.values
    if getattr(agent, "passive", False):
        policy = tabulated(functools.partial(agent.policy, None), states)
        paths, utilities = paths.following(policy), policy_evaluation(mdp, policy).values[:states]
    optimum = optimal.start_value if mdp.scores is None else start_value((env, optimal.policy))
    return Reference(optimum, utilities, chains.reachable(paths, mdp.start > 0)[:states] & ~optimal.terminal)


def rms_error(agent: Any, learned: Any, reference: Reference) -> Array:
    states = jnp.arange(len(reference.counted), dtype=jnp.int32)
    errors = jax.vmap(functools.partial(agent.utility, learned))(states) - reference.utilities
    # Squares overflow long before the errors do.
    scale = jnp.where(jnp.max(jnp.abs(errors), where=reference.counted, initial=0) > 2.0**40, 2.0**80, 1)
    return scale * jnp.sqrt(jnp.mean((errors / scale) ** 2, where=reference.counted))


def _expected_return(problem: tuple[Any, Array]) -> Array:
    env, policy = problem
    mdp = env.mdp().unshaped
    return chains.total_within(Backups.of(mdp, 1.0).following(policy), mdp.start, env.time_limit)


class Judge:
    """Scores a policy for each run of a tile, [run, state] or [run, state, action], in that run's environment."""

    def __init__(self, envs: Batch, optimum: np.ndarray) -> None:
        self.optimum, self.model_size = optimum, model_size(envs.take(0).tree)
        with in_float64(envs) as envs:
            self.envs = jax.device_put(envs)

    def losses(self, policies: Array) -> np.ndarray:
        """The optimal start value less each policy's. It is infinite for one that pays for ever."""
        values = self._each(start_value, policies)
        # An optimal policy can come out a rounding error above the optimum.
        return np.maximum(np.subtract(self.optimum, values, out=np.zeros_like(values), where=values != self.optimum), 0)

    def returns(self, policies: Array) -> np.ndarray:
        """Each policy's expected undiscounted return within the time limit."""
        return self._each(_expected_return, policies)

    def _each(self, function: Any, policies: Array) -> np.ndarray:
        problems = Batch.arranged(lambda env, policy: (env, policy), self.envs, Batch.whole(policies))
        return map_exactly(function, problems, len(policies), self.model_size)
