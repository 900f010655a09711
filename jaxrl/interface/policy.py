"""One run's learned policy, as something to call."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxrl.core import fields
from jaxrl.core.distributions import Distribution, as_distribution, as_table_row
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Decision, Observation
from jaxrl.core.spaces import ActionSpace, Box, Dict, Discrete, Space, all_if_none, discrete
from jaxrl.core.structs import as_arrays, is_traced, struct, with_leaves
from jaxrl.interface import exporting
from jaxrl.interface.adapters import AgentLike, as_agent, original
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment
from jaxrl.interface.episodes import next_memory

Shape = tuple[int, ...]


@struct
class Policy:
    """An agent with what it learned.

    In each method `obs` may be one observation or a batch, or a state's label or cell. If the environment has
    `legal(state)`, give its result as `legal`.
    """

    agent: AgentLike
    learned: Any
    observations: Space = fields.static()
    actions: ActionSpace = fields.static()
    needs_legal: bool = fields.data(False, static=True)

    @classmethod
    def of(cls, agent: Agent[Any], learned: Any, env: Environment) -> "Policy":
        return cls(original(agent), learned, env.observation_space, env.action_space, env.computes_legal_actions)

    def __call__(self, obs: Any, key: Array | None = None, *, legal: Any = None) -> Array:
        """The likeliest action, or with a key a sampled one."""
        self._refuse_memory()
        action, _ = self.step(obs, None, key, legal=legal)
        return action

    def step(self, obs: Any, memory: Any, key: Array | None = None, *, legal: Any = None) -> tuple[Array, Any]:
        """For an agent with memory: the action, and the memory for the next call. Give None when an episode starts."""
        return self._on_batch(_step, obs, legal, memory, key)

    def utility(self, obs: Any, memory: Any = None, *, legal: Any = None) -> Array:
        """The agent's estimate of U. With memory, give what `step` returned: None means an episode's first step."""
        return self._on_batch(_utility, obs, legal, memory)

    def distribution(self, obs: Any, *, legal: Any = None) -> Distribution:
        """The distribution of the action for one observation."""
        self._refuse_memory()
        value, _ = self._checked_observations(obs)
        return self.decide(self._observation(value, self._checked_legal(legal, ()), None)).action

    def table(self, *, legal: Any = None) -> np.ndarray:
        """Over discrete states: actions, [state], or their probabilities, [state, action]."""
        self._refuse_memory()
        return self._in_every_state(_table_rows, legal)

    def values_by_label(self) -> dict[str, float]:
        """The agent's estimate of U in each discrete state."""
        return dict(zip(self.observations.labels, self._in_every_state(_utility, None).tolist(), strict=True))

    def export(self, path: str | os.PathLike[str], *, batched: bool = False) -> None:
        """Write a file that `jax.export.deserialize(bytes).call(obs)` runs without jaxrl, on CPU, CUDA or TPU.

        The call gives the likeliest action for one observation, or if `batched` for any number along a first axis.
        If the environment has `legal(state)`, it is `call(obs, legal)`. With memory it is
        `action, memory = call(obs, memory, is_first)`, with any `legal` after `obs`: `memory` is a tuple of arrays,
        which is ignored where `is_first` says that an episode starts. No other file is ever replaced.
        """
        examples: list[Any] = [self.observations.example]
        if self.needs_legal:
            examples.append(np.ones(self.actions.size, bool))
        if self.has_memory:
            examples += [tuple(jax.tree.leaves(self.initial_memory())), np.True_]
        exporting.write(self._exported_step if self.has_memory else self._exported_call, examples, path, batched)

    def _exported_call(self, obs: Any, legal: Array | None = None) -> Array:
        return self(obs, legal=legal)

    def _exported_step(self, obs: Any, *arguments: Any) -> tuple[Array, tuple[Array, ...]]:
        """The memory is flat, since its own classes are not at hand where it runs."""
        legal = arguments[0] if self.needs_legal else None
        leaves, is_first = arguments[-2:]
        first = self.initial_memory()
        memory = optax.tree.where(is_first, first, with_leaves(first, leaves))
        action, memory = self.step(obs, memory, legal=legal)
        return action, tuple(jax.tree.leaves(memory))

    @property
    def has_memory(self) -> bool:
        return as_agent(self.agent).has_memory

    def initial_memory(self) -> Any:
        agent, learned = self._on_device()
        return as_arrays(agent.initial_memory(learned))

    def decide(self, obs: Observation) -> Decision:
        """As `Agent.policy`, with no checks of `obs`. The decision's action is a distribution."""
        agent, learned = self._on_device()
        decision = Decision.of(agent.policy(learned, obs))
        return Decision(as_distribution(decision.action), next_memory(obs.memory, decision))

    def _on_device(self) -> tuple[Agent[Any], Any]:
        """A study keeps NumPy arrays, which a traced value cannot index."""
        return jax.tree.map(jnp.asarray, (as_agent(self.agent), self.learned))

    def _refuse_memory(self) -> None:
        if self.has_memory:
            raise InputError(
                "This policy has memory, so it is no function of one observation. "
                "Call `action, memory = policy.step(obs, memory)`, with None as the memory when an episode starts."
            )

    def _observation(self, value: Any, legal: Array | None, memory: Any) -> Observation:
        """With the fixed mask and the first memory, where those are due."""
        fixed_mask = self.actions.fixed_mask(value) if isinstance(self.actions, Discrete) else None
        if fixed_mask is not None:
            legal = fixed_mask if legal is None else legal & fixed_mask
        if legal is not None:
            legal = all_if_none(legal)
        return Observation(value, legal, self.initial_memory() if memory is None else memory)

    def _on_batch(self, function: Callable[..., Any], obs: Any, legal: Any, memory: Any, *rest: Any) -> Any:
        """`function` takes one batch axis, where the user may give any number."""
        value, batch = self._checked_observations(obs)
        arguments = value, self._checked_legal(legal, batch), memory
        flat = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[len(batch) :]), arguments)
        return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), function(self, *flat, *rest))

    def _in_every_state(self, function: Callable[..., Array], legal: Any) -> np.ndarray:
        count = discrete(self.observations, "A table", "states").size
        return np.asarray(function(self, np.arange(count), self._checked_legal(legal, (count,)), None))

    def _checked_observations(self, obs: Any) -> tuple[Any, Shape]:
        return _checked(self.observations, obs)

    def _checked_legal(self, legal: Any, batch: Shape) -> Array | None:
        if legal is None:
            if self.needs_legal:
                raise InputError("This environment has legal(state), so give its result too, as legal=.")
            return None
        legal = jnp.asarray(legal)
        shape = (*batch, discrete(self.actions, "legal").size)
        if legal.shape not in (shape, shape[-1:]) or not jnp.isdtype(legal.dtype, ("bool", "integral")):
            raise InputError(f"legal must be flags of shape {shape}, not {legal.dtype} of shape {legal.shape}.")
        return jnp.broadcast_to(legal != 0, shape)


