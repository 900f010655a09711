"""SARSA."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.agents import action_values, differential, multi_step
from jaxrl.agents.action_values import ActionValues
from jaxrl.approximators import Approximator
from jaxrl.approximators.estimate import initial_value_field
from jaxrl.core import fields
from jaxrl.core.arrays import max_over_last_axis
from jaxrl.core.distributions import Categorical
from jaxrl.core.experience import Observation, Transition, Update
from jaxrl.core.metrics import Metric
from jaxrl.core.structs import struct
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment
from jaxrl.rules import (
    expected_sarsa_target,
    expected_value,
    sarsa_target,
    td_target,
    value_of,
)
from jaxrl.rules.exploration import EpsilonGreedy, Exploration, exploration_field
from jaxrl.rules.schedules import Rate

_NO_ACTION = -1


class State(NamedTuple):
    q: ActionValues
    next_action: Array  # a′, which `act` must now take. _NO_ACTION at an episode's start, and always with `expected`


@struct
class Sarsa(Agent[State]):
    """Learns the Q of the policy that it follows, exploration included.

        Q(s, a) ← Q(s, a) + α(N(s, a)) · (r + γ Q(s′, a′) − Q(s, a))

    a′ is the action that it then takes, and γ is 0 on termination. With `lookahead` it is n-step SARSA, and with
    `trace_decay` true online SARSA(λ).
    """

    learning_rate: Rate = action_values.learning_rate_field()
    exploration: Exploration = exploration_field(EpsilonGreedy())
    expected: bool = fields.flag(False, "Use the mean of Q(s′, a′) over a′, in place of a sample.")
    double: bool = action_values.double_field()
    approximator: Approximator | None = action_values.q_approximator_field()
    initial_value: float | None = initial_value_field("Q")
    lookahead: int = multi_step.lookahead_field()
    trace_decay: float | None = multi_step.trace_decay_field()
    average_rate: float | None = differential.average_rate_field()

    def __check_init__(self) -> None:
        action_values.check_settings(self)

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return differential.metrics(self.average_rate)

    def prepare(self, env: Environment) -> Self:
        differential.check_task(self.average_rate, env)
        return self

    def init(self, key: Array, env: Environment) -> State:
        return State(ActionValues.start(key, env, self), jnp.int32(_NO_ACTION))

    def resume(self, learned: State, fresh: State) -> State:
        """To train further, keep Q and forget a′."""
        return fresh._replace(q=learned.q.resume(fresh.q))

    def act(self, key: Array, state: State, obs: Observation) -> Array:
        def sample() -> Array:
            return state.q.exploring_policy(self.exploration, obs).sample(key)

        if self.expected:
            return sample()
        return lax.cond(state.next_action == _NO_ACTION, sample, lambda: state.next_action)

    def update(self, key: Array, state: State, step: Transition) -> State | Update[State]:
        step = differential.centred(step, state.q.average_reward)
        q = state.q.count_step()
        next_policy = q.exploring_policy(self.exploration, step.next_obs)  # π(· | s′)
        next_action = next_policy.sample(key)  # a′
        if self.double:
            q = self._double_update(jax.random.fold_in(key, 0), q, step, next_action)
        else:
            q = self._single_update(q, step, next_policy, next_action)
        action_to_take = state.next_action if self.expected else jnp.where(step.ended, _NO_ACTION, next_action)
        return differential.reported(State(q, action_to_take), q.average_reward)

    def _single_update(
        self, q: ActionValues, step: Transition, next_policy: Categorical, next_action: Array
    ) -> ActionValues:
        s = step.obs
        a = step.action
        next_q = q.raised_if_optimistic(self.exploration, step.next_obs)  # Q(s′, ·)
        if self.expected:
            next_value = expected_value(next_q, next_policy.probabilities)  # Σ π(a′ | s′) Q(s′, a′)
        else:
            next_value = value_of(next_q, next_action)  # Q(s′, a′)
        error = td_target(step, next_value) - q.value(s, a)  # δ = r + γ Q(s′, a′) − Q(s, a)
        q = q.add_to_average_reward(self.average_rate, error)
        q = q.count_visit(s, a)  # N(s, a) ← N(s, a) + 1
        step_size = q.step_size(self.learning_rate, s, a)  # α(N(s, a))
        if q.recent is None:
            return q.add(s, a, step_size * error)  # Q(s, a) ← Q(s, a) + α δ
        return q.update_recent(step, next_value, step_size, self.trace_decay)

    def _double_update(self, key: Array, q: ActionValues, step: Transition, next_action: Array) -> ActionValues:
        """One of two copies, Q₁, is chosen at random and moved towards r + γ Q₂(s′, a′).

        a′ was chosen by the mean of the two. With `expected`, the mean is over the policy of Q₁ instead.
        """
        copy = jax.random.bernoulli(key).astype(jnp.int32)
        next_q2 = q.raised_if_optimistic(self.exploration, step.next_obs, 1 - copy)
        if self.expected:
            policy_of_q1 = q.exploring_policy(self.exploration, step.next_obs, copy)
            target = expected_sarsa_target(step, next_q2, probabilities=policy_of_q1.probabilities)
        else:
            target = sarsa_target(step, next_q2, next_action)
        return q.move_copy_towards(copy, target, step, self)

    def policy(self, state: State, obs: Observation) -> Array:
        return jnp.argmax(state.q(obs))

    def utility(self, state: State, obs: Observation) -> Array:
        return max_over_last_axis(state.q(obs))
