"""Soft actor-critic with a fixed temperature, and a small task with continuous actions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxrl as rl


@rl.struct
class Reach:
    """Move a point to the origin. Going straight there returns about −0.9, and standing still −10."""

    discount: float = 0.9
    time_limit: int = 20

    observation_space = rl.Box(-1, 1)
    action_space = rl.Box(-1, 1)

    def reset(self, key):
        return jax.random.uniform(key, (1,), minval=-1, maxval=1)

    def step(self, key, state, action):
        position = jnp.clip(state + 0.15 * action, -1, 1)
        return position, -jnp.abs(position[0]), False

    def observe(self, state):
        return state


def squashed_sample(actor, key, obs):
    """a = tanh(u) with u ~ N(μ, σ²), and log π(a | s)."""
    gaussian = rl.distributions.Gaussian(*jnp.split(actor(obs), 2))
    raw = gaussian.sample(key)
    action = jnp.tanh(raw)
    return action, gaussian.log_probability(raw) - jnp.sum(jnp.log(1 - action**2 + 1e-6))


def q_values(critics, obs, action):
    return jnp.concatenate([critic({"obs": obs, "action": action}) for critic in critics])


class State(NamedTuple):
    actor: rl.OptimiserState
    critics: rl.OptimiserState
    targets: rl.TrainingOnly
    replay: rl.Replay


@rl.struct
class SAC(rl.Agent):
    learning_rate: float = 3e-3
    temperature: float = 0.02

    metrics = (rl.Metric("critic_loss", better="lower"),)

    def init(self, key, env):
        network = rl.approximators.MLP(width=32)
        actor_key, *critic_keys = jax.random.split(key, 3)
        actor = network.init(actor_key, env.observation_space, 2 * env.action_space.size)
        inputs = rl.Dict({"obs": env.observation_space, "action": env.action_space})
        critics = [network.init(key, inputs, 1) for key in critic_keys]
        replay = rl.Replay.empty(env.example_transition(), capacity=10_000)
        return State(rl.OptimiserState.start(actor), rl.OptimiserState.start(critics), rl.TrainingOnly(critics), replay)

    def act(self, key, state, obs):
        return squashed_sample(state.actor.parameters, key, obs.value)[0]

    def policy(self, state, obs):
        return jnp.tanh(jnp.split(state.actor.parameters(obs.value), 2)[0])

    def soft_values(self, actor, critics, key, observations):
        def soft_value(key, obs):
            action, log_probability = squashed_sample(actor, key, obs)
            return q_values(critics, obs, action).min() - self.temperature * log_probability

        return jax.vmap(soft_value)(jax.random.split(key, len(observations)), observations)

    def update(self, key, state, step):
        sample_key, target_key, actor_key = jax.random.split(key, 3)
        replay = state.replay.add(step)
        batch = replay.sample(sample_key, 32)
        next_values = self.soft_values(state.actor.parameters, state.targets.data, target_key, batch.next_obs.value)
        targets = rl.rules.td_target(batch, next_values)

        def critic_loss(critics):
            values = jax.vmap(q_values, (None, 0, 0))(critics, batch.obs.value, batch.action)
            return jnp.mean((values - targets[:, None]) ** 2) / 2

        def actor_loss(actor):
            return -self.soft_values(actor, state.critics.parameters, actor_key, batch.obs.value).mean()

        loss, gradient = jax.value_and_grad(critic_loss)(state.critics.parameters)
        critics = state.critics.step(gradient, self.learning_rate)
        actor = state.actor.step(jax.grad(actor_loss)(state.actor.parameters), self.learning_rate)
        slow_critics = optax.incremental_update(critics.parameters, state.targets.data, 0.02)
        return rl.Update(State(actor, critics, rl.TrainingOnly(slow_critics), replay), {"critic_loss": loss})
