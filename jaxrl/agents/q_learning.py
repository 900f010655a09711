"""Q-learning."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxrl import approximators
from jaxrl.agents import action_values
from jaxrl.agents.action_values import ActionValues
from jaxrl.approximators import Approximator
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.structs import struct
from jaxrl.rules import exploration, schedules
from jaxrl.rules.exploration import EpsilonGreedy, Exploration, optimistic_values
from jaxrl.rules.schedules import Harmonic, Rate


@struct
class QLearning:
    """Learns the optimal Q from whatever actions it takes.

    Q(s, a) ← Q(s, a) + α(N(s, a)) · (r + γ maxₐ′ Q(s′, a′) − Q(s, a))
    """

    learning_rate: Rate = schedules.rate(Harmonic(10), "α. A schedule counts the visits to each state and action.")
    exploration: Exploration = exploration.rule(EpsilonGreedy())
    double: bool = action_values.double()
    approximator: Approximator | None = approximators.approximator("The form of Q.")
    off_policy: ClassVar[bool] = True

    def init(self, key: Array, env: Environment) -> ActionValues:
        return ActionValues.start(self, key, env)

    def act(self, key: Array, q: ActionValues, obs: Array) -> Array:
        return q.behaviour(self.exploration, obs).sample(key)

    def update(self, key: Array, q: ActionValues, step: Transition) -> ActionValues:
        def best(*copies: Array) -> Array:
            own, other = (optimistic_values(self.exploration, values, q.visits(step.next_obs)) for values in copies)
            return other[jnp.argmax(own)] if self.double else own.max()

        return q.updated(key, step, self.learning_rate, best)

    def policy(self, q: ActionValues, obs: Array) -> Array:
        return jnp.argmax(q(obs))

    def utility(self, q: ActionValues, obs: Array) -> Array:
        return q(obs).max()
