"""Q-learning."""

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
    """

    learning_rate: Rate = schedules.rate(Harmonic(10), "α. A schedule counts the visits to each state and action.")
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
        # Double Q-learning updates one of two copies of Q. Otherwise there is only one.
        copy, other_copy = q.draw_copies(key)
        next_q = self._next_q(q, copy, step)
        if self.double:
            target = double_q_learning_target(step, selecting=next_q, evaluating=self._next_q(q, other_copy, step))
        else:
            target = q_learning_target(step, next_q)  # r + γ maxₐ′ Q(s′, a′)
        error = target - q.value(copy, step.obs, step.action)
        q, step_size = q.count_visit(copy, step.obs, step.action, self.learning_rate)  # α(N(s, a))
        return q.add(copy, step.obs, step.action, step_size * error)

    def _next_q(self, q: ActionValues, copy: Array | int, step: Transition) -> Array:
        """Q(s′, ·). Optimistic exploration raises the values of the actions that have been little tried."""
        return optimistic_values(self.exploration, q.of_copy(copy, step.next_obs), q.visits(step.next_obs))

    def policy(self, q: ActionValues, obs: Observation) -> Array:
        return jnp.argmax(q(obs))

    def utility(self, q: ActionValues, obs: Observation) -> Array:
        return q(obs).max()
