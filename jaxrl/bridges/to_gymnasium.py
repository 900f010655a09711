"""Any environment as a Gymnasium `Env` or `VectorEnv`."""

from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from jax import Array

from jaxrl.core.draws import require_drawn
from jaxrl.core.errors import InputError, unknown
from jaxrl.core.experience import Decision, Observation
from jaxrl.core.spaces import Dict, Discrete, Space
from jaxrl.core.structs import as_arrays
from jaxrl.interface.environment import Environment
from jaxrl.interface.episodes import Episode, begin, observe, respond


class _Copy(NamedTuple):
    """One copy of the environment: the two words of its own stream of random numbers, and its episode."""

    words: Any
    episode: Any


class _StepResult(NamedTuple):
    obs: Observation
    reward: Any
    terminated: Any
    truncated: Any
    was_allowed: Any


def _gymnasium_space(space: Space) -> Any:
    if isinstance(space, Discrete):
        return gymnasium.spaces.Discrete(space.size)
    if isinstance(space, Dict):
        return gymnasium.spaces.Dict({key: _gymnasium_space(part) for key, part in space.items()})
    dtype: Any = np.float32 if space.is_float else space.dtype
    low, high = space.bounds
    return gymnasium.spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)


def _in_types_of(space: Any, value: Any) -> Any:
    """As NumPy arrays of the types of a Gymnasium space."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _in_types_of(part, value[key]) for key, part in space.items()}
    return np.array(value, space.dtype)


def _next_key(words: Array) -> tuple[Array, Array]:
    """The next words of a stream, and a key to use now."""
    later, key = jax.random.split(jax.random.wrap_key_data(words, impl="threefry2x32"))
    return jax.random.key_data(later), key


@jax.jit
def _reset(env: Environment, copies: _Copy, is_chosen: Array) -> tuple[_Copy, Observation]:
    def reset(copy: _Copy, is_chosen: Array) -> tuple[_Copy, Observation]:
        words, key = _next_key(copy.words)
        fresh = _Copy(words, begin(env, key))
        copy = fresh if copy.episode is None else optax.tree.where(is_chosen, fresh, copy)
        return copy, observe(env, copy.episode)

    return jax.vmap(reset)(copies, is_chosen)


@jax.jit
def _step(env: Environment, copies: _Copy, actions: Array, had_ended: Array) -> tuple[_Copy, _StepResult]:
    def step(copy: _Copy, action: Array, had_ended: Array) -> tuple[_Copy, _StepResult]:
        words, key = _next_key(copy.words)
        legal = observe(env, copy.episode).legal
        if legal is not None:
            # Gymnasium's spaces cannot say that an action is illegal, so the first legal one is taken.
            is_illegal = (action >= 0) & (action < len(legal)) & ~legal[action]
            action = jnp.where(is_illegal, jnp.argmax(legal), action)
        _, is_allowed = env.action_space.clip_and_check(action, legal)
        episode, played = respond(env, key, copy.episode, Decision(action))
        # A copy that had ended ignores its action, and starts again.
        episode = optax.tree.where(had_ended, begin(env, key), episode)
        transition = played.transition
        return _Copy(words, episode), _StepResult(
            observe(env, episode),
            jnp.where(had_ended, 0, transition.reward),
            transition.terminated & ~had_ended,
            transition.truncated & ~had_ended,
            is_allowed | had_ended,
        )

    return jax.vmap(step)(copies, actions, had_ended)


def _seed_words(seed: Any) -> tuple[int, int]:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"A seed must be a whole number of 0 or more, not {seed!r}.")
    return divmod(int(seed) % 2**64, 2**32)


class Exported(VectorEnv):  # type: ignore[type-arg]
    """Copies of an environment, stepped in one compiled call. One that has ended resets on the next step."""

    def __init__(self, env: Environment, copies: int) -> None:
        require_drawn(env)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = copies
        self._env = as_arrays(env)
        self._episodes: Episode | None = None
        self.single_observation_space = _gymnasium_space(env.observation_bounds)
        self.single_action_space = _gymnasium_space(env.action_space)
        self.observation_space = batch_space(self.single_observation_space, copies)
        self.action_space = batch_space(self.single_action_space, copies)
        self._words: Any = None
        self._ended = np.zeros(copies, bool)

    def _obs_and_info(self, obs: Observation) -> tuple[Any, dict[str, Any]]:
        info = {} if obs.legal is None else {"action_mask": np.array(obs.legal, np.int8)}
        return _in_types_of(self.observation_space, obs.value), info

    def _chosen(self, options: dict[str, Any]) -> np.ndarray:
        """Which copies to reset."""
        if others := sorted(options.keys() - {"reset_mask"}):
            raise unknown("option of reset", others[0], ["reset_mask"])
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
        (self._words, self._episodes), obs = _reset(self._env, _Copy(words, self._episodes), chosen)
        self._ended = self._ended & ~chosen
        return self._obs_and_info(obs)

    def step(self, actions: Any) -> tuple[Any, ...]:  # type: ignore[override]
        if self._episodes is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        if np.shape(actions) != self.action_space.shape:
            raise InputError(f"Actions must have shape {self.action_space.shape}, not {np.shape(actions)}.")
        if np.asarray(actions).dtype.kind not in "iuf":
            raise InputError(f"Actions must be numbers, not {actions}.")
        copies, result = _step(self._env, _Copy(self._words, self._episodes), np.asarray(actions), self._ended)
        result = jax.tree.map(np.array, result)
        if not result.was_allowed.all():
            raise InputError(f"The action {np.asarray(actions)[np.argmin(result.was_allowed)]} is not allowed here.")
        self._words, self._episodes = copies
        self._ended = result.terminated | result.truncated
        obs, info = self._obs_and_info(result.obs)
        return obs, result.reward.astype(float), result.terminated, result.truncated, info


class ExportedOne(gymnasium.Env):  # type: ignore[type-arg]
    def __init__(self, env: Environment) -> None:
        self._copies = Exported(env, 1)
        self.observation_space = self._copies.single_observation_space
        self.action_space = self._copies.single_action_space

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
