"""REINFORCE, the Monte Carlo policy gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl import approximators
from jaxrl.approximators import Approximator
from jaxrl.core import fields
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.structs import struct
from jaxrl.rules import trees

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
    mean_square: Array

    @classmethod
    def start(cls, parameters: Any) -> "Learner":
        return cls(parameters, trees.zeros_like(parameters), trees.zeros_like(parameters), jnp.zeros(()))

    def after(self, step: Transition, slope: Any, error: Array, rate: float, normalise: bool) -> "Learner":
        trace = trees.added(self.trace, slope)
        gradient = trees.added(self.gradient, trace, error)
        ended, mean_square = jnp.where(step.ended, 1.0, 0.0), self.mean_square
        if normalise:
            weight = ended * jnp.where(mean_square > 0, _FORGETTING, 1)
            mean_square += weight * (trees.squared_norm(gradient) - mean_square)
            rate = rate * lax.rsqrt(mean_square + 1e-20)  # type: ignore[assignment]
        return Learner(
            trees.added(self.parameters, gradient, ended * rate),
            trees.scaled(trace, (1 - ended) * step.discount),
            trees.scaled(gradient, 1 - ended),
            mean_square,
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
    beta: float = fields.positive(1.0, "β, the softmax's sharpness.")
    baseline: bool = fields.flag(True, "Whether to learn b. If not, it is 0.")
    normalise: bool = fields.flag(
        True, "Divide each gradient by its recent size, so that rates suit any scale of reward."
    )
    approximator: Approximator | None = approximators.approximator("The form of the policy and of the baseline.")

    def init(self, key: Array, env: Environment) -> State:
        policy_key, baseline_key = jax.random.split(key)
        baseline = approximators.build(self.approximator, baseline_key, env.observation_space, 1)
        actor = Learner.start(approximators.build_policy(self.approximator, policy_key, env))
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
