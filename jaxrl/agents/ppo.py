"""Proximal policy optimisation."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.approximators import (
    MLP,
    Approximator,
    Function,
    StochasticPolicy,
    build_policy,
    network_field,
    recurrent,
    with_network_for,
)
from jaxrl.approximators.recurrent import Memory, input_of
from jaxrl.core import fields
from jaxrl.core.distributions import Distribution, Gaussian, Softmax, log_probabilities
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Decision, Observation, Transition, Update
from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import Box
from jaxrl.core.structs import struct
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Rollouts
from jaxrl.interface.environment import Environment
from jaxrl.kernels.descents import Objective
from jaxrl.rules import approximate_kl, clipped_surrogate, generalised_advantages, schedules, standardised
from jaxrl.rules.epochs import Epochs
from jaxrl.rules.optimisers import (
    GradientStep,
    MakeTransformation,
    OptimiserState,
    gradient_clip_field,
    norm_from_square,
    optimiser_field,
)
from jaxrl.rules.scales import Moments
from jaxrl.rules.schedules import Harmonic, Rate, saturating_increment, value_at

# The size of the returns is averaged over about ten updates.
_SCALE_STEP_SIZE = 0.1


class State(NamedTuple):
    actor: OptimiserState
    critic: OptimiserState
    observation_moments: Moments | None  # with `normalise_observations`
    return_scale: Array  # the recent size of the returns, in units of which the critic learns U
    updates: Array

    def normalised(self, obs: Observation) -> Observation:
        """As the networks take it."""
        if self.observation_moments is None:
            return obs
        return dataclasses.replace(obs, value=self.observation_moments.standardise(obs.value))


class Sample(NamedTuple):
    """Steps of a rollout, [step], with what the losses need to know of each."""

    obs: Observation
    action: Array
    log_probability: Array  # log π_old(a | s)
    advantage: Array
    target: Array  # for the critic


@struct
class PPO(Agent[State]):
    """Improves the policy for several epochs on each rollout, without letting it stray far from the one that acted.

        maximise min(ρ A, clip(ρ, 1 − c, 1 + c) A) + η H(π(· | s)),    ρ = π(a | s) / π_old(a | s)

    A is the generalised advantage, standardised in each minibatch of two or more. A separate critic fits U to
    A + U_old, in units of its recent size, so that it keeps up with returns of any scale.
    """

    learning_rate: Rate = schedules.rate(Harmonic(100_000, 1e-3), "The optimiser's step size. A schedule counts steps.")
    clip: float = fields.positive(0.2, "c, how far ρ may move from 1.")
    trace_decay: float = fields.real(0.95, "λ, for the advantages.", 0, 1)
    entropy_bonus: float = fields.real(0.0, "η, the weight of the policy's entropy.", 0)
    gradient_clip: float = gradient_clip_field(1000.0)
    environments: int = fields.whole(4, "Copies of the environment.", 1, static=True)
    rollout: int = fields.whole(128, "Steps that each takes between updates.", 1, static=True)
    epochs: int = fields.whole(4, "Passes over each rollout.", 1, static=True)
    minibatches: int = fields.whole(4, "Gradient steps in each pass.", 1, static=True)
    normalise_observations: bool = fields.flag(False, "Standardise observations by their running mean and variance.")
    approximator: Approximator = network_field("The form of the actor and of the critic.", MLP())
    optimiser: MakeTransformation = optimiser_field()

    metrics = (
        Metric("entropy"),
        Metric("approx_kl", bounds=(0, jnp.inf)),
        Metric("value_loss", better="lower", bounds=(0, jnp.inf)),
        Metric("gradient_norm", bounds=(0, jnp.inf)),
    )

    @property
    def collection(self) -> Rollouts:
        return Rollouts(self.rollout, self.environments)

    @property
    def has_memory(self) -> bool:
        return recurrent.is_recurrent(self.approximator)

    @property
    def learns_both_sides(self) -> bool:
        return not self.has_memory

    @property
    def _epochs(self) -> Epochs:
        length = recurrent.sequence_length(self.approximator, self.rollout)
        return Epochs(self.epochs, self.minibatches, self.rollout, self.environments, length)

    def initial_memory(self, state: State) -> dict[str, Memory] | None:
        return recurrent.first_memories(self.approximator, "actor", "critic")

    def prepare(self, env: Environment) -> Self:
        return with_network_for(env.observation_space, self)

    def init(self, key: Array, env: Environment) -> State:
        self._epochs.check()
        space = env.observation_space
        moments = None
        if self.normalise_observations:
            if not (isinstance(space, Box) and space.is_float):
                raise InputError("normalise_observations needs continuous observations, in one box of floats.")
            moments = Moments.start(space.shape)
        actor_key, critic_key = jax.random.split(key)
        actor = build_policy(self.approximator, actor_key, space, env.action_space)
        critic = self.approximator.init(critic_key, space, 1)
        return State(
            OptimiserState.start(actor, self.optimiser),
            OptimiserState.start(critic, self.optimiser),
            moments,
            return_scale=jnp.ones(()),
            updates=jnp.zeros((), jnp.int32),
        )

    def update(self, key: Array, state: State, step: Transition) -> Update[State]:
        samples = self._samples(state, step)
        # The first updates take the plain mean, so that the starting scale of 1 counts for nothing.
        scale_step_size = jnp.maximum(_SCALE_STEP_SIZE, 1 / (1.0 + state.updates))
        root_mean_square = jnp.sqrt(jnp.mean(samples.target**2) + 1e-12)
        return_scale = state.return_scale + scale_step_size * (root_mean_square - state.return_scale)
        samples = samples._replace(target=samples.target / return_scale)
        minibatches = self._epochs.shuffled(key, samples)
        minibatches = minibatches._replace(advantage=jax.vmap(standardised)(minibatches.advantage))

        rate = value_at(self.learning_rate, self.collection.step_number(state.updates))
        gradient_step = GradientStep(rate, self.optimiser, self.gradient_clip)
        actor = state.actor.descend(Objective(self._distributions, self._actor_loss), minibatches, gradient_step)
        critic = state.critic.descend(Objective(self._values, _critic_loss), minibatches, gradient_step)
        metrics = {
            "entropy": actor.metrics["entropy"],
            "approx_kl": actor.metrics["approx_kl"],
            "value_loss": critic.metrics["loss"] * return_scale**2,
            "gradient_norm": jnp.mean(norm_from_square(actor.squared_norms + critic.squared_norms)),
        }

        moments = state.observation_moments
        if moments is not None:
            moments = moments.add(lax.collapse(step.obs.value, 0, 2))
        state = State(actor.state, critic.state, moments, return_scale, saturating_increment(state.updates))
        return Update(state, metrics)

    def _samples(self, state: State, step: Transition) -> Sample:
        """The networks have not changed since the rollout, so their outputs then can be computed now, in one batch."""
        flat = jax.tree.map(lambda array: lax.collapse(array, 0, 2), step)
        obs = jax.vmap(state.normalised)(flat.obs)
        next_obs = jax.vmap(state.normalised)(flat.next_obs)
        both = jax.tree.map(
            lambda *halves: jnp.concatenate(halves), input_of("critic", obs).value, input_of("critic", next_obs).value
        )
        values, next_values = state.return_scale * state.critic.parameters.on_batch(both).reshape(2, *step.reward.shape)
        advantages = generalised_advantages(step, values, next_values, self.trace_decay)
        log_probability = log_probabilities(state.actor.parameters.on_batch(input_of("actor", obs)), flat.action)
        return Sample(obs, flat.action, log_probability, advantages.ravel(), (advantages + values).ravel())

    def _distributions(self, actor: StochasticPolicy, minibatch: Sample) -> Softmax | Gaussian:
        return actor.on_batch(input_of("actor", minibatch.obs, self._epochs.length))

    def _values(self, critic: Function, minibatch: Sample) -> Array:
        return critic.on_batch(input_of("critic", minibatch.obs, self._epochs.length).value)[:, 0]

    def _actor_loss(self, distribution: Softmax | Gaussian, sample: Sample) -> tuple[Array, dict[str, Array]]:
        log_ratio = distribution.log_probability(sample.action) - sample.log_probability
        surrogate = clipped_surrogate(log_ratio, sample.advantage, self.clip)
        entropy = distribution.entropy
        loss = -(surrogate + self.entropy_bonus * entropy)
        return loss, {"entropy": entropy, "approx_kl": approximate_kl(log_ratio)}

    def policy(self, state: State, obs: Observation) -> Distribution | Decision:
        obs = state.normalised(obs)
        actor = state.actor.parameters
        functions = {"actor": actor.function, "critic": state.critic.parameters}
        return recurrent.remembering(actor(input_of("actor", obs)), functions, obs)

    def utility(self, state: State, obs: Observation) -> Array:
        return state.return_scale * state.critic.parameters(input_of("critic", state.normalised(obs)).value)[0]


def _critic_loss(value: Array, sample: Sample) -> tuple[Array, dict[str, Array]]:
    return (value - sample.target) ** 2 / 2, {}
