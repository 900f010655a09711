"""The fixed policy that a passive learner follows."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.agents.random import UniformPolicy
from jaxrl.core import fields
from jaxrl.core.distributions import Categorical, as_distribution, tabulated
from jaxrl.core.errors import InputError, unknown
from jaxrl.core.protocols import is_finite
from jaxrl.core.resources import cleared_with_programs
from jaxrl.core.spaces import Discrete, as_label
from jaxrl.core.structs import is_traced, struct
from jaxrl.planning.solution import Solution, require_finite, solve

NAMES = ("optimal", "random")


@struct
class FixedPolicy:
    """π as `table`, of actions [state] or probabilities [state, action], or else as `source`.

    `source` is a function of the observation, or until `fitted` a name or pairs of state and action labels.
    """

    table: Any = fields.data(None)
    source: Hashable = fields.data(None, static=True)

    def __call__(self, state: Any, obs: Array) -> Any:
        """As `Agent.policy`, so that the field `policy` of a passive learner is also that method."""
        if self.table is None:
            assert callable(self.source), "The engine calls prepare(env) first."
            return as_distribution(self.source(obs))
        return as_distribution(self.table[obs]) if self.table.ndim == 1 else Categorical(self.table[obs])

    def __str__(self) -> str:
        return self.source if isinstance(self.source, str) else "given"

    def fitted(self, env: Any) -> "FixedPolicy":
        """The policy in a form that can be called, after checking it against the environment."""
        if self.source == "random":
            return FixedPolicy(source=UniformPolicy(env.action_space))
        if self.source == "optimal":
            if not is_finite(env):
                raise InputError(f"{type(env).__name__} has no exact optimal policy. Give one, or use policy=random.")
            return FixedPolicy(solve(env).policy if is_traced(env) else _optimal(_Problem(env)))
        if isinstance(self.source, Learned):
            learned = self.source.policy
            for kind, own, theirs in (
                ("observations", env.observation_space, learned.observations),
                ("actions", env.action_space, learned.actions),
            ):
                if type(own) is not type(theirs) or own.labels != theirs.labels:
                    raise InputError(f"The policy was learned with other {kind} than this environment has.")
        if callable(self.source):
            return self
        states, actions = env.observation_space, env.action_space
        if not (isinstance(states, Discrete) and isinstance(actions, Discrete)):
            raise InputError("A policy given as a table needs discrete states and actions. Give a function instead.")
        table = _from_labels(self.source, env) if self.table is None else self.table
        if not is_traced(table):
            _check(np.asarray(table), states, actions)
        return FixedPolicy(table)


@struct
class _Problem:
    """Makes any environment hashable by content."""

    env: Any


@cleared_with_programs
@functools.lru_cache(maxsize=256)
def _optimal(problem: _Problem) -> np.ndarray:
    solution = solve(problem.env)
    if not solution.settled:
        raise InputError("The planner did not converge, so the optimal policy is not known. Try a lower discount.")
    return solution.policy


def _from_labels(pairs: Any, env: Any) -> np.ndarray:
    states, actions = env.observation_space, env.action_space
    table = np.full(states.size, -1)
    for state, action in pairs:
        table[states.index(state, "state")] = actions.index(action, "action")
    terminal = np.asarray(env.mdp().terminal) if is_finite(env) else np.zeros(states.size, bool)
    if (missing := np.flatnonzero((table < 0) & ~terminal)).size:
        raise InputError(f"policy gives no action for state {states.labels[missing[0]]}.")
    return np.maximum(table, 0)


def _check(table: np.ndarray, states: Discrete, actions: Discrete) -> None:
    allowed = np.ones((states.size, actions.size), bool) if actions.available is None else actions.available.array
    if table.shape == (states.size,) and table.dtype.kind in "iu":
        legal = np.any((table[:, None] == np.arange(actions.size)) & allowed, axis=1)
        rule = f"an available action from 0 to {actions.size - 1}"
    elif table.shape == allowed.shape:
        legal = np.all((table == 0) | (allowed & (table > 0)), axis=1) & np.isclose(table.sum(axis=1), 1, atol=1e-3)
        rule = "probabilities of available actions that sum to 1"
    else:
        raise InputError(
            f"policy must be {states.size} whole numbers, or probabilities of shape {allowed.shape}, "
            f"not {table.dtype} of shape {table.shape}."
        )
    if not legal.all():
        state = np.flatnonzero(~legal)[0]
        raise InputError(f"policy must give {rule}, but in state {states.labels[state]} it gives {table[state]}.")


@dataclasses.dataclass(frozen=True)
class Learned:
    policy: Any

    def __call__(self, obs: Array) -> Any:
        return self.policy.distribution(obs)


def _convert(policy: Any) -> FixedPolicy:
    if isinstance(policy, FixedPolicy):
        return policy
    if isinstance(policy, str) and policy.lower() not in NAMES:
        raise unknown("policy", policy, NAMES)
    if hasattr(policy, "distribution"):
        return FixedPolicy(source=Learned(policy))
    if isinstance(policy, Solution):
        return FixedPolicy(policy.policy)
    if isinstance(policy, Mapping):
        return FixedPolicy(source=tuple((as_label(state), str(action)) for state, action in policy.items()))
    if isinstance(policy, str) or callable(policy):
        return FixedPolicy(source=policy.lower() if isinstance(policy, str) else policy)
    table = policy if isinstance(policy, jax.Array) else np.asarray(policy)
    if table.ndim == 0 or not jnp.issubdtype(table.dtype, jnp.number):
        raise TypeError
    return FixedPolicy(table.astype(float) if table.ndim == 2 else table)


_POLICY = fields.Converted(
    "optimal, random, a mapping of labels, an array of actions or of probabilities, or a function", _convert
)


def optional_policy_field(meaning: str) -> Any:
    return fields.field(None, meaning, _POLICY)


def policy_field() -> Any:
    return fields.field(FixedPolicy(source="optimal"), "π, the policy to follow.", _POLICY)


def prepare(agent: Any, env: Any) -> Any:
    """A passive agent's `prepare`."""
    return dataclasses.replace(agent, policy=agent.policy.fitted(env))


def act(agent: Any, key: Array, state: Any, obs: Array) -> Array:
    """A passive agent's `act`."""
    return agent.policy(state, obs).sample(key)


def fitted(policy: Any, env: Any) -> FixedPolicy:
    return _POLICY.accept("policy", policy).fitted(env)


def as_table(policy: Any, env: Any) -> Any:
    """Any form of policy as actions, [state], or probabilities, [state, action]."""
    require_finite(env)
    callable_ = fitted(policy, env)
    if callable_.table is not None:
        return callable_.table
    table = tabulated(functools.partial(callable_, None), env.observation_space.size)
    return FixedPolicy(table).fitted(env).table


def as_tables(policy: Any, envs: Sequence[Any]) -> list[Any]:
    """`as_table` in each environment. Only the optimal policy depends on more than their spaces."""
    policy, tables = _POLICY.accept("policy", policy), dict[Any, Any]()

    def table(env: Any) -> Any:
        kind = id(env) if policy.source == "optimal" else (type(env), env.observation_space, env.action_space)
        if kind not in tables:
            tables[kind] = as_table(policy, env)
        return tables[kind]

    return list(map(table, envs))
