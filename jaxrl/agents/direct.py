"""Direct utility estimation."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.agents.fixed_policy import FixedPolicy, PassiveAgent, policy_field
from jaxrl.approximators import Approximator, Estimate, Function, approximator_field, traces
from jaxrl.approximators.estimate import initial_value_field
from jaxrl.core.experience import Observation, Transition
from jaxrl.core.structs import struct
from jaxrl.interface.environment import Environment
from jaxrl.rules import schedules
from jaxrl.rules.schedules import Harmonic, Rate, is_scheduled


class State(NamedTuple):
    u: Estimate
    provisional: Function  # what U would become if the episode ended now
    trace: Function


@struct
class Direct(PassiveAgent[State]):
    """Learns the utilities of a fixed policy from the reward-to-go G of every visit.

        θ ← θ + α(N(s)) · (G − U(s)) · ∇θ U(s)

    This is the Widrow–Hoff rule, and on a table with α(n) = 1/n the sample mean. A trace gives exactly the result of
    applying it to each visit in turn when the episode ends, without storing the episode (van Hasselt and Sutton,
    2015). An episode that the time limit cuts short counts U of its last state as the rest of G.
    """

    learning_rate: Rate = schedules.rate(Harmonic(1), "α. A schedule counts the visits to each state.")
    policy: FixedPolicy = policy_field()
    approximator: Approximator | None = approximator_field("The form of U.")
    initial_value: float | None = initial_value_field("U")

    def init(self, key: Array, env: Environment) -> State:
        u = Estimate.start(
            self.approximator,
            key,
            env.observation_space,
            initial_value=self.initial_value,
            count_visits=is_scheduled(self.learning_rate),
        )
        return State(u, u.function, optax.tree.zeros_like(u.function))

    def resume(self, learned: State, fresh: State) -> State:
        return State(learned.u.resume(fresh.u), learned.u.function, fresh.trace)

    def update(self, key: Array, state: State, step: Transition) -> State:
        obs = step.obs.value
        u = state.u.count_visit(obs)
        step_size = u.step_size(self.learning_rate, obs)
        trace = traces.dutch(state.trace, u.function, obs, step_size)
        # The part of this visit's update that does not wait for G: θ ← θ − α U(s) ∇θ U(s).
        value = traces.linearised_value(state.provisional, u.function, obs)
        provisional = traces.add_gradient(state.provisional, u.function, obs, -step_size * value)
        # This step's reward is part of the G of every visit so far.
        remaining = jnp.where(step.truncated, step.discount * self.utility(state, step.next_obs), 0)
        provisional = optax.tree.add_scale(provisional, step.reward + remaining, trace)
        u = u.with_function(optax.tree.where(step.ended, provisional, u.function))
        return State(u, provisional, traces.decay(trace, step.ended, step.discount))

    def utility(self, state: State, obs: Observation) -> Array:
        return state.u(obs.value)[0]
