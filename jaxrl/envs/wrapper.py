"""The base of the environments that change only the rewards of another."""

from typing import Any

from jax import Array

from jaxrl.core.spaces import Space
from jaxrl.interface.adapters import EnvironmentLike, as_environment, refuse_game
from jaxrl.interface.environment import Environment
from jaxrl.interface.wrapper import Wrapper


class RewardWrapper(Wrapper):
    """Passes all else on to `env`. A subclass must declare that field, and define `discount`, `step` and `mdp`."""

    env: EnvironmentLike

    @property
    def inner(self) -> Environment:
        refuse_game(self.env, type(self).__name__)
        return as_environment(self.env)

    @property
    def time_limit(self) -> int:
        return self.inner.time_limit

    @property
    def observation_bounds(self) -> Space:
        return self.inner.observation_bounds

    def reset(self, key: Array) -> Any:
        return self.inner.reset(key)

    def observe(self, state: Any) -> Any:
        return self.inner.observe(state)

    def legal(self, state: Any) -> Array | None:
        return self.inner.legal(state)
