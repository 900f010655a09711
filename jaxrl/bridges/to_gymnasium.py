"""Any environment as a Gymnasium `Env` or `VectorEnv`."""

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from jax import Array

from jaxrl.core.errors import InputError, unknown
from jaxrl.core.spaces import Discrete, Space
from jaxrl.engine import loop
from jaxrl.envs.shaping import unshaped
from jaxrl.rules import trees


def _space(space: Space) -> Any:
    if isinstance(space, Discrete):
        return gymnasium.spaces.Discrete(space.size)
    return gymnasium.spaces.Box(np.array(space.low, np.float32), np.array(space.high, np.float32))


def _next_words(words: Array) -> tuple[Array, Array]:
    """Each copy has a stream of random numbers of its own. This gives its next state, and a key to use now."""
    later, key = jax.random.split(jax.random.wrap_key_data(words, impl="threefry2x32"))
    return jax.random.key_data(later), key


@jax.jit
def _reset(env: Any, words: Array, episodes: Any, chosen: Array) -> tuple[Array, Any, Array]:
    def one(words: Array, episode: Any, chosen: Array) -> tuple[Array, Any, Array]:
        later, key = _next_words(words)
        fresh = loop.begin(env, key)
        words, episode = (later, fresh) if episode is None else trees.where(chosen, (later, fresh), (words, episode))
        return words, episode, env.observe(episode.state)

    return jax.vmap(one)(words, episodes, chosen)


@jax.jit
def _step(env: Any, words: Array, episodes: Any, actions: Array, restart: Array) -> tuple[Any, tuple[Array, ...]]:
    def one(words: Array, episode: Any, action: Array, restart: Array) -> tuple[Any, tuple[Array, ...]]:
        words, key = _next_words(words)
        space, obs = env.action_space, env.observe(episode.state)
        if getattr(space, "available", None) is not None:
            # Gymnasium's spaces cannot say that an action is unavailable, so the first available one stands in.
            unavailable = (action >= 0) & (action < space.size) & ~space.allowed(obs)[action]
            action = jnp.where(unavailable, jnp.argmax(space.allowed(obs)), action)
        later, (step, _, _) = loop.respond(env, key, episode, action)
        later, goes_on = trees.where(restart, loop.begin(env, key), later), ~restart
        legal = space.clip_and_check(action, obs)[1] | restart
        return (words, later), (
            env.observe(later.state),
            jnp.where(goes_on, step.reward, 0),
            step.terminated & goes_on,
            step.truncated & goes_on,
            legal,
        )

    return jax.vmap(one)(words, episodes, actions, restart)


def _seed_words(seed: Any) -> tuple[int, int]:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"A seed must be a whole number of 0 or more, not {seed!r}.")
    return divmod(int(seed) % 2**64, 2**32)


class Exported(VectorEnv):  # type: ignore[type-arg]
    """Copies of an environment, stepped in one compiled call. One that has ended resets on the next step."""

    def __init__(self, env: Any, copies: int) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._env, self._episodes, self.num_envs = loop.as_arrays(env), None, copies
        self.single_observation_space = _space(getattr(unshaped(env), "observation_bounds", env.observation_space))
        self.single_action_space = _space(env.action_space)
        self.observation_space = batch_space(self.single_observation_space, copies)
        self.action_space = batch_space(self.single_action_space, copies)
        self._words: Any = None
        self._ended = np.zeros(copies, bool)

    def _seen(self, obs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, available = np.array(obs, self.observation_space.dtype), getattr(self._env.action_space, "available", None)
        return obs, {} if available is None else {"action_mask": available.array[obs].astype(np.int8)}

    def _chosen(self, options: dict[str, Any]) -> np.ndarray:
        for name in options.keys() - {"reset_mask"}:
            raise unknown("option of reset", name, ["reset_mask"])
        chosen = np.asarray(options.get("reset_mask", np.ones(self.num_envs, bool)))
        if chosen.dtype != bool or chosen.shape != (self.num_envs,) or not chosen.any():
            raise InputError(f"reset_mask must be {self.num_envs} booleans, not all false.")
        if self._episodes is None and not chosen.all():
            raise gymnasium.error.ResetNeeded("Reset every copy before you reset only some.")
        return chosen

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """As Gymnasium's own: copy i takes `seed` + i, or the i-th of a list, in which None keeps its stream.

        `options["reset_mask"]` marks the copies to reset.
        """
        chosen = self._chosen(options or {})
        if seed is None:
            seeds: list[Any] = [None] * self.num_envs
        elif np.ndim(seed) == 0:
            _seed_words(seed)
            super().reset(seed=int(seed))
            seeds = [int(seed) + copy for copy in range(self.num_envs)]
        elif len(seeds := list(seed)) != self.num_envs:
            raise InputError(f"Give one seed, or one for each of the {self.num_envs} copies, not {len(seeds)}.")
        if self._words is None:
            self._words = self.np_random.integers(2**32, size=(self.num_envs, 2), dtype=np.uint32)
        words = np.array(self._words)
        for copy in np.flatnonzero(chosen):
            if seeds[copy] is not None:
                words[copy] = _seed_words(seeds[copy])
        self._words, self._episodes, obs = _reset(self._env, words, self._episodes, chosen)
        self._ended = self._ended & ~chosen
        return self._seen(obs)

    def step(self, actions: Any) -> tuple[Any, ...]:  # type: ignore[override]
        if self._episodes is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        if np.shape(actions) != self.action_space.shape:
            raise InputError(f"Actions must have shape {self.action_space.shape}, not {np.shape(actions)}.")
        if np.asarray(actions).dtype.kind not in "iuf":
            raise InputError(f"Actions must be numbers, not {actions}.")
        later, results = _step(self._env, self._words, self._episodes, np.asarray(actions), self._ended)
        obs, reward, terminated, truncated, legal = map(np.array, results)
        if not legal.all():
            raise InputError(f"The action {np.asarray(actions)[np.argmin(legal)]} is not allowed here.")
        self._words, self._episodes = later
        self._ended = terminated | truncated
        obs, info = self._seen(obs)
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
        if options:
            raise InputError(f"reset takes no options, so not {', '.join(options)}. Set the environment's fields.")
        return jax.tree.map(lambda array: array[0], self._copies.reset(seed=seed))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = jax.tree.map(
            lambda array: array[0], self._copies.step(np.asarray(action)[None])
        )
        return obs, float(reward), bool(terminated), bool(truncated), info
