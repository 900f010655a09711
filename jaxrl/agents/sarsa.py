"""SARSA."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents.action_values import ActionValues, double_field
from jaxrl.approximators import Approximator, approximator_field
from jaxrl.approximators.estimate import initial_value_field
from jaxrl.core import fields
from jaxrl.core.experience import Observation, Transition
from jaxrl.core.structs import struct
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment
from jaxrl.rules import expected_sarsa_target, sarsa_target, schedules
from jaxrl.rules.exploration import EpsilonGreedy, Exploration, exploration_field, optimistic_values
from jaxrl.rules.schedules import Harmonic, Rate, is_scheduled

_NO_ACTION = -1


class State(NamedTuple):
    q: ActionValues
    next_action: Array  # a′, which `act` must now take. _NO_ACTION at an episode's start, and always with `expected`


@struct
class Sarsa(Agent[State]):
    """Learns the Q of the policy that it follows, exploration included.

        Q(s, a) ← Q(s, a) + α(N(s, a)) · (r + γ Q(s′, a′) − Q(s, a))

    a′ is the action that it then takes, and γ is 0 on termination.
    """

    learning_rate: Rate = schedules.rate(
        Harmonic(halving=10), "α, by default 10 / (9 + n). A schedule counts the visits to each state and action."
    )
    exploration: Exploration = exploration_field(EpsilonGreedy())
    expected: bool = fields.flag(False, "Use the mean of Q(s′, a′) over a′, in place of a sample.")
    double: bool = double_field()
    approximator: Approximator | None = approximator_field("The form of Q.")
    initial_value: float | None = initial_value_field("Q")

    def init(self, key: Array, env: Environment) -> State:
        q = ActionValues.start(
            key,
            env,
            self.approximator,
            double=self.double,
            initial_value=self.initial_value,
            count_visits=self.exploration.needs_visits or is_scheduled(self.learning_rate),
        )
        return State(q, jnp.int32(_NO_ACTION))

    def resume(self, learned: State, fresh: State) -> State:
        """To train further, keep Q and forget a′."""
        return fresh._replace(q=learned.q.resume(fresh.q))

    def act(self, key: Array, state: State, obs: Observation) -> Array:
        sampled = self.exploration.choose(state.q(obs), state.q.visits(obs)).sample(key)
        return sampled if self.expected else jnp.where(state.next_action == _NO_ACTION, sampled, state.next_action)

    def update(self, key: Array, state: State, step: Transition) -> State:
        q = state.q
        next_policy = self.exploration.choose(q(step.next_obs), q.visits(step.next_obs))  # π(· | s′)
        next_action = next_policy.sample(key)  # a′
        action_to_take = state.next_action if self.expected else jnp.where(step.ended, _NO_ACTION, next_action)
        if self.double:
            return State(self._double_update(jax.random.fold_in(key, 0), q, step, next_action), action_to_take)

        s = step.obs
        a = step.action
        next_q = self._raised_if_optimistic(q(step.next_obs), q, step)  # Q(s′, ·)
        if self.expected:
            target = expected_sarsa_target(step, next_q, probabilities=next_policy.probabilities)  # r + γ Σ π Q(s′, ·)
        else:
            target = sarsa_target(step, next_q, next_action)  # r + γ Q(s′, a′)
        error = target - q.value(s, a)  # δ = target − Q(s, a)
        q = q.count_visit(s, a)  # N(s, a) ← N(s, a) + 1
        step_size = q.step_size(self.learning_rate, s, a)  # α(N(s, a))
        q = q.add(s, a, step_size * error)  # Q(s, a) ← Q(s, a) + α δ
        return State(q, action_to_take)

    def _double_update(self, key: Array, q: ActionValues, step: Transition, next_action: Array) -> ActionValues:
        """One of two copies, Q₁, is chosen at random and moved towards r + γ Q₂(s′, a′).

        a′ was chosen by the mean of the two. With `expected`, the mean is over the policy of Q₁ instead.
        """
        copy = jax.random.bernoulli(key).astype(jnp.int32)
        next_q2 = self._raised_if_optimistic(q.of_copy(step.next_obs, 1 - copy), q, step)
        if self.expected:
            policy_of_q1 = self.exploration.choose(q.of_copy(step.next_obs, copy), q.visits(step.next_obs))
            target = expected_sarsa_target(step, next_q2, probabilities=policy_of_q1.probabilities)
        else:
            target = sarsa_target(step, next_q2, next_action)
        return q.move_copy_towards(copy, target, step, self.learning_rate)

    def _raised_if_optimistic(self, next_q: Array, q: ActionValues, step: Transition) -> Array:
        """Optimistic exploration raises the values of little-tried actions. Any other exploration leaves them."""
        return optimistic_values(self.exploration, next_q, q.visits(step.next_obs))

    def policy(self, state: State, obs: Observation) -> Array:
        return jnp.argmax(state.q(obs))

    def utility(self, state: State, obs: Observation) -> Array:
        return state.q(obs).max()
