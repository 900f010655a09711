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
    """What TD has learned. Only TD(λ) has `trace` and `old_value`."""

    u: Estimate  # U, with its parameters θ as `u.function`, and the visits N
    trace: Any = None  # z
    old_value: Any = None  # U_old: the last step's U(s′), from before that step's update


@struct
class TD(PassiveAgent[State]):
    """Learns the utilities of a fixed policy from each transition.

        U(s) ← U(s) + α(N(s)) · δ,    δ = r + γ U(s′) − U(s)

    With `trace_decay` it is true online TD(λ) (van Seijen and Sutton, 2014), in which δ also reaches earlier states.
    """

    learning_rate: Rate = schedules.rate(
        Harmonic(halving=60), "α, by default 60 / (59 + n). A schedule counts the visits to each state."
    )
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
        return State(u, trace=optax.tree.zeros_like(u.function), old_value=jnp.zeros(()))

    def resume(self, learned: State, fresh: State) -> State:
        """To train further, keep U and start the trace afresh."""
        return fresh._replace(u=learned.u.resume(fresh.u))

    def update(self, key: Array, state: State, step: Transition) -> State:
        s = step.obs.value
        utility = self.utility(state, step.obs)  # U(s)
        next_utility = self.utility(state, step.next_obs)  # U(s′)
        error = td_target(step, next_utility) - utility  # δ = r + γ U(s′) − U(s)
        u = state.u.count_visit(s)  # N(s) ← N(s) + 1
        step_size = u.step_size(self.learning_rate, s)  # α(N(s))
        if self.trace_decay is None:
            return State(u.add(s, step_size * error))  # U(s) ← U(s) + α δ

        # True online TD(λ), with x = ∇θ U(s).
        trace = traces.dutch(state.trace, u.function, s, step_size)  # z ← z + α (1 − z · x) x
        change = utility - state.old_value  # c = U(s) − U_old
        theta = optax.tree.add_scale(u.function, error + change, trace)  # θ ← θ + (δ + c) z
        theta = traces.add_gradient(theta, u.function, s, -step_size * change)  # θ ← θ − α c x
        # Ready for the next step, z ← γ λ z, or 0 if the episode has terminated or met its time limit.
        trace = traces.decay(trace, step.ended, step.discount * self.trace_decay)
        return State(u.with_function(theta), trace, old_value=next_utility)

    def utility(self, state: State, obs: Observation) -> Array:
        (only_output,) = state.u(obs.value)
        return only_output
