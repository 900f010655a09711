"""SARSA."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import approximators
from jaxrl.agents import action_values
from jaxrl.agents.action_values import ActionValues
from jaxrl.approximators import Approximator
from jaxrl.core import fields
from jaxrl.core.arrays import weighted_sum
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.structs import struct
from jaxrl.rules import exploration, schedules
from jaxrl.rules.exploration import EpsilonGreedy, Exploration, optimistic_values
from jaxrl.rules.schedules import Harmonic, Rate

_NONE = -1


class State(NamedTuple):
    q: ActionValues
    promised: Array  # a′, which the last update counted on, or _NONE


@struct
class Sarsa:
    """Learns the Q of the policy that it follows, exploration included.

    Q(s, a) ← Q(s, a) + α(N(s, a)) · (r + γ Q(s′, a′) − Q(s, a)), where a′ is the action that it then takes.
    """

    learning_rate: Rate = schedules.rate(Harmonic(10), "α. A schedule counts the visits to each state and action.")
    exploration: Exploration = exploration.rule(EpsilonGreedy())
    expected: bool = fields.flag(False, "Use the mean of Q(s′, a′) over a′, in place of a sample.")
    double: bool = action_values.double()
    approximator: Approximator | None = approximators.approximator("The form of Q.")

    def init(self, key: Array, env: Environment) -> State:
        return State(ActionValues.start(self, key, env), jnp.int32(_NONE))

    def act(self, key: Array, state: State, obs: Array) -> Array:
        fresh = state.q.behaviour(self.exploration, obs).sample(key)
        return fresh if self.expected else jnp.where(state.promised == _NONE, fresh, state.promised)

    def update(self, key: Array, state: State, step: Transition) -> State:
        q, visits = state.q, state.q.visits(step.next_obs)
        following = q.behaviour(self.exploration, step.next_obs).sample(key)

        def ahead(own: Array, other: Array) -> Array:
            values = optimistic_values(self.exploration, other, visits)
            if self.expected:
                return weighted_sum(self.exploration.choose(own, visits).probabilities, values)
            return values[following]

        q = q.updated(jax.random.fold_in(key, 0), step, self.learning_rate, ahead)
        return State(q, state.promised if self.expected else jnp.where(step.ended, _NONE, following))

    def policy(self, state: State, obs: Array) -> Array:
        return jnp.argmax(state.q(obs))

    def utility(self, state: State, obs: Array) -> Array:
        return state.q(obs).max()
