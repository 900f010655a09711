"""Exact scores of runs on finite environments, in float64."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.batches import Batch, map_exactly
from jaxrl.core.distributions import as_distribution
from jaxrl.planning import chains
from jaxrl.planning.chains import Backups
from jaxrl.planning.solution import model_size, solve_like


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
    return env.observation_space.size <= chains.MOST_DENSE


def policy_table(agent: Any, learned: Any, states: int) -> Array:
    """Actions, [state], or their probabilities, [state, action]."""

    def row(obs: Array) -> Array:
        choice = as_distribution(agent.policy(learned, obs))
        return choice.probabilities if hasattr(choice, "probabilities") else choice.mode

    return jax.vmap(row)(jnp.arange(states, dtype=jnp.int32))


def references(pairs: Sequence[tuple[Any, Any]]) -> Reference:
    """For (agent, environment) pairs with equal static fields, stacked."""
    envs = {id(env): env for _, env in pairs}
    rows = {identity: row for row, identity in enumerate(envs)}
    optimal = solve_like(list(envs.values()))[np.array([rows[id(env)] for _, env in pairs])]
    utilities, counted = map_exactly(_task, Batch.of(pairs), len(pairs), model_size(pairs[0][1]))
    return Reference(optimal.start_value, optimal.values if utilities is None else utilities, counted)


def _task(pair: tuple[Any, Any]) -> tuple[Array | None, Array]:
    agent, env = pair
    mdp = env.mdp()
    paths, utilities = Backups.of(mdp, 1.0), None
    if getattr(agent, "passive", False):
        policy = policy_table(agent, agent.init(jax.random.key(0), env), len(mdp.start))
        paths, utilities = paths.following(policy), chains.utilities(Backups.of(mdp).following(policy))
    return utilities, chains.reachable(paths, mdp.start > 0) & ~mdp.terminal


def rms_error(agent: Any, learned: Any, reference: Reference) -> Array:
    states = jnp.arange(len(reference.counted), dtype=jnp.int32)
    errors = jax.vmap(functools.partial(agent.utility, learned))(states) - reference.utilities
    return jnp.sqrt(jnp.mean(errors**2, where=reference.counted))


def _start_value(problem: tuple[Any, Array]) -> Array:
    env, policy = problem
    mdp = env.mdp()
    return mdp.start_value(chains.utilities(Backups.of(mdp).following(policy)))


def _expected_return(problem: tuple[Any, Array]) -> Array:
    env, policy = problem
    mdp = env.mdp()
    return chains.total_within(Backups.of(mdp, 1.0).following(policy), mdp.start, env.time_limit)


def _each(function: Any, envs: Batch, policies: Array) -> np.ndarray:
    problems = Batch.arranged(lambda env, policy: (env, policy), envs, Batch.whole(policies))
    return map_exactly(function, problems, len(policies), model_size(envs.tree))


def policy_losses(envs: Batch, policies: Array, optimum: np.ndarray) -> np.ndarray:
    """The optimal start value less each policy's, [run]. It is infinite for one that pays for ever."""
    values = _each(_start_value, envs, policies)
    # An optimal policy can come out a rounding error above the optimum.
    return np.maximum(np.subtract(optimum, values, out=np.zeros_like(values), where=values != optimum), 0)


def expected_returns(envs: Batch, policies: Array) -> np.ndarray:
    """Each policy's expected undiscounted return within the time limit, [run]."""
    return _each(_expected_return, envs, policies)
