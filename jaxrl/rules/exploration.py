"""Rules for choosing an action from its estimated values, while learning.

Values are [action], with −∞ for unavailable actions. Ties are broken at random.
"""

from typing import Any, ClassVar, Protocol

import jax.numpy as jnp
from jax import Array

from jaxrl.core import fields
from jaxrl.core.distributions import Categorical
from jaxrl.core.structs import struct


class Exploration(Protocol):
    @property
    def needs_visits(self) -> bool:
        """Whether the rule reads N(s, a). If not, `visits` is None and nothing is counted."""

    def appraise(self, values: Array, visits: Any) -> Array:
        """The values to act on and to back up."""

    def choose(self, values: Array, visits: Any) -> Categorical:
        """The distribution of the action, from appraised values."""


def mix(values: Array, epsilon: Any) -> Categorical:
    """Any available action with probability ε, and otherwise any best one."""
    best, available = (jnp.where(mask, 1.0, 0.0) for mask in (values == values.max(), values != -jnp.inf))
    return Categorical(available * (epsilon * best.sum()) + best * ((1 - epsilon) * available.sum()))


@struct
class EpsilonGreedy:
    """A uniformly random action with probability ε, and otherwise a best one."""

    epsilon: float = fields.real(0.2, "ε, the probability of a random action.", 0, 1)
    needs_visits: ClassVar[bool] = False

    def appraise(self, values: Array, visits: Any) -> Array:
        return values

    def choose(self, values: Array, visits: Any) -> Categorical:
        return mix(values, self.epsilon)


RULES: dict[str, Any] = {"epsilon-greedy": EpsilonGreedy}


def rule(default: Exploration) -> Any:
    """Declare an agent's exploration field."""
    return fields.field(default, "How actions are chosen while learning.", fields.Part(RULES, "choose"))
