"""Passive temporal-difference learning."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.agents.fixed_policy import FixedPolicy, PassiveAgent, policy_field
from jaxrl.approximators import Approximator, Estimate, approximator_field, traces
from jaxrl.approximators.estimate import initial_value_field
from jaxrl.core import fields
from jaxrl.core.experience import Observation, Transition
from jaxrl.core.structs import struct
from jaxrl.interface.environment import Environment
from jaxrl.rules import schedules, td_target
from jaxrl.rules.schedules import Harmonic, Rate, is_scheduled


class State(NamedTuple):
    """The last two are None without `trace_decay`."""

    u: Estimate
    trace: Any = None  # z
    old_value: Any = None  # U(s) as it was before the last update


@struct
class TD(PassiveAgent[State]):
    """Learns the utilities of a fixed policy from each transition.

        U(s) ← U(s) + α(N(s)) · δ,    δ = r + γ U(s′) − U(s)

    With `trace_decay` it is true online TD(λ) (van Seijen and Sutton, 2014), in which δ also reaches earlier states.
    """

    learning_rate: Rate = schedules.rate(Harmonic(60), "α. A schedule counts the visits to each state.")
    trace_decay: float | None = fields.real(None, "λ. None is λ = 0 without the cost of keeping traces.", 0, 1)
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
        if self.trace_decay is None:
            return State(u)
        return State(u, optax.tree.zeros_like(u.function), jnp.zeros(()))

    def resume(self, learned: State, fresh: State) -> State:
        return fresh._replace(u=learned.u.resume(fresh.u))

    def update(self, key: Array, state: State, step: Transition) -> State:
        obs = step.obs.value
        value = self.utility(state, step.obs)
        next_value = self.utility(state, step.next_obs)
        error = td_target(step, next_value) - value  # δ = r + γ U(s′) − U(s)
        u, step_size = state.u.count_visit(obs, self.learning_rate)  # α(N(s))
        if self.trace_decay is None:
            return State(u.add(obs, step_size * error))

        # z ← z + α (1 − z · x) x, where x = ∇θ U(s)
        trace = traces.dutch(state.trace, u.function, obs, step_size)
        # θ ← θ + (δ + U(s) − U_old) z − α (U(s) − U_old) x
        change = value - state.old_value
        function = optax.tree.add_scale(u.function, error + change, trace)
        function = traces.accumulate(function, u.function, obs, -step_size * change)
        # z ← γ λ z
        trace = traces.decay(trace, step.ended, step.discount * self.trace_decay)
        return State(u.with_function(function), trace, next_value)

    def utility(self, state: State, obs: Observation) -> Array:
        return state.u(obs.value)[0]
