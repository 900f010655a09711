"""The contract for environments."""

import abc
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import changes, fields
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Observation, Outcome, Transition
from jaxrl.core.mdp import MDP
from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import ActionSpace, Space, all_if_none, has_fixed_mask
from jaxrl.core.structs import struct


class Environment(abc.ABC):
    """A frozen pytree whose fields are its parameters, written for one run with no batch axis.

    It has a `discount`, a `time_limit`, an `observation_space` and an `action_space`, and the methods `reset`, `step`
    and `observe`. The engine applies the time limit and resets. To override any other method declares that capability.
    A class of your own need not inherit from this one: see docs/extending.md.

    Attributes:
        metrics: the numbers that each `Outcome` gives.
    """

    if TYPE_CHECKING:
        # At run time these would become the defaults of a subclass's fields.
        @property
        def discount(self) -> float: ...
        @property
        def time_limit(self) -> int: ...
        @property
        def observation_space(self) -> Space: ...
        @property
        def action_space(self) -> ActionSpace: ...

    @abc.abstractmethod
    def reset(self, key: Array) -> Any:
        """A first state: any pytree of arrays."""

    @abc.abstractmethod
    def step(self, key: Array, state: Any, action: Array) -> Outcome: ...

    @abc.abstractmethod
    def observe(self, state: Any) -> Any:
        """A value in `observation_space`."""

    def legal(self, state: Any) -> Array | None:
        """Whether each action may be taken, [action]. By default the action space's fixed mask, or None for all."""
        if has_fixed_mask(self.action_space):
            return self.action_space.fixed_mask(self.observe(state))
        return None

    def mdp(self) -> MDP:
        """The exact model, whose states are the observations. With it come the planner and exact scores."""
        raise InputError(f"{self.class_name} has no exact model (no mdp method), so it cannot be solved.")

    def potential(self, obs: Any) -> Array:
        """Φ, for shaping."""
        raise InputError(f"{self.class_name} has no potential of its own. Give Shaped one.")

    def outline(self, obs: Any) -> np.ndarray:
        """The (x, y) of each corner of a line that shows an observation, [corner, 2]. By default its entries."""
        entries = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(obs)])
        return np.column_stack([np.arange(len(entries)), entries])

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return ()

    @property
    def expert(self) -> Callable[[Any], Array] | None:
        """The policy named `expert`, from an observation to an action. It must not depend on traced fields."""
        return None

    @property
    def return_bounds(self) -> tuple[float, float]:
        """The least and the most that an episode can return, which limit intervals."""
        return -math.inf, math.inf

    @property
    def observation_bounds(self) -> Space:
        """`observation_space` with the bounds of the present fields. A space itself cannot depend on traced ones."""
        return self.observation_space

    @property
    def has_mdp(self) -> bool:
        """Whether it has `mdp`."""
        return type(self).mdp is not Environment.mdp

    @property
    def computes_legal_actions(self) -> bool:
        """Whether it has its own `legal`, so that the observation alone may not tell which actions are legal."""
        return type(self).legal is not Environment.legal

    @property
    def is_changing(self) -> bool:
        """Whether some field follows a schedule or drifts, so that old experience goes stale."""
        return bool(changes.changing_fields(self))

    @property
    def has_potential(self) -> bool:
        return type(self).potential is not Environment.potential

    @property
    def has_outline(self) -> bool:
        return type(self).outline is not Environment.outline

    @property
    def unshaped(self) -> "Environment":
        """The environment inside any shaping."""
        return self

    @property
    def class_name(self) -> str:
        """For messages."""
        return type(self).__name__

    def example_transition(self, memory: Any = None, extras: Any = None) -> Transition:
        """One of the form that `update` gets, for making a replay buffer."""
        has_mask = has_fixed_mask(self.action_space) or self.computes_legal_actions
        legal = jnp.ones(self.action_space.size, bool) if has_mask else None
        obs = Observation(self.observation_space.example, legal, memory)
        number = jnp.zeros(())
        flag = jnp.zeros((), bool)
        return Transition(obs, self.action_space.example, number, obs, number, flag, flag, extras)


def state_observations(env: Environment) -> Observation:
    """The observation of each state of a discrete space, stacked. Computed legal actions are read from the model."""
    states = jnp.arange(env.observation_space.size, dtype=jnp.int32)
    if env.computes_legal_actions:
        return Observation(states, all_if_none(env.mdp().available[: len(states)]))
    return with_fixed_mask(env.action_space, states)


def with_fixed_mask(actions: ActionSpace, values: Any) -> Observation:
    """A batch of bare observations, with the legal actions as far as the action space tells them."""
    return Observation(values, jax.vmap(actions.fixed_mask)(values) if has_fixed_mask(actions) else None)


@struct
class SpacesOnly(Environment):
    """Stands for a stored environment whose class is not at hand. Most policies need no more than its spaces."""

    observation_space: Space = fields.data(static=True)
    action_space: ActionSpace = fields.data(static=True)
    time_limit: int = 1
    computes_legal_actions: bool = fields.data(False, static=True)
    is_changing: bool = fields.data(False, static=True)

    @classmethod
    def of(cls, env: Environment) -> "SpacesOnly":
        spaces = env.observation_space, env.action_space
        return cls(*spaces, int(env.time_limit), env.computes_legal_actions, env.is_changing)

    def missing(self) -> InputError:
        return InputError(
            "This needs the environment's class as it was when the study was saved. Import its module before you load "
            "the study. To use an edited class, or a function that is a schedule, pass it to load, as in "
            "load(folder, using=[...])."
        )

    def reset(self, key: Array) -> Any:
        raise self.missing()

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        raise self.missing()

    def observe(self, state: Any) -> Any:
        raise self.missing()
