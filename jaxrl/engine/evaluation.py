"""Evaluation by playing: the one loop, with an agent that follows a learned policy and learns nothing."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl.approximators.networks import has_network
from jaxrl.core import fields
from jaxrl.core.distributions import Distribution
from jaxrl.core.experience import Decision, Observation, Transition
from jaxrl.core.structs import struct
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Collection, Rollouts
from jaxrl.interface.environment import Environment

_MAX_ENVIRONMENTS = 32
_ROLLOUT_STEPS = 32


@struct
class Evaluator(Agent[Any]):
    """Plays the policy that `agent` has `learned`, one episode after another."""

    agent: Agent[Any]
    learned: Any

    def init(self, key: Array, env: Environment) -> Any:
        return None

    def initial_memory(self, state: Any) -> Any:
        return self.agent.initial_memory(self.learned)

    def policy(self, state: Any, obs: Observation) -> Array | Distribution | Decision:
        return self.agent.policy(self.learned, obs)

    def update(self, key: Array, state: Any, step: Transition) -> Any:
        return state


@dataclasses.dataclass(frozen=True)
class _FirstEpisodes(Rollouts):
    """Counts each environment's first episodes. To count the first that end anywhere would favour short ones."""

    episodes_each: int

    def counted_episodes(self, learned: Array, ended: Array) -> Array:
        return ended & (learned[None] + jnp.cumsum(ended, axis=0) <= self.episodes_each)


@struct
class BatchedEvaluator(Evaluator):
    """Plays in several environments at once. Its state is the episodes that each has ended, [environment]."""

    environments: int = fields.static()
    episodes_each: int = fields.static()

    @property
    def collection(self) -> Collection:
        return _FirstEpisodes(_ROLLOUT_STEPS, self.environments, self.episodes_each)

    def init(self, key: Array, env: Environment) -> Array:
        return jnp.zeros(self.environments, jnp.int32)

    def update(self, key: Array, state: Array, step: Transition) -> Array:
        return state + step.ended.sum(axis=0)


def evaluator(agent: Agent[Any], learned: Any, episodes: int) -> Evaluator:
    """The faster of the two. A network takes a batch of observations in little more time than one."""
    if not has_network(learned):
        return Evaluator(agent, learned)
    environments = max(count for count in range(1, _MAX_ENVIRONMENTS + 1) if episodes % count == 0)
    return BatchedEvaluator(agent, learned, environments, episodes // environments)
