"""Proximal policy optimisation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl import approximators
from jaxrl.approximators import MLP, Approximator, on_batch
from jaxrl.core import fields
from jaxrl.core.distributions import log_probabilities
from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.spaces import Box
from jaxrl.core.structs import struct
from jaxrl.rules import optimiser, returns, sampling, schedules
from jaxrl.rules.optimiser import OptimiserState
from jaxrl.rules.scales import Moments
from jaxrl.rules.schedules import Harmonic, Rate, saturating_increment, value_at

_FORGETTING = 0.1


class State(NamedTuple):
    actor: OptimiserState
    critic: OptimiserState
    seen: Moments | None
    unit: Array  # the recent size of the returns, in which the critic measures U
    updates: Array

    def inputs(self, obs: Array) -> Array:
        return obs if self.seen is None else self.seen.standardise(obs)


class Sample(NamedTuple):
    obs: Array
    action: Array
    log_probability: Array
    advantage: Array
    target: Array


@struct
class PPO:
    """Improves the policy for several epochs on each rollout, without letting it stray far from the one that acted.

        maximise min(ρ A, clip(ρ, 1 − c, 1 + c) A) + η H(π(· | s)),    ρ = π(a | s) / π_old(a | s)

    A is the generalised advantage, standardised in each minibatch of two or more. A separate critic fits U to
    A + U_old, in units of its recent size, so that it keeps up with returns of any scale.
    """

    learning_rate: Rate = schedules.rate(Harmonic(100_000, 1e-3), "Adam's step size. A schedule counts steps.")
    clip: float = fields.positive(0.2, "c, how far ρ may move from 1.")
    trace_decay: float = fields.real(0.95, "λ, for the advantages.", 0, 1)
    entropy_bonus: float = fields.real(0.0, "η, the weight of the policy's entropy.", 0)
    gradient_clip: float = optimiser.clip_field(1000.0)
    environments: int = fields.whole(4, "Copies of the environment.", 1, static=True)
    rollout: int = fields.whole(128, "Steps that each takes between updates.", 1, static=True)
    epochs: int = fields.whole(4, "Passes over each rollout.", 1, static=True)
    minibatches: int = fields.whole(4, "Gradient steps in each pass.", 1, static=True)
    normalise_observations: bool = fields.flag(False, "Standardise observations by their running mean and variance.")
    approximator: Approximator = approximators.approximator("The form of the actor and of the critic.", MLP())

    @property
    def collects(self) -> tuple[int, int]:
        return self.rollout, self.environments

    def init(self, key: Array, env: Environment) -> State:
        space, (actor_key, critic_key) = env.observation_space, jax.random.split(key)
        if (count := self.rollout * self.environments) % self.minibatches:
            raise InputError(
                f"minibatches must divide rollout × environments, {count}, and {self.minibatches} does not."
            )
        if self.normalise_observations and not isinstance(space, Box):
            raise InputError("normalise_observations needs continuous observations.")
        actor = approximators.build_policy(self.approximator, actor_key, space, env.action_space)
        seen = Moments.start(space.size) if self.normalise_observations else None
        return State(
            OptimiserState.start(actor),
            OptimiserState.start(self.approximator.init(critic_key, space, 1)),
            seen,
            jnp.ones(()),
            jnp.zeros((), jnp.int32),
        )

    def act(self, key: Array, state: State, obs: Array) -> Array:
        return self.policy(state, obs).sample(key)

    def update(self, key: Array, state: State, step: Transition) -> State:
        samples, count = self._samples(state, step), self.rollout * self.environments
        unit = state.unit + jnp.maximum(_FORGETTING, 1 / (1.0 + state.updates)) * (
            jnp.sqrt(jnp.mean(samples.target**2) + 1e-12) - state.unit
        )
        samples = samples._replace(target=samples.target / unit)
        rate = value_at(self.learning_rate, 1 + state.updates * float(count))

        def descend(
            learners: tuple[OptimiserState, OptimiserState], batch: Sample
        ) -> tuple[tuple[OptimiserState, OptimiserState], None]:
            actor, critic = (
                learner.after(jax.grad(loss)(learner.parameters, batch), rate, self.gradient_clip)
                for learner, loss in zip(learners, (self._actor_loss, _critic_loss), strict=True)
            )
            return (actor, critic), None

        order = sampling.shuffles(key, self.epochs, count)
        batches = jax.tree.map(lambda array: array[order.reshape(self.epochs * self.minibatches, -1)], samples)
        (actor, critic), _ = lax.scan(descend, (state.actor, state.critic), batches)
        seen = None if state.seen is None else state.seen.after(step.obs.reshape(count, -1))
        return State(actor, critic, seen, unit, saturating_increment(state.updates))

    def _samples(self, state: State, step: Transition) -> Sample:
        """The policy has not changed since the rollout, so what it thought then can be computed now, in one batch."""
        flat = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), step)
        obs, next_obs = (jax.vmap(state.inputs)(each) for each in (flat.obs, flat.next_obs))
        values = state.unit * on_batch(state.critic.parameters, jnp.concatenate([obs, next_obs])).reshape(
            2, *step.reward.shape
        )
        advantages = returns.advantages(step, values[0], values[1], self.trace_decay)
        acted = log_probabilities(state.actor.parameters.on_batch(obs), flat.action)
        return Sample(obs, flat.action, acted, advantages.ravel(), (advantages + values[0]).ravel())

    def _actor_loss(self, actor: Any, batch: Sample) -> Array:
        choices = actor.on_batch(batch.obs)
        ratio = jnp.exp(log_probabilities(choices, batch.action) - batch.log_probability)
        advantage = batch.advantage
        # A single advantage less its own mean would always be 0.
        if len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - self.clip, 1 + self.clip) * advantage)
        return -jnp.mean(gain + self.entropy_bonus * jax.vmap(lambda choice: choice.entropy)(choices))

    def policy(self, state: State, obs: Array) -> Any:
        return state.actor.parameters(state.inputs(obs))

    def utility(self, state: State, obs: Array) -> Array:
        return state.unit * state.critic.parameters(state.inputs(obs))[0]


def _critic_loss(critic: Any, batch: Sample) -> Array:
    return jnp.mean((on_batch(critic, batch.obs)[:, 0] - batch.target) ** 2) / 2
