"""Q-learning."""

import jax.numpy as jnp
from jax import Array

from jaxrl import approximators
from jaxrl.approximators import Approximator, Estimate
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.spaces import discrete
from jaxrl.core.structs import struct
from jaxrl.rules import exploration, schedules
from jaxrl.rules.exploration import EpsilonGreedy, Exploration
from jaxrl.rules.schedules import Harmonic, Rate


@struct
class QLearning:
    """Learns the optimal Q from whatever actions it takes.

    Q(s, a) ← Q(s, a) + α(N(s, a)) · (r + γ maxₐ′ Q(s′, a′) − Q(s, a))
    """

    learning_rate: Rate = schedules.rate(Harmonic(10), "α. A schedule counts the visits to each state and action.")
    exploration: Exploration = exploration.rule(EpsilonGreedy())
    approximator: Approximator | None = approximators.approximator("The form of Q.")

    def init(self, key: Array, env: Environment) -> Estimate:
        actions = discrete(env.action_space, "q-learning")
        function = approximators.build(self.approximator, key, env.observation_space, actions.size)
        counted = self.exploration.needs_visits or schedules.is_scheduled(self.learning_rate)
        return Estimate.start(function, actions, counted)

    def act(self, key: Array, q: Estimate, obs: Array) -> Array:
        return self.exploration.choose(self._appraised(q, obs), q.visits(obs)).sample(key)

    def update(self, key: Array, q: Estimate, step: Transition) -> Estimate:
        target = step.reward + step.discount * self._appraised(q, step.next_obs).max()
        return q.towards(target, step.obs, step.action, self.learning_rate)

    def policy(self, q: Estimate, obs: Array) -> Array:
        return jnp.argmax(q(obs))

    def utility(self, q: Estimate, obs: Array) -> Array:
        return q(obs).max()

    def _appraised(self, q: Estimate, obs: Array) -> Array:
        return self.exploration.appraise(q(obs), q.visits(obs))
