"""Soft actor-critic."""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents.q_regression import Sample, reported_if
from jaxrl.agents.twin_critics import (
    TwinCritics,
    bounded_actions,
    from_environment,
    lower_values,
    to_environment,
)
from jaxrl.approximators import MLP, Approximator, Function, network_field, with_network_for
from jaxrl.core import fields
from jaxrl.core.experience import Observation, Transition, Update
from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import Box
from jaxrl.core.structs import struct
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Rollouts
from jaxrl.interface.environment import Environment
from jaxrl.kernels.descents import Objective
from jaxrl.rules import schedules
from jaxrl.rules.optimisers import (
    GradientStep,
    MakeTransformation,
    OptimiserState,
    gradient_clip_field,
    one_minibatch,
    optimiser_field,
)
from jaxrl.rules.replay import Replay
from jaxrl.rules.schedules import Rate, saturating_increment, value_at

_LOG_STD_BOUNDS = -10.0, 2.0


@struct
class State:
    actor: OptimiserState  # gives μ and log σ
    critics: TwinCritics
    log_temperature: OptimiserState
    replay: Replay
    updates: Array
    actions: Box = fields.static()


class ActorSample(NamedTuple):
    obs: Observation
    noise: Array  # ξ, [entry]


def squashed_gaussian(outputs: Array, noise: Array) -> tuple[Array, Array]:
    """a = tanh(μ + σ ξ), [..., entry], and log π(a | s), [...].

    `outputs` are μ and log σ side by side, and ξ is standard normal.
    """
    mean, log_std = jnp.split(outputs, 2, axis=-1)
    log_std = jnp.clip(log_std, *_LOG_STD_BOUNDS)
    raw = mean + jnp.exp(log_std) * noise
    log_density = -(noise**2) / 2 - log_std - math.log(2 * math.pi) / 2
    # log(1 − tanh² u), in a form that stays finite where tanh u rounds to 1.
    log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))
    return jnp.tanh(raw), jnp.sum(log_density - log_slope, axis=-1)


