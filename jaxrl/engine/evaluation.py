"""Evaluation by playing: the one loop, with an agent that follows a learned policy and learns nothing."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.approximators.networks import has_network
from jaxrl.core import fields
from jaxrl.core.distributions import Distribution
from jaxrl.core.experience import Decision, Observation, Transition
from jaxrl.core.structs import struct
from jaxrl.engine.budget import Budget
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Collection, Rollouts
from jaxrl.interface.environment import Environment

_MAX_ENVIRONMENTS = 32
_MAX_SEARCHING_ENVIRONMENTS = 8
_ROLLOUT_STEPS = 32
_PLAYED_FOR_EACH_EVALUATED = 20
# Early on, evaluations are at most this fraction of the episodes so far apart.
_SPACINGS_SO_FAR = 10


class Counts(NamedTuple):
    """The episodes that have ended in each environment, and how many of those that count the time limit cut short."""

    ended: Array
    truncated: Array


@struct
class Evaluator(Agent[Any]):
    """Plays the policy that `agent` has `learned`, one episode after another."""

    agent: Agent[Any]
    learned: Any

    def init(self, key: Array, env: Environment) -> Counts:
        return Counts(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    @property
    def sees_state(self) -> bool:
        return self.agent.sees_state

    def initial_memory(self, state: Any) -> Any:
        return self.agent.initial_memory(self.learned)

    def policy(self, state: Any, obs: Observation) -> Array | Distribution | Decision:
        return self.agent.policy(self.learned, obs)

    def update(self, key: Array, state: Counts, step: Transition) -> Counts:
        return Counts(state.ended + step.ended, state.truncated + step.truncated)


@dataclasses.dataclass(frozen=True)
class _FirstEpisodes(Rollouts):
    """Counts each environment's first episodes. To count the first that end anywhere would favour short ones."""

    episodes_each: Array

    def counted_episodes(self, learned: Counts, ended: Array) -> Array:
        return ended & (learned.ended[None] + jnp.cumsum(ended, axis=0) <= self.episodes_each)


@struct
class BatchedEvaluator(Evaluator):
    """Plays in several environments at once."""

    episodes_each: Array
    environments: int = fields.static()

    @property
    def collection(self) -> Collection:
        return _FirstEpisodes(_ROLLOUT_STEPS, self.environments, self.episodes_each)

    def init(self, key: Array, env: Environment) -> Counts:
        return Counts(jnp.zeros(self.environments, jnp.int32), jnp.zeros((), jnp.int32))

    def update(self, key: Array, state: Counts, step: Transition) -> Counts:
        counted = self.collection.counted_episodes(state, step.ended)
        return Counts(state.ended + step.ended.sum(axis=0), state.truncated + jnp.sum(counted & step.truncated))


def environments_for(agent: Agent[Any], learned: Any, episodes: int) -> int:
    """How many should play so many episodes. A network takes a batch of observations in less time than each alone."""
    if not has_network(learned):
        return 1
    most = _MAX_SEARCHING_ENVIRONMENTS if agent.sees_state else _MAX_ENVIRONMENTS
    return max(count for count in range(1, most + 1) if episodes % count == 0)


def environments_at_reports(agent: Agent[Any], final_environments: int) -> int:
    """A search takes long to compile, so its reports share the final evaluation's program."""
    return final_environments if agent.sees_state else 1


def evaluator(agent: Agent[Any], learned: Any, environments: int, episodes_each: Array) -> Evaluator:
    """On an accelerator a network plays in rollouts even in one environment, since a GPU has a kernel for those."""
    if environments > 1 or (has_network(learned) and jax.default_backend() != "cpu"):
        return BatchedEvaluator(agent, learned, episodes_each, environments)
    return Evaluator(agent, learned)


def is_played_at(budget: Budget, report: int) -> bool:
    """A report after each episode is too often, since a policy that never ends takes far longer than one that learns.

    The spacing depends only on the episodes so far, so that a study that has grown has the curve of a whole one.
    """
    if budget.unit != "episode":
        return True
    mark = int(budget.marks[report])
    previous_mark = mark - int(budget.windows[report])
    spacing = min(max(mark // _SPACINGS_SO_FAR, 1), _PLAYED_FOR_EACH_EVALUATED)
    return mark // spacing > previous_mark // spacing


def episodes_at_report(budget: Budget, report: int, time_limits: np.ndarray, most: int) -> np.ndarray:
    """For each run, as many as take about a twentieth of what it has played since the last report, and at least one."""
    window = budget.windows[report]
    episodes_in_window = np.full_like(time_limits, window) if budget.unit == "episode" else window // time_limits
    return np.clip(episodes_in_window // _PLAYED_FOR_EACH_EVALUATED, 1, most)
