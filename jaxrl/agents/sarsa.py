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
    next_action: Array  # the a′ of the last update, which is to be taken next, or _NO_ACTION


@struct
class Sarsa(Agent[State]):
    """Learns the Q of the policy that it follows, exploration included.

    Q(s, a) ← Q(s, a) + α(N(s, a)) · (r + γ Q(s′, a′) − Q(s, a)), where a′ is the action that it then takes.
    """

    learning_rate: Rate = schedules.rate(Harmonic(10), "α. A schedule counts the visits to each state and action.")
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
        return fresh._replace(q=learned.q.resume(fresh.q))

    def act(self, key: Array, state: State, obs: Observation) -> Array:
        sampled = self.exploration.choose(state.q(obs), state.q.visits(obs)).sample(key)
        return sampled if self.expected else jnp.where(state.next_action == _NO_ACTION, sampled, state.next_action)

    def update(self, key: Array, state: State, step: Transition) -> State:
        q = state.q
        # Double SARSA updates one of two copies of Q, towards the other. Otherwise there is only one.
        copy, other_copy = q.draw_copies(jax.random.fold_in(key, 0))
        next_visits = q.visits(step.next_obs)
        # Q(s′, ·). Optimistic exploration raises the values of the actions that have been little tried.
        next_q = optimistic_values(self.exploration, q.of_copy(other_copy, step.next_obs), next_visits)
        if self.expected:
            next_action = state.next_action
            behaviour = self.exploration.choose(q.of_copy(copy, step.next_obs), next_visits)
            target = expected_sarsa_target(step, next_q, probabilities=behaviour.probabilities)
        else:
            next_action = self.exploration.choose(q(step.next_obs), next_visits).sample(key)
            target = sarsa_target(step, next_q, next_action)  # r + γ Q(s′, a′)
        error = target - q.value(copy, step.obs, step.action)
        q, step_size = q.count_visit(copy, step.obs, step.action, self.learning_rate)  # α(N(s, a))
        q = q.add(copy, step.obs, step.action, step_size * error)
        return State(q, jnp.where(step.ended, _NO_ACTION, next_action))

    def policy(self, state: State, obs: Observation) -> Array:
        return jnp.argmax(state.q(obs))

    def utility(self, state: State, obs: Observation) -> Array:
        return state.q(obs).max()
