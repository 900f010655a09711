"""Potential-based reward shaping."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Outcome
from jaxrl.core.mdp import MDP
from jaxrl.core.spaces import Discrete
from jaxrl.core.structs import is_traced, struct
from jaxrl.envs.wrapper import RewardWrapper
from jaxrl.interface.adapters import EnvironmentLike
from jaxrl.interface.environment import Environment


@struct
class Potential:
    """Φ as a table over states, or as a function of the observation."""

    table: Any = fields.data()
    function: Callable[[Array], Array] | None = fields.data(static=True)


def _potential(given: Any) -> Potential:
    if isinstance(given, Potential):
        return given
    if callable(given):
        return Potential(None, given)
    if is_traced(given):
        return Potential(given, None)
    return Potential(np.asarray_chkfinite(given, float).reshape(len(given)), None)


@struct
class Shaped(RewardWrapper):
    """`env` with the rewards R(s, a, s′) + c · (γ Φ(s′) − Φ(s)), which leave its optimal policies as they are.

    Φ counts as 0 once the episode has terminated. Returns and policy losses are reported unshaped.
    """

    env: EnvironmentLike = fields.field(meaning="The environment to shape.", domain=fields.Part(names={}, needs="step"))
    potential: Any = fields.field(
        None,
        "Φ. By default the environment's own.",
        fields.Converted("a function, or a number for each state", _potential),
    )
    scale: float = fields.real(1.0, "c, the potential's scale. 0 turns shaping off.")

    # Here `potential` is a field, and not the method of that name. So shaping this again needs a potential of its own.
    has_potential = False

    def __check_init__(self) -> None:
        if self.potential is None:
            if not self.inner.has_potential:
                raise InputError(f"{self.inner.class_name} has no potential of its own. Give Shaped one.")
        elif (table := self.potential.table) is not None:
            space = self.observation_space
            if not (isinstance(space, Discrete) and table.shape == (space.size,)):
                raise InputError(f"potential has {len(table)} numbers, but needs one for each state of {space}.")

    @property
    def discount(self) -> float:
        return self.inner.discount

    @property
    def unshaped(self) -> Environment:
        return self.inner.unshaped

    def _scaled_potential(self, obs: Any) -> Array:
        """c · Φ(s)"""
        if self.potential is None:
            return self.scale * self.inner.potential(obs)
        if self.potential.table is None:
            return self.scale * self.potential.function(obs)
        return self.scale * jnp.asarray(self.potential.table)[obs]

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        outcome = self.inner.step(key, state, action)
        bonus = self.bonus(self.observe(state), self.observe(outcome.state), outcome)
        return dataclasses.replace(outcome, reward=outcome.reward + bonus, score=outcome.score_or_reward)

    def bonus(self, obs: Any, next_obs: Any, outcome: Outcome) -> Array:
        """c · (γ Φ(s′) − Φ(s))"""
        discounted_next = outcome.successor_weight(self.discount) * self._scaled_potential(next_obs)
        return jnp.where(outcome.terminated, 0, discounted_next) - self._scaled_potential(obs)

    def mdp(self) -> MDP:
        model = self.inner.mdp()
        observable = self.observation_space.size
        # The model may have further states that no agent observes. Those get a potential of 0.
        potentials = jax.vmap(self._scaled_potential)(jnp.arange(observable))
        potentials = jnp.pad(potentials, (0, len(model.start) - observable))
        discounted_next = model.successor_weights(model.discount) * potentials[model.successors]
        rewards = model.rewards + jnp.where(model.terminated, 0, discounted_next) - potentials[:, None, None]
        return dataclasses.replace(model, rewards=rewards, scores=model.unshaped.rewards)


def without_shaping(env: object) -> object:
    """The object inside any shaping, as the user gave it."""
    return without_shaping(env.env) if isinstance(env, Shaped) else env
