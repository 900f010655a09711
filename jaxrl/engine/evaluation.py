"""Agents that follow another's learned policy and learn nothing. Evaluation is the one loop with one of them."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl.approximators.networks import has_network
from jaxrl.core import fields
from jaxrl.core.distributions import checked_sample
from jaxrl.core.protocols import Transition
from jaxrl.core.structs import struct

_MOST_ABREAST, _STEPS_AT_ONCE = 32, 32


@struct
class Evaluator:
    agent: Any
    learned: Any

    def init(self, key: Array, env: Any) -> None:
        return None

    def act(self, key: Array, state: None, obs: Array) -> Array:
        return checked_sample(self.agent.policy(self.learned, obs), key)

    def update(self, key: Array, state: None, step: Transition) -> None:
        return None


@struct
class BatchedEvaluator:
    """Follows in several environments at once. Its state is the episodes that each has ended, [environment]."""

    following: Evaluator
    environments: int = fields.static()
    episodes_each: int = fields.static()

    @property
    def collects(self) -> tuple[int, int]:
        return _STEPS_AT_ONCE, self.environments

    def init(self, key: Array, env: Any) -> Array:
        return jnp.zeros(self.environments, jnp.int32)

    def act(self, key: Array, state: Array, obs: Array) -> Array:
        return self.following.act(key, None, obs)

    def update(self, key: Array, state: Array, step: Transition) -> Array:
        return state + step.ended.sum(axis=0)

    def counted(self, state: Array, ended: Array) -> Array:
        """Each environment's first episodes. To take the first that end anywhere would favour short ones."""
        return ended & (state[None] + jnp.cumsum(ended, axis=0) <= self.episodes_each)


def follower(agent: Any, learned: Any, episodes: int) -> Evaluator | BatchedEvaluator:
    """A network takes a batch of observations in little more time than one."""
    if not has_network(learned):
        return Evaluator(agent, learned)
    environments = max(count for count in range(1, _MOST_ABREAST + 1) if episodes % count == 0)
    return BatchedEvaluator(Evaluator(agent, learned), environments, episodes // environments)
