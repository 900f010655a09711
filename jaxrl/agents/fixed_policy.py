"""A fixed policy in any of the forms that users give, and the passive agents that follow one."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.random import UniformPolicy
from jaxrl.core import fields
from jaxrl.core.distributions import Categorical, as_distribution, as_table_row
from jaxrl.core.draws import require_drawn, undrawn_fields
from jaxrl.core.errors import InputError, unknown
from jaxrl.core.experience import Decision, Observation
from jaxrl.core.resources import cleared_with_programs
from jaxrl.core.spaces import Discrete, all_if_none, as_label, discrete, have_same_meaning
from jaxrl.core.structs import is_traced, struct
from jaxrl.interface.agent import Agent
from jaxrl.interface.changing import example_of
from jaxrl.interface.environment import Environment, state_observations
from jaxrl.interface.policy import Policy
from jaxrl.planning.solution import Solution, model_of, require_finite, solve

NAMES = ("optimal", "random", "expert")
State = TypeVar("State")


@dataclasses.dataclass(frozen=True)
class Learned:
    """Holds a run's policy as one static value."""

    policy: Policy


@struct
class FixedPolicy:
    """π as `table`, of actions [state] or probabilities [state, action], or else as `source`.

    `source` is a run's policy, the uniform one, or a function of the bare observation. Before `for_environment` it
    may also be a name, or pairs of state and action labels.
    """

    table: Any = fields.data(None)
    source: Hashable = fields.data(None, static=True)

    def __call__(self, state: Any, obs: Observation) -> Decision:
        """As `Agent.policy`, so that the field `policy` of a passive agent is also that method."""
        if self.table is not None:
            row = self.table[obs.value]
            return Decision(as_distribution(row) if self.table.ndim == 1 else Categorical(row))
        if isinstance(self.source, Learned):
            return self.source.policy.decide(obs)
        if isinstance(self.source, UniformPolicy):
            return Decision(self.source(obs))
        assert callable(self.source), "for_environment comes first."
        return Decision(as_distribution(self.source(obs.value)))

    def probability(self, obs: Observation, action: jax.Array) -> jax.Array:
        """π(a | s), of a discrete action."""
        row = as_table_row(self(None, obs).action)
        return row[action] if row.ndim else jnp.where(row == action, 1.0, 0.0)

    def __str__(self) -> str:
        return self.source if isinstance(self.source, str) else "given"

    @property
    def has_memory(self) -> bool:
        return isinstance(self.source, Learned) and self.source.policy.has_memory

    def initial_memory(self) -> Any:
        return self.source.policy.initial_memory() if isinstance(self.source, Learned) else None

    def for_environment(self, env: Environment) -> "FixedPolicy":
        """The policy in a form that can be called, after checking it against the environment."""
        if self.source == "random":
            return FixedPolicy(source=UniformPolicy(env.action_space))
        if self.source == "expert":
            if env.expert is None:
                raise InputError(f"{env.class_name} has no expert of its own. Give a policy, or use optimal or random.")
            return FixedPolicy(source=env.expert)
        if self.source == "optimal":
            if not env.has_mdp:
                instead = "random" if env.expert is None else "expert"
                raise InputError(f"{env.class_name} has no exact optimal policy. Give one, or use policy={instead}.")
            require_drawn(env)
            # Actions have no derivative, and the planner's loops would stop `jax.grad`.
            return FixedPolicy(solve(jax.lax.stop_gradient(env)).policy if is_traced(env) else _optimal_actions(env))
        if isinstance(self.source, Learned):
            _check_spaces(self.source.policy, env)
            return self
        if callable(self.source):
            return self
        states = env.observation_space
        actions = env.action_space
        if not (isinstance(states, Discrete) and isinstance(actions, Discrete)):
            raise InputError("A policy given as a table needs discrete states and actions. Give a function instead.")
        table = _table_from_labels(self.source, env, states, actions) if self.table is None else self.table
        if not is_traced(table):
            _check_table(np.asarray(table), states, _legal_actions(env))
        return FixedPolicy(table)


class PassiveAgent(Agent[State]):
    """Follows the fixed policy in its field `policy`, and learns that policy's utilities."""

    policy: FixedPolicy
    is_passive = True

    def prepare(self, env: Environment) -> Self:
        return dataclasses.replace(self, policy=self.policy.for_environment(env))  # type: ignore[type-var]

    def initial_memory(self, state: State) -> Any:
        return self.policy.initial_memory()

    @property
    def has_memory(self) -> bool:
        return self.policy.has_memory


@cleared_with_programs
@functools.lru_cache(maxsize=256)
def _optimal_actions(env: Environment) -> np.ndarray:
    solution = solve(env)
    if not solution.settled:
        raise InputError("The planner did not converge, so the optimal policy is not known. Try a lower discount.")
    return solution.policy


def _check_spaces(policy: Policy, env: Environment) -> None:
    if not have_same_meaning(policy.observations, env.observation_space):
        raise InputError("The policy was learned with other observations than this environment has.")
    if not have_same_meaning(policy.actions, env.action_space):
        raise InputError("The policy was learned with other actions than this environment has.")


def _legal_actions(env: Environment) -> np.ndarray:
    """As far as they are known before training, [state, action]."""
    shape = env.observation_space.size, env.action_space.size
    if env.computes_legal_actions and env.has_mdp and not (is_traced(env) or undrawn_fields(env)):
        return all_if_none(model_of(env).available[: shape[0]])
    available = discrete(env.action_space, "A table").available
    return np.broadcast_to(True if available is None else available.array, shape)


