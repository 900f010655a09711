"""Twin delayed deep deterministic policy gradient."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.agents.q_regression import Sample, reported_if
from jaxrl.agents.twin_critics import (
    TwinCritics,
    bounded_actions,
    from_environment,
    to_environment,
    values_of,
)
from jaxrl.approximators import MLP, Approximator, Function, network_field, with_network_for
from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Observation, Transition, Update
from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import Box
from jaxrl.core.structs import struct
from jaxrl.core.training_only import TrainingOnly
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
    optimiser_field,
)
from jaxrl.rules.replay import Replay
from jaxrl.rules.schedules import Rate, saturating_increment, value_at


@struct
class State:
    actor: OptimiserState
    target_actor: TrainingOnly
    critics: TwinCritics
    replay: Replay
    updates: Array
    actions: Box = fields.static()


@struct
class TD3(Agent[State]):
    """A deterministic policy that climbs its critic's estimate of Q (Fujimoto, van Hoof and Meger, 2018).

        critics:    minimise ½ (r + γ min Q⁻(s′, π⁻(s′) + ξ) − Q(s, a))²,    ξ ~ clip(N(0, σ′²), ±c)
        actor:      minimise −Q₁(s, π(s))

    The actor and the target networks move once for every `policy_delay` steps of the critics. All noise is in units of
    half the actions' range.
    """

    learning_rate: Rate = schedules.rate(1e-3, "The optimisers' step size. A schedule counts steps.")
    target_rate: float = fields.positive(0.02, "τ, how far the target networks move at each step of the actor.", 1)
    exploration_noise: Rate = schedules.rate(0.2, "σ, of the noise on the actions taken. A schedule counts steps.")
    target_noise: float = fields.real(0.2, "σ′, of the noise on the target's actions.", 0)
    target_noise_clip: float = fields.real(0.5, "c, the most that this noise can be.", 0)
    warm_up: int = fields.whole(1000, "Steps with uniformly random actions, before learning starts.")
    gradient_clip: float = gradient_clip_field(1000.0)
    capacity: int = fields.whole(100_000, "Transitions in the replay buffer.", 1, static=True)
    batch_size: int = fields.whole(128, "Transitions in each minibatch.", 1, static=True)
    environments: int = fields.whole(
        1, "Copies of the environment. Each takes one step for each gradient step.", 1, static=True
    )
    policy_delay: int = fields.whole(2, "Steps of the critics for each of the actor.", 1, 64, static=True)
    approximator: Approximator = network_field(
        "The form of the actor and of the critics.", MLP(activation="relu", rescale=True)
    )
    optimiser: MakeTransformation = optimiser_field()

    metrics = Metric("critic_loss", better="lower", bounds=(0, jnp.inf)), Metric("mean_q"), Metric("actor_loss")

    @property
    def collection(self) -> Rollouts:
        return Rollouts(steps=self.policy_delay, environments=self.environments)

    def prepare(self, env: Environment) -> Self:
        return with_network_for(env.observation_space, self)

    def init(self, key: Array, env: Environment) -> State:
        actions = bounded_actions(env.action_space, "TD3")
        if self.capacity < (least := self.collection.steps_per_update):
            raise InputError(f"capacity must be at least environments × policy_delay, {least}, not {self.capacity}.")
        actor_key, critic_key = jax.random.split(key)
        actor = self.approximator.init(actor_key, env.observation_space, actions.size)
        return State(
            OptimiserState.start(actor, self.optimiser),
            TrainingOnly(actor),
            TwinCritics.start(critic_key, self.approximator, env.observation_space, actions, self.optimiser),
            Replay.empty(env.example_transition(), self.capacity, self.environments),
            jnp.zeros((), jnp.int32),
            actions,
        )

    def resume(self, learned: State, fresh: State) -> State:
        learned = dataclasses.replace(learned, critics=learned.critics.with_targets())
        if learned.target_actor.data is None:
            learned = dataclasses.replace(learned, target_actor=TrainingOnly(learned.actor.parameters))
        return super().resume(learned, fresh)

    def act(self, key: Array, state: State, obs: Observation) -> Array:
        noise_key, uniform_key = jax.random.split(key)
        shape = (state.actions.size,)
        step_number = self.collection.step_number(state.updates)
        noise = value_at(self.exploration_noise, step_number) * jax.random.normal(noise_key, shape)
        action = jnp.clip(self._best_action(state, obs) + noise, -1, 1)
        uniform = jax.random.uniform(uniform_key, shape, minval=-1, maxval=1)
        return to_environment(state.actions, jnp.where(step_number > self.warm_up, action, uniform))

    def update(self, key: Array, state: State, step: Transition) -> Update[State]:
        sample_key, noise_key = jax.random.split(key)
        replay = state.replay.add(step)
        step_number = self.collection.step_number(state.updates)
        is_warm = replay.is_warm(step_number, self.warm_up)
        state = dataclasses.replace(state, critics=state.critics.having_seen(step.reward, has_learned=is_warm))
        # The target networks stand still between the actor's steps, so the targets of all those minibatches are known.
        batch = replay.sample(sample_key, self.policy_delay * self.batch_size)
        noise = jax.random.normal(noise_key, (len(batch.reward), state.actions.size))
        samples = Sample(batch.obs, from_environment(state.actions, batch.action), self._targets(state, batch, noise))
        minibatches = jax.tree.map(lambda rows: rows.reshape(self.policy_delay, -1, *rows.shape[1:]), samples)

        rate = value_at(self.learning_rate, step_number)
        gradient_step = GradientStep(rate, self.optimiser, self.gradient_clip, only_if=is_warm)
        critics, metrics = state.critics.fit(minibatches, gradient_step, self.target_rate)

        last_observations = jax.tree.map(lambda rows: rows[-1:], minibatches.obs.value)
        actor = state.actor.descend(actor_objective(critics.functions[0]), last_observations, gradient_step)
        target_actor = optax.incremental_update(actor.state.parameters, state.target_actor.data, self.target_rate)

        updates = saturating_increment(state.updates)
        state = State(actor.state, TrainingOnly(target_actor), critics, replay, updates, state.actions)
        return Update(state, reported_if(is_warm, metrics | {"actor_loss": actor.metrics["loss"]}))

    def _targets(self, state: State, batch: Transition, noise: Array) -> Array:
        """`noise` is standard normal, [batch, entry]."""
        next_obs = batch.next_obs.value
        smoothing = jnp.clip(self.target_noise * noise, -self.target_noise_clip, self.target_noise_clip)
        next_actions = jnp.clip(jnp.tanh(state.target_actor.data.on_batch(next_obs)) + smoothing, -1, 1)
        return state.critics.td_targets(batch, next_actions)

    def policy(self, state: State, obs: Observation) -> Array:
        return to_environment(state.actions, self._best_action(state, obs))

    def _best_action(self, state: State, obs: Observation) -> Array:
        return jnp.tanh(state.actor.parameters(obs.value))

    def utility(self, state: State, obs: Observation) -> Array:
        return state.critics.value(obs.value, self._best_action(state, obs))


def actor_objective(critic: Function) -> Objective:
    """Its samples are observations' values."""

    def predict(actor: Function, observations: Any) -> Array:
        return values_of(critic, observations, jnp.tanh(actor.on_batch(observations)))

    return Objective(predict, lambda value, _: (-value, {}))
