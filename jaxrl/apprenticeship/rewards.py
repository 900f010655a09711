"""Rewards that are linear in features, R = θ · f(s, a, s′), and the expectations of those features.

    μ(π) = (1 − γ) · E[Σₜ γᵗ f(sₜ, aₜ, sₜ₊₁)], from t = 0

A family of features is given by the reward that it pays for any θ. The features are that reward's gradient, so a
family such as one feature for each state never has to be written out.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.apprenticeship.demonstrations import Demonstrations
from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Outcome
from jaxrl.core.mdp import MDP
from jaxrl.core.spaces import Discrete, Space, as_vector
from jaxrl.core.structs import struct
from jaxrl.envs.wrapper import RewardWrapper
from jaxrl.interface.adapters import EnvironmentLike
from jaxrl.interface.environment import Environment
from jaxrl.planning import chains
from jaxrl.planning.chains import Backups


@struct
class States:
    """One feature for each state, which is 1 on entering it."""

    def labels(self, env: Environment) -> tuple[str, ...]:
        if not isinstance(env.observation_space, Discrete):
            raise InputError("features=states needs discrete states. Use features=quadratic.")
        return env.observation_space.labels

    def reward(self, space: Space, weights: Array, obs: Array, action: Array, next_obs: Array) -> Array:
        return weights[next_obs]


@struct
class Blocks:
    """One feature for each square block of a grid, which is 1 while in it."""

    side: int = fields.whole(16, "Cells along a block's side.", 1, static=True)

    def _blocks(self, space: Space) -> tuple[np.ndarray, np.ndarray]:
        """The (column, row) of each block, and the number of each state's block."""
        if not isinstance(space, Discrete) or space.coordinates is None:
            raise InputError("features=blocks needs states with coordinates, as a grid has.")
        cells = space.coordinates.array
        return np.unique((cells - cells.min(axis=0)).astype(int) // self.side + 1, axis=0, return_inverse=True)

    def labels(self, env: Environment) -> tuple[str, ...]:
        blocks, _ = self._blocks(env.observation_space)
        return tuple(f"block ({','.join(map(str, block))})" for block in blocks)

    def reward(self, space: Space, weights: Array, obs: Array, action: Array, next_obs: Array) -> Array:
        _, block_of_state = self._blocks(space)
        return weights[jnp.asarray(block_of_state, jnp.int32)[obs]]


@struct
class Quadratic:
    """1 for taking a step, and each entry of the next observation and its square, scaled by its usual range."""

    def labels(self, env: Environment) -> tuple[str, ...]:
        if isinstance(env.observation_space, Discrete):
            raise InputError("features=quadratic needs continuous observations. Use features=states.")
        return "step", *env.observation_space.labels, *(f"{label}^2" for label in env.observation_space.labels)

    def reward(self, space: Space, weights: Array, obs: Array, action: Array, next_obs: Array) -> Array:
        scaled = as_vector(space, next_obs, rescale=True)
        return jnp.sum(weights * jnp.concatenate([jnp.ones(1), scaled, scaled**2]))


@struct
class FeatureFunction:
    """The user's own f(obs, action, next_obs), which gives a vector."""

    function: Callable[[Array, Array, Array], Array] = fields.data(static=True)

    def labels(self, env: Environment) -> tuple[str, ...]:
        obs: Any = env.observation_space.example
        action = env.action_space.example
        return tuple(map(str, range(jax.eval_shape(lambda: jnp.asarray(self.function(obs, action, obs))).size)))

    def reward(self, space: Space, weights: Array, obs: Array, action: Array, next_obs: Array) -> Array:
        return jnp.sum(weights * jnp.ravel(jnp.asarray(self.function(obs, action, next_obs))))


_NAMED = fields.Part({"states": States, "blocks": Blocks, "quadratic": Quadratic}, "reward")


def features_field() -> Any:
    meaning = "f. By default states, or for continuous observations quadratic."
    domain = fields.Converted(
        f"{_NAMED}, or a function of (obs, action, next_obs)",
        lambda given: FeatureFunction(given) if callable(given) else _NAMED.accept("features", given),
    )
    return fields.field(None, meaning, domain)


def most_discount_field() -> Any:
    meaning = "The discount is held to this while learning, since at 1 a guessed reward can make utilities unbounded."
    return fields.real(0.99, meaning, 0, 0.9999)


@struct
class Rewarded(RewardWrapper):
    """`env` with its own rewards replaced by θ · f(s, a, s′), where `weights` is θ."""

    env: EnvironmentLike
    features: Any
    weights: Any = fields.data()
    discount: Any = fields.discount(0.99)

    @classmethod
    def zero(cls, env: Environment, features: Any, most_discount: Any) -> "Rewarded":
        """With θ = 0."""
        features = features or (States() if isinstance(env.observation_space, Discrete) else Quadratic())
        return cls(env, features, jnp.zeros(len(features.labels(env))), jnp.minimum(env.discount, most_discount))

    @property
    def labels(self) -> tuple[str, ...]:
        """Of the features."""
        return self.features.labels(self.inner)

    def with_weights(self, weights: Array) -> "Rewarded":
        return dataclasses.replace(self, weights=weights)

    def reward(self, obs: Any, action: Array, next_obs: Any) -> Array:
        return self.features.reward(self.observation_space, jnp.asarray(self.weights), obs, action, next_obs)

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        outcome = self.inner.step(key, state, action)
        reward = self.reward(self.observe(state), action, self.observe(outcome.state))
        return dataclasses.replace(outcome, reward=reward, score=None)

    def mdp(self) -> MDP:
        model = jax.tree.map(jnp.asarray, self.inner.mdp())
        if model.instant is not None:
            raise InputError("Inverse RL cannot plan in a model with inner states. Give it a learner.")
        states, actions, _ = jnp.indices(model.successors.shape).reshape(3, -1)
        rewards = jax.vmap(self.reward)(states, actions, model.successors.ravel()).reshape(model.successors.shape)
        return dataclasses.replace(model, rewards=rewards, scores=None, discount=self.discount)

    def _scaled_gradient(self, total: Callable[["Rewarded"], Array]) -> Array:
        """(1 − γ) ∇θ of a discounted total of rewards, which is μ."""
        return (1 - self.discount) * jax.grad(lambda weights: total(self.with_weights(weights)))(
            jnp.asarray(self.weights)
        )

    def exact_expectations(self, policy: Array) -> Array:
        """μ of a policy given as actions, [state], or as probabilities, [state, action]."""
        model = self.mdp()
        visits = chains.occupancy(Backups.of(model).under_policy(policy), model.start)
        return self._scaled_gradient(
            lambda world: jnp.sum(visits * Backups.of(world.mdp()).under_policy(policy).reward)
        )

    def sampled_expectations(self, steps: Demonstrations, used: Array, from_model: bool) -> Array:
        """μ from the whole episodes that `used` marks. `from_model` takes each step's expected features."""
        is_first = jnp.diff(steps.episode, prepend=-1) > 0
        shares = jnp.where(used, self.discount**steps.age, 0) / jnp.sum(used & is_first)

        def total(world: Rewarded) -> Array:
            if from_model:
                return jnp.sum(shares * Backups.of(world.mdp()).reward[steps.obs, steps.action])
            return jnp.sum(shares * jax.vmap(world.reward)(steps.obs, steps.action, steps.next_obs))

        return self._scaled_gradient(total)
