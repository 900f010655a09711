"""What Q-learning and SARSA share: action values, single or double, under an exploration rule."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.approximators import Estimate
from jaxrl.core import fields
from jaxrl.core.distributions import Categorical
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.core.structs import struct
from jaxrl.rules.exploration import Exploration
from jaxrl.rules.schedules import Rate, is_scheduled


def double() -> Any:
    return fields.flag(False, "Keep two estimates, each choosing the action that the other values, against bias.")


@struct
class ActionValues:
    """Q(s, ·). Double learning keeps its two copies side by side in the outputs of one estimate."""

    estimate: Estimate
    actions: Discrete = fields.static()
    copies: int = fields.static()

    @classmethod
    def start(cls, agent: Any, key: Array, env: Environment) -> "ActionValues":
        actions, copies = discrete(env.action_space, type(agent).__name__), 2 if agent.double else 1
        counted = agent.exploration.needs_visits or is_scheduled(agent.learning_rate)
        return cls(
            Estimate.start(agent.approximator, key, env.observation_space, copies * actions.size, counted),
            actions,
            copies,
        )

    def __call__(self, obs: Array) -> Array:
        """[action], with −∞ for those that are unavailable."""
        return self._each(obs).mean(axis=0)

    def _each(self, obs: Array) -> Array:
        return jnp.where(self.actions.allowed(obs)[None], self.estimate(obs).reshape(self.copies, -1), -jnp.inf)

    def visits(self, obs: Array) -> Array | None:
        counts = self.estimate.visits(obs)
        return None if counts is None else counts.reshape(self.copies, -1).max(axis=0)

    def behaviour(self, rule: Exploration, obs: Array) -> Categorical:
        return rule.choose(self(obs), self.visits(obs))

    def updated(
        self, key: Array, step: Transition, rate: Rate, ahead: Callable[[Array, Array], Array]
    ) -> "ActionValues":
        """Move Q(s, a) towards r + γ · ahead(own, other), which are the two copies' values at s′, or twice the one."""
        copy = jax.random.bernoulli(key).astype(jnp.int32) if self.copies == 2 else 0
        values = self._each(step.next_obs)
        target = step.reward + step.discount * ahead(values[copy], values[self.copies - 1 - copy])
        estimate = self.estimate.towards(target, step.obs, copy * self.actions.size + step.action, rate)
        return ActionValues(estimate, self.actions, self.copies)
