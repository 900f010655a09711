"""A transition model learned by counting."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.core import fields
from jaxrl.core.arrays import last_sum
from jaxrl.core.protocols import Environment, Transition, is_finite
from jaxrl.core.spaces import discrete
from jaxrl.planning.chains import Backups
from jaxrl.planning.solution import model_shape
from jaxrl.rules.schedules import saturating_increment

_USUAL_OUTCOMES = 16


def outcomes_field() -> Any:
    meaning = (
        "The most successors that one action can have; a run that meets more is flagged as diverged. "
        f"By default as in the environment's model, or {_USUAL_OUTCOMES}."
    )
    return fields.static(None, meaning, fields.Number(1, whole=True))


class Model(NamedTuple):
    """The successors seen after each action, with how often, and the mean reward and discount on the way there.

    Arrays are [state, action, outcome], so the cost grows with the states and not with their square.
    """

    successors: Array
    counts: Array
    rewards: Array
    discounts: Array

    @classmethod
    def empty(cls, env: Environment, outcomes: int | None, merge_actions: bool = False) -> "Model":
        user = "A learned model"
        states, actions = discrete(env.observation_space, user, "states").size, discrete(env.action_space, user).size
        if outcomes is None:
            exact = model_shape(env) if is_finite(env) else None
            outcomes = exact.successors.shape[2] if exact and exact.instant is None else _USUAL_OUTCOMES
        shape = (
            (states, 1, min(states, actions * outcomes)) if merge_actions else (states, actions, min(states, outcomes))
        )
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.int32), jnp.zeros(shape), jnp.zeros(shape))

    def after(self, step: Transition) -> "Model":
        # Places fill in order, so a successor's own comes before any free one.
        fits = (self.successors[step.obs, step.action] == step.next_obs) | (self.counts[step.obs, step.action] == 0)
        at = step.obs, step.action, jnp.argmax(fits)
        count, reward = saturating_increment(self.counts[at]), jnp.where(fits.any(), step.reward, jnp.nan)
        return Model(
            self.successors.at[at].set(step.next_obs.astype(jnp.int32)),
            self.counts.at[at].set(count),
            self.rewards.at[at].add((reward - self.rewards[at]) / count),
            self.discounts.at[at].add((step.discount - self.discounts[at]) / count),
        )

    @property
    def visits(self) -> Array:
        """N(s, a)"""
        return last_sum(self.counts.astype(self.rewards.dtype))

    def backups(self, probabilities: Array | None = None) -> Backups:
        """By default P(s′ | s, a) = N(s, a, s′) / N(s, a). Any probability left over ends the episode with nothing."""
        if probabilities is None:
            probabilities = self.counts / jnp.maximum(self.visits, 1)[..., None]
        leak = jnp.where(self.visits > 0, last_sum(probabilities * (1 - self.discounts)), 1)
        return Backups(self.successors, probabilities * self.discounts, leak, last_sum(probabilities * self.rewards))
