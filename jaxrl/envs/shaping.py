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
from jaxrl.core.mdp import MDP
from jaxrl.core.protocols import Outcome
from jaxrl.core.spaces import Discrete
from jaxrl.core.structs import is_traced, struct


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
class Shaped:
    """`env` with the rewards R(s, a, s′) + c · (γ Φ(s′) − Φ(s)), which leave its optimal policies as they are.

    Φ counts as 0 once the episode has terminated. Returns and policy losses are reported unshaped.
    """

    env: Any = fields.field(meaning="The environment to shape.", domain=fields.Part({}, "step"))
    potential: Any = fields.field(
        None,
        "Φ. By default the environment's own.",
        fields.Converted("a function, or a number for each state", _potential),
    )
    scale: float = fields.real(1.0, "c, the potential's scale. 0 turns shaping off.")

    def __check_init__(self) -> None:
        if self.potential is None and not hasattr(self.env, "potential"):
            raise InputError(f"{type(self.env).__name__} has no potential of its own. Give Shaped one.")
        table, space = getattr(self.potential, "table", None), self.observation_space
        if table is not None and not (isinstance(space, Discrete) and table.shape == (space.size,)):
            raise InputError(f"potential has {len(table)} numbers, but needs one for each state of {space}.")

    discount = property(lambda self: self.env.discount)
    time_limit = property(lambda self: self.env.time_limit)
    observation_space = property(lambda self: self.env.observation_space)
    action_space = property(lambda self: self.env.action_space)

    def _at(self, obs: Array) -> Array:
        if self.potential is None:
            return self.scale * self.env.potential(obs)
        table, function = self.potential.table, self.potential.function
        return self.scale * (function(obs) if table is None else jnp.asarray(table)[obs])

    def reset(self, key: Array) -> Any:
        return self.env.reset(key)

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        outcome = Outcome.of(self.env.step(key, state, action))
        bonus = self.bonus(self.observe(state), self.observe(outcome.state), outcome)
        return dataclasses.replace(outcome, reward=outcome.reward + bonus, score=outcome.scored)

    def bonus(self, obs: Array, next_obs: Array, outcome: Outcome) -> Array:
        return jnp.where(outcome.terminated, 0, outcome.weight(self.discount) * self._at(next_obs)) - self._at(obs)

    def observe(self, state: Any) -> Array:
        return self.env.observe(state)

    @property
    def mdp(self) -> Callable[[], MDP]:
        """Present only if `env` has a model."""
        model_of = self.env.mdp

        def shaped() -> MDP:
            model, seen = model_of(), self.observation_space.size
            potentials = jnp.pad(jax.vmap(self._at)(jnp.arange(seen)), (0, len(model.start) - seen))
            after = jnp.where(model.terminated, 0, model.kept(model.discount) * potentials[model.successors])
            rewards = model.rewards + after - potentials[:, None, None]
            return dataclasses.replace(model, rewards=rewards, scores=model.unshaped.rewards)

        return shaped


def unshaped(env: Any) -> Any:
    """The environment inside any shaping."""
    return unshaped(env.env) if isinstance(env, Shaped) else env
