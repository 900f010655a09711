"""REINFORCE, the Monte Carlo policy gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.approximators import Approximator, Linear, approximator_field, build_policy, default_approximator
from jaxrl.core import fields
from jaxrl.core.distributions import Distribution
from jaxrl.core.experience import Observation, Transition
from jaxrl.core.structs import struct
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment
from jaxrl.rules import td_target
from jaxrl.rules.scales import RunningScale

# The size of the gradient is averaged over about ten episodes.
_SCALE_STEP_SIZE = 0.1


class EpisodicLearner(NamedTuple):
    """Parameters that change once an episode, by Σₜ (Gₜ − b(sₜ)) ∇ₜ.

    Gₜ − b(sₜ) is the discounted sum of the TD errors δ from t on. So the same total is Σₜ δₜ zₜ, with the trace
    zₜ = γ zₜ₋₁ + ∇ₜ, and no episode has to be stored.
    """

    parameters: Any
    trace: Any
    gradient: Any  # Σₜ δₜ zₜ so far in this episode
    scale: RunningScale  # the recent size of a whole episode's gradient

    @classmethod
    def start(cls, parameters: Any) -> "EpisodicLearner":
        zeros = optax.tree.zeros_like(parameters)
        return cls(parameters, zeros, zeros, RunningScale.start())

    def in_new_episode(self) -> "EpisodicLearner":
        return self.start(self.parameters)._replace(scale=self.scale)

    def step(
        self, step: Transition, step_gradient: Any, error: Array, rate: float, normalise: bool
    ) -> "EpisodicLearner":
        """`step_gradient` is ∇ₜ and `error` is δₜ."""
        trace = optax.tree.add(self.trace, step_gradient)
        gradient = optax.tree.add_scale(self.gradient, error, trace)
        ended = jnp.where(step.ended, 1.0, 0.0)
        step_size = ended * rate
        scale = self.scale
        if normalise:
            scale = scale.add(optax.tree.norm(gradient, squared=True), ended * _SCALE_STEP_SIZE)
            step_size *= scale.inverse
        return EpisodicLearner(
            optax.tree.add_scale(self.parameters, step_size, gradient),
            optax.tree.scale((1 - ended) * step.discount, trace),
            optax.tree.scale(1 - ended, gradient),
            scale,
        )


class State(NamedTuple):
    actor: EpisodicLearner
    baseline: EpisodicLearner | None


@struct
class Reinforce(Agent[State]):
    """Follows the gradient of the return, estimated from every state visited in an episode.

        θ ← θ + α Σₜ (Gₜ − b(sₜ)) ∇θ log π(aₜ | sₜ)
        w ← w + α_b Σₜ (Gₜ − b(sₜ)) ∇w b(sₜ)

    An episode that the time limit cuts short counts b of its last state as the rest of its return.
    """

    learning_rate: float = fields.real(0.1, "α, for the policy.", 0)
    baseline_rate: float = fields.real(0.1, "α_b, for the baseline.", 0)
    beta: float = fields.positive(1.0, "β, the sharpness of the softmax or the Gaussian.")
    baseline: bool = fields.flag(True, "Whether to learn b. If not, it is 0.")
    normalise: bool = fields.flag(
        True, "Divide each gradient by its recent size, so that rates suit any scale of reward."
    )
    approximator: Approximator | None = approximator_field(
        "The form of the policy and of the baseline.", continuous="linear"
    )

    def init(self, key: Array, env: Environment) -> State:
        policy_key, baseline_key = jax.random.split(key)
        approximator = self.approximator or default_approximator(env.observation_space, Linear())
        actor = EpisodicLearner.start(build_policy(approximator, policy_key, env.observation_space, env.action_space))
        if not self.baseline:
            return State(actor, None)
        return State(actor, EpisodicLearner.start(approximator.init(baseline_key, env.observation_space, 1)))

    def resume(self, learned: State, fresh: State) -> State:
        baseline = None if learned.baseline is None else learned.baseline.in_new_episode()
        return State(learned.actor.in_new_episode(), baseline)

    def update(self, key: Array, state: State, step: Transition) -> State:
        actor, baseline = state
        if baseline is None:
            error = step.reward
        else:
            value, value_gradient = jax.value_and_grad(lambda b: b(step.obs.value)[0])(baseline.parameters)
            error = td_target(step, self.utility(state, step.next_obs)) - value
            baseline = baseline.step(step, value_gradient, error, self.baseline_rate, self.normalise)
        score = actor.parameters.score(step.obs, step.action, self.beta, steadied=self.normalise)
        return State(actor.step(step, score, error, self.learning_rate, self.normalise), baseline)

    def policy(self, state: State, obs: Observation) -> Distribution:
        return state.actor.parameters(obs, self.beta)

    def utility(self, state: State, obs: Observation) -> Array:
        """The baseline, if there is one."""
        return jnp.full((), jnp.nan) if state.baseline is None else state.baseline.parameters(obs.value)[0]
