"""Q-learning."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents import action_values, differential, multi_step
from jaxrl.agents.action_values import ActionValues
from jaxrl.approximators import Approximator
from jaxrl.approximators.estimate import initial_value_field
from jaxrl.core.arrays import max_over_last_axis
from jaxrl.core.experience import Observation, Transition, Update
from jaxrl.core.metrics import Metric
from jaxrl.core.structs import struct
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment
from jaxrl.rules import double_q_learning_target, q_learning_target
from jaxrl.rules.exploration import EpsilonGreedy, Exploration, Optimistic, exploration_field
from jaxrl.rules.schedules import Rate


@struct
class QLearning(Agent[ActionValues]):
    """Learns the optimal Q from whatever actions it takes.

        Q(s, a) ← Q(s, a) + α(N(s, a)) · (r + γ maxₐ′ Q(s′, a′) − Q(s, a))

    γ is 0 on termination, and Q is −∞ for illegal actions. With `trace_decay` it is Watkins's Q(λ), in its true online
    form. That, and the n-step returns of `lookahead`, stop at an action that is not greedy.
    """

    learning_rate: Rate = action_values.learning_rate_field()
    exploration: Exploration = exploration_field(EpsilonGreedy())
    double: bool = action_values.double_field()
    approximator: Approximator | None = action_values.q_approximator_field()
    initial_value: float | None = initial_value_field("Q")
    lookahead: int = multi_step.lookahead_field()
    trace_decay: float | None = multi_step.trace_decay_field()
    average_rate: float | None = differential.average_rate_field()

    is_off_policy = True

    def __check_init__(self) -> None:
        action_values.check_settings(self)

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return differential.metrics(self.average_rate)

    @property
    def learns_both_sides(self) -> bool:
        """Optimism about the other player's values would be pessimism, and traces take the discount to be positive."""
        is_one_step = self.lookahead == 1 and self.trace_decay is None and self.average_rate is None
        return is_one_step and not isinstance(self.exploration, Optimistic)

    def prepare(self, env: Environment) -> Self:
        differential.check_task(self.average_rate, env)
        return self

    def init(self, key: Array, env: Environment) -> ActionValues:
        return ActionValues.start(key, env, self)

    def resume(self, learned: ActionValues, fresh: ActionValues) -> ActionValues:
        return learned.resume(fresh)

    def act(self, key: Array, q: ActionValues, obs: Observation) -> Array:
        return q.exploring_policy(self.exploration, obs).sample(key)

    def update(self, key: Array, q: ActionValues, step: Transition) -> ActionValues | Update[ActionValues]:
        step = differential.centred(step, q.average_reward)
        q = q.count_step()
        q = self._double_update(key, q, step) if self.double else self._single_update(q, step)
        return differential.reported(q, q.average_reward)

    def _single_update(self, q: ActionValues, step: Transition) -> ActionValues:
        s = step.obs
        a = step.action
        this_q = q.raised_if_optimistic(self.exploration, s)  # Q(s, ·)
        next_q = q.raised_if_optimistic(self.exploration, step.next_obs)  # Q(s′, ·)
        target = q_learning_target(step, next_q)  # r + γ maxₐ′ Q(s′, a′)
        error = target - q.value(s, a)  # δ = target − Q(s, a)
        q = q.add_to_average_reward(self.average_rate, error)
        q = q.count_visit(s, a)  # N(s, a) ← N(s, a) + 1
        step_size = q.step_size(self.learning_rate, s, a)  # α(N(s, a))
        if q.recent is None:
            return q.add(s, a, step_size * error)  # Q(s, a) ← Q(s, a) + α δ
        # What follows an exploring action says nothing of the greedy policy before it.
        cut = multi_step.Cut(applies=this_q[a] < this_q.max(), value=this_q.max())
        return q.update_recent(step, next_q.max(), step_size, self.trace_decay, cut)

    def _double_update(self, key: Array, q: ActionValues, step: Transition) -> ActionValues:
        """One of two copies, Q₁, is chosen at random and moved towards r + γ Q₂(s′, argmaxₐ′ Q₁(s′, a′))."""
        copy = jax.random.bernoulli(key).astype(jnp.int32)
        next_q1 = q.raised_if_optimistic(self.exploration, step.next_obs, copy)
        next_q2 = q.raised_if_optimistic(self.exploration, step.next_obs, 1 - copy)
        target = double_q_learning_target(step, selecting=next_q1, evaluating=next_q2)
        return q.move_copy_towards(copy, target, step, self)

    def policy(self, q: ActionValues, obs: Observation) -> Array:
        return jnp.argmax(q(obs))

    def utility(self, q: ActionValues, obs: Observation) -> Array:
        return max_over_last_axis(q(obs))
