"""gymnax environments."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.errors import InputError, missing_extra, unknown
from jaxrl.core.experience import Outcome
from jaxrl.core.spaces import ActionSpace, Box, Discrete, Space
from jaxrl.core.structs import is_traced, struct
from jaxrl.interface.environment import Environment

if TYPE_CHECKING:
    from gymnax.environments.environment import Environment as GymnaxEnvironment

# gymnax stores these beside the parameters that they come from, and does not keep them in step.
_DERIVED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "total_mass": ("masscart or masspole", lambda params: params.masscart + params.masspole),
    "polemass_length": ("masspole or length", lambda params: params.masspole * params.length),
}
_TIME_LIMIT = "max_steps_in_episode"


@functools.cache
def _make(name: str) -> tuple[Any, Any]:
    """gymnax's environment, and its default parameters."""
    with missing_extra("gymnax"):
        import gymnax
    if name not in gymnax.registered_envs:
        raise unknown("gymnax environment", name, gymnax.registered_envs)
    # What is kept here must hold no tracer, even if it is first asked for under `jit`.
    with jax.core.eval_context():
        return gymnax.make(name)


def _space(space: Any) -> ActionSpace:
    if hasattr(space, "n"):
        return Discrete(int(space.n))
    if not hasattr(space, "low"):
        raise InputError(f"jaxrl takes discrete and box spaces, not {type(space).__name__}.")
    return Box(*(np.broadcast_to(bound, space.shape).ravel().tolist() for bound in (space.low, space.high)))


def _spaces(gymnax_env: "GymnaxEnvironment[Any, Any]", params: Any) -> tuple[Space, ActionSpace]:
    with jax.core.eval_context():
        return _space(gymnax_env.observation_space(params)), _space(gymnax_env.action_space(params))


@struct
class Gymnax(Environment):
    """A gymnax environment. Its parameters are fields, and observations are flattened."""

    name: str = fields.data(static=True)
    observation_space: Space = fields.data(static=True)
    action_space: ActionSpace = fields.data(static=True)
    params: Any = fields.field(meaning="gymnax's parameters.")
    time_limit: int = fields.time_limit(1000)
    discount: float = fields.discount(0.99)

    @classmethod
    def named(cls, name: str) -> "Gymnax":
        env, params = _make(name)
        return cls(name, *_spaces(env, params), params, getattr(params, _TIME_LIMIT))

    def __check_init__(self) -> None:
        env, defaults = _make(self.name)
        if is_traced(self.params):
            return
        for name, (instead, _) in {**_DERIVED, _TIME_LIMIT: ("time_limit", None)}.items():
            if getattr(self.params, name, None) != getattr(defaults, name, None):
                raise InputError(f"{name} follows from other fields. Set {instead} instead.")
        observations, actions = _spaces(env, self.params)
        object.__setattr__(self, "observation_space", observations)
        object.__setattr__(self, "action_space", actions)

    @property
    def _consistent_params(self) -> Any:
        derived = {name: rule(self.params) for name, (_, rule) in _DERIVED.items() if hasattr(self.params, name)}
        return dataclasses.replace(self.params, **derived, **{_TIME_LIMIT: self.time_limit})

    def reset(self, key: Array) -> Any:
        return self._state(*_make(self.name)[0].reset_env(key, self._consistent_params))

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        env, defaults = _make(self.name)
        if not isinstance(self.action_space, Discrete):
            action = action.reshape(env.action_space(defaults).shape)
        _, gymnax_state = state
        # `step_env` neither resets nor applies the time limit, so the true last observation is kept.
        obs, gymnax_state, reward, terminated, _ = env.step_env(key, gymnax_state, action, self._consistent_params)
        return Outcome(self._state(obs, gymnax_state), jnp.reshape(reward, ()), jnp.reshape(terminated, ()))

    def _state(self, obs: Array, gymnax_state: Any) -> tuple[Array, Any]:
        """Our state: the observation, flattened, and gymnax's own state."""
        if isinstance(self.observation_space, Discrete):
            return jnp.reshape(obs, ()).astype(jnp.int32), gymnax_state
        return jnp.ravel(obs).astype(float), gymnax_state

    def observe(self, state: Any) -> Array:
        obs, _ = state
        return obs