def _table_from_labels(pairs: Any, env: Environment, states: Discrete, actions: Discrete) -> np.ndarray:
    table = np.full(states.size, -1)
    for state, action in pairs:
        table[states.index(state, "state")] = actions.index(action, "action")
    terminal = np.asarray(env.mdp().terminal) if env.has_mdp else np.zeros(states.size, bool)
    if (missing := np.flatnonzero((table < 0) & ~terminal)).size:
        raise InputError(f"policy gives no action for state {states.labels[missing[0]]}.")
    return np.where(table < 0, np.argmax(_legal_actions(env), axis=1), table)


def _check_table(table: np.ndarray, states: Discrete, legal: np.ndarray) -> None:
    actions = legal.shape[1]
    if table.shape == (states.size,) and table.dtype.kind in "iu":
        is_valid = np.any((table[:, None] == np.arange(actions)) & legal, axis=1)
        rule = f"an available action from 0 to {actions - 1}"
    elif table.shape == legal.shape:
        sums_to_one = np.isclose(table.sum(axis=1), 1, atol=1e-3)
        is_valid = np.all((table == 0) | (legal & (table > 0)), axis=1) & sums_to_one
        rule = "probabilities of available actions that sum to 1"
    else:
        raise InputError(
            f"policy must be {states.size} whole numbers, or probabilities of shape {legal.shape}, "
            f"not {table.dtype} of shape {table.shape}."
        )
    if not is_valid.all():
        state = np.flatnonzero(~is_valid)[0]
        raise InputError(f"policy must give {rule}, but in state {states.labels[state]} it gives {table[state]}.")


def _convert(policy: Any) -> FixedPolicy:
    if isinstance(policy, FixedPolicy):
        return policy
    if isinstance(policy, str):
        if policy.lower() not in NAMES:
            raise unknown("policy", policy, NAMES)
        return FixedPolicy(source=policy.lower())
    if isinstance(policy, Policy):
        return FixedPolicy(source=Learned(policy))
    if isinstance(policy, Solution):
        return FixedPolicy(policy.policy)
    if isinstance(policy, Mapping):
        return FixedPolicy(source=tuple((as_label(state), str(action)) for state, action in policy.items()))
    if callable(policy):
        return FixedPolicy(source=policy)
    table = policy if isinstance(policy, jax.Array) else np.asarray(policy)
    if table.ndim == 0 or not jnp.issubdtype(table.dtype, jnp.number):
        raise TypeError
    return FixedPolicy(table.astype(float) if table.ndim == 2 else table)


_POLICY = fields.Converted(
    "optimal, random, expert, a mapping of labels, an array of actions or of probabilities, or a function", _convert
)


def optional_policy_field(meaning: str) -> Any:
    return fields.field(None, meaning, _POLICY)


def policy_field() -> Any:
    return fields.field(FixedPolicy(source="optimal"), "π, the policy to follow.", _POLICY)


def as_fixed_policy(policy: Any, env: Environment) -> FixedPolicy:
    """Any form of policy, ready to be called in this environment."""
    return _POLICY.accept("policy", policy).for_environment(env)


def as_table(policy: Any, env: Environment) -> Any:
    """Any form of policy as actions, [state], or probabilities, [state, action]."""
    require_finite(env)
    fixed = as_fixed_policy(policy, env)
    if fixed.table is not None:
        return fixed.table
    if fixed.has_memory:
        raise InputError("A policy with memory has no exact utilities. Use rollout, and take the mean of its returns.")
    table = jax.vmap(lambda obs: as_table_row(fixed(None, obs).action))(state_observations(env))
    return FixedPolicy(table).for_environment(env).table


def check_coverage(behaviour: FixedPolicy, target: FixedPolicy, env: Environment) -> None:
    """To learn about one policy while following another, that other must sometimes do whatever the first may."""
    actions = discrete(env.action_space, "behaviour")
    if behaviour.has_memory or target.has_memory:
        raise InputError("With behaviour, neither policy may have memory.")
    if not env.has_mdp or is_traced((behaviour, target, env)):
        return

    def may_take(policy: FixedPolicy) -> np.ndarray:
        table = np.asarray(as_table(policy, example_of(env)))
        return table > 0 if table.ndim == 2 else table[:, None] == np.arange(actions.size)

    with jax.core.eval_context():
        terminal = np.asarray(example_of(env).mdp().terminal)[: env.observation_space.size]
        uncovered = np.argwhere(may_take(target) & ~may_take(behaviour) & ~terminal[:, None])
    if len(uncovered):
        state, action = uncovered[0]
        raise InputError(
            f"behaviour never takes {actions.labels[action]} in state {env.observation_space.labels[state]}, "
            "where policy does, so it cannot learn that policy's utilities."
        )


def as_tables(policy: Any, envs: Sequence[Environment]) -> list[Any]:
    """`as_table` in each environment, worked out once for those in which it must be the same."""
    fixed = _POLICY.accept("policy", policy)
    tables: dict[Hashable, Any] = {}

    def table_in(env: Environment) -> Any:
        depends_on_fields = fixed.source == "optimal" or env.computes_legal_actions
        kind = id(env) if depends_on_fields else (env.class_name, env.observation_space, env.action_space)
        if kind not in tables:
            tables[kind] = as_table(fixed, env)
        return tables[kind]

    return list(map(table_in, envs))
