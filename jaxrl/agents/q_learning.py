"""Q-learning."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents.action_values import ActionValues, double_field
from jaxrl.approximators import Approximator, approximator_field
from jaxrl.approximators.estimate import initial_value_field
from jaxrl.core.experience import Observation, Transition
from jaxrl.core.structs import struct
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment
from jaxrl.rules import double_q_learning_target, q_learning_target, schedules
from jaxrl.rules.exploration import EpsilonGreedy, Exploration, exploration_field, optimistic_values
from jaxrl.rules.schedules import Harmonic, Rate, is_scheduled


@struct
class QLearning(Agent[ActionValues]):
    """Learns the optimal Q from whatever actions it takes.

        Q(s, a) ← Q(s, a) + α(N(s, a)) · (r + γ maxₐ′ Q(s′, a′) − Q(s, a))

    γ is 0 on termination, and Q is −∞ for illegal actions.
    """

    learning_rate: Rate = schedules.rate(
        Harmonic(halving=10), "α, by default 10 / (9 + n). A schedule counts the visits to each state and action."
    )
    exploration: Exploration = exploration_field(EpsilonGreedy())
    double: bool = double_field()
    approximator: Approximator | None = approximator_field("The form of Q.")
    initial_value: float | None = initial_value_field("Q")

    is_off_policy = True

    def init(self, key: Array, env: Environment) -> ActionValues:
        return ActionValues.start(
            key,
            env,
            self.approximator,
            double=self.double,
            initial_value=self.initial_value,
            count_visits=self.exploration.needs_visits or is_scheduled(self.learning_rate),
        )

    def resume(self, learned: ActionValues, fresh: ActionValues) -> ActionValues:
        return learned.resume(fresh)

    def act(self, key: Array, q: ActionValues, obs: Observation) -> Array:
        return self.exploration.choose(q(obs), q.visits(obs)).sample(key)

    def update(self, key: Array, q: ActionValues, step: Transition) -> ActionValues:
        if self.double:
            return self._double_update(key, q, step)
        s = step.obs
        a = step.action
        next_q = self._raised_if_optimistic(q(step.next_obs), q, step)  # Q(s′, ·)
        target = q_learning_target(step, next_q)  # r + γ maxₐ′ Q(s′, a′)
        error = target - q.value(s, a)  # δ = target − Q(s, a)
        q = q.count_visit(s, a)  # N(s, a) ← N(s, a) + 1
        step_size = q.step_size(self.learning_rate, s, a)  # α(N(s, a))
        return q.add(s, a, step_size * error)  # Q(s, a) ← Q(s, a) + α δ

    def _double_update(self, key: Array, q: ActionValues, step: Transition) -> ActionValues:
        """One of two copies, Q₁, is chosen at random and moved towards r + γ Q₂(s′, argmaxₐ′ Q₁(s′, a′))."""
        copy = jax.random.bernoulli(key).astype(jnp.int32)
        next_q1 = self._raised_if_optimistic(q.of_copy(step.next_obs, copy), q, step)
        next_q2 = self._raised_if_optimistic(q.of_copy(step.next_obs, 1 - copy), q, step)
        target = double_q_learning_target(step, selecting=next_q1, evaluating=next_q2)
        return q.move_copy_towards(copy, target, step, self.learning_rate)

    def _raised_if_optimistic(self, next_q: Array, q: ActionValues, step: Transition) -> Array:
        """Optimistic exploration raises the values of little-tried actions. Any other exploration leaves them."""
        return optimistic_values(self.exploration, next_q, q.visits(step.next_obs))

    def policy(self, q: ActionValues, obs: Observation) -> Array:
        return jnp.argmax(q(obs))

    def utility(self, q: ActionValues, obs: Observation) -> Array:
        return q(obs).max()