@struct
class SAC(Agent[State]):
    """Off-policy actor-critic that values the policy's entropy as well as reward (Haarnoja and others, 2018).

        critics:        minimise ½ (r + γ (min Q⁻(s′, a′) − α log π(a′ | s′)) − Q(s, a))²,    a′ ~ π(· | s′)
        actor:          minimise α log π(a | s) − min Q(s, a),                                a ~ π(· | s)
        temperature:    minimise α (H − H̄),    where H is the policy's entropy

    π is a Gaussian squashed into the actions' range. The final policy takes its centre, tanh μ.
    """

    learning_rate: Rate = schedules.rate(1e-3, "The optimisers' step size. A schedule counts steps.")
    target_rate: float = fields.positive(0.01, "τ, how far the target networks move at each gradient step.", 1)
    initial_temperature: float = fields.positive(1.0, "α at first.")
    target_entropy: float = fields.real(
        -1.0, "H̄ for each entry of an action, in nats, with its range as −1 to 1.", high=math.log(2)
    )
    warm_up: int = fields.whole(1000, "Steps with uniformly random actions, before learning starts.")
    gradient_clip: float = gradient_clip_field(1000.0)
    capacity: int = fields.whole(100_000, "Transitions in the replay buffer.", 1, static=True)
    batch_size: int = fields.whole(128, "Transitions in each minibatch.", 1, static=True)
    environments: int = fields.whole(
        1, "Copies of the environment. Each takes one step for each gradient step.", 1, static=True
    )
    approximator: Approximator = network_field(
        "The form of the actor and of the critics.", MLP(activation="relu", rescale=True)
    )
    optimiser: MakeTransformation = optimiser_field()

    metrics = (
        Metric("critic_loss", better="lower", bounds=(0, jnp.inf)),
        Metric("mean_q"),
        Metric("actor_loss"),
        Metric("entropy"),
        Metric("entropy_weight", bounds=(0, jnp.inf)),
    )

    @property
    def collection(self) -> Rollouts:
        return Rollouts(steps=1, environments=self.environments)

    def prepare(self, env: Environment) -> Self:
        return with_network_for(env.observation_space, self)

    def init(self, key: Array, env: Environment) -> State:
        actions = bounded_actions(env.action_space, "SAC")
        actor_key, critic_key = jax.random.split(key)
        actor = self.approximator.init(actor_key, env.observation_space, 2 * actions.size)
        return State(
            OptimiserState.start(actor, self.optimiser),
            TwinCritics.start(critic_key, self.approximator, env.observation_space, actions, self.optimiser),
            OptimiserState.start(jnp.log(jnp.asarray(self.initial_temperature, float)), self.optimiser),
            Replay.empty(env.example_transition(), self.capacity, self.environments),
            jnp.zeros((), jnp.int32),
            actions,
        )

    def resume(self, learned: State, fresh: State) -> State:
        return super().resume(dataclasses.replace(learned, critics=learned.critics.with_targets()), fresh)

    def act(self, key: Array, state: State, obs: Observation) -> Array:
        noise_key, uniform_key = jax.random.split(key)
        shape = (state.actions.size,)
        action, _ = squashed_gaussian(state.actor.parameters(obs.value), jax.random.normal(noise_key, shape))
        uniform = jax.random.uniform(uniform_key, shape, minval=-1, maxval=1)
        step_number = self.collection.step_number(state.updates)
        return to_environment(state.actions, jnp.where(step_number > self.warm_up, action, uniform))

    def update(self, key: Array, state: State, step: Transition) -> Update[State]:
        sample_key, noise_key = jax.random.split(key)
        replay = state.replay.add(step)
        step_number = self.collection.step_number(state.updates)
        is_warm = replay.is_warm(step_number, self.warm_up)
        state = dataclasses.replace(state, critics=state.critics.having_seen(step.reward, has_learned=is_warm))
        batch = replay.sample(sample_key, self.batch_size)
        next_noise, noise = jax.random.normal(noise_key, (2, self.batch_size, state.actions.size))
        rate = value_at(self.learning_rate, step_number)
        gradient_step = GradientStep(rate, self.optimiser, self.gradient_clip, only_if=is_warm)
        temperature = jnp.exp(state.log_temperature.parameters)

        targets = self._targets(state, batch, next_noise, temperature)
        sample = Sample(batch.obs, from_environment(state.actions, batch.action), targets)
        critics, metrics = state.critics.fit(one_minibatch(sample), gradient_step, self.target_rate)

        objective = actor_objective(critics.functions, temperature)
        actor = state.actor.descend(objective, one_minibatch(ActorSample(batch.obs, noise)), gradient_step)

        entropy = actor.metrics["entropy"]
        # The derivative of α (H − H̄) with respect to log α.
        gradient = temperature * (entropy - self.target_entropy * state.actions.size)
        log_temperature = state.log_temperature.stepped(gradient, gradient_step)

        metrics |= {"actor_loss": actor.metrics["loss"], "entropy": entropy, "entropy_weight": temperature}
        state = State(actor.state, critics, log_temperature, replay, saturating_increment(state.updates), state.actions)
        return Update(state, reported_if(is_warm, metrics))

    def _targets(self, state: State, batch: Transition, noise: Array, temperature: Array) -> Array:
        next_obs = batch.next_obs.value
        next_actions, log_probabilities = squashed_gaussian(state.actor.parameters.on_batch(next_obs), noise)
        return state.critics.td_targets(batch, next_actions, bonus=-temperature * log_probabilities)

    def policy(self, state: State, obs: Observation) -> Array:
        return to_environment(state.actions, self._best_action(state, obs))

    def _best_action(self, state: State, obs: Observation) -> Array:
        return jnp.tanh(state.actor.parameters(obs.value)[: state.actions.size])

    def utility(self, state: State, obs: Observation) -> Array:
        return state.critics.value(obs.value, self._best_action(state, obs))


def actor_objective(critics: list[Function], temperature: Array) -> Objective:
    def predict(actor: Function, minibatch: ActorSample) -> tuple[Array, Array]:
        actions, log_probabilities = squashed_gaussian(actor.on_batch(minibatch.obs.value), minibatch.noise)
        return lower_values(critics, minibatch.obs.value, actions), log_probabilities

    def loss(prediction: tuple[Array, Array], sample: ActorSample) -> tuple[Array, dict[str, Array]]:
        value, log_probability = prediction
        return temperature * log_probability - value, {"entropy": -log_probability}

    return Objective(predict, loss)
