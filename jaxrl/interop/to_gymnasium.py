"""Any environment as a Gymnasium `Env` or `VectorEnv`."""

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from jax import Array

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Discrete, Space
from jaxrl.engine import loop
from jaxrl.rules import trees


def _space(space: Space) -> Any:
    if isinstance(space, Discrete):
        return gymnasium.spaces.Discrete(space.size)
    return gymnasium.spaces.Box(np.array(space.low, np.float32), np.array(space.high, np.float32))


@jax.jit
def _reset(env: Any, words: Array) -> tuple[Any, Array]:
    episodes = jax.vmap(lambda words: loop.begin(env, jax.random.wrap_key_data(words)))(words)
    return episodes, jax.vmap(env.observe)(episodes.state)


@jax.jit
def _step(env: Any, words: Array, episodes: Any, actions: Array, restart: Array) -> tuple[Any, tuple[Array, ...]]:
    def one(words: Array, episode: Any, action: Array, restart: Array) -> tuple[Any, tuple[Array, ...]]:
        key = jax.random.wrap_key_data(words)
        space, obs = env.action_space, env.observe(episode.state)
        if getattr(space, "available", None) is not None:
            # Gymnasium's spaces cannot say that an action is unavailable, so the first available one stands in.
            unavailable = (action >= 0) & (action < space.size) & ~space.allowed(obs)[action]
            action = jnp.where(unavailable, jnp.argmax(space.allowed(obs)), action)
        later, step = loop.respond(env, key, episode, action)
        later, goes_on = trees.where(restart, loop.begin(env, key), later), ~restart
        legal = space.admit(action, obs)[1] | restart
        return later, (
            env.observe(later.state),
            step.reward * goes_on,
            step.terminated & goes_on,
            step.truncated & goes_on,
            legal,
        )

    return jax.vmap(one)(words, episodes, actions, restart)


class Exported(VectorEnv):  # type: ignore[type-arg]
    """Copies of an environment, stepped in one compiled call. One that has ended resets on the next step."""

    def __init__(self, env: Any, copies: int) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._env, self._episodes, self.num_envs = loop.as_arrays(env), None, copies
        self.single_observation_space, self.single_action_space = (
            _space(env.observation_space),
            _space(env.action_space),
        )
        self.observation_space = batch_space(self.single_observation_space, copies)
        self.action_space = batch_space(self.single_action_space, copies)

    def _words(self) -> np.ndarray:
        return self.np_random.integers(2**32, size=(self.num_envs, 2), dtype=np.uint32)

    def _seen(self, obs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, available = np.array(obs, self.observation_space.dtype), getattr(self._env.action_space, "available", None)
        return obs, {} if available is None else {"action_mask": available.array[obs].astype(np.int8)}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        (self._episodes, obs), self._ended = _reset(self._env, self._words()), np.zeros(self.num_envs, bool)
        return self._seen(obs)

    def step(self, actions: Any) -> tuple[Any, ...]:  # type: ignore[override]
        if self._episodes is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        if np.shape(actions) != self.action_space.shape:
            raise InputError(f"Actions must have shape {self.action_space.shape}, not {np.shape(actions)}.")
        episodes, results = _step(self._env, self._words(), self._episodes, np.asarray(actions), self._ended)
        obs, reward, terminated, truncated, legal = map(np.array, results)
        if not legal.all():
            raise InputError(f"The action {np.asarray(actions)[np.argmin(legal)]} is not allowed here.")
        self._episodes, self._ended, (obs, info) = episodes, terminated | truncated, self._seen(obs)
        return obs, reward.astype(float), terminated, truncated, info


class ExportedOne(gymnasium.Env):  # type: ignore[type-arg]
    def __init__(self, env: Any) -> None:
        self._copies = Exported(env, 1)
        self.observation_space, self.action_space = (
            self._copies.single_observation_space,
            self._copies.single_action_space,
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._copies.np_random = self.np_random
        return jax.tree.map(lambda array: array[0], self._copies.reset())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._copies.np_random = self.np_random
        obs, reward, terminated, truncated, info = jax.tree.map(
            lambda array: array[0], self._copies.step(np.asarray(action)[None])
        )
        return obs, float(reward), bool(terminated), bool(truncated), info
