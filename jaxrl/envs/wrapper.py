"""The base of the environments that change only the rewards of another."""

from typing import Any

import numpy as np
from jax import Array

from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import ActionSpace, Space
from jaxrl.interface.adapters import EnvironmentLike, as_environment
from jaxrl.interface.environment import Environment


class RewardWrapper(Environment):
    """Passes all else on to `env`. A subclass must declare that field, and define `discount`, `step` and `mdp`."""

    env: EnvironmentLike

    @property
    def inner(self) -> Environment:
        return as_environment(self.env)

    @property
    def time_limit(self) -> int:
        return self.inner.time_limit

    @property
    def observation_space(self) -> Space:
        return self.inner.observation_space

    @property
    def action_space(self) -> ActionSpace:
        return self.inner.action_space

    @property
    def observation_bounds(self) -> Space:
        return self.inner.observation_bounds

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return self.inner.metrics

    @property
    def has_mdp(self) -> bool:
        return self.inner.has_mdp

    @property
    def computes_legal_actions(self) -> bool:
        return self.inner.computes_legal_actions

    @property
    def has_outline(self) -> bool:
        return self.inner.has_outline

    def reset(self, key: Array) -> Any:
        return self.inner.reset(key)

    def observe(self, state: Any) -> Any:
        return self.inner.observe(state)

    def legal(self, state: Any) -> Array | None:
        return self.inner.legal(state)

    def outline(self, obs: Any) -> np.ndarray:
        return self.inner.outline(obs)
