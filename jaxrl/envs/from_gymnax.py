"""gymnax environments."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.errors import InputError, missing_extra, unknown
from jaxrl.core.protocols import Outcome
from jaxrl.core.spaces import Box, Discrete, Space
from jaxrl.core.structs import is_traced, struct

# gymnax stores these beside the parameters that they come from, and does not keep them in step.
_DERIVED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "total_mass": ("masscart or masspole", lambda params: params.masscart + params.masspole),
    "polemass_length": ("masspole or length", lambda params: params.masspole * params.length),
}
_LIMIT = "max_steps_in_episode"


@functools.cache
def _made(name: str) -> tuple[Any, Any]:
    with missing_extra("gymnax"):
        import gymnax
    if name not in gymnax.registered_envs:
        raise unknown("gymnax environment", name, gymnax.registered_envs)
    # What is kept here must hold no tracer, even if it is first asked for under `jit`.
    with jax.core.eval_context():
        return gymnax.make(name)


def _space(space: Any) -> Space:
    if hasattr(space, "n"):
        return Discrete(int(space.n))
    if not hasattr(space, "low"):
        raise InputError(f"jaxrl takes discrete and box spaces, not {type(space).__name__}.")
    return Box(*(np.broadcast_to(bound, space.shape).ravel().tolist() for bound in (space.low, space.high)))


def _spaces(env: Any, params: Any) -> tuple[Space, Space]:
    with jax.core.eval_context():
        return _space(env.observation_space(params)), _space(env.action_space(params))


@struct
class Gymnax:
    """A gymnax environment. Its parameters are fields, and observations are flattened."""

    name: str = fields.data(static=True)
    observation_space: Space = fields.data(static=True)
    action_space: Space = fields.data(static=True)
    params: Any = fields.field(meaning="gymnax's parameters.")
    time_limit: int = fields.time_limit(1000)
    discount: float = fields.discount(0.99)

    @classmethod
    def named(cls, name: str) -> "Gymnax":
        env, params = _made(name)
        return cls(name, *_spaces(env, params), params, getattr(params, _LIMIT))

    def __check_init__(self) -> None:
        env, usual = _made(self.name)
        if is_traced(self.params):
            return
        for name, (instead, _) in {**_DERIVED, _LIMIT: ("time_limit", None)}.items():
            if getattr(self.params, name, None) != getattr(usual, name, None):
                raise InputError(f"{name} follows from other fields. Set {instead} instead.")
        observations, actions = _spaces(env, self.params)
        object.__setattr__(self, "observation_space", observations)
        object.__setattr__(self, "action_space", actions)

    @property
    def _current(self) -> Any:
        derived = {name: rule(self.params) for name, (_, rule) in _DERIVED.items() if hasattr(self.params, name)}
        return dataclasses.replace(self.params, **derived, **{_LIMIT: self.time_limit})

    def reset(self, key: Array) -> Any:
        return self._flattened(*_made(self.name)[0].reset_env(key, self._current))

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        env, usual = _made(self.name)
        shaped = action if isinstance(self.action_space, Discrete) else action.reshape(env.action_space(usual).shape)
        # `step_env` neither resets nor applies the time limit, so the true last observation is kept.
        obs, inner, reward, terminated, _ = env.step_env(key, state[1], shaped, self._current)
        return Outcome(self._flattened(obs, inner), jnp.reshape(reward, ()), jnp.reshape(terminated, ()))

    def _flattened(self, obs: Array, inner: Any) -> tuple[Array, Any]:
        discrete = isinstance(self.observation_space, Discrete)
        return jnp.reshape(obs, ()).astype(jnp.int32) if discrete else jnp.ravel(obs).astype(float), inner

    def observe(self, state: Any) -> Array:
        return state[0]
