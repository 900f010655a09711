"""The exact model of a finite environment."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxrl.core import fields
from jaxrl.core.structs import struct


@struct
class MDP:
    """A sparse finite decision problem, with rewards on transitions: R(s, a, s′).

    The first four arrays are [state, action, outcome]. An action whose probabilities are all 0 is unavailable,
    and a state with no available action is terminal and worth 0. A transition into one is `terminated`.

    Attributes:
        start: the probability of starting in each state, [state].
        scores: the rewards before shaping, if they were shaped.
        instant: the transitions that take no time and so are not discounted.
        depth: the most instant transitions that can follow one another.

    There may be more states than observations. No agent sees these inner states, and each has one action.
    """

    successors: Array
    probabilities: Array
    rewards: Array
    terminated: Array
    start: Array
    discount: float | Array
    scores: Array | None = None
    instant: Array | None = None
    depth: int = fields.static(0)

    @property
    def unshaped(self) -> "MDP":
        return self if self.scores is None else dataclasses.replace(self, rewards=self.scores, scores=None)

    def successor_weights(self, discount: float | Array) -> Array:
        """The weight of each successor's utility, [state, action, outcome]."""
        if self.instant is not None:
            discount = jnp.where(self.instant, 1, discount)
        return jnp.where(self.terminated, 0, discount)

    @property
    def available(self) -> Array:
        """[state, action]"""
        return (self.probabilities > 0).any(axis=-1)

    @property
    def terminal(self) -> Array:
        """[state]"""
        return ~self.available.any(axis=-1)

    def start_value(self, values: Array) -> Array:
        """Σₛ start(s) · U(s), in which a state that no episode starts in counts nothing even if U is infinite."""
        return jnp.sum(jnp.where(self.start > 0, self.start * values, 0))