@struct
class LogPolicy(Policy):
    """What an agent has learned from a log.

    Attributes:
        has_rows: whether the log ever leaves each state, [state]. None unless states and actions are discrete.
        converged: whether more passes over the log would change its utilities no further.
        passes: those that were made. If 0, their limit was solved for, and `learned` is that `Solution`.
    """

    has_rows: Any = fields.data(None)
    converged: bool = fields.data(False, static=True)
    passes: int = fields.data(0, static=True)

    def values_by_label(self) -> dict[str, float]:
        """The utility of each state. One that the log never leaves is worth 0."""
        rows = zip(super().values_by_label().items(), self._has_rows, strict=True)
        return {state: value if has_rows else 0.0 for (state, value), has_rows in rows}

    def policy_by_label(self) -> dict[str, str]:
        """The likeliest action's name in each state that the log leaves."""
        table = self.table()
        actions = table if table.ndim == 1 else table.argmax(axis=1)
        rows = zip(self.observations.labels, actions.tolist(), self._has_rows, strict=True)
        return {state: self.actions.labels[action] for state, action, has_rows in rows if has_rows}

    @property
    def _has_rows(self) -> np.ndarray:
        return np.broadcast_to(True if self.has_rows is None else self.has_rows, self.observations.size)

    def _checked_observations(self, obs: Any) -> tuple[Any, Shape]:
        """In a log that counts from 1, the state labelled 1 has the index 0, so a bare number could mean either."""
        states = self.observations
        if isinstance(states, Discrete) and not (isinstance(obs, str) or is_traced(obs)):
            misleading = (label for index, label in enumerate(states.labels) if label.isdigit() and label != str(index))
            if label := next(misleading, None):
                raise InputError(f"These states are not numbered 0, 1, 2, …, so give a label as text, as in {label!r}.")
        return super()._checked_observations(obs)


