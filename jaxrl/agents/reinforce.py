"""REINFORCE, the Monte Carlo policy gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import approximators
from jaxrl.approximators import Approximator
from jaxrl.core import fields
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.structs import struct
from jaxrl.rules import trees
from jaxrl.rules.scales import RunningScale

# The running mean of a squared gradient remembers about ten episodes.
_FORGETTING = 0.1


class Learner(NamedTuple):
    """Parameters that change once an episode, by Σₜ (Gₜ − b(sₜ)) ∇ₜ.

    Gₜ − b(sₜ) is the discounted sum of the TD errors δ from t on. So the same total is Σₜ δₜ zₜ, with the trace
    zₜ = γ zₜ₋₁ + ∇ₜ, and no episode has to be stored.
    """

    parameters: Any
    trace: Any
    gradient: Any
    scale: RunningScale

    @classmethod
    def start(cls, parameters: Any) -> "Learner":
        return cls(parameters, trees.zeros_like(parameters), trees.zeros_like(parameters), RunningScale.start())

    def after(self, step: Transition, slope: Any, error: Array, rate: float, normalise: bool) -> "Learner":
        trace = trees.added(self.trace, slope)
        gradient = trees.added(self.gradient, trace, error)
        ended, scale = jnp.where(step.ended, 1.0, 0.0), self.scale
        if normalise:
            scale = scale.after(trees.squared_norm(gradient), ended * _FORGETTING)
        return Learner(
            trees.added(self.parameters, gradient, ended * rate * (scale.inverse if normalise else 1)),
            trees.scaled(trace, (1 - ended) * step.discount),
            trees.scaled(gradient, 1 - ended),
            scale,
        )


class State(NamedTuple):
    actor: Learner
    baseline: Learner | None


@struct
class Reinforce:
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
    approximator: Approximator | None = approximators.approximator(
        "The form of the policy and of the baseline.", continuous="linear"
    )

    def init(self, key: Array, env: Environment) -> State:
        policy_key, baseline_key = jax.random.split(key)
        form = self.approximator or approximators.fitting(env.observation_space, approximators.Linear())
        baseline = form.init(baseline_key, env.observation_space, 1)
        actor = Learner.start(approximators.build_policy(form, policy_key, env.observation_space, env.action_space))
        return State(actor, Learner.start(baseline) if self.baseline else None)

    def act(self, key: Array, state: State, obs: Array) -> Array:
        return self.policy(state, obs).sample(key)

    def update(self, key: Array, state: State, step: Transition) -> State:
        actor, baseline = state
        error = step.reward
        if baseline is not None:
            value, slope = jax.value_and_grad(lambda b: b(step.obs)[0])(baseline.parameters)
            error += step.discount * baseline.parameters(step.next_obs)[0] - value
            baseline = baseline.after(step, slope, error, self.baseline_rate, self.normalise)
        score = jax.grad(lambda policy: policy(step.obs, self.beta).log_probability(step.action))(actor.parameters)
        return State(actor.after(step, score, error, self.learning_rate, self.normalise), baseline)

    def policy(self, state: State, obs: Array) -> Any:
        return state.actor.parameters(obs, self.beta)

    def utility(self, state: State, obs: Array) -> Array:
        """The baseline, if there is one."""
        return jnp.full((), jnp.nan) if state.baseline is None else state.baseline.parameters(obs)[0]
