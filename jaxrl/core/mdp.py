"""The exact model of a finite environment."""

import jax.numpy as jnp
from jax import Array

from jaxrl.core.structs import struct


@struct
class MDP:
    """A sparse finite decision problem, with rewards on transitions: R(s, a, s′).

    The first four arrays are [state, action, outcome]. An action whose probabilities are all 0 is unavailable,
    and a state with no available action is terminal and worth 0.

    Attributes:
        start: the probability of starting in each state, [state].
    """

    successors: Array
    probabilities: Array
    rewards: Array
    terminated: Array
    start: Array
    discount: float | Array

    @property
    def available(self) -> Array:
        """[state, action]"""
        return jnp.any(self.probabilities > 0, axis=-1)

    @property
    def terminal(self) -> Array:
        """[state]"""
        return ~jnp.any(self.available, axis=-1)

    def start_value(self, values: Array) -> Array:
        """Σₛ start(s) · U(s), in which a state that no episode starts in counts nothing even if U is infinite."""
        return jnp.sum(jnp.where(self.start > 0, self.start * values, 0))
