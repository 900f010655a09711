"""A transition model learned by counting."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core import fields
from jaxrl.core.arrays import sum_over_last_axis
from jaxrl.core.experience import Observation, Transition
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.interface.environment import Environment
from jaxrl.planning.chains import Backups, values_at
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

    The first four are [state, action, outcome], so the cost grows with the states and not with their square.

    Attributes:
        legal: the actions last seen to be legal, [state, action], if the environment computes them from its state.
    """

    successors: Array
    counts: Array
    rewards: Array
    discounts: Array
    legal: Array | None = None

    @classmethod
    def empty(cls, env: Environment, outcomes: int | None, merge_actions: bool = False) -> "Model":
        """With room for `outcomes` successors of each action. `merge_actions` makes all actions one."""
        states = discrete(env.observation_space, "A learned model", "states").size
        actions = discrete(env.action_space, "A learned model").size
        if outcomes is None:
            exact = model_shape(env) if env.has_mdp else None
            outcomes = exact.successors.shape[2] if exact and exact.instant is None else _USUAL_OUTCOMES
        if merge_actions:
            outcomes *= actions
            actions = 1
        shape = states, actions, min(states, outcomes)
        legal = jnp.ones((states, actions), bool) if env.computes_legal_actions and not merge_actions else None
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.int32), jnp.zeros(shape), jnp.zeros(shape), legal)

    def slot(self, step: Transition) -> tuple[Array, Array]:
        """The outcome that holds this step's successor or is free for it, and whether there is one."""
        pair = step.obs.value, step.action
        # Outcomes are filled in order, so the successor's own comes before any free one.
        fits = (self.successors[pair] == step.next_obs.value) | (self.counts[pair] == 0)
        return jnp.argmax(fits).astype(jnp.int32), fits.any()

    def forget(self, state: Array, action: Array) -> "Model":
        """As if this action had never been tried there."""
        return self._replace(counts=self.counts.at[state, action].set(0))

    def add(self, step: Transition) -> "Model":
        """Count one transition. If there is no room for its successor, the reward becomes NaN, which flags the run."""
        state = step.obs.value
        successor = step.next_obs.value
        outcome, has_room = self.slot(step)
        entry = state, step.action, outcome
        count = saturating_increment(self.counts[entry])
        reward = jnp.where(has_room, step.reward, jnp.nan)
        legal = self.legal
        if legal is not None:
            # After termination the successor's mask means nothing.
            next_legal = jnp.where(step.terminated, legal[successor], step.next_obs.legal)
            legal = legal.at[successor].set(next_legal).at[state].set(step.obs.legal)
        return Model(
            self.successors.at[entry].set(successor.astype(jnp.int32)),
            self.counts.at[entry].set(count),
            self.rewards.at[entry].add((reward - self.rewards[entry]) / count),
            self.discounts.at[entry].add((step.discount - self.discounts[entry]) / count),
            legal,
        )

    def rows(self, states: Any) -> "Model":
        """The part for one state, an array of states or a slice."""
        return jax.tree.map(lambda array: array[states], self)

    def observation(self, actions: Discrete, state: Array) -> Observation:
        """For planning in a state: with the actions last seen to be legal, or else those of the fixed mask."""
        return Observation(state, actions.fixed_mask(state) if self.legal is None else self.legal[state])

    def legal_actions(self, actions: Discrete, states: Array) -> Array | None:
        """For planning in these states, [state, action]."""
        return jax.vmap(lambda state: self.observation(actions, state))(states).legal

    @property
    def visits(self) -> Array:
        """N(s, a)"""
        return sum_over_last_axis(self.counts.astype(self.rewards.dtype))

    def action_values(self, utilities: Array) -> Array:
        """Σ N(s, a, s′) · (R + γ U(s′)) / N(s, a), or 0 if it is untried. For one use it is faster than `backups`."""
        returns = self.rewards + self.discounts * values_at(utilities, self.successors)
        return sum_over_last_axis(self.counts * returns) / jnp.maximum(self.visits, 1)

    def backups(self, probabilities: Array | None = None) -> Backups:
        """By default P(s′ | s, a) = N(s, a, s′) / N(s, a). Any probability left over ends the episode with nothing."""
        if probabilities is None:
            probabilities = self.counts / jnp.maximum(self.visits, 1)[..., None]
        ending = jnp.where(self.visits > 0, sum_over_last_axis(probabilities * (1 - self.discounts)), 1)
        return Backups(
            self.successors, probabilities * self.discounts, ending, sum_over_last_axis(probabilities * self.rewards)
        )
