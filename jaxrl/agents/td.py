"""Passive temporal-difference learning."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl import approximators
from jaxrl.agents import fixed_policy
from jaxrl.approximators import Approximator, Estimate, traces
from jaxrl.core import fields
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.structs import struct
from jaxrl.rules import schedules, trees
from jaxrl.rules.schedules import Harmonic, Rate


class State(NamedTuple):
    u: Estimate
    trace: Any = None
    foreseen: Any = None  # U(s) as it was before the last update


@struct
class TD:
    """Learns the utilities of a fixed policy from each transition.

        U(s) ← U(s) + α(N(s)) · δ,    δ = r + γ U(s′) − U(s)

    With `trace_decay` it is true online TD(λ) (van Seijen and Sutton, 2014), in which δ also reaches earlier states.
    """

    learning_rate: Rate = schedules.rate(Harmonic(60), "α. A schedule counts the visits to each state.")
    trace_decay: float | None = fields.real(None, "λ. None is λ = 0 without the cost of keeping traces.", 0, 1)
    policy: Any = fixed_policy.policy_field()
    approximator: Approximator | None = approximators.approximator("The form of U.")
    passive: ClassVar[bool] = True

    prepare = fixed_policy.prepare
    act = fixed_policy.act

    def init(self, key: Array, env: Environment) -> State:
        u = Estimate.start(self.approximator, key, env.observation_space, 1, schedules.is_scheduled(self.learning_rate))
        if self.trace_decay is None:
            return State(u)
        return State(u, trees.zeros_like(u.function), jnp.zeros(()))

    def update(self, key: Array, state: State, step: Transition) -> State:
        here, ahead = self.utility(state, step.obs), self.utility(state, step.next_obs)
        target = step.reward + step.discount * ahead
        if self.trace_decay is None:
            return State(state.u.towards(target, step.obs, 0, self.learning_rate))
        u, step_size = state.u.visited(step.obs, 0, self.learning_rate)
        trace = traces.dutch(state.trace, u.function, step.obs, step_size)
        function = trees.added(u.function, trace, target - state.foreseen)
        function = traces.extended(function, u.function, step.obs, step_size * (state.foreseen - here))
        return State(u.holding(function), traces.faded(trace, step.ended, step.discount * self.trace_decay), ahead)

    def utility(self, state: State, obs: Array) -> Array:
        return state.u(obs)[0]