def _checked(space: Space, obs: Any) -> tuple[Any, Shape]:
    """Observations as arrays, and the shape of their batch."""
    if isinstance(space, Dict):
        return _checked_dict(space, obs)
    if isinstance(space, Discrete) and (isinstance(obs, str) or (isinstance(obs, tuple) and space.coordinates)):
        obs = space.index(obs, "state")
    obs = jnp.asarray(obs) if is_traced(obs) else np.asarray(obs)
    if isinstance(space, Box):
        return _checked_box(space, obs)
    if obs.dtype.kind not in "iu" or not (is_traced(obs) or np.all((obs >= 0) & (obs < space.size))):
        raise InputError(f"A state is a label or a whole number from 0 to {space.size - 1}, not {obs}.")
    return obs, obs.shape


def _checked_box(space: Box, obs: Any) -> tuple[Any, Shape]:
    batch = obs.shape[: obs.ndim - len(space.shape)]
    if obs.shape != batch + space.shape:
        wanted = f"{space.size} entries" if len(space.shape) == 1 else f"shape {space.shape}"
        raise InputError(f"An observation has {wanted}, but these have shape {obs.shape}.")
    cast = obs.astype(space.dtype)
    if not (space.is_float or is_traced(obs) or np.array_equal(cast, obs)):
        raise InputError(f"An observation's entries are {space.dtype}, and these {obs.dtype} do not fit that type.")
    return cast, batch


def _checked_dict(space: Dict, obs: Any) -> tuple[Any, Shape]:
    if not isinstance(obs, Mapping) or obs.keys() != space.keys():
        raise InputError(f"An observation is a dict with the keys {list(space)}.")
    values = {}
    batches = {}
    for key, part in space.items():
        values[key], batches[key] = _checked(part, obs[key])
    if len(set(batches.values())) > 1:
        raise InputError(f"The parts of these observations have different batch shapes: {batches}.")
    return values, next(iter(batches.values()))


@jax.jit
def _step(policy: Policy, values: Any, legal: Any, memory: Any, key: Array | None) -> tuple[Array, Any]:
    def step(obs: Observation, key: Array | None) -> tuple[Array, Any]:
        decision = policy.decide(obs)
        distribution = decision.action
        if key is None and callable(distribution.mode):
            raise InputError(f"The mode of {type(distribution).__name__} must be a property or a field, not a method.")
        action = distribution.mode if key is None else distribution.sample(key)
        applied, _ = policy.actions.clip_and_check(action, None)
        return applied, decision.memory

    count = len(jax.tree.leaves(values)[0])
    keys = None if key is None else jax.random.split(key, count)
    return jax.vmap(step)(jax.vmap(policy._observation)(values, legal, memory), keys)


@jax.jit
def _utility(policy: Policy, values: Any, legal: Any, memory: Any) -> Array:
    observations = jax.vmap(policy._observation)(values, legal, memory)
    return jax.vmap(functools.partial(as_agent(policy.agent).utility, policy.learned))(observations)


@jax.jit
def _table_rows(policy: Policy, values: Any, legal: Any, memory: None) -> Array:
    observations = jax.vmap(policy._observation)(values, legal, memory)
    return jax.vmap(lambda obs: as_table_row(policy.decide(obs).action))(observations)
